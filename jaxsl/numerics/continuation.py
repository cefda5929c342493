"""Pseudo-arclength continuation of n − 1 equations in n unknowns, the last of them a parameter.

`follow` walks along one curve of solutions, through its folds. `Curves` holds several such walks,
and `cut_at_folds` cuts them into pieces that each have one solution for a value of the parameter.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxsl.backend.loops import iterate, select
from jaxsl.numerics.roots import EXACT, Linearizer, Vector, by_differences, newton
from jaxsl.status import Status, first_of

# Newton's method gets this many steps from the caller's guess, and this many from a point nearby.
_FIRST_STEPS, _NEWTON_STEPS = 30, 8
_MOST_STEPS = 400
# A step is refused if the corrector moves by this fraction of its length, or if the cosine between
# the old tangent and the new one is below this.
_MOST_DRIFT, _LEAST_COSINE = 0.3, 0.85
# The length of a step is adapted so that the corrector moves by about this fraction of it.
_AIMED_DRIFT = 0.12
# A point this close to a chord of a known curve lies on that curve, which itself strays at most
# half as far from its chords.
_SAME_CURVE = 0.2
# Each segment of a curve is interpolated in this many parts.
_SUBDIVISIONS = 4
# The error of the interpolated parameter is below this margin. So a piece is tried this far beyond
# its ends, from a guess this far inside them, which then lies on the piece's own side of a fold.
MARGIN = 1e-2
# A smaller change of the parameter between two points is rounding, and not a fold.
_FLAT = 1e-5


class Place(NamedTuple):
    """What the equations tell a walk at one point.

    Attributes:
        residual: the n − 1 values that are 0 on the curve.
        allowed: whether the walk may go on from here.
        event: a number whose change of sign can end the walk.
        shortest: the walk is stuck if it needs a step shorter than this.
    """

    residual: Array
    allowed: Array
    event: ArrayLike = 1.0
    shortest: ArrayLike = 1e-5


class Walk(NamedTuple):
    """The state of a walk along a curve.

    Attributes:
        point: the last good point.
        tangent: the unit tangent at that point.
        value: the value of the event at that point.
        step: the length of the next step.
        bracket: the step lengths on either side of an event, each with the event's value, or NaN.
        ending: a `Status`, which is `WALKING` until the walk ends.
        taken: the number of good points so far.
        points: the first good points, as many as there is room for.
        tangents: the unit tangents at those points.
    """

    point: Vector
    tangent: Vector
    value: Float[Array, ""]
    step: Float[Array, ""]
    bracket: Float[Array, "2 2"]
    ending: Int[Array, ""]
    taken: Int[Array, ""]
    points: Float[Array, "room n"]
    tangents: Float[Array, "room n"]


def _narrowed(bracket: Array, length: Array, value: Array) -> Array:
    """Return the bracket after one step of the Illinois method. The newest point is the second."""
    older, newer = bracket
    kept = jnp.where(value * newer[1] < 0, newer, older * jnp.array([1.0, 0.5]))
    return jnp.stack([kept, jnp.stack([length, value])])


def _closes_loop(walk: Walk, point: Vector) -> Array:
    """Return whether the step to `point` passes the walk's first point, in the same direction."""
    chord, back = point - walk.point, walk.points[0] - walk.point
    fraction = (chord @ back) / (chord @ chord)
    near = jnp.linalg.norm(back - fraction * chord) < _MOST_DRIFT / 2 * jnp.linalg.norm(chord)
    return near & (fraction > 0) & (fraction <= 1) & (chord @ walk.tangents[0] > 0)


def _hermite(points: Array, tangents: Array, fractions: np.ndarray) -> Float[Array, "segments k n"]:
    """Return Hermite's cubic between each point and the next, at these fractions of the way."""
    s, chords = fractions[None, :, None], jnp.diff(points, axis=0)[:, None]
    length = jnp.linalg.norm(chords, axis=-1, keepdims=True)
    leaving, arriving = (length * x[:, None] - chords for x in (tangents[:-1], tangents[1:]))
    bend = (1 - s) * leaving - s * arriving
    return points[:-1, None] + s * chords + s * (1 - s) * bend


def follow(
    equations: Callable[[Vector], Place],
    start: Vector,
    heading: Vector,
    target: ArrayLike = jnp.inf,
    *,
    room: int = 1,
    longest_step: ArrayLike = 2.0,
    longest_stride: ArrayLike = jnp.inf,
    tolerance: float = EXACT,
    event_tolerance: float | None = None,
    linearize: Linearizer = by_differences,
) -> Walk:
    """Follow a curve through its turning points, until its parameter is `target`.

    Args:
        equations: the function that gives the `Place` at a point.
        start: a guess. The first point lies in the plane through it that is normal to `heading`.
        heading: the direction in which to set out.
        target: the value of the parameter at which to stop.
        room: record this many points and then stop. With 1, no points are recorded but the first,
            and their number has no such limit.
        longest_step: the most that one step covers along the curve.
        longest_stride: the most that one step changes the parameter.
        tolerance: the tolerance of Newton's method at every point.
        event_tolerance: if it is given, the walk stops at the first change of sign of the event.
        linearize: the way to take Jacobians, which also give the tangents.
    """
    last = jnp.zeros_like(start).at[-1].set(1)
    side = jnp.where(target >= start[-1], 1.0, -1.0)

    def advance(walk: Walk) -> Walk:
        # Predict: go along the tangent by a whole step, as far as the target, or, while an event
        # is bracketed, to the zero of its secant.
        first, searching = walk.taken == 0, jnp.isfinite(walk.bracket[0, 0])
        (a, fa), (b, fb) = walk.bracket
        step = jnp.minimum(walk.step, longest_stride / jnp.abs(walk.tangent[-1]))
        remaining = target - walk.point[-1]
        reach = remaining / walk.tangent[-1]
        past = side * remaining <= 0
        landing = ~searching & (past | (~first & (reach >= 0) & (reach <= step)))
        length = jnp.where(searching, b - fb * (b - a) / (fb - fa), jnp.where(landing, reach, step))
        length = jnp.where(first, 0, length)
        guess = walk.point + length * walk.tangent
        normal = jnp.where(landing, last, walk.tangent)

        # Correct: solve the equations in the plane through the guess that has this normal.
        def in_plane(x: Vector) -> tuple[Vector, Place]:
            place = equations(x)
            return jnp.append(place.residual, jnp.sum(normal * (x - guess))), place

        steps = jnp.where(first, _FIRST_STEPS, _NEWTON_STEPS)
        root = newton(in_plane, guess, tolerance, steps, linearize)
        point, (_, allowed, value, shortest) = root.value, root.last.extra
        tangent = jnp.linalg.solve(root.last.jacobian, last)
        tangent *= jnp.where(tangent @ walk.tangent < 0, -1, 1) / jnp.linalg.norm(tangent)
        drift = jnp.linalg.norm(point - guess) / (jnp.abs(length) + 1e-2)
        smooth = (drift < _MOST_DRIFT) & (tangent @ walk.tangent > _LEAST_COSINE)
        good = root.converged & jnp.isfinite(value) & (first | searching | smooth)

        # Record a good point and adapt the step. After a bad one, stay and halve the step.
        index = walk.taken - (past & ~first).astype(jnp.int32)  # a landing replaces an overshoot
        longer = jnp.minimum(step * jnp.clip(_AIMED_DRIFT / drift, 0.7, 2), longest_step)
        ending = first_of(
            (searching, Status.EVENT),
            (landing, Status.ARRIVED),
            (~allowed, Status.LEFT),
            ((walk.taken > 3) & _closes_loop(walk, point), Status.CLOSED),
            otherwise=Status.WALKING,
        )
        recorded = walk.points.at[index].set(point), walk.tangents.at[index].set(tangent)
        step_after = jnp.where(first, step, longer)
        moved = Walk(point, tangent, value, step_after, walk.bracket, ending, index + 1, *recorded)
        shorter = jnp.minimum(step, jnp.abs(length)) / 2
        stuck = first | searching | past | (shorter < shortest)
        why = first_of((stuck, Status.STUCK), otherwise=Status.WALKING)
        after = select(good, moved, walk._replace(step=shorter, ending=why))
        if event_tolerance is None:
            return after

        # Where the event changes sign, stay and narrow its bracket until it is found.
        opened = jnp.array([[0.0, walk.value], [length, value]])
        closing = jnp.where(searching, _narrowed(walk.bracket, length, value), opened)
        found = (jnp.abs(value) < event_tolerance) | (jnp.abs(length - b) < event_tolerance)
        hunting = good & jnp.where(searching, ~found, ~first & (value * walk.value < 0))
        return select(hunting, walk._replace(bracket=closing), after)

    def finished(walk: Walk, _: Array) -> Array:
        return (walk.ending != int(Status.WALKING)) | ((room > 1) & (walk.taken >= room))

    blank, bracket = jnp.full((room, start.size), jnp.nan), jnp.full((2, 2), jnp.nan)
    step, walking = jnp.minimum(longest_step, 1.0), first_of(otherwise=Status.WALKING)
    walk = Walk(start, heading, jnp.ones(()), step, bracket, walking, jnp.int32(0), blank, blank)
    return iterate(advance, finished, walk, _MOST_STEPS).state


class Curves(NamedTuple):
    """Points along every curve, in order. A point is a vector of unknowns, and then a parameter.

    Attributes:
        curve: the number of each point's curve, or −1 after the last point.
        from_origin: whether curve 0 starts where the parameter is 0.
        complete: whether there was room for every curve.
    """

    points: Float[Array, "room n"]
    tangents: Float[Array, "room n"]
    curve: Int[Array, " room"]
    from_origin: Bool[Array, ""]
    complete: Bool[Array, ""]


def is_known(curves: Curves, point: Vector) -> Array:
    """Return whether a point lies on one of the curves."""
    places = curves.points - point[None]
    start, along = places[:-1], jnp.diff(places, axis=0)
    fraction = jnp.clip(-jnp.sum(start * along, 1) / (jnp.sum(along**2, 1) + 1e-30), 0, 1)
    squares = jnp.sum((start + fraction[:, None] * along) ** 2, axis=1)
    return jnp.any(joined(curves) & (squares < _SAME_CURVE**2))


def joined(curves: Curves) -> Bool[Array, " segments"]:
    """Return whether each point is followed by another of the same curve."""
    return (curves.curve[:-1] == curves.curve[1:]) & (curves.curve[1:] >= 0)


class Pieces(NamedTuple):
    """The curves, interpolated and cut at their folds, so that the parameter is monotone on each.

    Attributes:
        points: the interpolated points, in order.
        piece: the number of each point's piece, or −1.
        is_vertex: whether each point was solved for, and not interpolated.
        lowest: the least parameter on each piece.
        highest: the greatest parameter on each piece.
        from_origin: whether each piece belongs to the curve that starts where the parameter is 0.
    """

    points: Float[Array, "points n"]
    piece: Int[Array, " points"]
    is_vertex: Bool[Array, " points"]
    lowest: Float[Array, " points"]
    highest: Float[Array, " points"]
    from_origin: Bool[Array, " points"]


def cut_at_folds(curves: Curves) -> Pieces:
    """Interpolate the curves, and cut them wherever the parameter turns back."""
    dense = _hermite(curves.points, curves.tangents, np.linspace(0, 1, _SUBDIVISIONS + 1))
    points = dense.reshape(-1, dense.shape[-1])
    curve = jnp.repeat(jnp.where(joined(curves), curves.curve[1:], -1), _SUBDIVISIONS + 1)
    rise, place = jnp.diff(points[:, -1], prepend=points[:1, -1]), jnp.arange(len(points))
    first = jnp.append(True, curve[1:] != curve[:-1])
    rise = jnp.where(first, jnp.roll(rise, -1), rise)
    rising = (rise > 0)[jax.lax.cummax(jnp.where(first | (jnp.abs(rise) > _FLAT), place, 0))]
    piece = jnp.cumsum(first | jnp.append(True, rising[1:] != rising[:-1]), dtype=jnp.int32) - 1
    piece, size = jnp.where(curve >= 0, piece, -1), len(points)
    # A piece also reaches back to the last point of the one before, which is the fold.
    loads = jnp.stack([points[:, -1], jnp.where(first, points[:, -1], points[:, -1] - rise)])
    lowest = jax.ops.segment_min(loads.min(axis=0), piece, size)
    highest = jax.ops.segment_max(loads.max(axis=0), piece, size)
    own = jax.ops.segment_max(((curve == 0) & curves.from_origin).astype(jnp.int32), piece, size)
    return Pieces(points, piece, place % (_SUBDIVISIONS + 1) == 0, lowest, highest, own > 0)


def crossing(pieces: Pieces, piece: Array, gaps: Array) -> Vector:
    """Return the point of a piece at which `gaps` change sign, or NaN if they do not.

    `gaps` has a number for each of `pieces.points`, and is interpolated linearly.
    """
    crosses = (pieces.piece[1:] == piece) & (gaps[:-1] * gaps[1:] <= 0)
    k = jnp.argmax(crosses)
    fraction = jnp.where(crosses[k], gaps[k] / (gaps[k] - gaps[k + 1] + 1e-300), jnp.nan)
    return pieces.points[k] + fraction * (pieces.points[k + 1] - pieces.points[k])
