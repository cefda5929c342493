"""State evolution: the overlaps that AMP has after each iteration, at large N.

One iteration applies the two sides of the replica-symmetric free entropy in turn:

    (q̂, A, m̂) = α·(E g², −E ∂g/∂ω, E g g₀)  at (q, V, m),      (q, V, m) = (E η², E ∂η/∂B, E w₀η)

So its fixed points are the saddle points, and it reaches only the stable ones. On the sphere, each
iteration also solves for the multiplier that restores the norm, as `jaxsl.amp` does.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxsl.backend.compiling import compiled
from jaxsl.models.instance import Covariance, Teacher
from jaxsl.models.model import Model
from jaxsl.models.parameters import Values, count
from jaxsl.models.prior import is_described
from jaxsl.numerics.derivatives import constant
from jaxsl.status import Status, first_of
from jaxsl.theory.problem import Problem, Solved, as_float64, elementwise, in_float64, make_problem
from jaxsl.theory.symmetric.free_entropy import on_the_sphere
from jaxsl.theory.symmetric.saddle import overlap_fields
from jaxsl.theory.symmetric.selection import teacher_alone
from jaxsl.theory.weights_side import Conjugates, Overlaps, WeightsResponse

# An informed start has this 1 − q/Q.
_INFORMED_VARIANCE = 1e-6
# V is held above this fraction of Q, as AMP holds it, so that samples may reach the teacher.
_LEAST_VARIANCE = 1e-12
# Under a mirror symmetry the first mean has this size in units of the prior's, for a channel and
# for a factor. `jaxsl.amp` starts from the first for a channel, and from exactly 0 for a factor.
_CHANNEL_NUDGE, _FACTOR_NUDGE = 0.1, 1e-3
# That mean has this cosine with the teacher, as a random direction has at N = 10⁴.
_COSINE = 1e-2
# An iteration is refused if a finer quadrature moves q/Q, m/√Q or log Q by more than this.
_QUADRATURE_TOLERANCE = 2e-4


class StateEvolution(Solved):
    """The overlaps after each iteration, along a last axis. The fields are those of `solve`.

    `converged` says that every iteration could be computed, and not that the overlaps have stopped
    moving. The values are NaN from the first iteration that could not.
    """

    overlap: Values
    self_overlap: Values
    teacher_overlap: Values | None
    generalization_error: Values | None
    bayes_error: Values | None
    mean_squared_error: Values | None


def _first_overlaps(problem: Problem, alpha: Array, informed: bool) -> Overlaps:
    """Return the overlaps that the first iteration starts from, through the covariance."""
    weights, prior, teacher = problem.weights, problem.prior, problem.teacher
    square = jnp.ones(())
    if not (prior.on_sphere or prior.fixed_square):
        slight = 0.0 if is_described(prior) else 1e-7  # A user's log ζ may divide by A.
        mean, variance = weights.moments(slight * weights.power / weights.unit, jnp.zeros(1))
        square = (mean**2 + variance)[0]
        if informed and teacher and (teacher.channel or teacher.factor):
            square = weights.teacher_scale**2  # The teacher's field then has units of its own.
    if informed:
        phi, copy = teacher_alone(problem, alpha)
        norm = jnp.where(phi > -jnp.inf, copy.teacher_overlap, square**0.5)
        q, m = ((1 - _INFORMED_VARIANCE) * weights.power * x for x in (norm**2, norm))
        return Overlaps(q, _INFORMED_VARIANCE * q, m)
    nudge = _FACTOR_NUDGE if problem.model.channel is None else _CHANNEL_NUDGE
    size = jnp.where(problem.patterns.student_is_even, nudge, 0) * square**0.5
    return Overlaps(*(weights.power * x for x in (size**2, square, _COSINE * size)))


def _iterated(problem: Problem, alpha: Array, iterations: int, informed: bool) -> WeightsResponse:
    """Return the weights' averages after each iteration."""

    def step(overlaps: Overlaps, _: None) -> tuple[Overlaps, WeightsResponse]:
        given = Conjugates(*(alpha * x for x in problem.patterns.respond(overlaps).conjugates))
        given = on_the_sphere(problem.weights, given) if problem.prior.on_sphere else given
        response = problem.weights.respond(given)
        new = response.overlaps
        least = _LEAST_VARIANCE * new.square
        return new._replace(variance=jnp.maximum(new.variance, least)), response

    return jax.lax.scan(step, _first_overlaps(problem, alpha, informed), length=iterations)[1]


@compiled
def _evolve(problem: Problem, alpha: Array, iterations: int, informed: bool) -> StateEvolution:
    """Return the state evolution at each load, after checking it on a finer quadrature."""

    def at(alpha: Array) -> StateEvolution:
        found = _iterated(problem, alpha, iterations, informed)
        finer = _iterated(constant(problem).scaled(1.5), constant(alpha), iterations, informed)
        gaps = jnp.abs(found.plain.summary() - finer.plain.summary()).max(axis=-1)
        short = problem.prior.on_sphere & (jnp.abs(found.square - 1) > _QUADRATURE_TOLERANCE)
        lost = short | ~(gaps < _QUADRATURE_TOLERANCE)
        status = first_of(
            (~lost.any(), Status.ITERATED),
            (short[jnp.argmax(lost)], Status.CONDENSED),
            (jnp.isnan(gaps[jnp.argmax(lost)]), Status.ITERATION_DIVERGED),
            otherwise=Status.QUADRATURE,
        )
        values = jax.vmap(lambda one: overlap_fields(problem, one.overlaps, one.plain))(found)
        del values["overlaps"], values["sizes"]
        mask = jnp.where(jax.lax.cummax(lost.astype(int)) > 0, jnp.nan, 1)
        return StateEvolution(status, **jax.tree.map(lambda x: mask * x, values))

    return elementwise(at, alpha)


@in_float64
def state_evolution(
    model: Model,
    alpha: ArrayLike,
    teacher: Teacher | None = None,
    iterations: int = 50,
    informed: bool = False,
    *,
    covariance: Covariance = None,
    resolution: float = 1.0,
) -> StateEvolution:
    """Return the overlaps of undamped AMP after each iteration, at the load α or at each of many.

    The iteration starts as `jaxsl.amp(..., damping=0, history=True)` does, from a mean of 0 and the
    prior's ⟨w²⟩. If the likelihood cannot tell w from −w, that mean would stay 0, so it starts a
    little towards the teacher. The result is differentiable in α, the model and the teacher.

    Args:
        informed: start next to the teacher instead. Where the two starts end on different
            branches, the teacher can be recovered in principle, but not by AMP.
        covariance: as for `solve`. It describes AMP with a variance for each of its eigenvectors.
        resolution: multiplies the number of quadrature nodes.
    """
    problem = make_problem(model, teacher, resolution, covariance)
    if informed and teacher is None:
        raise ValueError("An informed start needs a teacher to start next to.")
    load = as_float64("alpha", alpha)
    return _evolve(problem, load, count("iterations", iterations), bool(informed))
