"""Every curve of replica-symmetric saddle points, traced by arclength through its folds.

One curve starts at α = 0. Others are not joined to it, such as a branch of small norm, or leave it
at a bifurcation, such as q > 0 under a symmetry. They are found in a scan that needs no load: on a
grid of q̂ and of the unknown that sets the norm, each point gives the one α at which it could be a
saddle point, and a gap that is 0 if it is one. Wherever that gap changes sign away from the curves
that are known, another is traced. So the grid only has to meet a curve somewhere along its length.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.continuation import Place, follow
from jaxsl.numerics.fixed_point import iterate
from jaxsl.numerics.newton import Vector
from jaxsl.status import Status
from jaxsl.theory.problem import LEAST_VARIANCE, Problem
from jaxsl.theory.sides.order import Conjugates
from jaxsl.theory.sides.weights import stretch, unstretch

# Curves are traced up to this load.
GREATEST_ALPHA = 1e15
# The coordinates of q̂ in the scan. They are half an e-fold apart while q/Q is moderate, and reach
# the q̂ at which 1 − q/Q is `LEAST_VARIANCE` on the sphere.
_COLUMNS = 2 * np.sinh(np.linspace(0, np.arcsinh(20), 16))
# The scan only has to get signs right, so its quadrature has this fraction of the nodes.
_SCAN_RESOLUTION = 0.4
# The unknowns that are not scanned are iterated until they move by less than this, a small part of
# a cell, and at most so many times.
_SETTLED, _SWEEPS = 0.1, 6
# A sign change within this fraction of a cell from a known curve is that curve's own.
_SAME_CURVE = 0.7
# There is room for this many points on all curves, and on each side of a seed. Most curves need 30.
_ROOM, _HALF_ROOM = 512, 128
# Newton's last step at a point of a curve. Points that are reported are solved again.
_TOLERANCE = 1e-3
# The first curve starts where the coordinates of α and q̂ add up to this, and all is still linear.
_START = 2e-3
# No coordinate goes beyond this. It is the log of the greatest ratio that a prior's units may have.
_FARTHEST = 70.0


class Curves(NamedTuple):
    """Points along every curve, in order. A point is a vector of unknowns, and then `stretch(α)`.

    Attributes:
        curve: the number of each point's curve, or −1 after the last point.
        from_origin: whether curve 0 starts at α = 0.
        complete: whether there was room for every curve.
    """

    points: Float[Array, "room n"]
    tangents: Float[Array, "room n"]
    curve: Int[Array, " room"]
    from_origin: Bool[Array, ""]
    complete: Bool[Array, ""]


def _seeds(problem: Problem) -> tuple[Array, Array]:
    """Return a guess at a saddle point on each edge of the scan, or NaN, and the edge's normal."""
    problem = Problem(problem.weights, problem.patterns.scaled(_SCAN_RESOLUTION))
    weights, size = problem.weights, len(problem.weights.unknowns)
    rows, axes = np.zeros(1) if weights.scan is None else weights.scan, np.eye(size + 1)
    scanned = axes[0, :-1] + (0 if weights.scan is None else axes[-2, :-1]) > 0

    def sweep(point: tuple[Vector, Array, Array]) -> tuple[Vector, Array, Array]:
        state = problem.state(jnp.ones(()), point[0])
        given, asked = state.order.conjugates, state.patterns.conjugates
        alpha = weights.implied_load(given, asked)
        new = weights.coordinates(Conjugates(*(alpha * y for y in asked)))
        new = jnp.where(scanned, point[0][:-1], new)
        alpha = jnp.where(state.free_fraction > LEAST_VARIANCE, alpha, jnp.nan)
        change = jnp.abs(new - point[0][:-1]).max() + 0 * alpha
        return (
            jnp.append(new, stretch(alpha)),
            weights.norm_gap(given, asked, state.weights),
            change,
        )

    def settled(x: Vector) -> tuple[Vector, Array]:
        start = x, jnp.zeros(()), jnp.full((), jnp.inf)
        return iterate(sweep, lambda point, _: ~(point[2] > _SETTLED), start, _SWEEPS).state[:2]

    # The iteration starts from m̂ = q̂, which is exact for a student that is like its teacher.
    taught = [name in ("conjugate", "teacher_conjugate") for name in weights.unknowns]
    grid = _COLUMNS[None, :, None] * np.r_[taught, 0] + rows[:, None, None] * axes[-2]
    points, gaps = jax.lax.map(settled, grid.reshape(-1, size + 1))
    points, gaps = points.reshape(grid.shape), gaps.reshape(grid.shape[:2])
    if weights.scan is None:
        return points[0, 1:], jnp.tile(axes[0], (len(_COLUMNS) - 1, 1))
    seeds, normals = [], []
    for before, after, normal in ((np.s_[:-1], np.s_[1:], 0), (np.s_[:, :-1], np.s_[:, 1:], -2)):
        a, b = gaps[before], gaps[after]
        fraction = jnp.where(a * b < 0, a / (a - b), jnp.nan)[..., None]
        between = points[before] + fraction * (points[after] - points[before])
        seeds.append(between.reshape(-1, size + 1))
        normals.append(np.tile(axes[normal], (a.size, 1)))
    return jnp.concatenate(seeds), jnp.asarray(np.concatenate(normals))


def _is_known(problem: Problem, curves: Curves, point: Vector) -> Array:
    """Return whether a point lies close to a curve, in the plane of the scan."""

    def in_cells(x: Array) -> Array:
        grids = [(0, _COLUMNS), (-2, problem.weights.scan)]
        cells = [
            jnp.interp(x[..., k], g, np.arange(0.0, len(g))) for k, g in grids if g is not None
        ]
        return jnp.stack(cells, axis=-1)

    places = in_cells(curves.points) - in_cells(point)[None]
    start, along = places[:-1], jnp.diff(places, axis=0)
    fraction = jnp.clip(-jnp.sum(start * along, 1) / (jnp.sum(along**2, 1) + 1e-30), 0, 1)
    squares = jnp.sum((start + fraction[:, None] * along) ** 2, axis=1)
    return jnp.any(joined(curves) & (squares < _SAME_CURVE**2))


def joined(curves: Curves) -> Bool[Array, " segments"]:
    """Return whether each point is followed by another of the same curve."""
    return (curves.curve[:-1] == curves.curve[1:]) & (curves.curve[1:] >= 0)


def _origin(problem: Problem) -> tuple[Vector, Vector]:
    """Return a guess near α = 0, and a normal that keeps α and q̂ both small, whatever their ratio."""
    names = problem.weights.unknowns
    guess = np.array([0.0 if name == "multiplier" else _START for name in names] + [0.0])
    return jnp.asarray(guess), jnp.asarray(np.r_[1, np.zeros(len(names) - 1), 1] / 2**0.5)


@compiled
def trace_curves(problem: Problem, alpha: Array) -> Curves:
    """Return every curve, without derivatives. A unique one is cut off after the loads `alpha`."""
    limit = stretch(jnp.max(alpha, initial=0.0) if problem.one_branch else GREATEST_ALPHA)
    room = _HALF_ROOM if problem.one_branch else _ROOM
    seeds, normals = (x[None] for x in _origin(problem))
    if not problem.one_branch:
        others = _seeds(problem)
        order = jnp.argsort(others[0][:, 0])  # the cells are finest at small q̂
        seeds, normals = (jnp.vstack([a, b[order]]) for a, b in zip((seeds, normals), others))  # noqa: B905

    def walk(state: tuple[Curves, Array, Array]) -> tuple[Curves, Array, Array]:
        """Trace one half of a curve. The half behind its seed comes first, and is reversed."""
        curves, waiting, backwards = state
        seed, filled = jnp.argmax(waiting), jnp.sum(curves.curve >= 0)

        def equations(x: Vector) -> Place:
            here = problem.state(unstretch(x[-1]), x)
            allowed = (here.free_fraction > LEAST_VARIANCE) & ~problem.weights.condensing(x)
            allowed &= (x[-1] < limit + 2 * _START) & (jnp.abs(x).max() < _FARTHEST)
            return Place(here.residual, allowed & problem.is_physical(x) & (x[-1] >= 0))

        heading = jnp.where(backwards, -1.0, 1.0) * normals[seed]
        half = follow(
            equations, seeds[seed], heading, room=_HALF_ROOM, tolerance=_TOLERANCE, order=1
        )
        fresh = (seed == 0) | ~backwards | ~_is_known(problem, curves, half.points[0])
        count, place = jnp.where(fresh, half.taken.astype(int), 0), jnp.arange(room) - filled
        source = jnp.where(backwards, count - 1 - place, place + jnp.minimum(seed, 1))
        new = (place >= 0) & (source >= 0) & (source < count)
        tangents = jnp.where(backwards, -1.0, 1.0) * half.tangents[source]
        curves = Curves(
            jnp.where(new[:, None], half.points[source], curves.points),
            jnp.where(new[:, None], tangents, curves.tangents),
            jnp.where(new, seed.astype(jnp.int32), curves.curve),
            curves.from_origin | ((seed == 0) & (count > 0)),
            curves.complete & (filled + count <= room) & (half.ending != int(Status.WALKING)),
        )
        if problem.one_branch:
            return curves, waiting & False, backwards
        halfway = backwards & (count > 0)
        known = jax.vmap(lambda point: _is_known(problem, curves, point))(seeds)
        return curves, jnp.where(halfway, waiting, waiting.at[seed].set(False) & ~known), ~halfway

    blank, no = jnp.full((room, seeds.shape[1]), jnp.nan), jnp.array(False)
    empty = Curves(blank, blank, jnp.full(room, -1, jnp.int32), no, ~no)
    state = empty, jnp.isfinite(seeds).all(axis=1) & (seeds[:, -1] < stretch(GREATEST_ALPHA)), no
    if problem.one_branch:
        return walk(state)[0]
    return iterate(walk, lambda state, _: ~state[1].any(), state, 2 * len(seeds)).state[0]
