"""Thresholds at which a function of the saddle point changes sign, or the solution jumps.

The search goes along α. At each load that it tries, the saddle point is chosen among all branches
as `solve` chooses it. The loads are those of the traced curves, until the function changes sign or
the choice moves to another piece of the curves. A change of sign is then narrowed down by secants,
and a change of piece by bisection.
"""

from functools import partial
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.backend.compiling import compiled
from jaxsl.backend.loops import iterate
from jaxsl.numerics.continuation import MARGIN, Curves, Place, cut_at_folds
from jaxsl.numerics.derivatives import constant
from jaxsl.numerics.roots import EXACT, Vector, newton
from jaxsl.status import Status, first_of, succeeded
from jaxsl.theory.problem import LEAST_VARIANCE, Problem, State
from jaxsl.theory.symmetric.curves import GREATEST_ALPHA, trace_curves
from jaxsl.theory.symmetric.saddle import is_suspect, longitudinal, quadrature_fails
from jaxsl.theory.symmetric.selection import MOST_BRANCHES, saddles, teacher_alone, why_none
from jaxsl.theory.thresholds.kind import Located, Threshold, ThresholdKind, either
from jaxsl.theory.weights_side import stretch, unstretch

# In the coordinate of α, a change of branch is bracketed to the first width, and the end of all
# branches to the second.
_SWITCH_WIDTH, _END_WIDTH = 1e-5, 1e-3
# A bracket is never made narrower than this.
_LEAST_WIDTH = 1e-10
# At a fold the function may reach 0 as a square root, so the narrowest bracket leaves this much.
_ZERO_AT_A_FOLD = 1e-4
# A change of branch is a jump if q/Q, m/√Q or log Q moves by this much across its bracket.
_LEAST_JUMP = 1e-2
# Below this q/Q, a point may be too close to a bifurcation for the function to have a clear sign.
# The function counts as rising from there if its slope is above the second number.
_NEAR_SYMMETRY, _LEAST_RISE = 1e-3, 1e-2
# Below this 1 − q/Q, two quadrature rules differ by rounding alone, so they are not compared.
_DEEPEST_CHECK = 1e-5
# A branch that is lost below this 1 − q/Q has reached q = Q.
_FROZEN = 100 * LEAST_VARIANCE
# A coordinate of q̂ below this is the rounding error of a solution with q = 0.
_SYMMETRIC = 1e-7
# A replicon that is 0 by definition comes out within this.
_MARGINAL = 1e-4
# Two branches count as one when their coordinates of q̂ are this close.
_MERGED = 0.05


class Probe(NamedTuple):
    """The chosen saddle point at one load.

    Attributes:
        load: `stretch(α)`.
        piece: the piece of the curves that it lies on, or −1 if there is no saddle point.
        summary: q/Q, m/√Q and log Q.
        value: the function whose zero is sought.
        extra: the number that `BranchKind.watched` keeps beside the value.
        alone: whether it is the teacher alone.
        outweighed: whether another branch dominates the measure.
    """

    load: Array
    piece: Array
    coordinates: Vector
    state: State
    summary: Vector
    value: Array
    extra: Array
    alone: Array | bool
    outweighed: Array | bool


class _Bracket(NamedTuple):
    """The state of the search.

    Attributes:
        low: the last probe before the threshold.
        high: the first probe that is known to be past it. Until there is one, its load is ∞.
        values: the values of those two, as the Illinois method has scaled them.
        raised: whether the latest probe replaced `low`.
    """

    low: Probe
    high: Probe
    values: Array
    raised: Array
    status: Array


def _bracket_threshold(
    kind: "BranchKind", problem: Problem, curves: Curves, near: Array | float
) -> tuple[Probe, Probe, Array]:
    """Return the probe on the threshold, the probe just past it, and a status.

    If the load `near` is finite, only that load is tried, to confirm a root that is known to 1e-6.
    """
    pieces, confirming = cut_at_folds(curves), jnp.isfinite(near)
    vertices = jnp.where(pieces.is_vertex & (pieces.piece >= 0), pieces.points[:, -1], jnp.inf)

    @jax.jit  # The loop and `eval_shape` then share one trace.
    def probe(load: Array) -> Probe:
        found = saddles(problem, pieces, unstretch(load))
        place = found.dominant if kind.follows_the_measure(problem) else found.reached
        x, state, plain = jax.tree.map(lambda y: y[place], (found[0], found.states, found.overlaps))
        alone, outweighed = place == MOST_BRANCHES, found.dominant != place
        # As weights collapse onto 0, their entropy tends to 0, which is not a threshold.
        resolved = (state.free_fraction > kind.least_variance) & ~problem.has_collapsed(plain)
        exists = alone | ((place >= 0) & resolved)
        ways = partial(kind.watched, problem), lambda *_: (jnp.ones(()), jnp.zeros(()))
        value, extra = jax.lax.cond(exists & ~alone, *ways, unstretch(load), state)
        piece = jnp.where(exists, found.piece[place], -1)
        return Probe(load, piece, x, state, plain.summary(), value, extra, alone, outweighed)

    def next_load(bracket: _Bracket) -> Array:
        """Return the next traced load until there is a bracket, and then a load inside it."""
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
        """Probe one more load, update the bracket, and decide whether the search has ended."""
        new = probe(next_load(old))
        # Where q leaves 0 continuously, the function may only touch 0, and rise on the new branch.
        # Over less than the width of a switch, rounding errors could pass for such a rise.
        rises = old.high.value > _LEAST_RISE * jnp.maximum(old.high.load - new.load, _SWITCH_WIDTH)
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
            (jumps & (crosses | kind.stops_at_jump), Status.JUMPS),
            otherwise=Status.WALKING,
        )
        # A change of piece that is not a threshold is stepped over, and the search goes on.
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


def on_branch(
    problem: Problem, alpha: Array, x: Vector, symmetric: Array | bool
) -> tuple[Place, State]:
    """Return the saddle-point equations at the unknowns that x starts with, and the state there.

    If `symmetric`, the equations for q̂ and m̂ are replaced by q̂ = m̂ = 0.
    """
    state, names = problem.state(alpha, x), problem.weights.unknowns
    held = symmetric & np.array([name.endswith("conjugate") for name in names])
    allowed = (state.free_fraction > LEAST_VARIANCE) & ~problem.weights.condensing(x)
    return Place(jnp.where(held, x[: len(names)], state.residual), allowed), state


class BranchKind(ThresholdKind):
    """The first zero of `excess` as α grows, on the branch that `solve` gives.

    Attributes:
        stops_at_jump: whether any jump to another branch is the threshold, if it comes first.
            Otherwise a jump counts only if it changes the sign of `excess`.
        least_variance: the search ends where 1 − q/Q falls below this.
    """

    stops_at_jump: ClassVar[bool] = False
    least_variance: ClassVar[float] = 0.0

    def excess(self, problem: Problem, alpha: Array, state: State) -> Array:
        """Return a number that is positive below the threshold. By default it has no zero."""
        return jnp.ones(())

    def follows_the_measure(self, problem: Problem) -> bool:
        """Return whether to follow the dominant branch, or else that of message passing."""
        return problem.teacher is None

    def watched(self, problem: Problem, alpha: Array, state: State) -> tuple[Array, Array]:
        """Return what the search watches for a change of sign, and a number to keep beside it."""
        return self.excess(problem, alpha, state), jnp.zeros(())

    def checked(self, problem: Problem, found: Located, low: Probe, high: Probe) -> Located:
        """Return what the search found between these two probes, with its final status."""
        fine = found.status == int(Status.CONVERGED)
        status = first_of(
            (fine & low.outweighed, Status.METASTABLE),
            (fine & (found.replicon < -_MARGINAL), Status.UNSTABLE),
            otherwise=found.status,
        )
        return found._replace(status=status)

    @compiled
    def _search(self, problem: Problem, curves: Curves, near: Array | float) -> Located:
        low, high, status = _bracket_threshold(self, problem, curves, near)
        symmetric = jnp.abs(low.coordinates[0]) < _SYMMETRIC
        other = None if problem.one_branch else jnp.where(high.alone, jnp.nan, high.coordinates)
        root = jnp.append(low.coordinates, low.load)
        found = Located(root, status, low.state.replicon, symmetric, other)
        return self.checked(problem, found, low, high)

    def locate(self, problem: Problem, near: float = np.nan) -> Located:
        curves = trace_curves(problem, np.float64(GREATEST_ALPHA))
        return self._search(problem, curves, np.float64(near))

    def equations(self, problem: Problem, root: Vector, found: Located) -> Place:
        place, state = on_branch(problem, alpha := unstretch(root[-1]), root, found.symmetric)
        return Place(jnp.append(place.residual, self.excess(problem, alpha, state)), place.allowed)

    def confirms(self, problem: Problem, root: np.ndarray) -> bool:
        return bool(succeeded(np.asarray(self.locate(problem, root[-1]).status)))

    def find(self, problem: Problem) -> Threshold:
        return self.from_search(problem, self.locate(constant(problem)))

    def from_search(self, problem: Problem, found: Located) -> Threshold:
        """Return the threshold with its derivatives. On a jump, they are those of the jump."""
        if found.other is None:
            return self.with_derivatives(problem, found)
        jump = Recovery() if self.follows_the_measure(problem) else Spinodal()
        return either(
            found.status == int(Status.JUMPS),
            problem,
            lambda one: jump.with_derivatives(one, jump.polished(constant(one), found)),
            lambda one: self.with_derivatives(one, found),
        )


class Dat(BranchKind):
    """The line of de Almeida and Thouless (dAT), where the replicon changes sign."""

    def excess(self, problem: Problem, alpha: Array, state: State) -> Array:
        return state.replicon


class Spinodal(BranchKind):
    """The load at which message passing's branch turns back: a longitudinal eigenvalue is 1.

    Only a jump ends its search, and Newton's method then finds the jump's exact place.
    """

    needs_teacher: ClassVar[bool] = True
    stops_at_jump: ClassVar[bool] = True

    def equations(self, problem: Problem, root: Vector, found: Located) -> Place:
        place, _ = on_branch(problem, alpha := unstretch(root[-1]), root, found.symmetric)
        growth = longitudinal(problem, alpha, root[:-1])[0][-1]
        return place._replace(residual=jnp.append(place.residual, 1 - growth))

    def checked(self, problem: Problem, found: Located, low: Probe, high: Probe) -> Located:
        """Return what the search found. A branch that ends at q = Q has not turned back."""
        found = super().checked(problem, found, low, high)
        ends = (found.status == int(Status.JUMPS)) & (low.state.free_fraction < _FROZEN)
        ends &= not self.follows_the_measure(problem)
        status = first_of((ends, Status.NOT_BEFORE_CAPACITY), otherwise=found.status)
        return found._replace(status=status)

    def guess(self, found: Located) -> Located:
        """Return a start for Newton's method on `equations`, from a jump that was bracketed."""
        return found

    @compiled
    def polished(self, problem: Problem, found: Located) -> Located:
        """Return the exact place of a jump that was bracketed."""
        plain = jnp.append(found.root[: len(problem.weights.unknowns)], found.root[-1])
        jumps, found = found.status == int(Status.JUMPS), self.guess(found._replace(root=plain))
        steps = 10 * EXACT, jnp.where(jumps, 20, 0), problem.linearizer()
        root, _, converged = newton(
            lambda x: self.equations(problem, x, found)[:2], jnp.asarray(found.root), *steps
        )
        absent = (Status.NEVER, Status.NOT_BEFORE_CAPACITY, Status.CONDENSED)
        status = first_of(
            (jumps & ~(converged & (jnp.abs(root[-1] - found.root[-1]) < 1e-3)), Status.FAILED),
            (jnp.isin(found.status, np.array(absent, np.int32)), Status.NO_TRANSITION),
            otherwise=found.status,
        )
        return found._replace(root=root, status=status, other=None)

    def locate(self, problem: Problem, near: float = np.nan) -> Located:
        return self.polished(problem, super().locate(problem))

    def confirms(self, problem: Problem, root: np.ndarray) -> bool:
        found = self.locate(problem)
        return bool(succeeded(found.status)) and abs(found.root[-1] - root[-1]) < 1e-4


class Recovery(Spinodal):
    """The load at which another branch, or the teacher alone, ties with the dominant branch in φ.

    A root holds the unknowns of both. Those of the teacher alone are held at 0.
    """

    def follows_the_measure(self, problem: Problem) -> bool:
        return True

    def guess(self, found: Located) -> Located:
        other = found.root[:-1] if found.other is None else found.other
        alone = jnp.isnan(other).any() & (found.status == int(Status.JUMPS))
        root = jnp.concatenate([found.root[:-1], jnp.nan_to_num(other), found.root[-1:]])
        status = first_of((alone, Status.TEACHER_ALONE), otherwise=found.status)
        return found._replace(root=root, status=status)

    def equations(self, problem: Problem, root: Vector, found: Located) -> Place:
        alpha, (first, second) = unstretch(root[-1]), jnp.split(root[:-1], 2)
        alone = found.status == int(Status.TEACHER_ALONE)
        own, state = on_branch(problem, alpha, first, found.symmetric)
        other, beside = on_branch(problem, alpha, jnp.where(alone, first, second), jnp.array(False))
        phi = jnp.where(alone, teacher_alone(problem, alpha)[0], beside.free_entropy)
        rows = own.residual, jnp.where(alone, second, other.residual), state.free_entropy - phi
        # The two branches merge at a critical point.
        apart = jnp.where(alone, 1, jnp.abs(second - first).max() - _MERGED)
        return Place(jnp.hstack(rows), own.allowed & other.allowed, apart)
