"""Every saddle point at one load, which of them dominates, and which message passing reaches."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxsl.numerics.curves import MARGIN, Curves, Pieces, crossing, joined
from jaxsl.numerics.newton import EXACT, Vector, newton
from jaxsl.numerics.stability import is_stable, without_last
from jaxsl.status import Status, first_of
from jaxsl.theory.problem import LEAST_VARIANCE, Problem, State
from jaxsl.theory.sides.order import Overlaps
from jaxsl.theory.sides.weights import stretch
from jaxsl.theory.symmetric.measure import teacher_alone

# There is room for this many saddle points at one load. One more place is the teacher's own.
MOST_BRANCHES = 12
# Free entropies this close are equal.
TIE = 1e-9
# Newton's method may need this many steps beside a fold, where it converges slowly.
_NEWTON_STEPS = 40
# Two solutions are one if their coordinates are this close.
_SAME_POINT = 1e-5


def _guess(pieces: Pieces, piece: Array, load: Array) -> Vector:
    """Return the point of a piece at this coordinate of α, or the nearest that is clear of its
    ends."""
    lowest, highest = pieces.lowest[piece], pieces.highest[piece]
    inset = jnp.minimum(MARGIN, (highest - lowest) / 4)

    guess = crossing(
        pieces, piece, pieces.points[:, -1] - jnp.clip(load, lowest + inset, highest - inset)
    )
    # Beside a bifurcation from the line q = 0, the guess keeps as clear of that line.
    clear = crossing(pieces, piece, pieces.points[:, 0] - MARGIN)
    beside = (guess[0] < MARGIN) & (jnp.abs(clear[-1] - load) < 10 * MARGIN)
    return jnp.where(beside, clear, guess)[:-1]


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
    phi, places = found.free_entropy, found.overlaps.summary()
    traced = jnp.isfinite(phi).at[-1].set(False)
    stable, unstable = traced & found.stable, traced & ~found.stable
    distances = jnp.sum((places[:, None] - places[None]) ** 2, axis=-1)
    nearness, pairs = jax.lax.top_k(jnp.where(stable[None], -distances, -jnp.inf), 2)
    higher = jnp.where(phi[pairs[:, 0]] > phi[pairs[:, 1]], pairs[:, 0], pairs[:, 1])
    barrier = unstable & jnp.isfinite(nearness[:, 1]) & (phi > phi[higher] - TIE)
    barrier &= phi > phi[pairs].min(axis=1) + TIE
    first, second = (places[pairs[:, k]] - places for k in (0, 1))
    apart = jnp.abs(first - second)
    barrier &= (first[:, 0] * second[:, 0] < 0) & (2 * apart[:, 1] < apart[:, 0])
    beaten = jnp.any(barrier[None] & (higher.astype(int)[None] == np.c_[: len(phi)]), axis=1)
    candidates = found.stable & ~beaten
    if problem.teacher is None and not problem.weights.free_norm:
        candidates &= ~unstable[jnp.argmax(jnp.where(traced, places[:, 0], -1))]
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
        # The sphere's multiplier is a constraint, and follows at once.
        jacobian = without_last(last.jacobian) if problem.prior.on_sphere else last.jacobian
        state, stable = last.extra, is_stable(jacobian)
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
    held = alone > -jnp.inf
    last = jnp.where(held, alone, jnp.nan), overlaps, held, len(pieces.piece)
    phi, overlaps, stable, piece = jax.tree.map(lambda x, y: x.at[-1].set(y), found[1:5], last)
    found = Saddles(found.coordinates, phi, overlaps, stable, piece, found.states)
    # Message passing stays on the curve from α = 0 while it can, and else takes the least overlap.
    own = found.stable & pieces.from_origin[found.piece].at[-1].set(False)
    ranks = jnp.where(own, -1, found.overlaps.overlap / found.overlaps.square)
    reached = jnp.where(found.stable.any(), jnp.argmin(jnp.where(found.stable, ranks, 2)), -1)
    first = jnp.where(found.stable[0], 0, -1)
    dominant = first if problem.one_branch else _dominant(problem, found)
    return found._replace(dominant=dominant, reached=reached, complete=count <= MOST_BRANCHES)


def why_none(problem: Problem, curves: Curves, alpha: Array) -> tuple[Array, Vector]:
    """Return why there is no saddle point at this load, and the end of a curve that shows it."""
    links = joined(curves)
    is_end = (curves.curve >= 0) & ~(jnp.append(links, False) & jnp.append(False, links))
    is_end = is_end.at[0].min(~curves.from_origin | (stretch(alpha) < curves.points[0, -1]))
    distances = jnp.abs(curves.points[:, -1] - stretch(alpha))
    end = jnp.argmin(jnp.where(is_end, distances, jnp.inf))
    return why_ended(problem, curves.points[end], curves.tangents[end, -1]), curves.points[end]


def why_ended(problem: Problem, x: Vector, rise: Any = 0.0) -> Array:
    """Return why a walk ended at these coordinates, where that of α had the slope `rise`."""
    overlaps = problem.weights.respond(problem.weights.conjugates(x)).overlaps
    # A walk may get stuck a little before the limits at which it would have stopped.
    frozen = overlaps.variance < 1e4 * LEAST_VARIANCE * overlaps.square
    frozen |= problem.has_collapsed(overlaps)
    return first_of(
        (problem.weights.condensing(x, 1e-3), Status.CONDENSED),
        (frozen & ((jnp.abs(rise) > MARGIN) | (not problem.patterns.has_walls)), Status.UNRESOLVED),
        (frozen, Status.NO_ROOM),
        otherwise=Status.FAILED,
    )
