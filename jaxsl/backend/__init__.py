"""Every call that depends on JAX's version or on the hardware."""
