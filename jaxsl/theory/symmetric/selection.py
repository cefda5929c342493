"""Every saddle point at one load, which of them dominates, and which message passing reaches."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxsl.numerics.continuation import hermite
from jaxsl.numerics.newton import EXACT, Vector, newton
from jaxsl.status import Status, first_of
from jaxsl.theory.problem import LEAST_VARIANCE, Problem, State
from jaxsl.theory.sides.order import Overlaps
from jaxsl.theory.sides.weights import stretch
from jaxsl.theory.symmetric.curves import Curves, joined
from jaxsl.theory.symmetric.measure import teacher_alone

# There is room for this many saddle points at one load. One more place is the teacher's own.
MOST_BRANCHES = 12
# Free entropies this close are equal.
TIE = 1e-9
# Each segment of a curve is interpolated at this many points.
_SUBDIVISIONS = 4
# The interpolation is better than this in the coordinate of α. A piece is tried at loads so far
# beyond its ends, and from a guess so far inside them, which lies on its own side of a fold.
MARGIN = 1e-2
# A smaller change of that coordinate between two points is rounding, and not a fold.
_FLAT = 1e-5
# Newton's method may need this many steps beside a fold, where it converges slowly.
_NEWTON_STEPS = 40
# Two solutions are one if their coordinates are this close.
_SAME_POINT = 1e-5
# A rate of growth below this is rounding, and not an instability.
_NEUTRAL = 1e-6


class Pieces(NamedTuple):
    """The curves, interpolated, and cut at their folds into pieces on which α is monotone.

    Attributes:
        piece: the number of each point's piece, or −1.
        is_vertex: whether each point was solved for, and not interpolated.
        lowest: the least coordinate of α on each piece, and likewise `highest`.
        from_origin: whether each piece belongs to the curve that starts at α = 0.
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


def _guess(pieces: Pieces, piece: Array, load: Array) -> Vector:
    """Return the point of a piece at this coordinate of α, or the nearest that is clear of its
    ends."""
    lowest, highest = pieces.lowest[piece], pieces.highest[piece]
    inset = jnp.minimum(MARGIN, (highest - lowest) / 4)

    def crossing(gaps: Array) -> Vector:
        """Return the piece's point at which these numbers pass 0, or NaN."""
        crosses = (pieces.piece[1:] == piece) & (gaps[:-1] * gaps[1:] <= 0)
        k = jnp.argmax(crosses)
        fraction = jnp.where(crosses[k], gaps[k] / (gaps[k] - gaps[k + 1] + 1e-300), jnp.nan)
        return pieces.points[k] + fraction * (pieces.points[k + 1] - pieces.points[k])

    guess = crossing(pieces.points[:, -1] - jnp.clip(load, lowest + inset, highest - inset))
    # Beside a bifurcation from the line q = 0, the guess keeps as clear of that line.
    clear = crossing(pieces.points[:, 0] - MARGIN)
    beside = (guess[0] < MARGIN) & (jnp.abs(clear[-1] - load) < 10 * MARGIN)
    return jnp.where(beside, clear, guess)[:-1]


def without_last(jacobian: Array) -> Array:
    """Return the Jacobian of the other unknowns, when the last one follows them at once."""
    return jacobian[:-1, :-1] - jacobian[:-1, -1:] * jacobian[-1:, :-1] / jacobian[-1, -1]


def _is_stable(problem: Problem, jacobian: Array) -> Array:
    """Return whether no small deviation grows when the two sides are applied in turn, with damping.

    If every coefficient of the characteristic polynomial is positive, no eigenvalue is. They come
    from the recursion of Faddeev and LeVerrier.
    """
    jacobian = without_last(jacobian) if problem.prior.on_sphere else jacobian
    identity = jnp.eye(len(jacobian))
    matrix, product, stable = jacobian - _NEUTRAL * identity, identity, jnp.array(True)
    for k in range(1, len(jacobian) + 1):
        product = jnp.sum(matrix[:, :, None] * product[None], axis=1)
        coefficient = -jnp.trace(product) / k
        product, stable = product + coefficient * identity, stable & (coefficient > 0)
    return stable


class Saddles(NamedTuple):
    """The saddle points at one load. The last place holds the teacher alone. φ is NaN if one is
    empty.

    Attributes:
        overlaps: as w·w′/N.
        states: all that the two sides give there.
        stable: whether message passing can stay there.
        piece: the piece of the curves that each lies on.
        dominant: the place of the one that holds the measure, or −1.
        reached: the place of the one that message passing reaches from no information, or −1.
        complete: whether there was room for all of them.
    """

    coordinates: Float[Array, "places n"]
    free_entropy: Float[Array, " places"]
    overlaps: Overlaps
    stable: Bool[Array, " places"]
    piece: Int[Array, " places"]
    states: State
    dominant: Any = -1
    reached: Any = -1
    complete: Any = True


def _dominant(problem: Problem, found: Saddles) -> Array:
    """Return the place with the greatest φ over Q and m, and the least over q.

    Two stable points may differ mainly in q, by more than twice as much as in m, with an unstable
    one between them. If its φ is above both of theirs, then φ is to be a minimum along that way,
    and the higher of the two is no candidate. If an unstable point has nothing but q = Q beyond it,
    φ falls to −∞ there: the load is beyond the capacity.
    """
    phi, (q, variance, m) = found.free_entropy, found.overlaps
    traced = jnp.isfinite(phi).at[-1].set(False)
    stable, unstable = traced & found.stable, traced & ~found.stable
    places = jnp.stack([q / (q + variance), m / jnp.sqrt(q + variance), jnp.log(q + variance)], 1)
    distances = jnp.sum((places[:, None] - places[None]) ** 2, axis=-1)
    nearness, pairs = jax.lax.top_k(jnp.where(stable[None], -distances, -jnp.inf), 2)
    higher = jnp.where(phi[pairs[:, 0]] > phi[pairs[:, 1]], pairs[:, 0], pairs[:, 1])
    barrier = unstable & jnp.isfinite(nearness[:, 1]) & (phi > phi[higher] - TIE)
    barrier &= phi > phi[pairs].min(axis=1) + TIE
    first, second = (places[pairs[:, k]] - places for k in (0, 1))
    apart = jnp.abs(first - second)
    barrier &= (first[:, 0] * second[:, 0] < 0) & (2 * apart[:, 1] < apart[:, 0])
    candidates = found.stable & ~jnp.any(
        barrier[None] & (higher.astype(int)[None] == np.c_[: len(phi)]), 1
    )
    if problem.teacher is None and not problem.weights.free_norm:
        candidates &= ~unstable[jnp.argmax(jnp.where(traced, q, -1))]
    best = jnp.max(phi, where=candidates, initial=-jnp.inf)
    return jnp.where(candidates.any(), jnp.argmax(candidates & (phi >= best - TIE)), -1)


def saddles(problem: Problem, pieces: Pieces, alpha: Array, start: Vector | None = None) -> Saddles:
    """Return every saddle point at the load α, without derivatives.

    If `start` is given, Newton's method sets out from there too, and its end takes the first place.
    """
    load, zero = stretch(alpha), jnp.zeros(MOST_BRANCHES + 1)
    crossed = (pieces.lowest - MARGIN <= load) & (load <= pieces.highest + MARGIN)
    (numbers,) = jnp.nonzero(crossed, size=MOST_BRANCHES + 1, fill_value=-1)
    numbers, count = numbers.astype(jnp.int32), jnp.sum(crossed) + int(start is not None)
    numbers = numbers if start is None else jnp.roll(numbers, 1).at[0].set(-1)

    def equations(x: Vector) -> tuple[Vector, State]:
        state = problem.state(alpha, x)
        return state.residual, state

    def solve(k: Array, places: Any) -> Any:
        found = Saddles(*places)
        guess = _guess(pieces, numbers[k], load)
        guess = guess if start is None else jnp.where(k == 0, start, guess)
        x, last, converged = newton(equations, guess, EXACT, _NEWTON_STEPS, problem.linearizer())
        state, stable = last.extra, _is_stable(problem, last.jacobian)
        # Just past a bifurcation, the stable point is this close to the unstable one that it left.
        known = jnp.isfinite(found.free_entropy) & (found.stable | ~stable)
        known &= jnp.abs(found.coordinates - x[None]).max(axis=1) < _SAME_POINT
        good = converged & ~known.any() & problem.is_physical(x, EXACT / 10)
        good &= (state.free_fraction > LEAST_VARIANCE / 10) & ~problem.weights.condensing(x)
        phi, stable = jnp.where(good, state.free_entropy, jnp.nan), good & stable
        new = x, phi, state.weights.plain, stable, numbers[k], state
        return jax.tree.map(lambda all, one: all.at[k].set(one), places, new)

    coordinates = jnp.tile(pieces.points[0, :-1], (len(zero), 1))
    shapes = jax.eval_shape(jax.vmap(equations), coordinates)[1]
    blank = coordinates, zero + jnp.nan, Overlaps(zero, zero + 1, zero), zero > 0, numbers * 0 - 1
    places = *blank, jax.tree.map(jnp.zeros_like, shapes)
    found = Saddles(*jax.lax.fori_loop(0, jnp.minimum(count, MOST_BRANCHES), solve, places))
    alone, overlaps = teacher_alone(problem, alpha)
    found = found._replace(
        free_entropy=found.free_entropy.at[-1].set(jnp.where(alone > -jnp.inf, alone, jnp.nan)),
        overlaps=jax.tree.map(lambda all, one: all.at[-1].set(one), found.overlaps, overlaps),
        stable=found.stable.at[-1].set(alone > -jnp.inf),
        piece=found.piece.at[-1].set(len(pieces.piece)),
    )
    # Message passing stays on the curve from α = 0 while it can, and else takes the least overlap.
    own = found.stable & pieces.from_origin[found.piece].at[-1].set(False)
    ranks = jnp.where(own, -1, found.overlaps.overlap / found.overlaps.square)
    reached = jnp.where(found.stable.any(), jnp.argmin(jnp.where(found.stable, ranks, 2)), -1)
    first = jnp.where(found.stable[0], 0, -1)
    return found._replace(
        dominant=first if problem.one_branch else _dominant(problem, found),
        reached=reached,
        complete=count <= MOST_BRANCHES,
    )


def why_none(problem: Problem, curves: Curves, alpha: Array) -> tuple[Array, Vector]:
    """Return why there is no saddle point at this load, and the end of a curve that shows it."""
    links = joined(curves)
    is_end = (curves.curve >= 0) & ~(jnp.append(links, False) & jnp.append(False, links))
    is_end &= (
        (np.arange(len(is_end)) > 0) | ~curves.from_origin | (stretch(alpha) < curves.points[0, -1])
    )
    distances = jnp.abs(curves.points[:, -1] - stretch(alpha))
    end = jnp.argmin(jnp.where(is_end, distances, jnp.inf))
    return why_ended(problem, curves.points[end], curves.tangents[end, -1]), curves.points[end]


def why_ended(problem: Problem, x: Vector, rise: Any = 0.0) -> Array:
    """Return why a walk ended at these coordinates, where that of α had the slope `rise`."""
    overlaps = problem.weights.respond(problem.weights.conjugates(x)).overlaps
    # A walk may get stuck a little before the limits at which it would have stopped.
    frozen = overlaps.variance < 1e4 * LEAST_VARIANCE * overlaps.square
    frozen |= overlaps.square < 1e-100  # the weights have all but collapsed onto an atom at 0
    return first_of(
        (problem.weights.condensing(x, 1e-3), Status.CONDENSED),
        (frozen & ((jnp.abs(rise) > MARGIN) | (not problem.patterns.has_walls)), Status.UNRESOLVED),
        (frozen, Status.NO_ROOM),
        otherwise=Status.FAILED,
    )
