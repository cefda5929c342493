"""The distribution of the stabilities."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.models.factor import allows, inner_point
from jaxsl.numerics.averages import tilted_average
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.tails import log_cdf, log_pdf
from jaxsl.theory.float64 import elementwise
from jaxsl.theory.problem import Problem
from jaxsl.theory.sides.order import Overlaps

# Stabilities are handled this many at a time, which bounds the memory of a nested quadrature.
_BATCH = 32
# The density is 0 in float64 beyond this, times the norm of the weights.
_FARTHEST = 100.0


def _density(problem: Problem, order: Overlaps, s: Array) -> Array:
    """ψ(s) N(s; 0, Q) E[2Φ(u)/Z(ω, V)], over the ω ~ N(qs/Q, qV/Q) that go with s."""
    factor, q, variance = problem.factor, order.overlap / order.square, order.variance
    norm, patterns = jnp.sqrt(order.square), problem.patterns
    layers, gain = patterns.layers(variance), patterns.label_gain(order)
    if gain is not None:
        layers.append((jnp.zeros(()), 1 / jnp.sqrt(norm**-2 + gain**2)))

    def log_f(omega: Array) -> Array:
        label = 0 if gain is None else jnp.log(2) + log_cdf(gain * omega)
        return label - patterns.log_z(omega, variance)

    far = _FARTHEST * jax.lax.stop_gradient(jnp.maximum(norm, 1))
    present = allows(factor, s) & (jnp.abs(s) < far)
    safe, zero = jnp.where(present, s, inner_point(factor)), jnp.zeros(())
    resolution = layers, jnp.sqrt(variance), patterns.nodes(layers)
    mass = tilted_average(log_f, q * safe, q * variance, (zero, zero), *resolution).log_mass
    value = jnp.exp(factor.log_weight(safe[None])[0] + log_pdf(safe / norm) + mass) / norm
    return jnp.where(present, value, jnp.where(jnp.isnan(s), s, 0) + 0 * q)


@compiled
def densities(problem: Problem, order: Overlaps, s: Array) -> Array:
    """At these stabilities, which broadcast with the overlaps."""
    return elementwise(lambda *row: _density(problem, *row), order, s, batch=_BATCH)
