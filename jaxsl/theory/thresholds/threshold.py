"""`threshold`: the load at which something happens, with its gradient."""

from jaxsl.catalog import BROKEN_THRESHOLDS, THRESHOLDS, check_choice, look_up
from jaxsl.models.covariance import Covariance
from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model
from jaxsl.numerics.compiling import remembered
from jaxsl.theory.broken.saddle import check_covered
from jaxsl.theory.broken.search import Breaking, checked
from jaxsl.theory.float64 import in_float64
from jaxsl.theory.problem import Problem, make_problem, refuse_channel
from jaxsl.theory.thresholds.kind import Threshold, ThresholdKind


def kind_named(name: str, problem: Problem, rsb: Breaking = 0) -> ThresholdKind:
    """The kind of threshold of this name. One that the problem rules out is refused."""
    check_choice("kind", name, THRESHOLDS | BROKEN_THRESHOLDS)
    if name == "capacity":
        refuse_channel(problem, 'The "capacity" threshold')
    if not checked(rsb) and name in THRESHOLDS:
        kind: ThresholdKind = look_up("kind", name, THRESHOLDS)()
        if kind.needs_teacher and problem.teacher is None:
            raise ValueError(f'The "{name}" threshold needs a teacher.')
        return kind.suited_to(problem)
    if name not in BROKEN_THRESHOLDS:
        raise ValueError(
            f'The "{name}" threshold is a property of the symmetric solution, and takes no rsb.'
        )
    check_covered(problem)
    return look_up("kind", name, BROKEN_THRESHOLDS)(checked(rsb))


@remembered
@in_float64
def threshold(
    model: Model,
    kind: str,
    teacher: Teacher | None = None,
    *,
    covariance: Covariance = None,
    resolution: float = 1.0,
    rsb: Breaking = 0,
) -> Threshold:
    """The least α at which something happens to the solutions.

    It is differentiable in every numeric parameter of the model and the teacher.

    Args:
        kind: "capacity" (no solution is left), "dat" (the replicon vanishes), "sl" (sampling by
            SL fails), "dynamical" or "kauzmann". With a teacher, a first-order transition has
            "recovery" (the teacher, or a branch near it, outweighs the first branch) and "spinodal"
            (the first branch vanishes). With a channel, SL fails from "sl" to "spinodal" only.
            "gardner" is where one step of breaking becomes unstable.
        covariance: as for `solve`.
        resolution: multiplies the number of quadrature nodes.
        rsb: for the capacity, the steps of replica symmetry breaking, or "full". With breaking it
            can be differentiated, but not traced by `jit` or `vmap`.
    """
    problem = make_problem(model, teacher, resolution, covariance)
    named = kind_named(kind, problem, rsb)
    return named.find(named.restated(problem))
