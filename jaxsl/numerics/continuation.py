"""Pseudo-arclength continuation of n − 1 equations in n unknowns, the last of them a parameter."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxsl.numerics.fixed_point import iterate
from jaxsl.numerics.newton import Vector, newton
from jaxsl.status import Status, first_of

# Newton's last step at a point that is reported, and at one that is only passed through.
EXACT, ROUGH = 1e-7, 1e-2
_NEWTON_STEPS = 10
_SHORTEST_STEP = 1e-6
# A step is refused if the corrector moves this share of its length, or the tangent turns this far.
_MOST_DRIFT, _LEAST_COSINE = 0.4, 0.8


class Walk(NamedTuple):
    """The state of a walk along a curve. `point` is the last good one."""

    point: Vector
    tangent: Vector  # of unit length
    values: Array  # of the event function
    step: Float[Array, ""]
    bracket: Float[Array, "2 2"]  # the step lengths on either side of an event, with their values
    turns: Int[Array, ""]  # turning points passed
    ending: Int[Array, ""]  # a `Status`
    taken: Int[Array, ""]  # good points so far
    points: Float[Array, "room n"]  # the first of them, with their tangents
    tangents: Float[Array, "room n"]


def _choose(condition: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def _narrowed(bracket: Array, length: Array, value: Array) -> Array:
    """One step of the Illinois method. The newest point is the second."""
    older, newer = bracket
    kept = jnp.where(value * newer[1] < 0, newer, older * jnp.array([1.0, 0.5]))
    return jnp.stack([kept, jnp.stack([length, value])])


def follow(
    residual: Callable[[Vector], Array],
    start: Vector,
    target: ArrayLike,
    *,
    allowed: Callable[[Vector], Array],
    event: Callable[[Vector], Array] | None = None,
    extras: int = 0,
    event_tolerance: float = 1e-10,
    heading: Vector | None = None,
    longest_step: ArrayLike = 2.0,
    longest_stride: ArrayLike = jnp.inf,
    tolerance: float = EXACT,
    room: int = 0,
    max_steps: int = 300,
) -> Walk:
    """Follow the curve from near `start` until its parameter is `target`, through turning points.

    Args:
        allowed: where the curve may go.
        event: a function of a point. The walk stops at its first change of sign.
        extras: how many more numbers the event function returns after its value.
        heading: the way to set out; by default, towards the target.
        longest_step, longest_stride: the most that one step covers along the curve, and in the
            parameter.
        tolerance: Newton's, at every point that is recorded, tested or returned.
        room: record this many points and then stop; 0 to record none.
    """
    last = jnp.zeros_like(start).at[-1].set(1)
    side = jnp.where(target >= start[-1], 1.0, -1.0)

    def advance(walk: Walk) -> Walk:
        first, searching = walk.taken == 0, jnp.isfinite(walk.bracket[0, 0])
        (a, fa), (b, fb) = walk.bracket
        step = jnp.minimum(walk.step, longest_stride / jnp.abs(walk.tangent[-1]))
        remaining = target - walk.point[-1]
        reach = remaining / walk.tangent[-1]
        past = side * remaining <= 0
        landing = ~searching & (past | (~first & (reach >= 0) & (reach <= step)))
        length = jnp.select(
            [first, searching, landing], [0.0, b - fb * (b - a) / (fb - fa), reach], step
        )
        guess = walk.point + length * walk.tangent
        normal = jnp.where(landing | (first & (heading is None)), last, walk.tangent)
        root = newton(
            lambda x: jnp.append(residual(x), normal @ (x - guess)),
            guess,
            jnp.where(landing | first | bool(room or event), tolerance, ROUGH),
            _NEWTON_STEPS,
        )
        point = root.value
        tangent = jnp.linalg.solve(root.last.jacobian, last)
        tangent *= jnp.where(tangent @ walk.tangent < 0, -1, 1) / jnp.linalg.norm(tangent)
        values = jnp.ones(1) if event is None else jnp.atleast_1d(event(point))
        value, previous = values[0], walk.values[0]
        drift = jnp.linalg.norm(point - guess) / (jnp.abs(length) + 1e-2)
        smooth = (drift < _MOST_DRIFT) & (tangent @ walk.tangent > _LEAST_COSINE)
        good = root.converged & jnp.isfinite(value) & (first | searching | smooth)
        crossed = good & ~first & ~searching & (value * previous < 0)

        index = walk.taken - (past & ~first).astype(jnp.int32)  # a landing replaces an overshoot
        moved = walk._replace(
            point=point,
            tangent=tangent,
            values=values,
            step=jnp.where(
                first, step, jnp.minimum(step * jnp.clip(0.15 / drift, 0.7, 2), longest_step)
            ),
            turns=walk.turns + (~first & (tangent[-1] * walk.tangent[-1] < 0)).astype(jnp.int32),
            ending=first_of(
                (searching, Status.EVENT),
                (landing, Status.ARRIVED),
                (~allowed(point), Status.LEFT),
                otherwise=Status.WALKING,
            ),
            taken=index + 1,
        )
        if room:
            moved = moved._replace(
                points=walk.points.at[index].set(point),
                tangents=walk.tangents.at[index].set(tangent),
            )
        shorter = jnp.minimum(step, jnp.abs(length)) / 2
        stuck = first | searching | past | (shorter < _SHORTEST_STEP)
        undefined = root.converged & ~jnp.isfinite(value)
        why = first_of(
            (~stuck, Status.WALKING), (undefined, Status.UNDEFINED), otherwise=Status.STUCK
        )
        refused = walk._replace(step=shorter, ending=why)
        opened = jnp.array([[0.0, previous], [length, value]])
        closing = jnp.where(searching, _narrowed(walk.bracket, length, value), opened)
        found = (jnp.abs(value) < event_tolerance) | (jnp.abs(length - b) < event_tolerance)
        hunting = crossed | (good & searching & ~found)
        return _choose(hunting, walk._replace(bracket=closing), _choose(good, moved, refused))

    def finished(walk: Walk, _: Array) -> Array:
        return (walk.ending != int(Status.WALKING)) | (walk.taken >= (room or max_steps))

    zero, blank = jnp.int32(0), jnp.full((room, start.size), jnp.nan)
    walk = Walk(
        point=start,
        tangent=side * last if heading is None else heading,
        values=jnp.ones(1 + extras),
        step=jnp.minimum(longest_step, 1.0),
        bracket=jnp.full((2, 2), jnp.nan),
        turns=zero,
        ending=first_of(otherwise=Status.WALKING),
        taken=zero,
        points=blank,
        tangents=blank,
    )
    return iterate(advance, finished, walk, max_steps).state
