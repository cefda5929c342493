"""Replica symmetry breaking, from one step to the full solution."""
