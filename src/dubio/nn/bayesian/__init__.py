"""Variational layers, with their priors, posteriors and units."""
