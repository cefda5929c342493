"""Markov chains that leave the measure invariant, and tests of how well they mix."""
