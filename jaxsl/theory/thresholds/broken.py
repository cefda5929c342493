"""The capacity with broken symmetry. It differs only where the symmetric one is a bound.

Gardner's transition, at which the states of one step of breaking become unstable.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array

from jaxsl.backend.compiling import compiled
from jaxsl.numerics.derivatives import constant
from jaxsl.numerics.roots import Vector, implicit
from jaxsl.status import Status, gave_up, or_nan, succeeded
from jaxsl.theory.broken.ansatz import Jammed, Profile, Steps, at_capacity, gradient, open_ends
from jaxsl.theory.broken.free_entropy import gammas
from jaxsl.theory.broken.saddle import QUADRATURE_TOLERANCE, search
from jaxsl.theory.broken.search import GAIN, Solution, add_steps, resumed
from jaxsl.theory.problem import Problem
from jaxsl.theory.thresholds.along_branch import Dat
from jaxsl.theory.thresholds.capacity import Capacity
from jaxsl.theory.thresholds.kind import BrokenKind, Located, Threshold, searched


@compiled
def _finer(ansatz: Jammed, root: Array) -> Array:
    return ansatz.finer_value(root)


@compiled
def _load(ansatz: Jammed, root: Array) -> Array:
    return jnp.exp(ansatz.value(root))


@compiled
def _measured(ansatz: Jammed, root: Array) -> dict[str, Array]:
    x = ansatz.stationary(root)
    alpha, levels = jnp.exp(ansatz.value(x)), ansatz.levels(x)
    steps = {"overlaps": jnp.cumsum(levels.steps), "sizes": levels.sizes}
    contacts = alpha * ansatz.contacts(x)
    return {"alpha": alpha, "overlap": jnp.ones(()), "contacts": contacts, **steps}


def _ansatz(problem: Problem, like: Any) -> Jammed:
    unbounded = tuple(end is None for end in like.problem.prior.ends)
    return Jammed(at_capacity(problem, unbounded), like.alpha, like.k)


class BrokenCapacity(BrokenKind):
    """The least α at which the free entropy of k steps falls to −∞."""

    def relocate(self, problem: Problem, near: Located | None) -> Located:
        kind = Capacity().suited_to(problem)
        plain = kind.locate(kind.restated(problem))
        root, status, bound = plain.root, Status(int(plain.status)), plain.value
        if status != Status.UPPER_BOUND:
            return searched(status, bound)
        family = Jammed(at_capacity(problem, open_ends(problem)), jnp.ones(()), 1)
        solution = resumed(family, near.solution) if near and near.solution else None
        if solution is None:
            # The symmetric root gives m = tanh x. A first step is placed between m² and 1.
            m = np.tanh(float(root[0]))
            taught = [] if problem.teacher is None else [np.arctanh(m), np.arcsinh(m)]
            flat = Profile(np.zeros(1), np.empty(0), np.zeros(1), np.array([0.0, *taught]))
            solution = add_steps(family, Solution(None, np.empty(0), flat, np.log(bound)), self.rsb)
        if solution.ansatz is None:
            return searched(status if succeeded(solution.status) else solution.status, bound)
        error = abs(_finer(solution.ansatz, jnp.asarray(solution.point)) - solution.value)  # type: ignore[arg-type]
        sound = error < QUADRATURE_TOLERANCE * (1 + abs(solution.value))
        status = solution.status if sound else Status.QUADRATURE
        return searched(status, np.exp(solution.value), solution)

    def load(self, problem: Problem, found: Located) -> Any:
        if found.solution is None:
            return super().load(problem, found)
        return _load(_ansatz(problem, found.solution.ansatz), jnp.asarray(found.solution.point))

    def with_derivatives(self, problem: Problem, found: Located) -> Threshold:
        code, full = jnp.asarray(found.status, jnp.int32), self.rsb == "full"
        if found.solution is None:
            kind = Capacity().suited_to(problem)
            plain = kind.find(kind.restated(problem))
            exact = int(found.status) == Status.CONVERGED
            if problem.prior.discrete and exact:
                code = jnp.asarray(Status.FROZEN, jnp.int32)
            elif problem.prior.on_sphere and not problem.prior.discrete:
                m = jnp.asarray(kind.locate(constant(problem)).root[0])
                contacts = plain.alpha * problem.patterns.hard_limit(m)[1]
                plain = dataclasses.replace(plain, contacts=contacts)
            error = (0.0 if exact else np.nan) * plain.alpha if full else None
            return dataclasses.replace(or_nan(code, plain), _status=code, error=error)
        ansatz = _ansatz(problem, found.solution.ansatz)
        values = _measured(ansatz, jnp.asarray(found.solution.point))
        if full:
            values["error"] = jnp.asarray(found.value * max(found.solution.error, GAIN))
        elif int(found.status) == Status.CONVERGED:  # a finite k is never marginal at capacity
            code = jnp.asarray(Status.MORE_STEPS, jnp.int32)
        return Threshold(code, **or_nan(code, values))


# A stable range is missed if it is narrower than this share of α.
_NARROWEST = 5e-3
# While a step is under this share of 1 − q₀, its replicon is too small to have a sign.
_YOUNG = 0.05


def _replicon(ansatz: Steps, x: Vector) -> Array:
    first, second = gammas(ansatz.problem, ansatz.alpha, ansatz.levels(x))
    return 1 - first * second


@compiled
def _checks(ansatz: Steps, x: Vector) -> tuple[Array, Array]:
    return _replicon(ansatz, x), ansatz.finer_value(x)


def _equations(problem: Problem, root: Vector) -> Vector:
    ansatz = Steps(problem, jnp.exp(root[-1]), 1)
    return jnp.append(gradient(ansatz, root[:-1]), _replicon(ansatz, root[:-1]))


@compiled
def _measured_at_gardner(problem: Problem, root: Vector) -> dict[str, Array]:
    root = implicit(_equations, problem, root)
    levels = Steps(problem, jnp.exp(root[-1]), 1).levels(root[:-1])
    overlaps = jnp.cumsum(levels.steps)
    mean = overlaps[-1] - levels.sizes @ levels.steps[1:]
    steps = {"overlaps": overlaps, "sizes": levels.sizes}
    return {"alpha": jnp.exp(root[-1]), "overlap": mean, **steps}


class _Loads:
    """The one-step solutions that were tried. As α grows they are symmetric, stable, unstable
    and gone, though either of the middle two may be missing."""

    def __init__(self, problem: Problem, hint: Solution | None) -> None:
        self.problem, self.latest, self.trouble = problem, hint, Status.NO_STABLE_STEP

    def replicon(self, alpha: float) -> float:
        """+∞ where symmetry holds, and −∞ where there is no solution."""
        load = jnp.asarray(alpha, jnp.float64)
        solution = self.latest and resumed(Steps(self.problem, load, 1), self.latest)
        solution = solution or search(self.problem, load, 1)
        if solution.ansatz is None or not succeeded(solution.status):
            self.trouble = solution.status if gave_up(solution.status) else self.trouble
            return np.inf if succeeded(solution.status) and solution.profile else -np.inf
        if solution.profile.gaps[1] > (1 - _YOUNG) * solution.profile.gaps[0]:
            return np.inf
        self.latest = solution
        replicon, finer = _checks(solution.ansatz, jnp.asarray(solution.point))
        self.sound = abs(finer - solution.value) < QUADRATURE_TOLERANCE * (1 + abs(solution.value))
        return float(replicon)


class Gardner(BrokenKind):
    """The replicon of one step falls to 0, after it has been positive."""

    def __check_init__(self) -> None:
        if self.rsb not in (0, 1):
            raise ValueError('The "gardner" threshold is that of one step. Give rsb=1, or no rsb.')

    def relocate(self, problem: Problem, near: Located | None) -> Located:
        if near is None:
            first = Dat().locate(problem)
            if not succeeded(first.status):
                return searched(Status(int(first.status)))
        alpha = near.value if near else 1.1 * first.value
        loads = _Loads(problem, near.solution if near else None)
        low, high = (0.0, np.inf), (np.inf, -np.inf)  # each a load, and its replicon
        for _ in range(40):
            value = loads.replicon(alpha)
            low, high = ((alpha, value), high) if value > 0 else (low, (alpha, value))
            if np.isfinite(low[1] + high[1]) or high[0] < low[0] * (1 + _NARROWEST):
                break
            bracketed = low[0] > 0 and high[0] < np.inf
            alpha = np.sqrt(low[0] * high[0]) if bracketed else alpha * 1.2 ** np.sign(value)
        if not np.isfinite(low[1] + high[1]):
            return searched(loads.trouble)
        ends = low[0], high[0]
        alpha = scipy.optimize.brentq(lambda x: np.clip(loads.replicon(x), -9, 9), *ends, rtol=1e-9)
        if not abs(loads.replicon(alpha)) < 1e-5:
            return searched(Status.FAILED)
        return searched(Status.CONVERGED if loads.sound else Status.QUADRATURE, alpha, loads.latest)

    def with_derivatives(self, problem: Problem, found: Located) -> Threshold:
        code = jnp.asarray(found.status, jnp.int32)
        if found.solution is None:
            nothing = sum(jnp.sum(x) for x in jax.tree.leaves(problem)) * jnp.nan
            return Threshold(code, nothing, nothing)
        root = jnp.append(found.solution.point, np.log(found.value))
        return Threshold(code, **or_nan(code, _measured_at_gardner(problem, root)))
