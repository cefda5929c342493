"""Regression on a raw table, with the prior's scale chosen by the evidence."""
