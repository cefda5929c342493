"""Exact samples on real tables: their cost, beside that of other packages."""
