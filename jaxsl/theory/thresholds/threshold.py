"""`threshold`: the load at which something happens, with its gradient."""

from jaxsl.catalog import THRESHOLDS, look_up
from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model
from jaxsl.theory.float64 import in_float64
from jaxsl.theory.problem import Problem, make_problem
from jaxsl.theory.thresholds.kind import Threshold, ThresholdKind


def kind_named(name: str, problem: Problem) -> ThresholdKind:
    """The kind of threshold of this name. One that the labels rule out is refused."""
    kind: ThresholdKind = look_up("kind", name, THRESHOLDS)()
    if kind.needs_teacher and problem.teacher is None:
        raise ValueError(f'The "{name}" threshold needs a teacher.')
    return kind.suited_to(problem)


@in_float64
def threshold(
    model: Model, kind: str, teacher: Teacher | None = None, *, resolution: float = 1.0
) -> Threshold:
    """The least α at which something happens to the replica-symmetric solution.

    It is differentiable in every numeric parameter of the model and the teacher.

    Args:
        kind: "capacity" (no solution is left), "dat" (the replicon vanishes), "sl" (sampling by
            SL fails), "dynamical" or "kauzmann". With a teacher, also "recovery" (the teacher
            alone outweighs the other solutions) or "spinodal" (the other solutions vanish).
        resolution: multiplies the number of quadrature nodes.
    """
    problem = make_problem(model, teacher, resolution)
    named = kind_named(kind, problem)
    return named.find(named.restated(problem))
