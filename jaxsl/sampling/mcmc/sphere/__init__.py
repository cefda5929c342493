"""HMC in the geometry of the sphere, which suits patterns with independent entries."""
