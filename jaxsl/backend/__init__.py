"""The calls that depend on JAX's version or on the hardware: compiling, caching and padding."""
