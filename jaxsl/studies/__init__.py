"""Sweeps over sizes, loads and instances."""
