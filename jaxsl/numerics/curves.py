"""A set of curves that were followed, and their pieces between folds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxsl.numerics.continuation import hermite
from jaxsl.numerics.newton import Vector

# A point this close to a chord of a known curve lies on it. The curve strays half as far from a
# chord.
_SAME_CURVE = 0.2
# Each segment of a curve is interpolated at this many points.
_SUBDIVISIONS = 4
# The interpolation is better than this in the parameter. A piece is tried so far
# beyond its ends, and from a guess so far inside them, which lies on its own side of a fold.
MARGIN = 1e-2
# A smaller change of the parameter between two points is rounding, and not a fold.
_FLAT = 1e-5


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
    """The curves, interpolated, and cut at their folds into pieces on which the parameter is
    monotone.

    Attributes:
        piece: the number of each point's piece, or −1.
        is_vertex: whether each point was solved for, and not interpolated.
        lowest: the least parameter on each piece, and likewise `highest`.
        from_origin: whether each piece belongs to the curve that starts where the parameter is 0.
    """

    points: Float[Array, "points n"]
    piece: Int[Array, " points"]
    is_vertex: Bool[Array, " points"]
    lowest: Float[Array, " points"]
    highest: Float[Array, " points"]
    from_origin: Bool[Array, " points"]


def cut_at_folds(curves: Curves) -> Pieces:
    """Return the pieces of the curves."""
    dense = hermite(curves.points, curves.tangents, np.linspace(0, 1, _SUBDIVISIONS + 1))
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
    """Return the point of a piece at which `gaps`, one for each point, pass 0, or NaN."""
    crosses = (pieces.piece[1:] == piece) & (gaps[:-1] * gaps[1:] <= 0)
    k = jnp.argmax(crosses)
    fraction = jnp.where(crosses[k], gaps[k] / (gaps[k] - gaps[k + 1] + 1e-300), jnp.nan)
    return pieces.points[k] + fraction * (pieces.points[k + 1] - pieces.points[k])
