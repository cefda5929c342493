"""Markov chain Monte Carlo: the kernels, the loop that tunes them, and convergence diagnostics.

`kernel` defines the interface. The kernels are `whitened` and `sphere` (Hamiltonian Monte Carlo)
for continuous weights, and `single`, `slab` and `gibbs` for priors with atoms.
"""
