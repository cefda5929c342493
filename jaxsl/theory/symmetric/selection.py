"""Every replica-symmetric saddle point at one load, and the choice among them.

`saddles` solves for a point on each piece of the curves that crosses the load. It marks the one
that dominates the measure, and the one that message passing reaches. Two single configurations may
also carry mass: a copy of a discrete teacher, and w = 0. For discrete weights, a negative `entropy`
shows that a saddle point is not the measure.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxsl.models.likelihood import (
    allows,
    holes,
    intervals,
    is_hard,
)
from jaxsl.models.prior import LOG_SPHERE_AREA, atoms_of, has_atoms
from jaxsl.models.traits import hull_of
from jaxsl.numerics.continuation import MARGIN, Curves, Pieces, crossing, joined
from jaxsl.numerics.roots import EXACT, Vector, is_stable, newton, without_last
from jaxsl.status import Status, first_of
from jaxsl.theory.problem import LEAST_VARIANCE, Problem, State
from jaxsl.theory.weights_side import Conjugates, Overlaps, stretch

# A copy of the teacher is given this variance, in units of Q. It moves φ by about 1e-10.
_COPY_VARIANCE = 1e-20
# If a wall cuts through the fields of such a copy, its G_E is far below this.
_FORBIDDEN = -1e8
# Minus the teacher is chosen only if its φ is higher by this much, which no quadrature's error is.
_MIRROR_TIE = 1e-5
# A student with a free norm is tried at these norms, and a Gaussian weight of its teacher is taken
# to reach this many standard deviations. So only an unbounded sphere holds such a teacher.
_NORMS, _GAUSSIAN_TAIL = np.logspace(-18, 18, 721), 1e6
# The arrays hold this many saddle points at one load, and one more place for the teacher alone.
MOST_BRANCHES = 12
# Free entropies this close are equal.
TIE = 1e-9
# Newton's method may need this many steps beside a fold, where it converges slowly.
_NEWTON_STEPS = 40
# Two solutions are one if their coordinates are this close.
_SAME_POINT = 1e-5


def entropy(problem: Problem, alpha: Array, state: State) -> Float[Array, ""]:
    """Return the entropy of discrete weights: φ, minus the mean logs of ψ and of the prior.

    It is NaN if the prior's atoms are unknown.
    """
    (overlaps, given), weights = state.order, problem.weights
    atoms = atoms_of(problem.prior, jnp.float64)

    def mean_log_prior(mode: Conjugates) -> Array:
        fields = weights.fields(mode)[0]
        masses = jax.nn.softmax(atoms.exponents(mode.precision, fields.nodes), axis=0)
        return fields.average(jnp.where(jnp.isinf(atoms.log_masses), 0, atoms.log_masses) @ masses)

    energy = problem.patterns.mean_log_factor(overlaps)
    own = weights.modes.average(weights.each_mode(mean_log_prior, given))
    return state.free_entropy + problem.prior.on_sphere * LOG_SPHERE_AREA - own - alpha * energy


def _copies(problem: Problem) -> tuple[Array, Array]:
    """Return the norm and the log prior of the copy of a discrete teacher that each atom makes.

    In that copy the teacher's largest weight becomes the atom, so the norm may be negative.
    """
    values, log_masses = atoms_of(problem.prior, jnp.float64)
    fractions, own, _ = problem.weights.field_mixture(0.0, 1.0).T
    norms = values / own[jnp.argmax(jnp.abs(own))]
    same = (
        jnp.abs(jnp.outer(norms, own)[..., None] - values[None, None])
        < 1e-9 * jnp.abs(values).max()
    )
    logs = jnp.max(jnp.where(same, log_masses[None, None], -jnp.inf), axis=-1)
    logs = jnp.where(fractions[None] > 0, logs, 0)
    held = (values != 0) & jnp.isfinite(logs).all(axis=1)
    held &= jnp.abs(norms**2 - 1) < 2e-9 if problem.prior.on_sphere else True
    logs = jnp.where(held[:, None], logs, 0) @ fractions - problem.prior.on_sphere * LOG_SPHERE_AREA
    return jnp.where(held, norms, 1), jnp.where(held, logs, -jnp.inf)


def _within(norms: Array, inner: Array, outer: Array) -> Array:
    """Return for each norm whether it scales every `inner` interval into some `outer` one."""
    ends = jnp.sort(norms[:, None, None] * inner[None])[:, :, None]
    wider = outer + 1e-9 * jnp.array([[-1.0, 1.0]]) * jnp.abs(outer)  # to allow for rounding
    inside = (ends[..., 0] >= wider[None, None, :, 0]) & (ends[..., 1] <= wider[None, None, :, 1])
    return inside.any(axis=2).all(axis=1)


def _allows_the_teacher(problem: Problem, norms: Array) -> Array:
    """Return whether the factor allows every stability of the teacher, at each of these norms."""
    assert problem.teacher is not None
    source, scale = problem.teacher.factor, problem.weights.teacher_scale
    own = jnp.array([(0, jnp.inf)] if source is None else intervals(source), float) / scale
    own = jnp.where(problem.teacher.noise == 0, own, jnp.array([[-jnp.inf, jnp.inf]]))
    return _within(norms, own, jnp.array(intervals(problem.factor), float))


def teacher_is_a_solution(problem: Problem) -> Array:
    """Return whether the prior and the factor both allow some multiple of the teacher's weights."""
    prior = problem.prior
    if problem.teacher is None or (prior.discrete and not has_copies(problem)):
        return jnp.array(False)
    if problem.model.network is not None:
        return teacher_alone(problem, jnp.ones(()))[0] > -jnp.inf
    if prior.discrete:
        norms, log_priors = _copies(problem)
        return jnp.any((log_priors > -jnp.inf) & _allows_the_teacher(problem, norms))
    _, means, variances = problem.weights.field_mixture(0.0, 1.0).T
    tails, hull = _GAUSSIAN_TAIL * jnp.sqrt(variances), hull_of(prior)
    norms = jnp.ones(1) if prior.on_sphere else jnp.append(_NORMS, problem.weights.teacher_scale)
    norms, own = jnp.append(norms, -norms), jnp.stack([means - tails, means + tails], axis=1)
    in_prior = hull.filled & _within(norms, own, jnp.array([[hull.lower, hull.upper]]))
    return jnp.any(in_prior & _allows_the_teacher(problem, norms))


def has_copies(problem: Problem) -> bool:
    """Return whether the prior is of a kind that can give a multiple of the teacher some mass."""
    return problem.teacher is not None and problem.teacher.discrete and problem.prior.discrete


def copy_of_teacher(problem: Problem, norm: Array) -> Overlaps:
    """Return the overlaps, through the covariance, of samples that all equal norm·w₀."""
    square = problem.weights.power * norm**2
    return Overlaps(square, _COPY_VARIANCE * square, square / norm)


def teacher_alone(problem: Problem, alpha: Array) -> tuple[Array, Overlaps]:
    """Return φ of the likeliest multiple of the teacher, −∞ if there is none, and its overlaps."""
    one = jnp.ones(())
    if not has_copies(problem):
        return -jnp.inf * one, Overlaps(one, 0 * one, one)

    # A copy's boundary layer is so much thinner than any other that the usual rule is 2% off
    # between the two.
    plain = problem.model.channel is None and problem.model.network is None
    patterns = problem.patterns.scaled(4 if plain else 1)
    norms, log_priors = _copies(problem)
    energies = jax.lax.map(lambda norm: patterns.energy(copy_of_teacher(problem, norm)), norms)
    allowed = energies > _FORBIDDEN
    if plain and is_hard(problem.factor):
        allowed &= _allows_the_teacher(problem, norms)
    values = jnp.where(allowed, log_priors + alpha * energies, -jnp.inf)
    best = jnp.argmax(jnp.where(norms > 0, values, values - _MIRROR_TIE))
    return values[best], Overlaps(norms[best] ** 2, 0 * one, norms[best])


def zero_alone(problem: Problem, alpha: Array) -> Float[Array, ""]:
    """Return the free entropy of the single point w = 0, which is −∞ if it has no mass."""
    prior, factor, zero = problem.prior, problem.factor, jnp.zeros(1)
    free = not (prior.on_sphere or prior.fixed_square)
    if problem.model.channel is not None or not (free and (prior.discrete or has_atoms(prior))):
        return jnp.array(-jnp.inf)
    values, log_masses = atoms_of(prior, jnp.float64)
    own = jnp.max(jnp.where(jnp.abs(values) < 1e-9, log_masses, -jnp.inf))
    return jnp.where(allows(factor, zero), own + alpha * factor.log_weight(zero), -jnp.inf)[0]


def _guess(pieces: Pieces, piece: Array, load: Array) -> Vector:
    """Return the unknowns on a piece where `stretch(α)` is `load`, kept clear of its ends."""
    lowest, highest = pieces.lowest[piece], pieces.highest[piece]
    inset = jnp.minimum(MARGIN, (highest - lowest) / 4)

    guess = crossing(
        pieces, piece, pieces.points[:, -1] - jnp.clip(load, lowest + inset, highest - inset)
    )
    # Beside a bifurcation from the line q = 0, the guess keeps the same margin from that line.
    clear = crossing(pieces, piece, pieces.points[:, 0] - MARGIN)
    beside = (guess[0] < MARGIN) & (jnp.abs(clear[-1] - load) < 10 * MARGIN)
    return jnp.where(beside, clear, guess)[:-1]


class Saddles(NamedTuple):
    """The saddle points at one load, in arrays of a fixed length.

    The last place holds the teacher alone. An empty place has a free entropy of NaN.

    Attributes:
        coordinates: the unknowns of each.
        free_entropy: the φ of each.
        overlaps: the overlaps of each, as w·w′/N.
        stable: whether message passing can stay at each.
        piece: the piece of the curves that each lies on.
        states: the averages of the two sides at each.
        dominant: the place of the one that holds the measure, or −1.
        reached: the place of the one that message passing reaches from no information, or −1.
        complete: whether the arrays had room for all of them.
    """

    coordinates: Float[Array, "places n"]
    free_entropy: Float[Array, " places"]
    overlaps: Overlaps
    stable: Bool[Array, " places"]
    piece: Int[Array, " places"]
    states: State
    dominant: Array | int = -1
    reached: Array | int = -1
    complete: Array | bool = True


def _beyond_capacity(problem: Problem, alpha: Array) -> Array | bool:
    """Return whether the load is past the spherical capacity of a few signs with random labels.

    Those have it in closed form. Their curves cannot tell, since the quadrature fails as q → Q, and
    since the unstable branch of a parity machine is lost as it closes in on q = 0.
    """
    if not _only_overlap(problem) or holes(problem.factor):
        return False
    return alpha * problem.patterns.hard_limit(jnp.zeros(()))[0] > 1


def _only_overlap(problem: Problem) -> bool:
    """Return whether a few signs have random labels, so that G_E depends on q/Q alone."""
    network = problem.model.network
    return problem.teacher is None and network is not None and network.votes is not None


def _dominant(problem: Problem, found: Saddles) -> Array:
    """Return the place with the greatest φ over Q and m, and the least over q.

    Two stable points may differ mainly in q, by more than twice as much as in m, with an unstable
    one between them. If its φ is above both of theirs, then φ must be minimized in that direction,
    and the higher of the two is no candidate. If an unstable point has nothing but q = Q beyond it,
    φ falls to −∞ there, and the load is beyond the capacity.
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
    phi = -phi if _only_overlap(problem) else phi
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

    def solve(k: Array, places: PyTree) -> PyTree:
        """Solve for the point on the k-th piece that is crossed, and store it if it is new."""
        found = Saddles(*places)
        guess = _guess(pieces, numbers[k], load)
        guess = guess if start is None else jnp.where(k == 0, start, guess)
        x, last, converged = newton(equations, guess, EXACT, _NEWTON_STEPS, problem.linearizer())
        # The sphere's multiplier enforces a constraint, so it adjusts at once.
        jacobian = without_last(last.jacobian) if problem.prior.on_sphere else last.jacobian
        state, stable = last.extra, is_stable(jacobian)
        # Just past a bifurcation, the stable point is this close to the unstable one that it left.
        known = jnp.isfinite(found.free_entropy) & (found.stable | ~stable)
        known &= jnp.abs(found.coordinates - x[None]).max(axis=1) < _SAME_POINT
        good = converged & ~known.any() & problem.is_physical(x, EXACT / 10)
        good &= jnp.logical_not(_beyond_capacity(problem, alpha))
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
    x = curves.points[end]
    why = why_ended(problem, x, curves.tangents[end, -1])
    return first_of((_beyond_capacity(problem, alpha), Status.NO_ROOM), otherwise=why), x


def why_ended(problem: Problem, x: Vector, rise: Array | float = 0.0) -> Array:
    """Return why a walk ended at x, where the coordinate of α had the slope `rise` along it."""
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
