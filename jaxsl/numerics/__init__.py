"""Quadrature, Gaussian tails, grids, roots and derivatives. Nothing here knows of perceptrons."""
