"""A model with atoms, and two updates that leave it invariant: sweeps and jumps."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxsl.inference.patterns import Patterns, product
from jaxsl.models.factor import intervals, is_hard, nearest_allowed
from jaxsl.models.inferred import mean_square
from jaxsl.models.model import Model
from jaxsl.numerics.compiling import compiled
from jaxsl.sampling.mcmc.kernel import ChainTarget
from jaxsl.sampling.mcmc.single.proposals import Proposals
from jaxsl.sampling.mcmc.sweep import signed_columns, sweep

# The energy of a broken constraint, where the walls are hard.
HARD = 1e5
# And the most that a soft factor can cost, so that sums stay finite.
_STEEPEST = 1e15
# Discrete weights can lie exactly on a wall. A stability counts as on it within these shares of its
# usual size: in a sweep, where rounding adds up, and at the end of a move.
_SLACK, _FINAL_SLACK = 1e-5, 5e-7
# Chains that all hold a weight at one atom agree on it. So each draw is blurred by this share of
# the weight's least reach before R-hat sees it.
_DITHER = 0.1


class SingleTarget(ChainTarget):
    """The positions are the weights.

    Attributes:
        sizes: the usual size of each stability.
        reaches: the least and the greatest that each weight is moved by.
        off_zero: the point w = 0 is left out of the measure.
        squeeze: A, in a further weight exp(−A‖w‖²/2).
    """

    proposals: Proposals
    columns: Float[Array, "n m"]
    sizes: Float[Array, " m"]
    reaches: Float[Array, "2 n"]
    off_zero: np.ndarray
    squeeze: np.ndarray | Array

    def start(self, keys: PRNGKeyArray, weights: Array | None) -> Float[Array, "chains n"]:
        contains, n = self.model.prior.contains, len(self.columns)
        drawn = jax.vmap(lambda key: self.proposals.fresh(key, n))(keys)
        drawn = jnp.where(contains(drawn[..., None]), drawn, self.proposals.atoms.values[0])
        if weights is None:
            return drawn
        rows = slice(len(weights))
        return drawn.at[rows].set(jnp.where(contains(weights)[:, None], weights, drawn[rows]))

    def allows(self, positions: Array) -> Bool[Array, " chains"]:
        return jax.vmap(lambda w: is_valid(self, w))(positions)

    def for_diagnostics(self, draws: Array) -> Float[Array, "chains draws n"]:
        noise = jax.random.normal(jax.random.key(0), draws.shape, draws.dtype)
        return super().for_diagnostics(draws) + _DITHER * self.reaches[0][None, None] * noise


@compiled
def _survey(model: Model, patterns: Patterns) -> tuple[Proposals, Array, Array, Array]:
    proposals, n = Proposals(model.prior), patterns.shape[1]
    m = jnp.sum(patterns.given, dtype=jnp.float32)
    columns = signed_columns(patterns)
    widest = jnp.full(n, 2 * jnp.sqrt(proposals.widest))
    if model.prior.discrete:
        least = jnp.full(n, 2 * jnp.sqrt(proposals.atoms.grain))
    else:  # a weight has less room between the nearest of M walls than under M slopes
        stiffness = (m if is_hard(model.factor) else 1) * jnp.sum(columns**2, axis=1) / n
        stiffness /= 1 if model.factor.finest is None else model.factor.finest**2
        least = jax.lax.rsqrt(widest**-2 + stiffness)
    sizes = jnp.sqrt(patterns.norms * mean_square(model.prior, jnp.float32))
    return proposals, columns, sizes, jnp.stack([least, jnp.maximum(widest, least)])


def single_target(model: Model, patterns: Patterns, off_zero: bool) -> SingleTarget:
    """With no squeeze."""
    plain = np.array(off_zero), np.zeros((), np.float32)
    return SingleTarget(model, patterns, *_survey(model, patterns), *plain)


def _depths(target: SingleTarget, sums: Array) -> tuple[Array, Array]:
    """The stabilities, and how far each is beyond a wall, over its usual size."""
    s = target.patterns.shifted(sums / len(target.columns) ** 0.5)
    return s, jnp.abs(s - nearest_allowed(target.model.factor, s)) * (1 / target.sizes)


def energy(target: SingleTarget, height: Array, sums: Array) -> Float[Array, ""]:
    """−Σ log ψ, with walls that have this height."""
    factor, (s, depths) = target.model.factor, _depths(target, sums)
    s += _SLACK * target.sizes if factor.piecewise_constant else 0  # a break belongs above
    terms = -factor.log_weight(nearest_allowed(factor, s))
    terms = jnp.minimum(terms, HARD if is_hard(factor) else _STEEPEST)
    if is_hard(factor):
        root, (lower, upper) = len(target.columns) ** 0.5, intervals(factor)[-1]
        # ψ may vanish at its wall, so the energy beyond starts from that of one step inside.
        step = jnp.minimum(target.sizes / root, (upper - lower) / 2)
        base = -factor.log_weight(jnp.where(jnp.isfinite(lower), lower + step, upper - step))
        terms = jnp.where(depths > _SLACK, base + height * (1 + root / 2 * depths), terms)
    return jnp.sum(terms, where=target.patterns.present)


def is_valid(target: SingleTarget, w: Float[Array, " n"]) -> Bool[Array, ""]:
    """Whether these weights are a solution."""
    sums, prior = product(w, target.columns), target.model.prior
    inside = _depths(target, sums)[1] <= _FINAL_SLACK * prior.discrete
    weighty = (
        energy(target, jnp.float32(0), sums) < HARD / 2 if is_hard(target.model.factor) else True
    )
    held = prior.contains(w) & (jnp.any(w != 0) | ~target.off_zero)
    return jnp.all(inside, where=target.patterns.present) & held & weighty


def between(ends: Array, shares: Array) -> Array:
    """That far from one end to the other, in the log."""
    return ends[0] * (ends[1] / ends[0]) ** shares


def swept(
    target: SingleTarget,
    height: Array,
    key: PRNGKeyArray,
    w: Array,
    back: bool,
    power: ArrayLike = 1,
) -> Array:
    """Update each weight in turn, under this power of the factors with walls of this height."""
    keys = jax.random.split(key)
    shares = jax.random.uniform(keys[0], (2, w.size), jnp.float32)
    new = target.proposals.nearby(keys[1], w, between(target.reaches, shares[0]))
    thresholds = -jnp.log1p(-shares[1]) - target.squeeze * (new - w) * (new + w) / 2
    given = target.columns, w, new, thresholds, target.off_zero, back
    return sweep(lambda sums: energy(target, height, sums) * power, *given)


def jump(
    target: SingleTarget, key: PRNGKeyArray, w: Array, power: ArrayLike, height: Array
) -> Array:
    """Draw some of the weights anew, or all. At small N this passes between distant solutions."""
    keys, n = jax.random.split(key), w.size
    shares = jax.random.uniform(keys[0], (n + 2,), jnp.float32)
    share = between(jnp.array([min(2 / n, 1), 2], jnp.float32), shares[n])
    new = jnp.where(shares[:n] < share, target.proposals.fresh(keys[1], n), w)
    first, last = (energy(target, height, product(x, target.columns)) for x in (w, new))
    ratios = target.proposals.log_ratio(w) - target.proposals.log_ratio(new)
    ratios += target.squeeze * (new - w) * (new + w) / 2
    passed = power * (last - first) + jnp.sum(ratios) < -jnp.log1p(-shares[-1])
    return jnp.where(passed & (jnp.any(new != 0) | ~target.off_zero), new, w)
