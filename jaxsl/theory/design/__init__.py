"""Training potentials to raise the SL threshold."""
