"""What a kernel is: a module with `init` and `step`, for a whole batch of chains.

`init(target, positions)` gives a named tuple whose arrays have a row a chain, among them `position`
and `valid`. `step(target, keys, chains, tuning)` gives the next one, and an `Info`.

The leapfrog integrator, for any exact flow between its kicks.

One sweep over the weights of one chain, under any energy of the stabilities.
"""

import abc
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxsl.backend.loops import counted
from jaxsl.catalog import KERNELS
from jaxsl.models.model import is_mirrored
from jaxsl.patterns.linear_map import Patterns, product
from jaxsl.stage import Target

State = TypeVar("State", bound=Any)
# The time of a trajectory, in which a free chain covers as many deviations, and how much it varies.
# All chains take the same, because a batch waits for its slowest.
# Fitted: `python -m benchmarks.constants whitened-moves`.
DURATION, _JITTER = 2.0, 0.35
MOST_STEPS = 300  # of a trajectory
_GOLDEN_ANGLE = 2.39996


class Chains(NamedTuple):
    """The least state of a batch. Chains that are not `valid` are still looking for a solution."""

    position: Float[Array, "chains n"]
    valid: Bool[Array, " chains"]


class Tuning(NamedTuple):
    """What the loop has chosen for one move. Lengths are in deviations of the target.

    Attributes:
        move: the number of moves before it.
        adapting: the step size is still being tuned.
    """

    step_size: Float[Array, ""]
    duration: Float[Array, ""]
    move: Int[Array, ""]
    adapting: Bool[Array, ""]


class Info(NamedTuple):
    """How a move went. The step size is tuned until a share `aim` of the chains has `passed`.

    Attributes:
        log_weight: what moving walls did to each chain, if the kernel lets them move.
        diffusive: a move covers one step, and not a whole `duration`. SMC then repeats it.
    """

    accepted: Bool[Array, " chains"]
    passed: Bool[Array, " chains"]
    aim: Float[Array, ""] | float
    log_weight: Float[Array, " chains"] | None = None
    diffusive: bool = True


class ChainTarget(Target):
    """A measure, in the coordinates that the chains move in. Every array has a row a chain."""

    @abc.abstractmethod
    def start(self, keys: PRNGKeyArray, weights: Array | None) -> Float[Array, "chains n"]:
        """A position for each key, from the weights of an earlier sampler where those will do."""

    @abc.abstractmethod
    def allows(self, positions: Array) -> Bool[Array, " chains"]:
        """Which meet every hard constraint."""

    def weights(self, positions: Array) -> Float[Array, "chains n"]:
        """Those that the positions stand for."""
        return positions

    def positions(self, weights: Array) -> Float[Array, "chains n"]:
        """And back."""
        return weights

    def for_diagnostics(self, draws: Array) -> Float[Array, "chains draws n"]:
        """The draws as R-hat is to see them. Mirror states would hide how they differ otherwise."""
        if not is_mirrored(self.model, self.patterns.offsets):
            return draws
        sides = jnp.sum(draws * jnp.nan_to_num(draws[:1, :1]), axis=2, keepdims=True)
        return jnp.where(sides < 0, -draws, draws)


class Kernel(Protocol):
    """A module in `KERNELS`."""

    def init(self, target: ChainTarget, positions: Array) -> Any: ...

    def step(
        self, target: ChainTarget, keys: PRNGKeyArray, chains: State, tuning: Tuning
    ) -> tuple[State, Info]: ...


def kernel_named(name: str) -> Kernel:
    return importlib.import_module(KERNELS[name])


def folded(keys: PRNGKeyArray, label: Array | int) -> PRNGKeyArray:
    """Another key for each chain."""
    return jax.vmap(lambda key: jax.random.fold_in(key, label))(keys)


def normals(keys: PRNGKeyArray, n: int) -> Float[Array, "chains n"]:
    """Standard normal noise from each chain's key."""
    return jax.vmap(lambda key: jax.random.normal(key, (n,), jnp.float32))(keys)


def metropolis(keys: PRNGKeyArray, rise: Float[Array, " chains"]) -> Bool[Array, " chains"]:
    """Whether each chain passes the test, for this rise of its energy. NaN does not."""
    exponential = jax.vmap(lambda key: jax.random.exponential(key, (), jnp.float32))
    return rise < exponential(folded(keys, 2**31))


def moved(
    target: ChainTarget, chains: State, proposals: Array, passed: Array
) -> tuple[State, Bool[Array, " chains"]]:
    """The chains at those proposals that have passed and are allowed, and which those are.

    A chain that is not valid takes its proposal, wherever that leads.
    """
    allowed = target.allows(proposals)
    accepted = chains.valid & passed & allowed
    taken = accepted | (~chains.valid & jnp.isfinite(proposals).all(axis=1))
    position = jnp.where(taken[:, None], proposals, chains.position)
    return chains._replace(position=position, valid=chains.valid | allowed), accepted


def first_step_size(n: int) -> Float[Array, ""]:
    """For N weights. That of HMC falls as N^(−1/4)."""
    return jnp.float32(DURATION / (4 + 2 * n**0.25))


def jittered(step_size: Array, duration: ArrayLike, index: Array, adapting: Array) -> Tuning:
    """Stretched by a factor that never repeats, against resonance."""
    stretch = 1 + _JITTER * jnp.cos(_GOLDEN_ANGLE * index.astype(jnp.float32))
    return Tuning(stretch * step_size, stretch * duration, index, adapting)


def adapted(step_size: Array, info: Info, valid: Array) -> Float[Array, ""]:
    """One chain's worth of the aim keeps the step size as it is while none is valid."""
    passed, tried = (jnp.sum(x, dtype=jnp.float32) for x in (valid & info.passed, valid))
    surplus = (passed + info.aim) / (tried + 1) - info.aim
    return jnp.minimum(step_size * jnp.exp(1.5 * surplus), DURATION / 2)


# A named tuple with a `position` and a `velocity` for each chain.
Motion = TypeVar("Motion", bound=Any)
# After a kick to this mean square speed a move is lost, and its bounces would hold up the batch.
_LOST = 100.0
# An accelerator compiles a loop for each of these numbers of steps. Most moves take from 2 to 9.
_LENGTHS = 2, 3, 4, 6, 9, 14, 24, 48, 120, MOST_STEPS


class Endpoint(NamedTuple):
    """The end of each chain's trajectory.

    Attributes:
        kinetic: the kinetic energy that it has gained.
        work: the part of that which came from the flow: from jumps, or from moving walls.
    """

    position: Float[Array, "chains n"]
    kinetic: Float[Array, " chains"]
    work: Float[Array, " chains"]
    arrived: Bool[Array, " chains"]
    gradient: Float[Array, "chains n"]


def steps_of(tuning: Tuning) -> tuple[Int[Array, ""], Float[Array, ""]]:
    """The number of steps, and their size. Very small steps shorten the trajectory."""
    steps = jnp.clip(jnp.ceil(tuning.duration / tuning.step_size - 1e-3), 2, MOST_STEPS)
    return steps.astype(jnp.int32), jnp.minimum(tuning.duration / steps, tuning.step_size)


def _gain(before: Array, after: Array) -> Float[Array, " chains"]:
    return jnp.sum(after**2 - before**2, axis=1) / 2


def leapfrog(
    flow: Callable[[Motion, Array], tuple[Motion, Array]],
    gradient: Callable[[Array], Array],
    start: Motion,
    first_gradient: Array,
    steps: Array | int,
    step_size: Float[Array, ""],
    bounces: bool = False,
) -> Endpoint:
    """Alternate kicks from the gradient with the flow, for this many steps.

    `flow` moves each chain for its own time, and says which got that far. If it `bounces` off
    walls, it waits for the host in every step anyway, and one plain loop serves on every device.
    """

    def one(
        active: Array | bool, carry: tuple[Motion, Array, Array, Array]
    ) -> tuple[Motion, Array, Array, Array]:
        motion, slope, work, going = carry
        size = jnp.where(active, step_size, 0)
        kicked = motion.velocity - size / 2 * slope
        going &= (jnp.mean(kicked**2, axis=1) < _LOST) | jnp.logical_not(active)
        motion, arrived = flow(motion._replace(velocity=kicked), jnp.where(going, size, 0))
        work, slope = work + _gain(kicked, motion.velocity), gradient(motion.position)
        motion = motion._replace(velocity=motion.velocity - size / 2 * slope)
        return motion, slope, work, going & arrived

    zeros = jnp.zeros(len(start.position), jnp.float32)
    carry = start, first_gradient, zeros, zeros == 0
    if bounces or isinstance(steps, int):
        end, slope, work, arrived = jax.lax.fori_loop(0, steps, lambda _, x: one(True, x), carry)
    else:
        end, slope, work, arrived = counted(one, steps, carry, _LENGTHS)
    return Endpoint(end.position, _gain(start.velocity, end.velocity), work, arrived, slope)


# w·columns, its energy, and the weights that may still be set to 0.
_Sums = tuple[Array, Array, Array]


def signed_columns(patterns: Patterns) -> Float[Array, "n m"]:
    """Of the patterns times their labels. Not divided by √N, sums of whole numbers stay exact."""
    return (jnp.sign(patterns.signs)[:, None] * patterns.matrix).T


def sweep(
    energy: Callable[[Array], Array],
    columns: Float[Array, "n m"],
    old: Float[Array, " n"],
    new: Float[Array, " n"],
    thresholds: Float[Array, " n"],
    off_zero: ArrayLike = False,
    backwards: bool = False,
) -> Float[Array, " n"]:
    """Give each weight in turn its new value, if the energy rises by less than its threshold.

    `energy` takes w·columns. With `off_zero`, the last weight that is not 0 stays so.
    """

    def update(state: _Sums, site: tuple[Array, ...]) -> tuple[_Sums, Array]:
        (sums, now, spare), (column, change, switch, threshold) = state, site
        then = energy(sums + change * column)
        taken = (then - now < threshold) & (spare + switch >= 0)
        sums += jnp.where(taken, change, 0) * column
        return (sums, jnp.where(taken, then, now), spare + jnp.where(taken, switch, 0)), taken

    sums, (was_on, is_on) = product(old, columns), jnp.int32(jnp.stack([old, new]) != 0)
    first = sums, energy(sums), jnp.sum(was_on, dtype=jnp.int32) - jnp.int32(off_zero)
    sites = columns, new - old, is_on - was_on, thresholds
    return jnp.where(jax.lax.scan(update, first, sites, reverse=backwards)[1], new, old)
