"""Stochastic localization: the algorithm, its schedules, and the rounding of its result."""
