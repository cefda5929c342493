"""Checks of the package's fitted constants. Each prints a table of values around the one in use."""
