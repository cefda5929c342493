"""The leapfrog integrator, for any exact flow between its kicks."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxsl.numerics.loops import counted
from jaxsl.sampling.mcmc.kernel import MOST_STEPS, Tuning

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
