"""The report on a run: its summary, its warnings, and what the theory expects of it."""
