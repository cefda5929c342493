"""The evidence of a table by EP, with its gradient in the prior's scale and in the likelihood.

At EP's fixed point log Z is stationary in the sites. So its gradient is that of each factor's own
log Z under its cavity, which is held fixed (Seeger, Expectation propagation for exponential
families, 2005).
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxsl.inference.ep import propagate
from jaxsl.inference.ep_estimates import estimates, row_cavities, weight_cavities
from jaxsl.inference.mode_search import search
from jaxsl.inference.table import Table, table_of
from jaxsl.models.channel import Channel
from jaxsl.models.factor import Factor
from jaxsl.models.model import Model
from jaxsl.models.observed import Observed, Traits
from jaxsl.models.parameters import cast
from jaxsl.models.prior import Prior
from jaxsl.models.weighted import Weighted
from jaxsl.numerics.compiling import compiled

_TOLERANCE, _MOST_ITERATIONS = 1e-3, 200


class Rows(eqx.Module):
    """A table, padded with rows whose label is 0.

    Attributes:
        scaled: which columns the prior's scale multiplies.
        counts: how often each row counts; None for once.
    """

    patterns: Float[Array | np.ndarray, "m n"]
    labels: Float[Array | np.ndarray, " m"]
    offsets: Float[Array | np.ndarray, " m"]
    targets: Any
    counts: Any
    scaled: Bool[Array | np.ndarray, " n"]
    traits: Traits = eqx.field(static=True)

    def factor(self, likelihood: Factor | Channel) -> Factor:
        """The likelihood with these rows' data."""
        if self.counts is not None:
            targets = 0 * self.counts if self.targets is None else self.targets
            return Weighted(likelihood, self.counts, targets)
        if isinstance(likelihood, Factor):
            return likelihood
        return Observed(likelihood, self.targets, self.traits)


class Score(NamedTuple):
    """What EP says at one point.

    Attributes:
        scale_slope: of log Z, in the log of the scale.
        slopes: of log Z, in each number of the likelihood, as a tree like it.
        mean: of each weight.
        variance: likewise.
        cavity: the mean and the variance of each row's stability, given all the other rows.
    """

    log_z: Float[Array, ""]
    scale_slope: Float[Array, ""]
    slopes: Any
    mean: Float[Array, " n"]
    variance: Float[Array, " n"]
    cavity: tuple[Array, Array]
    converged: Bool[Array, ""]


def _table(
    prior: Prior, ends: list[Any], isotropic: bool, rows: Rows, scale: Any, likelihood: Any
) -> Table:
    patterns = rows.patterns * jnp.where(rows.scaled, scale, 1)[None]
    arrays: list[Any] = [patterns, rows.labels, rows.offsets]
    return table_of(
        Model(prior, rows.factor(likelihood)), arrays, ends, patterns.shape[1], isotropic
    )


@compiled
def heaviest_mode(
    prior: Prior,
    ends: list[Any],
    isotropic: bool,
    likelihood: Factor | Channel,
    rows: Rows,
    scale: Any,
) -> Float[Array, " n"]:
    """Return the weights of the heaviest mode, as they would be at the scale 1. It needs x64."""
    modes = search(_table(prior, ends, isotropic, rows, scale, cast(likelihood, jnp.float64)))
    return modes.heaviest * jnp.where(rows.scaled, scale, 1)


@compiled
def score(
    prior: Prior,
    ends: list[Any],
    isotropic: bool,
    likelihood: Factor | Channel,
    rows: Rows,
    scale: Any,
    near: Any = None,
) -> Score:
    """Return what EP says of the mode that is `near` these weights at the scale 1, or else near 0.

    It needs x64. `ends` and `isotropic` are the prior's, as for `table_of`.
    """
    likelihood = cast(likelihood, jnp.float64)
    table_under = functools.partial(_table, prior, ends, isotropic, rows, scale)
    table = table_under(likelihood)
    near = None if near is None else near / jnp.where(rows.scaled, scale, 1)
    found = propagate(table, _TOLERANCE, _MOST_ITERATIONS, near)
    mean, variance, log_z = estimates(table, found)
    centre, spread = row_cavities(table, found)
    centre -= table.offsets

    def of_the_factors(likelihood: Factor | Channel) -> Array:
        under = table_under(likelihood)
        terms = under.model.factor.log_partition(centre, spread)
        return jnp.sum(terms, where=table.counted) + under.constant

    # A weight that is k times larger has the cavity exp(kBw − k²Aw²/2).
    precision, field = weight_cavities(table, found)
    first, second = table.model.prior.moments(precision, field)
    precision -= found.normal.stiffness if prior.on_sphere else 0
    scale_slope = jnp.sum(field * first - precision * (first**2 + second), where=rows.scaled)
    slopes = eqx.filter_grad(of_the_factors)(likelihood) if rows.targets is not None else None
    cavity = (
        jnp.where(table.present, centre, -rows.offsets),
        jnp.where(table.present, spread, jnp.finfo(spread.dtype).eps ** 2),
    )
    return Score(log_z, scale_slope, slopes, mean, variance, cavity, found.converged)


@compiled
def left_out(
    likelihood: Factor | Channel, rows: Rows, cavity: tuple[Array, Array]
) -> Float[Array, " m"]:
    """The log probability of each row's label or target, given all the other rows."""
    factor = dataclasses.replace(rows, counts=None).factor(cast(likelihood, jnp.float64))
    if rows.targets is not None:
        one = jax.vmap(lambda y, *x: dataclasses.replace(factor, targets=y).log_partition(*x))  # type: ignore[call-arg]
        return one(rows.targets, *cavity)
    centre, spread = cavity
    own, other = factor.log_partition(jnp.stack([centre, -centre - 2 * rows.offsets]), spread[None])
    return own - jnp.logaddexp(own, other)
