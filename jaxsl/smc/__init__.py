"""Estimates of log Z by sequential Monte Carlo."""
