"""Every curve of replica-symmetric saddle points, traced by arclength through its folds.

One curve starts at α = 0. Others are not joined to it, such as a branch of small norm, or leave it
at a bifurcation, such as q > 0 under a symmetry. They are found in a scan that needs no load: on a
grid of q̂ and of the unknown that sets the norm, each point gives the one α at which it could be a
saddle point, and a gap that is 0 if it is one. Wherever that gap changes sign away from the curves
that are known, another is traced. So the grid only has to meet a curve somewhere along its length.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsl.backend.compiling import compiled
from jaxsl.backend.loops import iterate
from jaxsl.numerics.continuation import Curves, Place, follow, is_known, joined
from jaxsl.numerics.roots import Vector
from jaxsl.status import Status
from jaxsl.theory.problem import LEAST_VARIANCE, Problem
from jaxsl.theory.weights_side import Conjugates, stretch, unstretch

# Curves are traced up to this load.
GREATEST_ALPHA = 1e15
# The scan takes these coordinates of q̂. They are half an e-fold apart while q/Q is moderate, and
# reach the q̂ at which 1 − q/Q is `LEAST_VARIANCE` on the sphere.
_COLUMNS = 2 * np.sinh(np.linspace(0, np.arcsinh(20), 16))
# The scan only has to get signs right, and the walks only give guesses. So they take these
# fractions of the patterns' quadrature nodes. The walks do so only if log Z is itself a quadrature.
_SCAN_RESOLUTION, _WALK_RESOLUTION = 0.35, 0.6
# The unknowns that are not scanned are iterated until they move by less than 0.1, which is a small
# part of a cell, and at most six times.
_SETTLED, _SWEEPS = 0.1, 6
# The arrays hold this many points of all curves, and of each side of a seed. Most curves need 30.
_ROOM, _HALF_ROOM = 512, 128
# A curve crosses about 30 edges of the scan's grid, so this many seeds are enough for eight curves.
_MOST_SEEDS = 256
# Newton's method stops at a step this short on a curve. Points that are reported are solved again.
_TOLERANCE = 1e-3
# The first curve starts where the coordinates of α and q̂ add up to this, and the equations are
# still linear. The other curves end at a tenth of it.
_START = 2e-3
# Below this 1 − q/Q, or beyond this coordinate, the curves are nearly straight. A walk that needs
# short steps there has met rounding error, and ends.
_NOISY_VARIANCE, _NOISY_SIZE = 1e-5, 18.0
# No coordinate goes beyond this. It is the log of the greatest ratio that a prior's units may have.
_FARTHEST = 70.0
# A seed passes through three stages. It is tried for a new curve, which is then followed behind it
# and ahead of it.
_TRIAL, _BEHIND, _AHEAD = range(3)


def _seeds(problem: Problem) -> tuple[Array, Array]:
    """Return a guess at a saddle point on each edge of the scan's grid, or NaN, and its normal."""
    problem = Problem(
        problem.weights.coarse(_SCAN_RESOLUTION), problem.patterns.scaled(_SCAN_RESOLUTION)
    )
    weights, size = problem.weights, len(problem.weights.unknowns)
    rows, columns, axes = weights.scan(), _COLUMNS, np.eye(size + 1)
    if problem.patterns.quadratures > 1:  # The whole grid would take a minute.
        rows, columns = rows[::3], columns[::2]
    scanned = axes[0, :-1] + (axes[-2, :-1] if weights.norm_unknowns else 0) > 0

    def sweep(point: tuple[Vector, Array, Array]) -> tuple[Vector, Array, Array]:
        """Update the load and the unscanned unknowns. Return them, the gap and their change."""
        state = problem.state(jnp.ones(()), point[0])
        given, asked = state.order.conjugates, state.patterns.conjugates
        alpha = weights.implied_load(given, asked)
        new = weights.coordinates(Conjugates(*(alpha * y for y in asked)))
        new = jnp.where(scanned, point[0][:-1], new)
        alpha = jnp.where(state.free_fraction > LEAST_VARIANCE, alpha, jnp.nan)
        change = jnp.abs(new - point[0][:-1]).max() + 0 * alpha
        gap = weights.norm_gap(given, asked, state.weights)
        return jnp.append(new, stretch(alpha)), gap, change

    def settled(x: Vector) -> tuple[Vector, Array]:
        """Return a point of the grid after its sweeps, and the gap there."""
        if problem.teacher is not None:
            # A student like its teacher has m̂ = q̂. Any other has m̂ ≲ √q̂ + A, since m is of order 1.
            q, precision, _, multiplier = (weights.unit * y for y in weights.conjugates(x))
            x = x.at[1].multiply(stretch(jnp.minimum(q, q**0.5 + jnp.abs(precision + multiplier))))
        start = x, jnp.zeros(()), jnp.full((), jnp.inf)
        return iterate(sweep, lambda point, _: ~(point[2] > _SETTLED), start, _SWEEPS).state[:2]

    # With a teacher the grid has two sheets, on which m̂ starts from 0 and from its greatest value.
    sheets = np.outer([0] if problem.teacher is None else [0, 1], axes[1])
    grid = sheets[:, None, None] + rows[None, :, None, None] * axes[None, None, -2:-1]
    grid = grid + np.outer(columns, axes[0])[None, None]
    points, gaps = jax.lax.map(settled, grid.reshape(-1, size + 1))
    points, gaps = points.reshape(grid.shape), gaps.reshape(grid.shape[:3])
    if not weights.norm_unknowns:
        seeds = points[:, 0, 1:].reshape(-1, size + 1)
        return seeds, jnp.tile(axes[0], (len(seeds), 1))
    edges, normals = [], []
    for axis, normal in ((1, axes[0]), (2, axes[-2])):
        before = jax.tree.map(lambda y, k=axis: jnp.delete(y, -1, k), (points, gaps))
        after = jax.tree.map(lambda y, k=axis: jnp.delete(y, 0, k), (points, gaps))
        fraction = jnp.where(before[1] * after[1] < 0, before[1] / (before[1] - after[1]), jnp.nan)
        between = before[0] + fraction[..., None] * (after[0] - before[0])
        edges.append(between.reshape(-1, size + 1))
        normals.append(np.tile(normal, (fraction.size, 1)))
    return jnp.concatenate(edges), jnp.asarray(np.concatenate(normals))


def _origin(problem: Problem) -> tuple[Vector, Vector]:
    """Return a guess near α = 0, and a normal that keeps α and q̂ both small at any ratio."""
    names = problem.weights.unknowns
    guess = np.array([0.0 if name == "multiplier" else _START for name in names] + [0.0])
    return jnp.asarray(guess), jnp.asarray(np.r_[1, np.zeros(len(names) - 1), 1] / 2**0.5)


@compiled
def trace_curves(problem: Problem, alpha: ArrayLike) -> Curves:
    """Return every curve of saddle points, without derivatives.

    A point is the vector of the unknowns, followed by `stretch(α)`. A curve that is known to be the
    only one is cut off after the greatest of the loads `alpha`.
    """
    limit = stretch(jnp.max(alpha, initial=0.0) if problem.one_branch else GREATEST_ALPHA)
    room = _HALF_ROOM if problem.one_branch else _ROOM
    seeds, normals = (x[None] for x in _origin(problem))
    if not problem.one_branch:
        others = _seeds(problem)
        # The cells are finest at small q̂, so those seeds come first.
        order = jnp.argsort(others[0][:, 0] + 0 * others[0].sum(axis=1))[:_MOST_SEEDS]
        seeds, normals = (jnp.vstack([a, b[order]]) for a, b in zip((seeds, normals), others))  # noqa: B905

    problem = dataclasses.replace(problem, weights=problem.weights.coarse(_WALK_RESOLUTION))
    if problem.patterns.quadratures:
        problem = dataclasses.replace(problem, patterns=problem.patterns.scaled(_WALK_RESOLUTION))

    def walk(state: tuple[Curves, Array, Array]) -> tuple[Curves, Array, Array]:
        """Take the first waiting seed through its next stage.

        The half of a curve that lies behind its seed is stored in reverse.
        """
        curves, waiting, stage = state
        seed, filled, backwards = jnp.argmax(waiting), jnp.sum(curves.curve >= 0), stage == _BEHIND

        def equations(x: Vector) -> Place:
            here = problem.state(unstretch(x[-1]), x)
            allowed = (here.free_fraction > LEAST_VARIANCE) & ~problem.weights.condensing(x)
            allowed &= (x[-1] < limit + 2 * _START) & (jnp.abs(x).max() < _FARTHEST)
            allowed &= problem.is_physical(x, _TOLERANCE / 10)
            # Once the norm has collapsed, the curvature of a numerical log Z is rounding error.
            if problem.patterns.quadratures:
                allowed &= ~problem.has_collapsed(here.order.overlaps)
            allowed &= (seed == 0) | (x[-1] > _START / 10)
            noisy = (here.free_fraction < _NOISY_VARIANCE) | (jnp.abs(x).max() > _NOISY_SIZE)
            shortest = jnp.where(noisy, 0.1, 1e-5)
            return Place(here.residual, allowed & (stage != _TRIAL), shortest=shortest)

        way = jnp.where(backwards, -1.0, 1.0)
        start, linearize = (seeds[seed], way * normals[seed]), problem.linearizer(1)
        half = follow(equations, *start, room=_HALF_ROOM, tolerance=_TOLERANCE, linearize=linearize)
        # A curve may end on a bifurcation, where it has no tangent. A parabola's stands in.
        chord = half.point - half.points[half.taken - 2]
        last = 2 * chord / jnp.linalg.norm(chord) - half.tangents[half.taken - 2]
        last = jnp.where(half.taken > 1, last, half.tangent)
        tangents = half.tangents.at[half.taken - 1].set(last)
        count = jnp.where(stage == _TRIAL, 0, half.taken.astype(int))
        place = jnp.arange(room) - filled
        source = jnp.where(backwards, count - 1 - place, place + jnp.minimum(seed, 1))
        new = (place >= 0) & (source >= 0) & (source < count)
        curves = Curves(
            jnp.where(new[:, None], half.points[source], curves.points),
            jnp.where(new[:, None], way * tangents[source], curves.tangents),
            jnp.where(new, seed.astype(jnp.int32), curves.curve),
            curves.from_origin | ((seed == 0) & (count > 0)),
            curves.complete & (filled + count <= room) & (half.ending != int(Status.WALKING)),
        )
        if problem.one_branch:
            return curves, waiting, stage
        fresh = (half.taken > 0) & (half.point[-1] > 0) & ~is_known(curves, half.point)
        goes_on = (backwards & (half.ending != int(Status.CLOSED))) | ((stage == _TRIAL) & fresh)
        spent = jax.vmap(lambda point: is_known(curves, point))(seeds).at[seed].set(True)
        # Seeds so far out that rounding error dominates are tried only if no curve was found.
        spent |= joined(curves).any() & (jnp.abs(seeds).max(axis=1) > _NOISY_SIZE)
        return curves, waiting & (goes_on | ~spent), jnp.where(goes_on, stage + 1, _TRIAL)

    blank, no = jnp.full((room, seeds.shape[1]), jnp.nan), jnp.array(False)
    empty = Curves(blank, blank, jnp.full(room, -1, jnp.int32), no, ~no)
    state = empty, seeds[:, -1] + 0 * seeds.sum(axis=1) < stretch(GREATEST_ALPHA), jnp.int32(_AHEAD)
    if problem.one_branch:
        return walk(state)[0]
    return iterate(walk, lambda state, _: ~state[1].any(), state, 3 * len(seeds)).state[0]
