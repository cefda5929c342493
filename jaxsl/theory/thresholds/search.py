"""The search along α for the first zero of a function of the saddle point, or for the first jump.

At each load that is tried, the saddle point is chosen among all branches as `solve` chooses it. The
loads are those of the traced curves, until the function changes sign or the choice moves to another
piece of the curves. The first is then narrowed down by secants, and the second by bisection.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.numerics.curves import MARGIN, Curves, cut_at_folds
from jaxsl.numerics.fixed_point import iterate
from jaxsl.numerics.newton import Vector
from jaxsl.status import Status, first_of
from jaxsl.theory.problem import Problem, State
from jaxsl.theory.sides.weights import stretch, unstretch
from jaxsl.theory.symmetric.curves import GREATEST_ALPHA
from jaxsl.theory.symmetric.saddle import is_suspect, quadrature_fails
from jaxsl.theory.symmetric.selection import MOST_BRANCHES, saddles, why_none

# From the load and the state to the function whose zero is sought, and a number to keep with it.
Excess = Callable[[Array, State], tuple[Array, Array]]
# A change of branch is bracketed to this in the coordinate of α, and the end of all branches to
# this.
_SWITCH_WIDTH, _END_WIDTH = 1e-5, 1e-3
# A bracket is never made narrower than this.
_LEAST_WIDTH = 1e-10
# At a fold the function may reach 0 as a square root, so the narrowest bracket leaves this much.
_ZERO_AT_A_FOLD = 1e-4
# A change of branch is a jump if q/Q, m/√Q or log Q moves by this much across its bracket.
_LEAST_JUMP = 1e-2
# Below this q/Q, a point may be too close to a bifurcation for the function to have a clear sign.
# It counts as rising from there if its slope is above the second number.
_NEAR_SYMMETRY, _LEAST_RISE = 1e-3, 1e-2
# Below this 1 − q/Q, rounding alone tells two rules of quadrature apart.
_DEEPEST_CHECK = 1e-5


class Probe(NamedTuple):
    """The chosen saddle point at one load. Its piece is −1 if there is none."""

    load: Array
    piece: Array
    coordinates: Vector
    state: State
    summary: Vector  # q/Q, m/√Q and log Q
    value: Array
    extra: Array
    alone: Array  # whether it is the teacher alone
    outweighed: Array


class Rules(NamedTuple):
    """How a kind of threshold is searched for.

    Attributes:
        dominant: whether the dominant branch is followed, or the one that message passing reaches.
        stops_at_jump: whether any jump ends the search, or only one that changes the sign.
        least_variance: a saddle point with a smaller 1 − q/Q counts as none.
    """

    dominant: bool
    stops_at_jump: bool
    least_variance: float


class _Bracket(NamedTuple):
    low: Probe  # the last load before the threshold
    high: Probe  # the first load that is known to be past it, or ∞
    values: Array  # of those two, as Illinois's method has scaled them
    raised: Array  # whether the latest probe replaced `low`
    status: Array


def search(
    problem: Problem, curves: Curves, excess: Excess, rules: Rules, near: Array
) -> tuple[Probe, Probe, Array]:
    """Return the probes on both sides of the threshold, of which the first is on it, and a status.

    If the load `near` is finite, only that is tried, to confirm a root that is known to 1e-6.
    """
    pieces, confirming = cut_at_folds(curves), jnp.isfinite(near)
    vertices = jnp.where(pieces.is_vertex & (pieces.piece >= 0), pieces.points[:, -1], jnp.inf)

    @jax.jit  # which is then traced once
    def probe(load: Array) -> Probe:
        found = saddles(problem, pieces, unstretch(load))
        place = found.dominant if rules.dominant else found.reached
        x, state, plain = jax.tree.map(lambda y: y[place], (found[0], found.states, found.overlaps))
        alone, outweighed = place == MOST_BRANCHES, found.dominant != place
        # As weights collapse onto 0, their entropy only tends to 0, and must not pass for it.
        resolved = (state.free_fraction > rules.least_variance) & ~problem.has_collapsed(plain)
        exists = alone | ((place >= 0) & resolved)
        ways = excess, lambda *_: (jnp.ones(()), jnp.zeros(()))
        value, extra = jax.lax.cond(exists & ~alone, *ways, unstretch(load), state)
        piece = jnp.where(exists, found.piece[place], -1)
        return Probe(load, piece, x, state, plain.summary(), value, extra, alone, outweighed)

    def next_load(bracket: _Bracket) -> Array:
        (low, high, (below, above)), on_piece = bracket[:3], pieces.piece == bracket.low.piece
        least = low.load + jnp.where(low.summary[0] < _NEAR_SYMMETRY, MARGIN, _SWITCH_WIDTH)
        ahead = (vertices > least) & (on_piece | (low.piece < 0))
        past_the_end = jnp.maximum(pieces.highest[low.piece], low.load) + 2 * MARGIN
        vertex = jnp.min(vertices, where=ahead, initial=jnp.inf)
        vertex = jnp.where(jnp.isfinite(vertex) | (low.piece < 0), vertex, past_the_end)
        secant = (high.piece == low.piece) & jnp.isfinite(above)
        inner = low.load + (high.load - low.load) * jnp.where(secant, below / (below - above), 0.5)
        return jnp.where(confirming, near, jnp.where(jnp.isfinite(high.load), inner, vertex))

    def step(old: _Bracket) -> _Bracket:
        new = probe(next_load(old))
        # Where q leaves 0 continuously, the function may only touch 0, and rise on the new branch.
        rises = old.high.value > _LEAST_RISE * (old.high.load - new.load)
        rises &= (old.high.piece != old.low.piece) & (old.high.piece >= 0)
        touches = rises & (new.summary[0] < _NEAR_SYMMETRY) & (new.value > -_ZERO_AT_A_FOLD)
        new = new._replace(value=jnp.where(touches, 1, new.value))
        own = (new.piece == old.low.piece) | (old.low.piece < 0)
        met = own & (jnp.abs(new.value) < jnp.where(confirming, 1e-6, _LEAST_WIDTH))
        raised = met | (old.low.piece < 0) | (own & (new.value * old.low.value > 0))
        low, high = _choose(raised, (new, old.high), (old.low, new))
        scale = 1 - new.value / jnp.where(raised, old.low.value, old.high.value)
        scale = jnp.where(raised != old.raised, 1, jnp.where(scale > 0, scale, 0.5))
        scale = jnp.where(jnp.isfinite(old.high.load) & (old.high.piece == low.piece), scale, 1)
        values = jnp.where(jnp.stack([raised, ~raised]), new.value, scale * old.values)

        width, same = high.load - low.load, high.piece == low.piece
        failing = (high.piece < 0) | jnp.isnan(high.value)
        allowed = jnp.clip(1e-3 * low.value**2, _LEAST_WIDTH, _SWITCH_WIDTH)
        tight = width < jnp.where(failing, _END_WIDTH, jnp.where(same, _LEAST_WIDTH, allowed))
        jumps = ~same & (jnp.abs(high.summary - low.summary).max() > _LEAST_JUMP)
        crosses = ~high.alone & (high.value * low.value <= 0)
        status = first_of(
            (met, Status.CONVERGED),
            (jnp.isnan(low.value) | (tight & jnp.isnan(high.value)), Status.QUADRATURE),
            (confirming | jnp.isinf(low.load) | (tight & failing), Status.LEFT),
            (low.alone | (low.load > stretch(GREATEST_ALPHA)), Status.NEVER),
            (~tight, Status.WALKING),
            ((jnp.abs(low.value) < _ZERO_AT_A_FOLD) | (crosses & ~jumps), Status.CONVERGED),
            (jumps & (crosses | rules.stops_at_jump), Status.JUMPS),
            otherwise=Status.WALKING,
        )
        onwards = tight & (status == int(Status.WALKING))
        low, high = _choose(onwards, (high, high._replace(load=jnp.inf * width)), (low, high))
        return _Bracket(low, high, jnp.where(onwards, low.value, values), raised, status)

    none = jax.tree.map(jnp.zeros_like, jax.eval_shape(probe, near))
    none = none._replace(load=none.load - 1, piece=none.piece - 1, value=jnp.ones(()))
    walking, no = first_of(otherwise=Status.WALKING), jnp.array(False)
    start = _Bracket(none, none._replace(load=none.load + jnp.inf), jnp.ones(2), no, walking)
    low, high, *_, status = iterate(step, lambda now, _: now.status != walking, start, 500).state

    ended, x = why_none(problem, curves, unstretch(jnp.fmin(low.load, high.load)))
    endless = (ended == int(Status.UNRESOLVED)) | (x[-1] > stretch(GREATEST_ALPHA))
    left = status == int(Status.LEFT)
    status = first_of(
        (~curves.complete, Status.TOO_MANY_BRANCHES),
        (left & (ended == int(Status.NO_ROOM)), Status.NOT_BEFORE_CAPACITY),
        (left & endless, Status.NEVER),
        (left, ended),
        (status == walking, Status.FAILED),
        otherwise=status,
    )
    coarse = quadrature_fails(problem, unstretch(low.load), low.coordinates, low.state)
    coarse &= is_suspect(problem, status) & (low.state.free_fraction > _DEEPEST_CHECK)
    return low, high, first_of((coarse, Status.QUADRATURE), otherwise=status)


def _choose(condition: Array, *options: tuple[Probe, Probe]) -> tuple[Probe, Probe]:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), *options)
