"""Priors, factors, and the instances that they are applied to."""
