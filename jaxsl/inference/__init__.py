"""Deterministic approximations to a measure: AMP, VAMP, EP, and the Gaussian at a mode."""
