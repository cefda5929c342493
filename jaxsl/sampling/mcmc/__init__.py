"""Markov chains that leave the measure invariant, and how well they mix."""
