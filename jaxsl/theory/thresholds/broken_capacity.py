"""The capacity with broken symmetry. It differs only where the symmetric one is a bound."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.loop_derivatives import constant
from jaxsl.status import Status, or_nan, succeeded
from jaxsl.theory.broken.ansatz import Profile
from jaxsl.theory.broken.jammed import Jammed, at_capacity, open_ends
from jaxsl.theory.broken.saddle import QUADRATURE_TOLERANCE
from jaxsl.theory.broken.search import GAIN, Solution, add_steps, resumed
from jaxsl.theory.problem import Problem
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
