"""Exact moves for a spike and a Gaussian slab, which switch a weight while the others make room."""
