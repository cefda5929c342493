"""The archives that jaxsl writes: runs, checkpoints and potentials."""
