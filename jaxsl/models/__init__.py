"""Priors, likelihoods and their traits, and the instances that they are applied to."""
