"""The sampler's speed, accuracy and memory, beside its rivals. `python -m benchmarks.suite`."""
