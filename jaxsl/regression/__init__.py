"""Bayesian regression on a raw table, with hyperparameters chosen by the evidence.

`design` reads and standardizes the table. `evidence` approximates the marginal likelihood and its
gradient, and `hyperparameters` maximizes it. `fit` then samples the posterior, `fitted` holds the
result, and `report` checks the model and puts the result into words.
"""
