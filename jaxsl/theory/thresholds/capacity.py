"""The capacity: the load beyond which there is no solution. It depends on the prior's support."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.models.factor import is_hard, panels
from jaxsl.models.inferred import Hull, atoms_of, hull_of
from jaxsl.models.model import Model
from jaxsl.models.prior import Prior
from jaxsl.numerics.averages import Rule
from jaxsl.numerics.bisection import bisect
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.continuation import EXACT
from jaxsl.numerics.newton import Vector, newton
from jaxsl.numerics.tails import log_cdf, truncated
from jaxsl.status import Status, first_of
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.branch import GREATEST_ALPHA
from jaxsl.theory.symmetric.free_entropy import hard_limit
from jaxsl.theory.symmetric.measure import entropy, teacher_is_a_solution
from jaxsl.theory.symmetric.order import FullOrder
from jaxsl.theory.symmetric.weights import field_mixture
from jaxsl.theory.thresholds.along_branch import BranchKind
from jaxsl.theory.thresholds.kind import Located, ThresholdKind

# log a is looked for within ± this. A best value at either end means a norm of 0 or ∞.
_WIDEST = 18.0


def _zero_is_a_solution(problem: Problem) -> Any:
    """With room to spare. At κ = 0 it is the one trivial solution, which does not count."""
    lower, upper = problem.model.factor.support
    return jnp.logical_and(lower < 0, upper > 0) & (not problem.model.prior.on_sphere)


class Frozen(BranchKind):
    """The entropy of discrete weights reaches 0."""

    def excess(self, problem: Problem, alpha: Array, order: FullOrder) -> Array:
        return entropy(problem, alpha, order)

    def obstacle(self, problem: Problem) -> Array:
        values = atoms_of(problem.model.prior, jnp.float64).values
        zero = _zero_is_a_solution(problem) & is_hard(problem.model.factor) & jnp.any(values == 0)
        return first_of(
            (jnp.isnan(values).any(), Status.UNKNOWN_SUPPORT),
            (zero | teacher_is_a_solution(problem), Status.NO_CAPACITY),
        )


class _Counting(Prior):
    """The atoms of a prior, each with the weight 1."""

    atoms: Array
    masses: Array

    def __init__(self, prior: Prior) -> None:
        self.atoms, log_masses = atoms_of(prior, jnp.float64)
        self.masses = jnp.where(jnp.isinf(log_masses), log_masses, 0)

    def atom_log_weights(self, atoms: Array) -> Array:
        return self.masses


class Capacity(Frozen):
    """For discrete weights: the entropy reaches 0, with every value counted alike."""

    def suited_to(self, problem: Problem) -> ThresholdKind:
        if problem.model.prior.discrete:
            return self
        return SphereCapacity() if problem.has_multiplier else IntervalCapacity()

    def restated(self, problem: Problem) -> Problem:
        prior = problem.model.prior
        if prior.fixed_square or prior.on_sphere:
            return problem
        model = Model(_Counting(prior), problem.model.factor)
        return Problem(
            model, problem.teacher, problem.resolution, False, None, problem.spectrum, problem.modes
        )


def _gain_of_mode(
    problem: Problem, hull: Hull, stiffness: Array, pull: Array, noise: Array
) -> Array:
    """E max (bw − aw²/2) over the interval, for b = pull·w₀ + √noise·z."""
    total = (noise + pull**2) / 2
    for share, mean, variance in field_mixture(problem, noise, pull, fold=False):
        for side, end in ((-1, hull.lower), (1, hull.upper)):
            closed = jnp.isfinite(end)
            x = side * (mean - stiffness * jnp.where(closed, end, 0)) / jnp.sqrt(variance)
            tail = truncated(x)
            beyond = variance * jnp.exp(log_cdf(x)) * (tail.variance + tail.excess**2) / 2
            total -= share * jnp.where(closed, beyond, 0)
    return total / stiffness


class _Hard(NamedTuple):
    """Weights at capacity: E[√λ zw], Q and m through the covariance, and ‖w‖²/N."""

    response: Array
    square: Array
    overlap: Array
    plain_square: Array


def _hard_weights(
    problem: Problem, hull: Hull, stiffness: Array, pull: Array, held: Array
) -> _Hard:
    """Those with w = clip((√λ z + λ·pull·w₀)/(λ·stiffness + held)), in the mode λ."""
    modes = problem.modes or Rule(jnp.ones(1), jnp.ones(1))

    def gain(a: Array, pull: Array, noise: Array, held: Array) -> Array:
        each = jax.vmap(lambda x: _gain_of_mode(problem, hull, x * a + held, x * pull, x * noise))
        return modes.average(each(modes.nodes))

    by_a, overlap, by_noise, by_held = jax.grad(gain, (0, 1, 2, 3))(
        stiffness, pull, jnp.ones(()), held
    )
    return _Hard(2 * by_noise, -2 * by_a, overlap, -2 * by_held)


def _log_distance(problem: Problem, square: Array, overlap: Array) -> Array:
    """log Q E[2Φ(u) d²]."""
    angle = jnp.arctanh(overlap / jnp.sqrt(square * problem.power))
    return jnp.log(square * hard_limit(problem, angle, jnp.sqrt(square))[0])


class IntervalCapacity(ThresholdKind):
    """The capacity of weights that fill an interval, where q → Q.

    Each weight is then w = clip((z + μw₀)/a) with z standard normal, and 2Vφ tends to
    E[zw]² − αQ E[2Φ(u) d²], with d as in `hard_limit`. The capacity is where the maximum of that
    over μ and a is 0. On the sphere, a follows from Q = 1 instead. The root is (asinh μ, log a,
    log Q, log(1 + α)), with μ = 0 for random labels.
    """

    def _weights(self, problem: Problem, hull: Hull, x: Array, u: Array) -> _Hard:
        """At μ = sinh x and a = √(1 + μ²)·exp u, in units of the patterns' size."""
        pull, unit = jnp.sinh(x) if problem.teacher is not None else 0 * x, problem.power**-0.5
        stiffness = jnp.sqrt(1 + pull**2) * jnp.exp(u)
        return _hard_weights(problem, hull, unit * stiffness, unit * pull, 0 * u)

    def _logs(self, problem: Problem, hull: Hull, x: Array, u: Array) -> tuple[Array, Array]:
        """log α and log Q."""
        response, square, overlap, _ = self._weights(problem, hull, x, u)
        return 2 * jnp.log(response) - _log_distance(problem, square, overlap), jnp.log(square)

    def residual(self, problem: Problem, root: Vector, status: Array) -> Vector:
        hull, (x, u, log_square, log_load) = hull_of(problem.model.prior), root
        (load, square), along_x = jax.jvp(
            lambda x: self._logs(problem, hull, x, u), (x,), (jnp.ones(()),)
        )
        _, along_u = jax.jvp(lambda u: self._logs(problem, hull, x, u), (u,), (jnp.ones(()),))
        if problem.model.prior.on_sphere:
            first, second = along_x[0] - along_u[0] * along_x[1] / along_u[1], square
        else:
            pinned = jnp.abs(u) > _WIDEST - 0.5
            first, second = along_x[0], jnp.where(pinned, u - jnp.sign(u) * _WIDEST, along_u[0])
        first = x if problem.teacher is None else first
        return jnp.stack([first, second, square - log_square, load - jnp.log(jnp.expm1(log_load))])

    def _guess(self, problem: Problem, hull: Hull) -> Vector:
        def row(x: Array) -> Vector:
            def logs(u: Array) -> tuple[Array, Array]:
                return self._logs(problem, hull, x, u)

            if problem.model.prior.on_sphere:
                u = bisect(lambda u: logs(u)[1] > 0, jnp.array(-8.0), jnp.array(8.0), 30)[None]
            else:
                u = jnp.linspace(-_WIDEST, _WIDEST, 145)
            load, square = jax.vmap(logs)(u)
            # With both ends close on the scale of the field, rounding swamps Q.
            sound = (jnp.exp(u) * (hull.upper - hull.lower) > 1e-4) & jnp.isfinite(load)
            score = jnp.where(sound, load, -jnp.inf) + jnp.where(jnp.abs(u) == _WIDEST, 1e-9, 0)
            best = jnp.argmax(score)
            return jnp.stack([x, u[best], square[best], jnp.logaddexp(0, score[best])])

        rows = jax.lax.map(row, jnp.zeros(1) if problem.teacher is None else jnp.linspace(0, 8, 33))
        return rows[jnp.argmax(rows[:, -1])]

    @compiled
    def locate(self, problem: Problem) -> Located:
        prior, hull = problem.model.prior, hull_of(problem.model.prior)
        guess = self._guess(problem, hull)
        root = newton(lambda z: self.residual(problem, z, first_of()), guess, EXACT, 30)
        lower, *_, upper = panels(problem.model.factor)
        convex = (lower is None or lower >= 0) if upper is None else lower is None and upper <= 0
        ends = jnp.abs(jnp.stack([hull.lower, hull.upper]))
        convex &= jnp.all((ends < 1e-6) | jnp.isinf(ends))
        zero = _zero_is_a_solution(problem) & (hull.lower < 1e-6) & (hull.upper > -1e-6)
        status = first_of(
            (not is_hard(problem.model.factor), Status.NO_CAPACITY),
            (~hull.filled, Status.UNKNOWN_SUPPORT),
            (zero | teacher_is_a_solution(problem), Status.NO_CAPACITY),
            (~root.converged, Status.FAILED),
            (prior.on_sphere & jnp.logical_not(convex), Status.UPPER_BOUND),
        )
        return Located(root.value, status)

    def overlap(self, problem: Problem, root: Vector) -> Array:
        """Q; or NaN, if the norm is free to shrink or has to grow without end."""
        if problem.model.prior.on_sphere:
            return jnp.ones(())
        square = self._weights(problem, hull_of(problem.model.prior), *root[:2]).plain_square
        return jnp.where(jnp.abs(root[1]) > _WIDEST - 0.5, jnp.nan, square)

    def resolved(self, problem: Problem, root: Vector) -> Array:
        return root[-1] < jnp.log(GREATEST_ALPHA)


class SphereCapacity(IntervalCapacity):
    """On the sphere with a covariance, where Q is free and a multiplier holds ‖w‖.

    The root is (asinh μ, a, the log of the weakest mode's stiffness, log(1 + α)). Its μ and a are
    those that the patterns ask for, which makes α stationary.
    """

    def _at(self, problem: Problem, hull: Hull, root: Vector) -> tuple[Array, Array, Array, Array]:
        """asinh μ and a as the patterns ask for them, log ‖w‖²/N, and log α."""
        assert problem.modes is not None
        held = jnp.exp(root[2]) - problem.modes.nodes.min() * root[1]
        found = _hard_weights(problem, hull, root[1], jnp.sinh(root[0]), held)
        distance, slopes = jax.value_and_grad(_log_distance, (1, 2))(problem, *found[1:3])
        pull = 0 * distance if problem.teacher is None else -found.response * slopes[1] / 2
        load = 2 * jnp.log(found.response) - distance
        return jnp.arcsinh(pull), found.response * slopes[0], jnp.log(found.plain_square), load

    def residual(self, problem: Problem, root: Vector, status: Array) -> Vector:
        x, a, square, load = self._at(problem, hull_of(problem.model.prior), root)
        return jnp.stack([x - root[0], a - root[1], square, load - jnp.log(jnp.expm1(root[3]))])

    def _guess(self, problem: Problem, hull: Hull) -> Vector:
        """The best of a scan of μ, and of the ratio of the outermost modes' stiffnesses."""
        assert problem.modes is not None
        spread = jnp.ptp(problem.modes.nodes)
        flat = spread < 1e-6 * problem.power

        def row(given: Array) -> Array:
            x, rise = given[0], jnp.where(flat, 0, jnp.expm1(given[1]) / jnp.where(flat, 1, spread))

            def point(u: Array) -> Array:
                return jnp.stack([x, rise * jnp.exp(u), u])

            reach = jnp.array(_WIDEST)
            u = bisect(lambda u: self._at(problem, hull, point(u))[2] > 0, -reach, reach, 30)
            _, a, _, load = self._at(problem, hull, point(u))
            load = jnp.where(jnp.isfinite(load), load, -jnp.inf)
            return jnp.stack([x, jnp.where(flat, a, point(u)[1]), u, jnp.logaddexp(0, load)])

        pulls = np.zeros(1) if problem.teacher is None else np.linspace(0, 8, 33)
        grid = np.reshape(np.meshgrid(pulls, np.linspace(-6, 14, 41)), (2, -1)).T
        rows = jax.lax.map(row, grid)
        return rows[jnp.argmax(rows[:, -1])]
