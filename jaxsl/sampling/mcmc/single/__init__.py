"""Exact moves of one weight at a time, for priors with atoms."""
