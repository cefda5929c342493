"""The theory that is particular to the prior `Diluted`: its limit h = ∞, and its critical h."""
