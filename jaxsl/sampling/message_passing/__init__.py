"""AMP and VAMP, their tables, and the test of independence that chooses between them."""
