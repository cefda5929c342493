"""`threshold`: the load at which something happens, with its gradient."""

from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model
from jaxsl.numerics.newton import implicit
from jaxsl.theory import branch_conditions, tilted_conditions
from jaxsl.theory.compiling import compiled
from jaxsl.theory.condition import Condition, Located
from jaxsl.theory.precision import constant, in_float64, known
from jaxsl.theory.problem import Problem, make_problem
from jaxsl.theory.status import Solved, Status, first_of, or_nan

Kind = Literal["capacity", "dat", "dynamical", "kauzmann", "sl", "recovery", "spinodal"]
_CONDITIONS: dict[str, Condition] = {
    "capacity": branch_conditions.ZeroEntropy(),
    "dat": branch_conditions.Dat(),
    "dynamical": tilted_conditions.Dynamical(),
    "kauzmann": tilted_conditions.Kauzmann(),
    "sl": tilted_conditions.Sl(),
    "recovery": branch_conditions.Recovery(),
    "spinodal": branch_conditions.Spinodal(),
}


class Threshold(Solved):
    """A threshold.

    Attributes:
        alpha: the load.
        overlap: of two samples, at that load.
    """

    alpha: Any
    overlap: Any


def condition_of(problem: Problem, kind: str) -> Condition:
    """The equations of this kind of threshold. A kind that the labels rule out is refused."""
    if kind not in _CONDITIONS:
        raise ValueError(f"kind must be one of {', '.join(map(repr, _CONDITIONS))}, not {kind!r}.")
    if kind in ("recovery", "spinodal") and problem.teacher is None:
        raise ValueError(f'The "{kind}" threshold needs a teacher.')
    if kind in ("dynamical", "kauzmann", "sl") and problem.teacher is not None:
        raise ValueError(
            f'The "{kind}" threshold is for random labels only; leave out the teacher.'
        )
    if kind == "capacity" and problem.model.prior.on_sphere:
        return branch_conditions.SphereCapacity()
    return _CONDITIONS[kind]


@compiled
def vanishes(problem: Problem, kind: str) -> Array:
    """Whether this threshold is exactly 0."""
    return tilted_conditions.always_peaked(problem) & (kind in ("sl", "dynamical"))


def _reaches_deep(condition: Condition, problem: Problem) -> bool:
    """Whether the threshold may be set at a tilted overlap that is 1, or very nearly."""
    return problem.model.prior.discrete and isinstance(condition, tilted_conditions.TiltedCondition)


def _equations(parameters: tuple[Condition, Problem, Array], root: Array) -> Array:
    """What a threshold's derivatives come from."""
    condition, problem, status = parameters
    if _reaches_deep(condition, problem):
        # Near 1 − q = 1e-6 the usual rule gives the right ratio, but its derivatives are 1% off.
        problem = problem.scaled(1.5)
    return condition.residual(problem, root, status)


@compiled
def _with_derivatives(condition: Condition, problem: Problem, found: Located) -> Threshold:
    root = implicit(_equations, (condition, problem, found.status), found.root)
    return Threshold(
        found.status, *or_nan(found.status, (jnp.expm1(root[-1]), condition.overlap(root)))
    )


def _find(condition: Condition, problem: Problem) -> Threshold:
    return _with_derivatives(condition, problem, condition.locate(constant(problem)))


def _live_if(flag: Array, problem: Problem) -> Problem:
    """The problem, with derivatives only if `flag`. An unused branch then leaks no NaN."""
    return jax.tree.map(
        lambda x: jnp.where(flag, x, jax.lax.stop_gradient(x)) if eqx.is_inexact_array(x) else x,
        problem,
    )


def _either(flag: Array, first: Threshold, second: Threshold) -> Threshold:
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), first, second)


def find_threshold(problem: Problem, kind: str) -> Threshold:
    """`threshold`, for a problem that is already checked."""
    condition = condition_of(problem, kind)
    if not _reaches_deep(condition, problem):
        return _find(condition, problem)
    if kind == "kauzmann":
        # A second maximum at q = 1 is a single configuration. It wins where the entropy vanishes.
        found = condition.locate(constant(problem))
        frozen = found.status == int(Status.AT_THE_EDGE)
        usual = _with_derivatives(condition, _live_if(~frozen, problem), found)
        if known(~frozen):
            return usual
        return _either(frozen, _find(_CONDITIONS["capacity"], _live_if(frozen, problem)), usual)
    peaked = vanishes(constant(problem), kind)
    zero = Threshold(first_of(otherwise=Status.ALWAYS_PEAKED), jnp.zeros(()), jnp.zeros(()))
    return (
        zero
        if known(peaked)
        else _either(peaked, zero, _find(condition, _live_if(~peaked, problem)))
    )


@in_float64
def threshold(
    model: Model, kind: Kind, teacher: Teacher | None = None, *, resolution: float = 1.0
) -> Threshold:
    """The least α at which something happens to the replica-symmetric solution.

    It is differentiable in every numeric parameter of the model and the teacher.

    Args:
        kind: with any labels, "capacity" (q → 1 on the sphere; zero entropy for binary weights)
            or "dat" (the replicon vanishes). With random labels, "sl" (sampling by SL fails),
            "dynamical" or "kauzmann". With a teacher, "recovery" (the teacher alone outweighs
            the other solutions) or "spinodal" (the other solutions vanish).
        resolution: multiplies the number of quadrature nodes.
    """
    return find_threshold(make_problem(model, teacher, resolution), kind)
