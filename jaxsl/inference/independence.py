"""Whether patterns look as if their entries were independent, which AMP assumes.

For rows of unit norm with independent entries, G = XᵀX has the Marchenko–Pastur spectrum: mean α,
variance α, and no eigenvalue beyond (1 + √α)². Random probes estimate the variance and the
largest eigenvalue, for about the cost of one iteration of the sampler.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.inference.outliers import OddColumn, Twins
from jaxsl.inference.patterns import Patterns
from jaxsl.numerics.compiling import compiled

_PROBES, _POWER_STEPS = 16, 8
# How far the variance may be from α, and the top eigenvalue's distance from α may exceed that of
# the edge, as shares. Inside these, AMP's overlap stays within about 0.005 of VAMP's.
# Fitted: `python -m benchmarks.constants independence`.
_VARIANCE_SLACK, _EDGE_SLACK = 0.03, 0.15


class Spectrum(NamedTuple):
    """Two statistics of XᵀX, each over its value for independent entries."""

    variance: float
    edge: float
    independent: bool


class Survey(NamedTuple):
    """The spectrum of the patterns and, if that is as usual, any row or column that is not."""

    spectrum: Spectrum
    outlier: Twins | OddColumn | None
    whitened: bool = False  # by their known covariance, before they were tested

    @property
    def independent(self) -> bool:
        return self.spectrum.independent and self.outlier is None


@compiled
def probe(patterns: Patterns) -> tuple[Array, Array, Array]:
    """The fields of a `Spectrum`."""
    n = patterns.shape[1]
    alpha = jnp.maximum(jnp.sum(patterns.present.astype(jnp.float32)), 1) / n

    def centred(w: Array) -> Array:
        return patterns.backward(patterns.forward(w) / patterns.norms) - alpha * w

    def power_step(_: int, w: Array) -> Array:
        return centred(w / jnp.maximum(jnp.linalg.norm(w), 1e-30))

    images = jax.vmap(centred)(jax.random.normal(jax.random.key(0), (_PROBES, n), jnp.float32))
    longest = images[jnp.argmax(jnp.sum(images**2, axis=1))]
    top = jnp.linalg.norm(jax.lax.fori_loop(0, _POWER_STEPS, power_step, longest))
    variance, edge = jnp.mean(images**2) / alpha, top / (1 + 2 * jnp.sqrt(alpha))
    # Four standard deviations of the estimate, from the probes and from the instance itself.
    m = jnp.sum(patterns.given, dtype=jnp.float32)
    noise = 4 * jnp.sqrt(2 * (2 + n / m) / (_PROBES * n)) + 4 / jnp.minimum(m, n)
    usual = jnp.abs(variance - 1) <= _VARIANCE_SLACK + jnp.minimum(noise, 0.5)
    return variance, edge, usual & (edge <= 1 + _EDGE_SLACK)


def looks_independent(patterns: Patterns) -> Array:
    """The verdict of `spectrum`, as a pure function."""
    return probe(jax.lax.stop_gradient(patterns))[2]


def spectrum(patterns: Patterns) -> Spectrum:
    """Test the patterns. The probes are fixed, so the answer depends on the patterns alone."""
    variance, edge, independent = probe(patterns)
    return Spectrum(float(variance), float(edge), bool(independent))
