"""Quadrature, Gaussian tails and iteration drivers. Nothing here knows about perceptrons."""
