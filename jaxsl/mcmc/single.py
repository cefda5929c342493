"""New values for the weights, from kernels that are reversible under the prior alone.

A model with atoms, and two updates that leave it invariant: sweeps and jumps.

One move: a sweep over the weights and back, and a few jumps of many weights at once.

Solutions may lie apart, so some sweeps soften the walls. A sweep and its reverse are reversible
under the softened measure, which is the true one on the solutions. So a move that is undone unless
it ends at a solution leaves the true measure exactly invariant.
"""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxsl.backend.compiling import compiled
from jaxsl.mcmc.kernel import Chains, ChainTarget, Info, Tuning, signed_columns, sweep
from jaxsl.models.declared import Atoms, bounds
from jaxsl.models.factor import intervals, is_hard, nearest_allowed
from jaxsl.models.inferred import atoms_of, mean_square
from jaxsl.models.model import Model
from jaxsl.models.prior import Prior
from jaxsl.numerics.tails import LOG_SQRT_2PI, log_pdf
from jaxsl.patterns.linear_map import Patterns, product


def _pick(key: PRNGKeyArray, values: Array, log_masses: Array) -> Array:
    """One value from each column."""
    masses = jnp.cumsum(jnp.exp(log_masses - log_masses.max(axis=0, keepdims=True)), axis=0)
    level = masses[-1:] * jax.random.uniform(key, (1, masses.shape[1]), masses.dtype)
    index = jnp.sum(masses[:-1] <= level, axis=0, keepdims=True)
    return jnp.take_along_axis(values, index, axis=0)[0]


class Proposals(eqx.Module):
    """A prior's atoms, and a Gaussian that is like the rest of it, the slab.

    Attributes:
        widest: the variance of the whole prior, or of its slab if that is more.
        slab: the log of its mass, its mean and its deviation. None for a discrete prior.
    """

    prior: Prior
    atoms: Atoms
    widest: Float[Array, ""]
    slab: Float[Array, "3"] | None

    def __init__(self, prior: Prior) -> None:
        zero, atoms = jnp.zeros(1, jnp.float32), atoms_of(prior, jnp.float32)
        (mean,), (variance,) = prior.moments(zero, zero)
        self.prior, self.atoms, self.widest, self.slab = prior, atoms, variance, None
        if not prior.discrete:
            total = prior.log_partition(zero, zero)[0]
            shares = jnp.exp(atoms.log_masses - total)
            share = jnp.maximum(1 - shares.sum(), 1e-6)
            centre = (mean - jnp.sum(shares * atoms.values)) / share
            rest = variance + (mean - centre) ** 2 - jnp.sum(shares * (atoms.values - centre) ** 2)
            spread = jnp.maximum(rest / share, 1e-4 * variance)
            self.widest = jnp.maximum(variance, spread)
            self.slab = jnp.stack([total + jnp.log(share), centre, jnp.sqrt(spread)])

    def _on_atom(self, w: Array) -> Bool[Array, " n"]:
        return self.atoms.nearest(w) == w

    def _log_density(self, w: Array) -> Array:
        held = jnp.clip(w, *bounds(self.prior))
        return jnp.where(held == w, self.prior.log_weight(held), -jnp.inf)

    def _columns(self, n: int) -> list[Array]:
        return [jnp.repeat(x[:, None], n, axis=1) for x in self.atoms]

    def fresh(self, key: PRNGKeyArray, n: int) -> Float[Array, " n"]:
        """Independent draws of the atoms and the Gaussian."""
        (values, log_masses), keys = self._columns(n), jax.random.split(key)
        if self.slab is not None:
            log_mass, mean, deviation = self.slab
            drawn = mean + deviation * jax.random.normal(keys[1], (1, n), jnp.float32)
            values = jnp.vstack([values, drawn])
            log_masses = jnp.vstack([log_masses, jnp.full((1, n), log_mass)])
        return _pick(keys[0], values, log_masses)

    def log_ratio(self, w: Float[Array, " n"]) -> Float[Array, " n"]:
        """Of the prior to the law of `fresh`."""
        if self.slab is None:
            return jnp.zeros_like(w)
        log_mass, mean, deviation = self.slab
        stand_in = log_mass + log_pdf((w - mean) / deviation) - jnp.log(deviation)
        return jnp.where(self._on_atom(w), 0, self._log_density(w) - stand_in)

    def nearby(self, key: PRNGKeyArray, w: Float[Array, " n"], reach: Array) -> Float[Array, " n"]:
        """Blur each weight by its `reach`, and draw it again from the prior given the blur.

        Two points stand for the slab, and one of them is the weight itself if it is there. That
        keeps the draw exact (Andrieu, Doucet and Holenstein, J. R. Stat. Soc. B 72, 269).
        """
        (values, log_masses), keys = self._columns(w.size), jax.random.split(key)
        noise = jax.random.normal(keys[1], (1 if self.slab is None else 3, w.size), w.dtype)
        blurred = w + reach * noise[0]
        log_masses -= ((values - blurred[None]) / reach[None]) ** 2 / 2
        if self.slab is not None:
            points = blurred[None] + reach[None] * noise[1:]
            points = points.at[0].set(jnp.where(self._on_atom(w), points[0], w))
            own = self._log_density(points) + jnp.log(reach)[None] + LOG_SQRT_2PI - math.log(2)
            values, log_masses = jnp.vstack([values, points]), jnp.vstack([log_masses, own])
        return _pick(keys[0], values, log_masses)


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


# The range of the energy of a broken constraint in a soft sweep. Half of the sweeps are soft.
_SOFT = 0.3, 6.0
# A chain without a solution is annealed over this range of that energy, once in so many moves.
_SEARCHING, CYCLE = (0.5, 30.0), 16
_JUMPS = 6


def init(target: SingleTarget, positions: Float[Array, "chains n"]) -> Chains:
    return Chains(positions, target.allows(positions))


def step(
    target: SingleTarget, keys: PRNGKeyArray, chains: Chains, tuning: Tuning
) -> tuple[Chains, Info]:
    """A move counts as accepted if it changed a weight. It has no step size to tune."""
    phase = (tuning.move % CYCLE).astype(jnp.float32) / (CYCLE - 1)

    def jump_to_a_solution(w: Array, key: PRNGKeyArray) -> tuple[Array, None]:
        new = jump(target, key, w, 1, jnp.float32(HARD))
        return jnp.where(is_valid(target, new), new, w), None

    def one(key: PRNGKeyArray, w: Array, valid: Array) -> Array:
        keys = jax.random.split(key, 3 + _JUMPS)
        share = 2 * jax.random.uniform(keys[0], (), jnp.float32)
        height = jnp.where(share < 1, between(jnp.array(_SOFT, jnp.float32), share), HARD)
        height = jnp.where(valid, height, between(jnp.array(_SEARCHING, jnp.float32), phase))
        new = swept(target, height, keys[2], swept(target, height, keys[1], w, False), True)
        new = jnp.where(valid & ~is_valid(target, new), w, new)
        return jax.lax.scan(jump_to_a_solution, new, keys[3:])[0]

    positions = jax.vmap(one)(keys, *chains)
    changed = jnp.any(positions != chains.position, axis=1)
    return init(target, positions), Info(changed, changed, aim=0.0)
