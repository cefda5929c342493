"""The host's side of a run: its plan, its batches, its checkpoints, its result and its report."""
