"""A finished run in words: its summary, its warnings, and what the theory expected of it."""
