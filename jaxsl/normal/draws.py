"""`sample`: exact draws of a truncated normal, by rejection with minimax tilting or else by HMC.

The method is Botev's (arXiv 1603.04166). A proposal draws each variable uₖ of a triangular box
between its limits aₖ and bₖ, from a unit normal about a tilt μₖ. Its log importance weight is

    Σₖ log(Φ(bₖ − μₖ) − Φ(aₖ − μₖ)) + μₖ²/2 − μₖuₖ.

The log mass between a row's limits is concave in the shift that the earlier variables give it, so
it lies below any of its tangents. The tilt is chosen to cancel the tangents' slopes. Any tangents
thus give a valid bound on the weights, and Newton's method only lowers that bound.

If too few proposals are accepted, each remaining draw comes from its own chain of exact HMC.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxsl.backend.compiling import compiled
from jaxsl.backend.hardware import default_device, require_memory
from jaxsl.backend.loops import repeat
from jaxsl.keys import as_key
from jaxsl.mcmc.stages import CheckedDraws, hmc
from jaxsl.models.factors import Margin
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.parameters import count
from jaxsl.models.priors import Gaussian
from jaxsl.normal.genz import Guide, sweep, with_room
from jaxsl.normal.probability import rounding_error
from jaxsl.normal.problem import (
    Box,
    Fault,
    OrderedBox,
    StandardWalls,
    TruncatedNormal,
    centred,
    checked,
    flat,
    in_chunks,
    ordered_box,
    pivot_triangle,
    refuse,
    standard_walls,
)
from jaxsl.numerics.derivatives import without_derivative
from jaxsl.numerics.hashing import as_fraction
from jaxsl.numerics.tails import far, log_mass, moments, quantile
from jaxsl.patterns.linear_map import product

# Newton's method stops after so many steps, or once the bound would fall by less than this.
_MOST_STEPS, _TOLERANCE = 40, 1e-3
# Rejection gives up once it has made `_MOST_TRIES` proposals for each accepted one, counting
# `_GRACE` more than it has really accepted.
_MOST_TRIES, _GRACE = 500, 32

# Each of HMC's draws has a chain of its own. The number that run at once lies in this range.
_LEAST_CHAINS, _MOST_CHAINS = 32, 1024
# The draws are not trusted if rounding may change the log of the density by more than this.
_MOST_ROUNDING = 0.1
# Each coordinate of each draw takes this many bytes while it is computed.
_BYTES = 16
# The draws are not trusted if their spacing as floats exceeds this many standard deviations.
_COARSEST = 0.03


class _Tangents(NamedTuple):
    """Tangents to the log masses of the pivots' rows, with the bound that they give.

    Attributes:
        shifts: the shift of each row at which its tangent touches.
        tilt: the proposal's mean for each variable.
        bound: an upper bound on the log weight of any proposal.
        step: Newton's step for the shifts.
        gain: a measure of how much that step should lower the bound.
    """

    shifts: Array
    tilt: Array
    bound: Array
    step: Array
    gain: Array


def _minimax_tilt(ordered: OrderedBox) -> _Tangents:
    """Find the tangents with the lowest bound, by Newton's method from EP's solution.

    Rows that are not pivots can only lower the weights, so the bound leaves them out.
    """
    box, triangle = ordered.box, pivot_triangle(ordered.box.rows, ordered.pivots)
    own, unit = jnp.diag(triangle), jnp.eye(len(triangle), dtype=triangle.dtype)
    lower, upper, force = (
        x.at[ordered.pivots].get(mode="fill", fill_value=filler)
        for x, filler in ((box.lower, -far(own)), (box.upper, far(own)), (ordered.sites.force, 0))
    )
    lower, upper, scaled = lower / own, upper / own, triangle / own[:, None]
    products = product(scaled, scaled.T)

    def at(shifts: Array) -> _Tangents:
        slopes, variances = moments(lower - shifts, upper - shifts)
        tilt = product(slopes, scaled - unit)
        log_masses = log_mass(lower - shifts, upper - shifts)
        bound = jnp.sum(log_masses + slopes * (tilt - shifts) + tilt**2 / 2)
        miss = product(products - unit, slopes) - shifts
        step = jnp.linalg.solve(jnp.diag(variances) + products * (1 - variances)[None], miss)
        return _Tangents(shifts, tilt, bound, step, product(miss, (1 - variances) * step))

    def descend(state: tuple[int, _Tangents]) -> tuple[int, _Tangents]:
        done, now = state
        trial, halved = at(now.shifts + now.step), now._replace(step=now.step / 2)
        better = trial.bound < now.bound
        return done + 1, jax.tree.map(lambda x, y: jnp.where(better, x, y), trial, halved)

    start = 0, at(product(products - unit, own * force))
    return jax.lax.while_loop(
        lambda state: (state[0] < _MOST_STEPS) & (state[1].gain > _TOLERANCE), descend, start
    )[1]


def _round_size(draws: int) -> int:
    """Return how many proposals are made at once, for this number of draws."""
    return int(2 ** min(max(math.ceil(math.log2(draws)) + 1, 6), 12))


def _propose(key: PRNGKeyArray, box: Box, tilt: Array, size: int) -> tuple[Array, Array]:
    """Make `size` proposals. Return their log weights, and their variables as (r, size)."""
    shares = as_fraction(jax.random.bits(key, (len(tilt), size), jnp.uint32), tilt.dtype)
    shares, centre = shares[box.variable], jnp.tile(tilt[box.variable, None], size)
    ones = jnp.ones_like(shares[:-1])
    path, last = sweep(box, Guide(shares[:-1], centre[:-1], ones, 0 * ones))
    low, high = (jnp.vstack([x, y]) - centre for x, y in zip(path, last, strict=False))
    a, b = with_room(low, high)
    drawn = jnp.vstack([path.drawn, centre[-1] + quantile(a[-1], b[-1], shares[-1])])
    logs = product(box.closes.astype(a.dtype), log_mass(a, b) + centre * (centre / 2 - drawn))
    u = jax.ops.segment_sum(drawn, box.variable, len(tilt))
    return jnp.where(jnp.all(low < high, axis=0), logs, -jnp.inf), u


def _by_rejection(key: PRNGKeyArray, ordered: OrderedBox, draws: int) -> tuple[Array, Array]:
    """Draw the box's variables by rejection, until there are enough draws or it gives up.

    Return the draws and the number that were accepted. The remaining draws are NaN.
    """
    tangents, size, dtype = _minimax_tilt(ordered), _round_size(draws), ordered.mean.dtype

    def more(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        u, filled, rounds = state
        first, second = jax.random.split(jax.random.fold_in(key, rounds))
        logs, proposed = _propose(first, ordered.box, tangents.tilt, size)
        accepted = logs + jax.random.exponential(second, (size,), dtype) > tangents.bound
        counts = filled + jnp.cumsum(accepted, dtype=jnp.int32)
        u = u.at[jnp.where(accepted, counts - 1, draws)].set(proposed.T, mode="drop")
        return u, counts[-1], rounds + 1

    def going(state: tuple[Array, Array, Array]) -> Array:
        _, filled, rounds = state
        allowed = (filled + _GRACE).astype(dtype) * (_MOST_TRIES / size)
        return (filled < draws) & (rounds.astype(dtype) < allowed)

    start = jnp.full((draws, len(ordered.mean)), jnp.nan, dtype), jnp.int32(0), jnp.int32(0)
    u, filled, _ = jax.lax.while_loop(going, more, start)
    return u, filled


class Draws(NamedTuple):
    """Independent draws of a truncated normal.

    Attributes:
        draws: (..., draws, n). A draw that could not be made is NaN.
        converged: (...), whether the draws can be trusted.
    """

    draws: Array
    converged: Array


class _Progress(NamedTuple):
    """The state of each problem in a batch.

    Attributes:
        key: the key for HMC.
        u: the draws of the box's variables.
        filled: how many of those are done.
    """

    key: Array
    box: Box
    u: Array
    filled: Array
    converged: Array


class _Coordinates(NamedTuple):
    """The map from the box's variables back to the caller's, as an `OrderedBox` has it."""

    basis: Array
    root: Array


def _start(
    key: PRNGKeyArray, problem: TruncatedNormal, batch: tuple[int, ...], draws: int
) -> tuple[_Progress, _Coordinates, Array]:
    """Draw by rejection for the whole batch, and return its progress, coordinates and faults."""

    def one(given: tuple[StandardWalls, PRNGKeyArray]) -> tuple[_Progress, _Coordinates, Array]:
        ordered, (first, later) = ordered_box(given[0]), jax.random.split(given[1])
        u, filled = _by_rejection(first, ordered, draws)
        valid = ordered.fault == Fault.NONE.value
        converged = valid & (rounding_error(given[0], ordered) < _MOST_ROUNDING)
        u, filled = jnp.where(valid, u, jnp.nan), jnp.where(valid, filled, draws)
        progress = _Progress(later, ordered.box, u, filled, converged)
        return progress, _Coordinates(ordered.basis, ordered.root.root), ordered.fault

    walls = standard_walls(problem, batch)
    size, n = walls.cov.shape[:2]
    given = walls, jax.random.split(key, size)
    return in_chunks(jax.vmap(one), given, jnp.arange(size), max(_round_size(draws), n**2))


@compiled
def _next_polytope(progress: _Progress) -> tuple[Array, PRNGKeyArray, Array, Array]:
    """Return the first problem that lacks draws: its index, a key, and its patterns and offsets."""
    index = jnp.argmax(progress.filled < progress.u.shape[1])
    rows, lower, upper, _ = (x[index] for x in progress.box)
    offsets = jnp.concatenate([lower, -upper])
    offsets = jnp.where(offsets > -far(offsets), offsets, -jnp.inf)
    key = jax.random.fold_in(progress.key[index], progress.filled[index])
    return index, key, rows.shape[1] ** 0.5 * jnp.vstack([rows, -rows]), offsets


@compiled
def _with_chains(progress: _Progress, index: Array, chains: CheckedDraws) -> _Progress:
    """Add the draws of these HMC chains to one problem. If all of them failed, give it up."""
    new, filled = chains.draws[:, 0].astype(progress.u.dtype), progress.filled[index]
    places = filled + jnp.arange(len(new), dtype=filled.dtype)
    filled = jnp.where(jnp.isnan(new).all(), progress.u.shape[1], filled + len(new))
    converged = progress.converged[index] & chains.converged.all()
    return progress._replace(
        u=progress.u.at[index, places].set(new, mode="drop"),
        filled=progress.filled.at[index].set(filled),
        converged=progress.converged.at[index].set(converged),
    )


def _by_hmc(progress: _Progress) -> _Progress:
    """Run one batch of HMC chains for the first problem that lacks draws."""
    index, key, patterns, offsets = _next_polytope(progress)
    size = min(max(progress.u.shape[1], _LEAST_CHAINS), _MOST_CHAINS)
    polytope = Instance(patterns, offsets=offsets)
    chains = hmc(key, Model(Gaussian(), Margin(0)), polytope, draws=1, chains=size)
    assert isinstance(chains, CheckedDraws)
    return _with_chains(progress, index, chains)


@compiled
def _finish(
    key: PRNGKeyArray,
    problem: TruncatedNormal,
    batch: tuple[int, ...],
    progress: _Progress,
    back: _Coordinates,
) -> Draws:
    """Return the draws in the caller's coordinates. Unconstrained directions are drawn freely."""
    (lower, upper, mean, cov, _), u = flat(problem, batch), progress.u
    free = jax.random.normal(key, (*u.shape[:2], mean.shape[1]), u.dtype)
    v = product(u, back.basis) + (free - product(product(free, back.basis.mT), back.basis))
    z = mean[:, None] + product(v, back.root.mT)
    if problem.a is None:  # Rounding may have left a draw just outside.
        z = jnp.clip(z, lower[:, None], upper[:, None])
    # Far from 0, the numbers of this precision may lie further apart than the draws would.
    widths = jnp.sqrt(jnp.diagonal(cov, axis1=1, axis2=2))
    coarse = (widths > 0) & (jnp.finfo(z.dtype).eps * jnp.abs(mean) > _COARSEST * widths)
    converged = progress.converged & jnp.isfinite(z).all(axis=(1, 2)) & ~coarse.any(axis=1)
    return Draws(z.reshape(batch + z.shape[1:]), converged.reshape(batch))


def sample(
    key: PRNGKeyArray,
    lower: ArrayLike,
    upper: ArrayLike,
    mean: ArrayLike = 0,
    *,
    cov: ArrayLike,
    draws: int,
    a: ArrayLike | None = None,
) -> Draws:
    """Return exact draws of a normal z, given lower ≤ z ≤ upper, or lower ≤ a·z ≤ upper.

    `draws` is the number of draws for each problem. The other arguments are those of
    `log_probability`, but an empty rectangle counts as bad input here. The draws have no
    derivative.
    """
    problem, batch = checked(lower, upper, mean, cov, a)
    why = "Draws by rejection have no derivative. jaxsl.normal.log_probability has."
    problem, (first, second) = without_derivative(problem, why), jax.random.split(as_key(key))
    size = _BYTES * math.prod(batch) * count("draws", draws) * problem.cov.shape[-1]
    require_memory(size, f"A sample of {draws:,} draws", default_device())
    progress, back, faults = compiled(_start, hot=True)(first, centred(problem), batch, draws)
    refuse(faults, batch, Fault.EMPTY)
    progress = repeat(lambda now: jnp.any(now.filled < draws), _by_hmc, progress)
    return _finish(second, problem, batch, progress, back)
