"""`sample`: exact draws of a truncated normal, by rejection or else by HMC."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from jaxsl.inference.patterns import product
from jaxsl.io.memory import require_memory
from jaxsl.models.factors import Margin
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.parameters import count
from jaxsl.models.priors import Gaussian
from jaxsl.normal.box import Box, ordered
from jaxsl.normal.errors import from_rounding
from jaxsl.normal.problem import Fault, Problem, centred, checked, flat, in_chunks, refuse
from jaxsl.normal.rejection import by_rejection, proposals
from jaxsl.normal.walls import Walls, walls_of
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.control import repeat
from jaxsl.numerics.hardware import default_device
from jaxsl.numerics.interval import far
from jaxsl.numerics.loop_derivatives import without_derivative
from jaxsl.sampling.keys import as_key
from jaxsl.sampling.mcmc.hmc import CheckedDraws, hmc

# Each of HMC's draws has a chain of its own, and so many run at once.
_LEAST_CHAINS, _MOST_CHAINS = 32, 1024
# The draws are not trusted if rounding may change the log of the density by more than this.
_MOST_ROUNDING = 0.1
# The bytes that each coordinate of each draw takes on its way.
_BYTES = 16
# Draws are not converged if their rounding is over this fraction of a standard deviation.
_COARSEST = 0.03


class Draws(NamedTuple):
    """Independent draws.

    Attributes:
        draws: (..., draws, n). Any that could not be drawn is NaN.
        converged: (...), whether they can be trusted.
    """

    draws: Array
    converged: Array


class _Progress(NamedTuple):
    """Of each problem of a batch. Its draws are of the box's variables, and `filled` are done."""

    key: Array
    box: Box
    u: Array
    filled: Array
    converged: Array


class _Coordinates(NamedTuple):
    basis: Array
    root: Array


def _start(
    key: PRNGKeyArray, problem: Problem, batch: tuple[int, ...], draws: int
) -> tuple[_Progress, _Coordinates, Array]:
    def one(given: tuple[Walls, PRNGKeyArray]) -> tuple[_Progress, _Coordinates, Array]:
        found, (first, later) = ordered(given[0]), jax.random.split(given[1])
        u, filled = by_rejection(first, found, draws)
        valid = found.fault == Fault.NONE.value
        converged = valid & (from_rounding(given[0], found) < _MOST_ROUNDING)
        u, filled = jnp.where(valid, u, jnp.nan), jnp.where(valid, filled, draws)
        progress = _Progress(later, found.box, u, filled, converged)
        return progress, _Coordinates(found.basis, found.root.root), found.fault

    walls = jax.vmap(walls_of)(flat(problem, batch))
    size, n = walls.cov.shape[:2]
    given = walls, jax.random.split(key, size)
    return in_chunks(jax.vmap(one), given, jnp.arange(size), max(proposals(draws), n**2))


@compiled
def _next_polytope(progress: _Progress) -> tuple[Array, PRNGKeyArray, Array, Array]:
    """The first problem that lacks draws: its index, a key, and its patterns and offsets."""
    index = jnp.argmax(progress.filled < progress.u.shape[1])
    rows, lower, upper, _ = (x[index] for x in progress.box)
    offsets = jnp.concatenate([lower, -upper])
    offsets = jnp.where(offsets > -far(offsets), offsets, -jnp.inf)
    key = jax.random.fold_in(progress.key[index], progress.filled[index])
    return index, key, rows.shape[1] ** 0.5 * jnp.vstack([rows, -rows]), offsets


@compiled
def _with_chains(progress: _Progress, index: Array, chains: CheckedDraws) -> _Progress:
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
    index, key, patterns, offsets = _next_polytope(progress)
    size = min(max(progress.u.shape[1], _LEAST_CHAINS), _MOST_CHAINS)
    polytope = Instance(patterns, offsets=offsets)
    chains = hmc(key, Model(Gaussian(), Margin(0)), polytope, draws=1, chains=size)
    assert isinstance(chains, CheckedDraws)
    return _with_chains(progress, index, chains)


@compiled
def _finish(
    key: PRNGKeyArray,
    problem: Problem,
    batch: tuple[int, ...],
    progress: _Progress,
    back: _Coordinates,
) -> Draws:
    """In the caller's coordinates. The directions that no wall sees are drawn freely."""
    whole, u = flat(problem, batch), progress.u
    free = jax.random.normal(key, (*u.shape[:2], whole.mean.shape[1]), u.dtype)

    v = product(u, back.basis) + (free - product(product(free, back.basis.mT), back.basis))
    z = whole.mean[:, None] + product(v, back.root.mT)
    if problem.a is None:  # rounding may have left a draw just outside
        z = jnp.clip(z, whole.lower[:, None], whole.upper[:, None])
    # Far from 0, the numbers of this precision may lie further apart than the draws would.
    widths = jnp.sqrt(jnp.diagonal(whole.cov, axis1=1, axis2=2))
    coarse = (widths > 0) & (jnp.finfo(z.dtype).eps * jnp.abs(whole.mean) > _COARSEST * widths)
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
    """Exact draws of a normal z, given lower ≤ z ≤ upper, or lower ≤ a·z ≤ upper.

    The arguments are those of `log_probability`. An empty rectangle counts as bad input here.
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
