"""The replica-symmetric saddle point at one load, checked, and with its derivatives."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.backend.compiling import compiled
from jaxsl.models.declared import defines, is_described
from jaxsl.numerics.continuation import Curves, cut_at_folds
from jaxsl.numerics.derivatives import constant
from jaxsl.numerics.roots import Vector, by_autodiff, eigenvalues_of_two, implicit
from jaxsl.status import Status, first_of, or_nan, succeeded
from jaxsl.theory.problem import Problem, Solved, State, elementwise
from jaxsl.theory.symmetric.curves import trace_curves
from jaxsl.theory.symmetric.selection import (
    MOST_BRANCHES,
    TIE,
    Saddles,
    copy_of_teacher,
    entropy,
    has_copies,
    saddles,
    teacher_alone,
    why_none,
    zero_alone,
)
from jaxsl.theory.weights_side import FullOrder, Overlaps

# A result is refused if finer quadrature moves φ, γ₁ or γ₂ by these fractions of their size.
_QUADRATURE_TOLERANCES = (1e-5, 3e-4, 3e-4)
# With a free norm, A is 0 at α = 0, and a user's log ζ may divide by it. Smaller loads count as
# this.
_LEAST_ALPHA = 1e-9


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
        longitudinal: the eigenvalues of the map (q, m) → (q, m), in increasing order. The branch is
            lost where one reaches +1; below −1, plain iteration oscillates.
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
        rival: the dominant branch if this is not it, and else the best other stable one, with
            its `overlap`, `self_overlap` and `free_entropy`. It has no derivatives.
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
    def is_exact(self) -> Any:
        """Return whether nothing speaks against it as the measure: no instability, and no other
        branch."""
        exact = Status.CONVERGED, Status.TEACHER_ALONE, Status.SYMMETRIC, Status.FROZEN
        return np.isin(self._status, exact)

    @property
    def stability(self) -> Any:
        """Return "dominant", "metastable" or "unstable", or "none" where there is no solution."""
        names = {Status.METASTABLE: "metastable", Status.ZERO_ALONE: "metastable"}
        names[Status.REPELLING] = "unstable"
        name = np.vectorize(lambda code: names.get(code, "dominant"), otypes=[object])
        return np.where(self.converged, name(self._status), "none").tolist()

    @property
    def reason(self) -> Any:
        if self.rival is None:
            return super().reason
        given = self._status, self.free_entropy, self._zero, *self.rival
        with np.errstate(invalid="ignore"):  # NaN is compared where there is no solution
            return np.vectorize(_reason, otypes=[object])(*given).tolist()


def quadrature_fails(problem: Problem, alpha: Array, x: Vector, state: State) -> Array:
    """Return whether φ, γ₁ or γ₂ changes on a finer rule, as at a kink that the model did not list.

    Each γ squares a second derivative, so it feels a thin layer long before φ does.
    """
    finer = constant(problem).scaled(1.5).state(*constant((alpha, x)))
    coarse, fine = (jnp.append(one.free_entropy, one.gammas) for one in (state, finer))
    overlaps = state.order.overlaps
    floors = jnp.stack([1, overlaps.square**-2, overlaps.variance**2])
    allowed = jnp.array(_QUADRATURE_TOLERANCES) * (floors + jnp.abs(coarse))
    return ~jnp.all(jnp.abs(fine - coarse) <= allowed)


def is_suspect(problem: Problem, status: Array) -> Array:
    """Return whether a search that ended with this status should have its quadrature checked."""
    # An unlisted kink or layer can also derail a walk, which would then give the wrong reason.
    known = problem.model.channel is None and problem.factor.closed_form
    known = known and defines(type(problem.prior), "layers")
    return succeeded(status) | ((status == int(Status.FAILED)) & (not known))


def longitudinal(problem: Problem, alpha: Array, x: Vector) -> tuple[Array, State]:
    """Return the eigenvalues of the map (q, m) → (q, m) that the two sides make, and the state.

    A free norm follows at once, and the overlaps are taken in its units.
    """

    def equations(z: Vector) -> tuple[Array, State]:
        state = problem.state(alpha, z, z[-2:])
        return jnp.append(state.residual, state.order.overlaps.summary()[:2] + z[-2:]), state

    # The unknowns follow a change of the overlaps that the patterns see. The shift makes up the
    # rest.
    _, jacobian, state = by_autodiff(equations, jnp.append(x, jnp.zeros(2)))
    matrix = jnp.eye(2) - jnp.linalg.inv(jacobian)[-2:, -2:]
    return matrix[0, :1] if problem.teacher is None else eigenvalues_of_two(matrix), state


class Chosen(NamedTuple):
    """One of the saddle points at a load, before its derivatives are known.

    Attributes:
        coordinates: its unknowns. After a failure, they are those of the place that shows why.
        alone: whether it is the teacher alone.
    """

    coordinates: Vector
    status: Array
    alone: Array
    rival: Rival


def choose(found: Saddles, place: Array, failure: tuple[Array, Vector]) -> Chosen:
    """Return the saddle point in this place, with how it stands among the others."""
    phi, places = found.free_entropy, np.arange(MOST_BRANCHES + 1)
    exists = (place >= 0) & jnp.isfinite(phi[place])
    others = found.stable & (places != place)
    outweighed = (found.dominant >= 0) & (found.dominant != place)
    other = jnp.where(outweighed, found.dominant, jnp.argmax(jnp.where(others, phi, -jnp.inf)))
    rival = Rival(found.overlaps.overlap[other], found.overlaps.square[other], phi[other])
    status = first_of(
        (jnp.logical_not(found.complete), Status.TOO_MANY_BRANCHES),
        (~exists, failure[0]),
        (~found.stable[place], Status.REPELLING),
        (found.dominant != place, Status.METASTABLE),
        (place == MOST_BRANCHES, Status.TEACHER_ALONE),
    )
    x = jnp.where(exists, found.coordinates[place], failure[1][:-1])
    rival = Rival(*(jnp.where(others.any(), y, jnp.nan) for y in rival))
    return Chosen(x, status, exists & (place == MOST_BRANCHES), rival)


def solvable(problem: Problem, alpha: Array) -> Array:
    """Return the load at which the equations are solved, with the derivatives of `alpha`."""
    if not problem.weights.free_norm or is_described(problem.prior):
        return alpha
    return alpha + jax.lax.stop_gradient(jnp.maximum(_LEAST_ALPHA - alpha, 0))


@compiled
def choose_all(
    problem: Problem, curves: Curves, alpha: Array, start: Vector | None
) -> tuple[Chosen, Saddles]:
    """Return at each load the saddle point that `solve` gives, and all the others."""
    pieces = cut_at_folds(curves)

    def at(alpha: Array) -> tuple[Chosen, Saddles]:
        found = saddles(problem, pieces, alpha, start)
        found = found._replace(complete=found.complete & curves.complete)
        place = found.dominant if problem.teacher is None else found.reached
        place = place if start is None else jnp.where(jnp.isfinite(found.free_entropy[0]), 0, place)
        return choose(found, place, why_none(problem, curves, alpha)), found

    return elementwise(at, solvable(problem, alpha))


def saddle_equations(parameters: tuple[Problem, Array], x: Vector) -> Vector:
    """Return the saddle-point equations of a problem at one load."""
    return parameters[0].state(parameters[1], x).residual


def overlap_fields(problem: Problem, overlaps: Overlaps, plain: Overlaps) -> dict[str, Any]:
    """Return the fields of a `SaddlePoint` that follow from its overlaps."""
    error = plain.overlap - 2 * plain.teacher_overlap + 1
    # Under a symmetry, rounding may leave q just below 0.
    q = plain.overlap + jax.lax.stop_gradient(jnp.maximum(-plain.overlap, 0))
    return {
        "overlap": q,
        "self_overlap": plain.square,
        "overlaps": q[None],
        "sizes": jnp.zeros(0),
        "teacher_overlap": None if problem.teacher is None else plain.teacher_overlap,
        "generalization_error": problem.patterns.generalization_error(overlaps),
        "mean_squared_error": None if problem.model.channel is None else error,
    }


def _or_teacher(problem: Problem, alpha: Array, alone: Array, values: dict[str, Any]) -> Any:
    """Return these fields, or those of the teacher alone, where no weight is free to vary."""
    phi, plain = teacher_alone(problem, alpha)
    overlaps, zero = copy_of_teacher(problem, plain.teacher_overlap), jnp.zeros(())
    order = FullOrder(overlaps, jax.tree.map(lambda _: zero + jnp.inf, values["_order"].conjugates))
    own = values | overlap_fields(problem, overlaps._replace(variance=zero), plain)
    own |= {"free_entropy": jnp.where(alone, phi, 0), "entropy": zero, "replicon": zero + 1}
    own |= {"gamma_1": zero + jnp.nan, "gamma_2": zero, "longitudinal": jnp.zeros(2)}
    own |= {"_order": order, "order": problem.weights.public(order)}
    return jax.tree.map(lambda a, b: jnp.where(alone, a, b), own, values)


def _measured(problem: Problem, alpha: Array, chosen: Chosen) -> SaddlePoint:
    x = implicit(saddle_equations, (problem, alpha), chosen.coordinates)
    eigenvalues, state = longitudinal(problem, alpha, x)
    count = entropy(problem, alpha, state) if problem.prior.discrete else None
    values = overlap_fields(problem, state.order.overlaps, state.weights.plain) | {
        "free_entropy": state.free_entropy,
        "entropy": count,
        "replicon": state.replicon,
        "gamma_1": state.gammas[0],
        "gamma_2": state.gammas[1],
        "longitudinal": eigenvalues,
        "order": problem.weights.public(state.order),
        "_order": state.order,
    }
    if has_copies(problem):
        values = _or_teacher(problem, alpha, chosen.alone, values)
    suspect = is_suspect(problem, chosen.status) & ~chosen.alone
    status = first_of(
        (suspect & quadrature_fails(problem, alpha, x, state), Status.QUADRATURE),
        (chosen.status != int(Status.CONVERGED), chosen.status),
        # A count that is exactly 0, as beside the teacher, comes out as rounding of either sign.
        (count is not None and count < -TIE, Status.NEGATIVE_ENTROPY),
        (state.replicon < 0, Status.UNSTABLE),
    )
    zero = zero_alone(*constant((problem, alpha)))
    return SaddlePoint(status, **or_nan(status, values), rival=chosen.rival, _zero=zero)


@compiled
def measure(problem: Problem, alpha: Array, chosen: Chosen) -> SaddlePoint:
    """Return the results at saddle points that were chosen, with their derivatives."""
    flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[alpha.ndim :]), chosen)
    loads = solvable(problem, alpha).ravel()

    def at(k: Array) -> SaddlePoint:
        return _measured(problem, loads[k], jax.tree.map(lambda x: x[k], flat))

    return elementwise(at, np.arange(alpha.size).reshape(alpha.shape))


def find_saddles(problem: Problem, alpha: Array, start: Vector | None) -> tuple[Chosen, Saddles]:
    """Return `choose_all` for a problem whose curves are still to be traced."""
    problem, alpha, start = constant((problem, alpha, start))
    return choose_all(problem, trace_curves(problem, alpha), alpha, start)


def solve_problem(problem: Problem, alpha: Array, start: Vector | None = None) -> SaddlePoint:
    """Return what `solve` does, for a problem that is already checked."""
    return measure(problem, alpha, find_saddles(problem, alpha, start)[0])
