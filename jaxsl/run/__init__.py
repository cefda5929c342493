"""A run: its plan, its execution on devices, its checkpoints and its result."""
