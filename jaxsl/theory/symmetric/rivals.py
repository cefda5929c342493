"""The other branches of the symmetric solution at one load, and which of them dominates.

At a fixed A, the equations of the overlaps are iterated from a start that knows nothing and from
one that knows much. A free norm falls as A grows, so a scan of A covers every norm, and φ has a
maximum in Q wherever A passes the value that the patterns ask for. Those points are then solved
exactly. The measure lies on the one with the greatest φ over Q and m, and the least over q.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsl.models.inferred import mean_square
from jaxsl.numerics.derivatives import slope_and_curvature
from jaxsl.numerics.newton import Vector
from jaxsl.status import Status
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.branch import Point, walk_in_alpha
from jaxsl.theory.symmetric.free_entropy import replica_free_entropy
from jaxsl.theory.symmetric.order import FullOrder, to_coordinates, to_order, with_least_precision
from jaxsl.theory.symmetric.weights import mode_orders, plain_overlaps, prior_site

# asinh(A⟨w²⟩), with ⟨w²⟩ that of the prior alone.
_SCAN = np.arange(-8, 17, 0.8)
# Each interval of the scan in which φ has a maximum is halved this often.
_HALVINGS = 6
# The iterations at each A, and q̂/(A + 1/⟨w²⟩) at their two starts.
_ITERATIONS, _STARTS = 8, np.array([1e-4, 20.0])
# Past a maximum, φ falls as A grows. Where it is lower by this much at the smaller A, the iteration
# has strayed to a larger q̂ there, and a maximum may lie between.
_STRAYED = 0.02
# So many of the points that were found are solved exactly.
_SOLVED = 4
# Points count as having one norm, and one overlap with the teacher, within this share.
_ALIKE = 0.1
# Free entropies this close are equal.
TIE = 1e-7


class Branch(NamedTuple):
    """A saddle point. Its φ is −∞ if there is none."""

    coordinates: Vector
    free_entropy: Float[Array, ""]


def has_rivals(problem: Problem) -> bool:
    """Whether they are looked for. A deformed sphere is only reached gradually, on one branch."""
    return not problem.one_branch and problem.model.prior.sphere_deformation is None


def _answered(problem: Problem, order: FullOrder) -> FullOrder:
    """With the overlaps and the norm that the prior gives in these fields."""
    fields, log_zeta = prior_site(problem, order)
    mean, variance = slope_and_curvature(log_zeta, fields.nodes)
    overlap = fields.average(mean**2)
    square = overlap + fields.average(variance)
    if problem.has_multiplier:
        least, plain = mode_orders(problem, order).precision.min(), plain_overlaps(problem, order)
        order = with_least_precision(problem, order, least * plain.square**0.6)
    elif problem.model.prior.on_sphere:
        order = order._replace(precision=order.precision * square**0.6)
    if not problem.free_norm:
        return order._replace(overlap=problem.power * jnp.minimum(overlap / square, 1 - 1e-9))
    return order._replace(overlap=jnp.minimum(overlap, (1 - 1e-9) * square), self_overlap=square)


def _settled(problem: Problem, alpha: Array, order: FullOrder) -> tuple[FullOrder, Array, Array]:
    """From these conjugates: where the iteration ends, its φ, and how far A is above its aim."""

    def step(_: int, state: tuple[FullOrder, Array, Array]) -> tuple[FullOrder, Array, Array]:
        order = _answered(problem, state[0])
        phi, slope = jax.value_and_grad(replica_free_entropy, 2)(problem, alpha, order)
        conjugate, excess = jnp.maximum(order.conjugate - 2 * slope.overlap, 0), 0 * phi
        if problem.teacher is not None:
            most = 0.9999 * jnp.sqrt(order.overlap * problem.power)
            order = order._replace(
                teacher_overlap=jnp.clip(order.teacher_overlap + slope.teacher_conjugate, 0, most),
                teacher_conjugate=order.teacher_conjugate + slope.teacher_overlap / 2,
            )
        if problem.free_norm:
            excess = 2 * (slope.self_overlap + slope.overlap) * order.square
        return order._replace(conjugate=(order.conjugate + 7 * conjugate) / 8), phi, excess

    plain = problem.free_norm and problem.teacher is None and not problem.has_multiplier
    iterations = _ITERATIONS * (1 if plain else 3)
    return jax.lax.fori_loop(0, iterations, step, (order, jnp.zeros(()), jnp.zeros(())))


def _guesses(problem: Problem, alpha: Array) -> Float[Array, "guesses n"]:
    """The coordinates of the likeliest points; NaN where there are fewer."""
    prior, square = (
        problem.model.prior,
        problem.power * mean_square(problem.model.prior, jnp.float64),
    )

    @jax.jit  # which is then traced once
    def from_start(place: Array, share: Array) -> tuple[Vector, Array, Array]:
        precision = jnp.sinh(place) / square
        conjugate = share * (jnp.abs(precision) + 1 / square)
        held = 0.5 + jnp.sqrt(0.25 + conjugate * problem.power)
        precision = held if prior.on_sphere and not problem.has_multiplier else precision
        taught = (None, None)
        if problem.teacher is not None:
            taught = 0 * share, conjugate * (square / problem.power) ** 0.5  # type: ignore[assignment]
        order = FullOrder(
            0 * share,
            conjugate,
            None if prior.fixed_square else precision,
            *taught,
            square if problem.free_norm or problem.modes else None,
        )
        order = with_least_precision(problem, order, held) if problem.has_multiplier else order
        if problem.teacher is not None:
            order = order._replace(
                teacher_overlap=0.98 * (problem.power * _answered(problem, order).overlap) ** 0.5
            )
        order, phi, excess = _settled(problem, alpha, order)
        return to_coordinates(problem, order), phi, excess

    def scanned(start: tuple[Array, Array]) -> tuple[Vector, Array, Array]:
        return from_start(*start)

    if not problem.free_norm:
        return jax.lax.map(scanned, (0 * _STARTS, _STARTS))[0]
    places, shares = jnp.tile(_SCAN, len(_STARTS)), jnp.repeat(_STARTS, len(_SCAN))
    points, phi, excess = jax.lax.map(scanned, (places, shares))
    conjugates = jax.vmap(lambda point: to_order(problem, point).conjugate)(points)
    strays = (excess[:-1] >= 0) & (jnp.diff(phi) > _STRAYED) & (jnp.diff(conjugates) < 0)
    rises = ((excess[:-1] < 0) | strays) & (excess[1:] >= 0) & (jnp.diff(shares) == 0)
    # Both starts mostly lead to one point, which is taken once.
    half = len(_SCAN)
    twins = jnp.abs(points[half:-1] - points[: half - 1]).max(axis=1) < _ALIKE
    rises = rises.at[half:].set(rises[half:] & ~(twins & rises[: half - 1]))
    heights, best = jax.lax.top_k(jnp.where(rises, jnp.fmax(phi[:-1], phi[1:]), -jnp.inf), _SOLVED)

    def narrowed(interval: tuple[Array, Array]) -> Vector:
        index, wanted = interval

        def halve(_: int, state: tuple[Array, Array, Vector]) -> tuple[Array, Array, Vector]:
            lower, length = state[0], state[1] / 2
            point, height, excess = from_start(lower + length, shares[index])
            strayed = strays[index] & (height < phi[index + 1] - _STRAYED)
            lower = jnp.where((excess < 0) | strayed, lower + length, lower)
            return lower, length, jnp.where(strayed, state[2], point)

        first = places[index], places[1] - places[0], points[index + 1]
        return jax.lax.fori_loop(0, jnp.where(wanted, _HALVINGS, 0), halve, first)[2]

    wanted = heights > -jnp.inf
    return jnp.where(wanted[:, None], jax.lax.map(narrowed, (best, wanted)), jnp.nan)


def _informed(problem: Problem, alpha: Array, own: Vector) -> Branch:
    """Where the branch arrives when it is followed to a far greater load, and from there back."""

    def leg(start: Point, load: Array) -> tuple[Point, Array]:
        walk = walk_in_alpha(problem, start, load)
        return Point(walk.point[:-1], jnp.expm1(walk.point[-1])), walk.ending

    end, endings = jax.lax.scan(leg, Point(own, alpha), jnp.stack([3 * alpha + 0.25, alpha]))
    found = jnp.where(endings[1] == int(Status.ARRIVED), end.coordinates, jnp.nan)
    return Branch(found, replica_free_entropy(problem, alpha, to_order(problem, found)))


def rival_wins(best: Branch, rival: Branch) -> Array:
    """Of what `contest` returns: whether the dominant branch is another than `own`."""
    return (best.free_entropy > -jnp.inf) & (best.coordinates == rival.coordinates).all()


def contest(problem: Problem, alpha: Array, own: Vector, exists: Array) -> tuple[Branch, Branch]:
    """The branch that dominates at this load, and the best of those other than `own`.

    Nothing here has derivatives.
    """

    def solved(guess: Vector) -> Branch:
        walk = walk_in_alpha(problem, Point(guess, alpha), alpha, max_steps=2)
        found = jnp.where(walk.ending == int(Status.ARRIVED), walk.point[:-1], jnp.nan)
        return Branch(found, replica_free_entropy(problem, alpha, to_order(problem, found)))

    own = jnp.where(exists, own, jnp.nan)
    if problem.targets is None:
        points, phi = jax.lax.map(solved, jnp.vstack([own[None], _guesses(problem, alpha)]))
    else:  # each step of a scan would cost a sum over the targets
        first = Branch(own, replica_free_entropy(problem, alpha, to_order(problem, own)))
        points, phi = jax.tree.map(lambda *x: jnp.stack(x), first, _informed(problem, alpha, own))
    orders = jax.vmap(lambda x: to_order(problem, x))(points)
    other = ~(jnp.abs(points - points[:1]).max(axis=1) < 1e-3) & (orders.overlap > -1e-9)
    phi = jnp.where(other.at[0].set(True), phi, jnp.nan)
    places = [jnp.log(orders.square)]
    places += (
        []
        if problem.teacher is None
        else [jnp.log1p(-(orders.teacher_overlap**2) / (orders.square * problem.power))]
    )
    alike = jnp.all(jnp.stack([jnp.abs(x[:, None] - x[None]) < _ALIKE for x in places]), axis=0)
    undercut = jnp.any(alike & (phi[None] < phi[:, None] - TIE), axis=1)
    phi = jnp.where(undercut | jnp.isnan(phi), -jnp.inf, phi)
    best, rival = jnp.argmax(phi.at[0].add(TIE)), 1 + jnp.argmax(phi[1:])
    return Branch(points[best], phi[best]), Branch(points[rival], phi[rival])
