"""What the choice of a method needs to know of the patterns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsl.inference.independence import Spectrum, probe
from jaxsl.inference.outliers import extremes, outlier
from jaxsl.inference.patterns import Patterns
from jaxsl.numerics.compiling import compiled
from jaxsl.runs.devices import Placement
from jaxsl.sampling.advice import geometries
from jaxsl.sampling.localization.ground import TINY_N, is_tight
from jaxsl.sampling.mcmc.collision import is_curved
from jaxsl.sampling.outcome import Trajectory
from jaxsl.sampling.sampler import Source

# A whitened bounce off a curved wall costs MN, and one on the sphere M. On independent patterns,
# fewer bounces no longer make up for that once MN² is past this.
_MOST_CURVED_WORK = 1e9


class Survey(NamedTuple):
    """Whether the patterns look as if their entries were independent, and why, in words."""

    independent: bool
    words: str


@compiled
def _surveyed(patterns: Patterns) -> tuple[Any, Any]:
    variance, edge, independent = probe(patterns)
    unseen = jnp.zeros(3, jnp.int32), jnp.zeros(2, jnp.float32)
    odd = jax.lax.cond(independent, lambda: extremes(patterns), lambda: unseen)
    return (variance, edge, independent), odd


def survey(source: Source, placement: Placement) -> Survey:
    """Test their spectrum, and then their single rows and columns."""
    statistics, odd = placement.fetch(_surveyed(source.patterns))
    found = Spectrum._make(x.item() for x in statistics)
    odd = found.independent and outlier(source.instance, odd)
    if odd:
        return Survey(False, f"the patterns are correlated: {odd}")
    return Survey(found.independent, str(found))


def geometry_for(source: Source, independent: bool, trajectory: Trajectory) -> str:
    """The geometry of the exact moves that mix faster, given how the drift fared at t = 0."""
    m, n, found = source.instance.m, source.instance.n, geometries(source.model, source.instance)
    if "sphere" not in found or not independent or n < TINY_N or len(trajectory.times) == 0:
        return (*found, "whitened")[0]
    costly = is_curved(source.model.factor) and m * n * n > _MOST_CURVED_WORK
    return "whitened" if is_tight(source.model.prior, trajectory) and not costly else "sphere"
