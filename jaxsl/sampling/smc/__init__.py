"""log Z: by sequential Monte Carlo, or by importance sampling for a Gaussian polytope."""
