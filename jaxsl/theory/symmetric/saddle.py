"""The replica-symmetric saddle point at one load, and `free_entropy`."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsl.models.covariance import Covariance
from jaxsl.models.declared import defines
from jaxsl.models.factor import only_walls
from jaxsl.models.inferred import mean_square
from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.derivatives import slope
from jaxsl.numerics.implicit import implicit
from jaxsl.numerics.loop_derivatives import constant
from jaxsl.numerics.newton import rising_root
from jaxsl.status import Status, first_of, or_nan, succeeded
from jaxsl.theory.float64 import as_float64, elementwise, in_float64
from jaxsl.theory.problem import Problem, make_problem, refuse_channel
from jaxsl.theory.solved import Solved
from jaxsl.theory.symmetric.branch import at_load, solvable_alpha, walk_to
from jaxsl.theory.symmetric.free_entropy import replica_free_entropy
from jaxsl.theory.symmetric.measure import best_copy, entropy, zero_alone
from jaxsl.theory.symmetric.order import (
    FullOrder,
    Order,
    to_coordinates,
    to_order,
    with_least_precision,
)
from jaxsl.theory.symmetric.rivals import TIE, contest, has_rivals, rival_wins
from jaxsl.theory.symmetric.sparse_limit import solve_limit
from jaxsl.theory.symmetric.stability import gammas, longitudinal
from jaxsl.theory.symmetric.weights import plain_overlaps, prior_site

# A result is refused if finer quadrature moves φ, γ₁ or γ₂ by these shares of their size.
_QUADRATURE_TOLERANCES = (1e-5, 3e-4, 3e-4)
# The log of the least precision on the sphere is looked for within ± this.
_MULTIPLIER_REACH = 30.0


class Rival(NamedTuple):
    """Another symmetric branch at the same load, or the teacher alone. NaN where there is none."""

    overlap: Any
    self_overlap: Any
    free_entropy: Any


def _reason(status: int, phi: float, zero: float, *rival: float) -> str:
    words = Status(status).reason
    if status == Status.METASTABLE and not np.isnan(rival).any():
        words += ": q = {:.6g}, Q = {:.6g}, φ = {:.6g}".format(*rival)
    if zero > phi + TIE:
        words += f". The single point w = 0 is left out, and would dominate, with φ = {zero:.6g}"
    return words


class SaddlePoint(Solved):
    """A saddle point. The teacher's fields are None for random labels.

    Attributes:
        overlap: q = w·w′/N, of two samples, on average.
        self_overlap: Q = ‖w‖²/N.
        free_entropy: φ, per weight.
        entropy: for discrete weights, the log of the number that share the measure, per weight.
        replicon: 1 − γ₁γ₂, positive where replica symmetry is stable.
        longitudinal: the eigenvalues of the map (q, m) → (q, m). The branch is lost where one
            reaches +1; below −1, plain iteration oscillates.
        teacher_overlap: m, of a sample with the teacher.
        generalization_error: of one sample on a fresh label, arccos(m/√(Q + Q·noise²))/π. With a
            channel, it is the mean square error of its field on a fresh pattern, Q − 2m + 1.
        mean_squared_error: with a channel, ‖⟨w⟩ − w₀‖²/N of the posterior mean, q − 2m + 1.
        order: all the order parameters, as `free_entropy` takes them.
        nonzero_fraction: the share of non-zero weights at h = ∞; None otherwise. In that limit
            there is no `order` or `longitudinal`, and γ₁ and γ₂ are scaled by (1 − q)^±2.
        overlaps: q₀ to q_k, with k steps of breaking. The replicon is then the last level's, and
            there is no `entropy`, `order` or `longitudinal`.
        sizes: m₁ to m_k. Two samples have the overlap q_l with probability m_{l+1} − m_l.
        error: for rsb="full", an estimate of how far more steps would lower φ.
        rival: the best other branch, with its `overlap`, `self_overlap` and `free_entropy`. It has
            no derivatives.
    """

    overlap: Any
    free_entropy: Any
    replicon: Any
    gamma_1: Any
    gamma_2: Any
    teacher_overlap: Any
    generalization_error: Any
    longitudinal: Any = None
    order: Any = None
    nonzero_fraction: Any = None
    self_overlap: Any = None
    entropy: Any = None
    overlaps: Any = None
    sizes: Any = None
    error: Any = None
    _order: Any = eqx.field(default=None, repr=False)
    _levels: Any = eqx.field(default=None, repr=False)
    rival: Any = None
    _zero: Any = eqx.field(default=None, repr=False)  # φ of w = 0 alone
    mean_squared_error: Any = None

    @property
    def reason(self) -> Any:
        if self.rival is None:
            return super().reason
        given = self._status, self.free_entropy, self._zero, *self.rival
        with np.errstate(invalid="ignore"):  # NaN is compared where there is no solution
            return np.vectorize(_reason, otypes=[object])(*given).tolist()


def quadrature_fails(problem: Problem, alpha: Array, order: FullOrder) -> Array:
    """Whether φ, γ₁ or γ₂ changes on a finer rule, as at a kink that the model did not list.

    Each γ squares a second derivative, so it feels a thin layer long before φ does.
    """
    coarse, fine = (
        jnp.stack([replica_free_entropy(rule, alpha, order), *gammas(rule, alpha, order)])
        for rule in (problem, problem.scaled(1.5))
    )
    floors = jnp.stack([1, order.square**-2, order.variance**2])
    allowed = jnp.array(_QUADRATURE_TOLERANCES) * (floors + jnp.abs(coarse))
    return ~jnp.all(jnp.abs(fine - coarse) <= allowed)


def suspect(problem: Problem, status: Array) -> Array:
    """Whether a walk that ended with this status should have its quadrature checked."""
    # An unlisted kink or layer can also derail the walk, which would then give the wrong reason.
    derailed = (status == int(Status.FAILED)) | (status == int(Status.TURNED_BACK))
    known = problem.targets is None and problem.model.factor.closed_form
    known = known and defines(type(problem.model.prior), "layers")
    return succeeded(status) | (derailed & (not known))


class Found(NamedTuple):
    """The saddle point that `solve` gives, with what was found beside it."""

    order: FullOrder
    status: Array
    rival: Rival
    outweighed: Array  # the branch that was walked to is not the measure


def _contested(
    problem: Problem, alpha: Array, x: Array, status: Array, keep: bool
) -> tuple[Array, Array, Rival, Array]:
    """Of the branch at x and its rivals, the dominant one, unless it is to be kept."""
    best, rival = contest(problem, alpha, x, succeeded(status))
    outweighed = rival_wins(best, rival)
    other = to_order(problem, rival.coordinates)
    other = plain_overlaps(problem, other)
    found = Rival(other.overlap, other.square, rival.free_entropy)
    own = to_order(problem, x)
    phi = jnp.where(succeeded(status), replica_free_entropy(problem, alpha, own), -jnp.inf)
    if problem.teacher is not None:
        alone, square = best_copy(problem, alpha)
        found = jax.tree.map(
            lambda a, b: jnp.where(alone > rival.free_entropy, a, b),
            Rival(square, square, alone),
            found,
        )
        outweighed |= alone > phi + TIE
    # With room to spare around w = 0, some branch has at least its free entropy.
    missed = jnp.array(False)
    if problem.targets is None and only_walls(factor := problem.model.factor):
        missed = jnp.logical_and(factor.support[0] < 0, factor.support[1] > 0)
        missed &= best.free_entropy < zero_alone(problem, alpha) - TIE
    if keep:
        outweighed |= missed
        status = first_of((succeeded(status) & outweighed, Status.METASTABLE), otherwise=status)
    else:
        x, status = jnp.where(outweighed, best.coordinates, x), jnp.where(outweighed, 0, status)
        status = first_of((missed, Status.FAILED), otherwise=status)
        own = plain_overlaps(problem, own)
        left = Rival(own.overlap, own.square, phi)
        found = jax.tree.map(lambda a, b: jnp.where(outweighed, a, b), left, found)
    exists = found.free_entropy > -jnp.inf
    return x, status, jax.tree.map(lambda y: jnp.where(exists, y, jnp.nan), found), outweighed


def checked_saddle(
    problem: Problem, alpha: Array, guess: Array | None = None, contested: bool = True
) -> Found:
    """The dominant branch. With a teacher, or from a guess, it is the one that a walk reaches.

    It fails where the quadrature does.
    """
    fixed = constant((problem, alpha))
    x, status = walk_to(*fixed, constant(guess))
    rival, outweighed = Rival(*jnp.full(3, jnp.nan)), jnp.array(False)
    if contested and has_rivals(problem):
        keep = guess is not None or problem.teacher is not None
        x, status, rival, outweighed = _contested(*fixed, x, status, keep)
    order = to_order(problem, implicit(at_load, (problem, alpha), x))
    coarse = suspect(problem, status) & quadrature_fails(problem, alpha, order)
    return Found(order, first_of((coarse, Status.QUADRATURE), otherwise=status), rival, outweighed)


def generalization_error(problem: Problem, overlap: Any) -> Array | None:
    """The error of a sample with this m/√Q, on a fresh noisy label."""
    if problem.teacher is None:
        return None
    return jnp.arccos(overlap / jnp.sqrt(problem.teacher_variance)) / jnp.pi


def teacher_errors(problem: Problem, order: FullOrder) -> dict[str, Array | None]:
    """The fields of a `SaddlePoint` that measure the student against its teacher."""
    if (m := order.teacher_overlap) is None or problem.targets is None:
        cosine = None if m is None else m / jnp.sqrt(order.square)
        return {"generalization_error": generalization_error(problem, cosine)}
    plain = plain_overlaps(problem, order)
    return {
        "generalization_error": order.square - 2 * m + problem.power,
        "mean_squared_error": plain.overlap - 2 * plain.teacher_overlap + 1,
    }


def _off_the_sphere(given: tuple[Problem, FullOrder], log_least: Array) -> Array:
    order = with_least_precision(*given, jnp.exp(log_least[0]))
    return -jnp.log(plain_overlaps(given[0], order).square)[None]


def _with_norm(problem: Problem, order: Order) -> FullOrder:
    """With the Q that the prior gives in these fields, which is the Q of any saddle point."""
    full = FullOrder(*order)
    if not problem.free_norm:
        return full._replace(self_overlap=problem.power) if problem.modes else full
    if problem.has_multiplier:
        fixed, reach = constant((problem, full)), jnp.array(_MULTIPLIER_REACH)
        root = rising_root(lambda x: _off_the_sphere(fixed, x[None])[0], -reach, reach, 0 * reach)
        least = implicit(_off_the_sphere, (problem, full), root[0][None])[0]
        full = with_least_precision(problem, full, jnp.exp(least))
    fields = prior_site(problem, full)[0]
    change = slope(
        lambda a: prior_site(problem, full._replace(precision=a))[1](fields.nodes),
        full.total_precision,
    )
    return full._replace(self_overlap=-2 * fields.average(change))


def _guess(problem: Problem, alpha: Array, start: Order | Array) -> Array:
    if isinstance(start, Order):
        return to_coordinates(problem, _with_norm(problem, start))
    # Every overlap is the one given, and the conjugates are those that the patterns ask for.
    one, square = jnp.ones(()), problem.power * mean_square(problem.model.prior, jnp.float64)
    most = (square * problem.power) ** 0.5
    taught = (None, None) if problem.teacher is None else (start * most, one)
    order = FullOrder(start * square, one, one, *taught)._replace(self_overlap=square)
    slopes = jax.grad(replica_free_entropy, argnums=2)(problem, alpha, order)
    asked = 1 - 2 * (slopes.overlap + slopes.self_overlap)
    order = order._replace(
        conjugate=1 - 2 * slopes.overlap, precision=asked if problem.free_norm else 1 / (1 - start)
    )
    if problem.teacher is not None:
        order = order._replace(teacher_conjugate=1 + slopes.teacher_overlap)
    if problem.has_multiplier:
        order = _with_norm(problem, Order(*order[:5]))._replace(self_overlap=square)
    return to_coordinates(problem, order)


def _unbroken(overlap: Array, square: Array) -> dict[str, Array]:
    steps = {"overlaps": overlap[None], "sizes": jnp.zeros(0)}
    return {"overlap": overlap, "self_overlap": square, **steps}


def _solve_one(problem: Problem, alpha: Array, start: Order | Array | None) -> SaddlePoint:
    if problem.model.prior.threshold_jump is not None:
        refuse_channel(problem, "h = inf")
        values, status = solve_limit(problem, alpha)
        values["generalization_error"] = generalization_error(problem, values["teacher_overlap"])
        return SaddlePoint(
            status, **or_nan(status, values | _unbroken(values["overlap"], jnp.ones(())))
        )
    alpha = solvable_alpha(problem, alpha)
    order, status, rival, _ = checked_saddle(
        problem, alpha, None if start is None else _guess(problem, alpha, start)
    )
    phi = replica_free_entropy(problem, alpha, order)
    first, second = gammas(problem, alpha, order)
    count = entropy(problem, alpha, order) if problem.model.prior.discrete else None
    status = first_of(
        (status != int(Status.CONVERGED), status),
        (count is not None and count < 0, Status.NEGATIVE_ENTROPY),
        (first * second > 1, Status.UNSTABLE),
    )
    plain = plain_overlaps(problem, order)
    values = {
        **_unbroken(plain.overlap, plain.square),
        "free_entropy": phi,
        "entropy": count,
        "replicon": 1 - first * second,
        "gamma_1": first,
        "gamma_2": second,
        "longitudinal": longitudinal(problem, alpha, order),
        "teacher_overlap": plain.teacher_overlap,
        **teacher_errors(problem, order),
        "order": Order(*order[:5]),
        "_order": order,
    }
    zero = zero_alone(*constant((problem, alpha)))
    return SaddlePoint(status, **or_nan(status, values), rival=rival, _zero=zero)


@compiled
def solve_problem(problem: Problem, alpha: Array, start: Order | Array | None) -> SaddlePoint:
    """`solve`, for a problem that is already checked."""
    return elementwise(lambda alpha: _solve_one(problem, alpha, start), alpha)


def as_order(problem: Problem, order: Order) -> Order:
    if not isinstance(order, Order):
        raise TypeError(f"order must be a theory.Order, such as solve(...).order, not {order!r}.")
    has_a, taught = not problem.model.prior.fixed_square, problem.teacher is not None
    if problem.model.prior.discrete and order.precision is None:  # as for weights of ±1
        order = order._replace(precision=0.0)
    fields = []
    for name, value, needed in zip(
        Order._fields, order, (1, 1, has_a, taught, taught), strict=True
    ):
        if needed and value is None:
            raise ValueError(f"The order parameters lack `{name}`, which this problem needs.")
        fields.append(jnp.asarray(value, jnp.float64) if needed else None)
    return Order(*fields)


@compiled
def _free_entropy(problem: Problem, alpha: Array, order: Order) -> Array:
    return elementwise(
        lambda a, o: replica_free_entropy(problem, a, _with_norm(problem, o)), alpha, order
    )


@in_float64
def free_entropy(
    model: Model,
    alpha: ArrayLike,
    order: Order,
    teacher: Teacher | None = None,
    *,
    covariance: Covariance = None,
    resolution: float = 1.0,
) -> Array:
    """φ as a function of the order parameters. `solve(...).order` is its saddle point.

    A free norm Q is set to the ⟨w²⟩ that the prior gives with these conjugates.
    """
    problem = make_problem(model, teacher, resolution, covariance)
    return _free_entropy(problem, as_float64("alpha", alpha, 0), as_order(problem, order))
