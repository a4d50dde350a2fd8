"""The mathematics of Gaussian processes, in float64. `dubio.inference.gp` makes models of it."""
