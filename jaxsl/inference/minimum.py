"""`mode`: the weights that maximize a convex measure on one instance.

They minimize the empirical risk −Σ log ψ(s_μ) − Σ log prior(wᵢ). Two methods are tried in turn, and
both see the model only through its proximal maps, so kinks and walls are met exactly.

1. AMP at zero temperature (Rangan, arXiv 1010.5141) takes two matrix products an iteration. On
   patterns with independent entries it needs a few dozen, and its fixed point is always the mode.
2. If that stalls, as on most real tables, the method of multipliers takes over, with Newton's
   method on its augmented Lagrangian (Li, Sun and Toh, arXiv 1607.05428). It is insensitive to the
   units of the columns and to their correlations.

Either has converged once the forces of the patterns and of the prior balance on every weight.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jaxsl.backend.compiling import can_use_float64, compiled
from jaxsl.backend.hardware import default_device, float64, platform, require_memory
from jaxsl.backend.loops import Iterated, iterate
from jaxsl.backend.padding import padded_rows
from jaxsl.inference.sites import EpProblem, ep_problem
from jaxsl.models.instance import Instance
from jaxsl.models.likelihood import nearest_allowed
from jaxsl.models.model import (
    Model,
    check_convex,
    checked_problem,
    concave_likelihood,
    concave_prior,
    with_proper_prior,
)
from jaxsl.models.parameters import cast
from jaxsl.numerics.derivatives import constant, settled
from jaxsl.numerics.proximal import Proximal
from jaxsl.patterns.linear_map import product
from jaxsl.status import Status, words

# The relative error of that balance, and of the constraints, at which each precision stops.
_TOLERANCES = {"float64": 1e-9, "float32": 1e-5}
# AMP is given up once its error is over 3·0.95^k after k iterations.
_SLOWEST_RATE = 0.95
# Newton's method goes on from where AMP stopped, if that error is already this small.
_NEAR = 1e-2
_MOST_NEWTON_STEPS = 300
# The Lagrangian's variances shrink by this factor while the multipliers converge slowly.
_SHRINK = 0.2


class Minimum(eqx.Module):
    """The mode of a measure on one instance.

    Attributes:
        weights: the minimizer, of shape (N,). It is NaN unless the search converged.
        stabilities: the stability of each pattern, or with a channel its field, of shape (M,).
        training_loss: the mean of −log ψ over the patterns, with ψ's normalization.
        converged: whether the conditions for a minimum hold to within rounding.
        iterations: the iterations of AMP and the steps of Newton's method together.
    """

    weights: Float[Array, " n"]
    stabilities: Float[Array, " m"]
    training_loss: Float[Array, ""]
    converged: Bool[Array, ""]
    iterations: Int[Array, ""]

    @property
    def reason(self) -> str | list[str]:
        """Why the search stopped, in words. For a batch it is a list."""
        return words(np.where(self.converged, Status.CONVERGED, Status.NO_MODE_FOUND))


class _Iterate(NamedTuple):
    """The weights, and a force and a variance for each of the M stabilities and the N weights."""

    weights: Float[Array, " n"]
    forces: Float[Array, " terms"]
    variances: Float[Array, " terms"]


class _Risk(eqx.Module):
    """The risk as a sum of M + N concave terms: one for each stability, and then each weight.

    Attributes:
        squares: the squared length of each column.
    """

    problem: EpProblem
    squares: Float[Array, " n"]

    def forward(self, w: Array, offsets: bool = True) -> Float[Array, " terms"]:
        """Return the argument of each term."""
        images = product(self.problem.rows, w)
        return jnp.append(images - self.problem.offsets if offsets else images, w)

    def backward(self, forces: Array) -> Float[Array, " n"]:
        """Return the total force on each weight."""
        return product(forces[: -self.problem.n], self.problem.rows) + forces[-self.problem.n :]

    def of_rows(self, now: _Iterate, images: Array) -> Proximal:
        """Return the proximal map of the patterns' terms. An absent row exerts no force."""
        s, forces, variances = (x[: len(self.problem.rows)] for x in (images, *now[1:]))
        loss = concave_likelihood(self.problem.model.factor)
        found = loss.proximal(1.0, variances, s - variances * forces, guess=s)
        return Proximal(*(jnp.where(self.problem.present, x, 0) for x in found))

    def proximal(self, now: _Iterate, images: Array) -> Proximal:
        """Return the proximal map of every term, at its argument less the Onsager term."""
        m, fields = len(self.problem.rows), images - now.variances * now.forces
        own = concave_prior(self.problem.model.prior).proximal(1.0, now.variances[m:], fields[m:])
        return jax.tree.map(jnp.append, self.of_rows(now, images), own)

    def error(self, found: Proximal, images: Array, total: Array, variances: Array) -> Array:
        """Return how far proximal points are from a minimum, as a relative error.

        The stabilities must be the `images` of the weights, and the `total` force must be 0.
        """
        m, info = len(self.problem.rows), jnp.finfo(total.dtype)
        lengths = jnp.abs(found.point) + jnp.abs(jnp.pad(self.problem.offsets, (0, total.size)))
        # A force cannot be known better than its term's curvature times the rounding of its point.
        rounding = 10 * info.eps / _TOLERANCES[total.dtype.name]
        forces = jnp.abs(found.force) - rounding * found.force_slope * lengths
        balance = total / (
            jnp.sqrt(self.squares) * jnp.linalg.norm(forces[:m]) + forces[m:] + info.tiny
        )
        reach = lengths[:m] + jnp.mean(lengths[:m]) + 1e-3 * jnp.sqrt(variances[:m])
        return jnp.abs(jnp.append(balance, (found.point - images)[:m] / reach)).max()

    def first_iterate(self) -> _Iterate:
        """Return the weights 0, with the variance that the prior gives to each stability."""
        problem = self.problem
        rows = problem.square * jnp.where(problem.present, jnp.sum(problem.rows**2, axis=1), 1)
        variances = jnp.append(rows, jnp.full(problem.n, problem.square))
        return _Iterate(jnp.zeros_like(self.squares), 0 * variances, variances)

    def newton_solver(self, found: Proximal) -> Callable[[Array], Array]:
        """Return the inverse of the Lagrangian's Hessian, slightly damped where that is flat."""
        rows, curvatures = self.problem.rows, -found.force_slope
        roots = jnp.sqrt(jnp.maximum(curvatures[: len(rows)], 0))[:, None] * rows
        hessian = product(roots.T, roots) + jnp.diag(curvatures[len(rows) :])
        damping = 100 * jnp.finfo(rows.dtype).eps * jnp.diag(hessian) + 1e-8 / self.problem.square
        return functools.partial(
            jax.scipy.linalg.cho_solve, jax.scipy.linalg.cho_factor(hessian + jnp.diag(damping))
        )


def _by_amp(risk: _Risk, tolerance: float) -> Iterated[tuple[_Iterate, Array]]:
    """Run AMP with V and A in proportion to the rows' and the columns' squared lengths."""
    problem, first = risk.problem, risk.first_iterate()
    m, count = len(problem.rows), jnp.sum(problem.present, dtype=first.weights.dtype)
    prior, least = concave_prior(problem.model.prior), jnp.finfo(count.dtype).eps

    def step(state: tuple[_Iterate, Array]) -> tuple[_Iterate, Array]:
        (w, forces, variances), images = state[0], risk.forward(state[0].weights)
        rows = risk.of_rows(state[0], images)
        found = jax.tree.map(jnp.append, rows, Proximal(w, forces[m:], 0 * w, 0 * w))
        total = risk.backward(found.force)
        precision = least / problem.square - risk.squares * jnp.sum(rows.force_slope) / count
        precision = jnp.sqrt(precision / variances[m:])  # The variances are damped.
        new = prior.proximal(precision, 1.0, total - forces[m:] + precision * w)
        ratio = product(risk.squares, new.point_slope) / (jnp.sum(risk.squares) * problem.square)
        own = (variances[:m] + (ratio + least) * first.variances[:m]) / 2
        after = _Iterate(
            new.point, jnp.append(rows.force, new.force), jnp.append(own, 1 / precision)
        )
        return after, risk.error(found, images, total, variances)

    def finished(state: tuple[_Iterate, Array], k: Array) -> Array:
        hopeful = state[1] < 3 * _SLOWEST_RATE ** k.astype(count.dtype)
        return (k > 1) & ((state[1] < tolerance) | ~hopeful)

    return iterate(step, finished, (first, jnp.ones_like(count)), 1000)


def _step_length(
    risk: _Risk, now: _Iterate, direction: Array, rise: Array
) -> tuple[Array, Proximal]:
    """Return a length up to 1 at which the Lagrangian has lost most of its first slope, `rise`."""
    images, moves = risk.forward(now.weights), risk.forward(direction, offsets=False)

    def tried(length: Array, short: Array, long: Array) -> tuple[Array, Array, Array, Array]:
        fraction = product(risk.proximal(now, images + length * moves).force, moves) / rise
        short, long = jnp.where(fraction > 0, length, short), jnp.where(fraction > 0, long, length)
        good = (jnp.abs(fraction) < 0.1) | ((fraction > 0) & ((length == 1) | (fraction < 0.5)))
        following = jnp.where(short > 0, jnp.sqrt(short * long), long / 8)
        return jnp.where(good, length, following), short, long, good

    one = jnp.ones_like(rise)
    start = one, 0 * one, one, ~(rise > 0)
    length = iterate(lambda x: tried(*x[:3]), lambda x, _: x[3], start, 50).state[0]
    return length, risk.proximal(now, images + length * moves)


def _by_multipliers(risk: _Risk, start: _Iterate, error: Array, tolerance: float) -> Iterated:
    """Take Newton's steps, and renew the multipliers whenever the Lagrangian is near its top."""

    def step(state: tuple[_Iterate, Array, Array]) -> tuple[_Iterate, Array, Array]:
        now, _, last_gap = state
        found = risk.proximal(now, risk.forward(now.weights))
        solve, total = risk.newton_solver(found), risk.backward(found.force)
        direction = solve(total)
        length, found = _step_length(risk, now, direction, product(direction, total))
        total, w = risk.backward(found.force), now.weights + length * direction
        error = risk.error(found, risk.forward(found.point[-w.size :]), total, now.variances)
        gap = product(now.variances, (found.force - now.forces) ** 2)
        renewed = product(solve(total), total) <= 0.1 * gap
        shrink = jnp.where(renewed & (gap > 0.01 * last_gap), _SHRINK, 1)
        done = error < tolerance
        forces = jnp.where(renewed | done, found.force, now.forces)
        after = _Iterate(jnp.where(done, found.point[-w.size :], w), forces, shrink * now.variances)
        return after, error, jnp.where(renewed, gap, last_gap)

    state = start, error, jnp.zeros_like(error)
    return iterate(step, lambda state, _: ~(state[1] >= tolerance), state, _MOST_NEWTON_STEPS)


def _search(risk: _Risk) -> tuple[_Iterate, Array, Array]:
    """Return where the two methods end, whether that is the minimum, and their iterations."""
    tolerance = _TOLERANCES[risk.squares.dtype.name]
    (now, error), first, _ = _by_amp(risk, tolerance)
    now = jax.tree.map(functools.partial(jnp.where, error < _NEAR), now, risk.first_iterate())
    (now, error, _), second, _ = _by_multipliers(risk, now, jnp.fmin(error, 1), tolerance)
    return now, error < tolerance, first + second


def _refinement(
    parameters: tuple[_Risk, Array], state: tuple[Array, Array, Array]
) -> tuple[Array, Array, Array]:
    """Take a step of both Newton's method and the multipliers. Its fixed point is the minimum.

    The state is the weights, the forces, and the weights' proximal points, which have exact zeros.
    """
    risk, now = parameters[0], _Iterate(*state[:2], parameters[1])
    found = risk.proximal(now, risk.forward(now.weights))
    w = now.weights + constant(risk).newton_solver(constant(found))(risk.backward(found.force))
    found = risk.proximal(now, risk.forward(w))
    return w, found.force, found.point[-w.size :]


@functools.partial(compiled, hot=True)
def _minimize(problem: EpProblem, m: int, dtype: DTypeLike) -> Minimum:
    """Return the minimum of a problem whose first m rows are the instance's own."""
    squares = jnp.sum(problem.rows**2, axis=0)
    risk = _Risk(problem, jnp.where(squares > 0, squares, 1))
    # One instance after another stays in a CPU's cache, and none waits for the slowest.
    search = jax.custom_batching.sequential_vmap(_search) if platform() == "cpu" else _search
    now, converged, iterations = search(constant(risk))
    state = now.weights, now.forces, now.weights
    weights = settled(_refinement, (risk, now.variances / 100), state)[2]
    weights *= jnp.where(converged, 1, jnp.nan)  # It is a product, so that derivatives are NaN too.
    stabilities = risk.forward(weights)[: len(problem.rows)]
    factor = problem.model.factor
    logs = factor.log_weight(nearest_allowed(factor, stabilities))
    loss = -(jnp.sum(logs, where=problem.present) + problem.constant) / m
    return Minimum(*cast((weights, stabilities[:m], loss), dtype), converged, iterations)


def mode(model: Model, instance: Instance) -> Minimum:
    """Return the weights that maximize a convex model's measure on one instance.

    That is empirical risk minimization: `Gaussian(√C)` with `Logistic()` is logistic regression,
    with `Hinge()` a support vector machine, and `Laplace` with `Linear` the LASSO. The patterns may
    be any table. Under `Laplace`, the weights that are off are exactly 0.

    The function is pure, so `vmap` maps it over instances or models, and it has implicit first
    derivatives in both. It computes in float64, except under `jit` or `grad` with x64 off.
    """
    factor = checked_problem(with_proper_prior(model), instance).factor
    check_convex(model.prior, factor)
    dtype, (m, n) = jnp.result_type(float), (instance.m, instance.n)
    require_memory(8 * n * (3 * m + 3 * n), f"The mode with N = {n} and M = {m}", default_device())
    with float64(can_use_float64(model, instance)):
        problem = ep_problem(Model(model.prior, factor), instance, padded_rows(m, n), reduced=False)
        return _minimize(problem, m, dtype)
