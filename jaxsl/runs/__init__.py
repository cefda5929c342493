"""The eager front end: the plan of a run, its devices, batches and checkpoints, and its result."""
