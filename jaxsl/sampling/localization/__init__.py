"""Stochastic localization: its loop, its schedules and its last flips."""
