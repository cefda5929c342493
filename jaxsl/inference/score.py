"""The evidence of a table by EP, with its gradient in the prior's scale and in the likelihood.

At EP's fixed point log Z is stationary in the sites. So its gradient is that of each factor's own
log Z under its cavity, which is held fixed (Seeger, Expectation propagation for exponential
families, 2005).
"""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsl.inference.ep import propagate
from jaxsl.inference.ep_estimates import estimates, row_cavities, weight_cavities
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

    patterns: Float[Array, "m n"]
    labels: Float[Array, " m"]
    offsets: Float[Array, " m"]
    targets: Any
    counts: Any
    scaled: Bool[Array, " n"]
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


@compiled
def score(
    prior: Prior,
    ends: list[Any],
    isotropic: bool,
    likelihood: Factor | Channel,
    rows: Rows,
    scale: Any,
) -> Score:
    """It needs x64. `ends` and `isotropic` are the prior's, as for `table_of`."""
    likelihood, patterns = cast(likelihood, jnp.float64), rows.patterns
    patterns *= jnp.where(rows.scaled, scale, 1)[None]

    def table_under(likelihood: Factor | Channel) -> Table:
        model = Model(prior, rows.factor(likelihood))
        return table_of(
            model, [patterns, rows.labels, rows.offsets], ends, patterns.shape[1], isotropic
        )

    table = table_under(likelihood)
    found = propagate(table, _TOLERANCE, _MOST_ITERATIONS)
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
