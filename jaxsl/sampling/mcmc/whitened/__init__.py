"""Exact HMC in the coordinates that expectation propagation whitens."""
