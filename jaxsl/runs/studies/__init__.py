"""A sweep over sizes, loads and instances."""
