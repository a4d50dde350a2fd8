"""Functions that give a model: from data (GPs), or from a model (Laplace, dropout, MCMC)."""
