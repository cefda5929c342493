"""The diluted prior of Lage-Castellanos et al., arXiv 1209.5941: its limit h = ∞, and h_c.

The critical dilution h_c is where replica symmetry breaks. It is found by following the plain
sphere's saddle point as h grows, until the replicon vanishes.

The limit h = ∞ is taken under hard constraints, for p = 1 and p = 0. There q → 1, and each weight
is a thresholded field, w = f(b)/R with b = m̃w₀ + √q̃ z:

    f(b) = sign(b) max(|b| − τ, 0) for p = 1,       f(b) = b Θ(|b| − τ) for p = 0.

With Ψ = E ∫₀ᵇ f, and e(m) = −E[2Φ(u) d²]/2 for the distance d from ω to the factor's support,

    q̃ = −2αe,     m̃ = α e′(m),     R = 2 ∂Ψ/∂q̃,     E f² = R²,     m = (∂Ψ/∂m̃)/R.

These saddle points are unstable, so they are only estimates.
"""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from jaxsl.backend.compiling import compiled
from jaxsl.models.factors import Margin
from jaxsl.models.instance import Teacher
from jaxsl.models.likelihood import Factor, is_hard
from jaxsl.models.model import Model
from jaxsl.models.parameters import Values, positive
from jaxsl.models.priors import Diluted, Spherical
from jaxsl.numerics.continuation import Place, follow
from jaxsl.numerics.derivatives import constant
from jaxsl.numerics.roots import EXACT, Vector, bisect, implicit, newton
from jaxsl.numerics.tails import log_cdf, truncated
from jaxsl.status import Status, first_of, or_nan, succeeded
from jaxsl.theory.problem import (
    Fields,
    Problem,
    Solved,
    State,
    as_float64,
    elementwise,
    in_float64,
    make_problem,
    refuse_channel,
)
from jaxsl.theory.symmetric.saddle import (
    SaddlePoint,
    find_saddles,
    is_suspect,
    overlap_fields,
    quadrature_fails,
)
from jaxsl.theory.symmetric.selection import why_ended
from jaxsl.theory.thresholds.along_branch import on_branch
from jaxsl.theory.thresholds.boundary import Line, trace
from jaxsl.theory.thresholds.kind import Located, ThresholdKind
from jaxsl.theory.weights_side import Overlaps, stretch, unstretch

# τ/√q̃ is looked for up to this.
_GREATEST_THRESHOLD = 1e9
# At h = ∞, smaller loads are raised to this one.
_LEAST_ALPHA = 1e-12
# h_c is looked for up to here.
_GREATEST_DILUTION = 1e7


def _jump(problem: Problem) -> float:
    """Return the jump of f at its threshold, in units of τ: 1 for p = 0, and 0 for p = 1."""
    return problem.prior.threshold_jump or 0.0


def _moments(problem: Problem, tau: Array, variance: Array, signal: Array) -> tuple[Array, Array]:
    """Return Ψ, and the fraction ρ of non-zero weights."""
    weight, mean, spread = problem.weights.field_mixture(variance, signal).T[:, None]
    x = (jnp.vstack([mean, -mean]) - tau) / jnp.sqrt(spread)  # The rows are b > τ and b < −τ.
    mass, tail = weight * jnp.exp(log_cdf(x)), truncated(x)
    above = spread * (tail.variance + tail.excess**2) / 2
    above += _jump(problem) * tau * jnp.sqrt(spread) * tail.excess
    return jnp.sum(mass * above), jnp.sum(mass)


def _conjugates(problem: Problem, alpha: Array, x: Array) -> tuple[Array, Array]:
    """Return q̃ and m̃ at m = tanh x."""
    value, slope = jax.jvp(lambda x: problem.patterns.hard_limit(x)[0], (x,), (jnp.ones_like(x),))
    return alpha * value, -alpha * slope * jnp.cosh(x) ** 2 / 2


def _gaps(
    problem: Problem, conjugates: tuple[Array, Array], log_threshold: Array
) -> tuple[Array, Array, Array]:
    """Return log(E f²/R²), which rises with τ, the m that the weights have, and ρ."""
    tau = jnp.exp(log_threshold) * jnp.sqrt(conjugates[0])
    moments = jax.value_and_grad(_moments, (2, 3), has_aux=True)
    (potential, fraction), (response, overlap) = moments(problem, tau, *conjugates)
    squares = 2 * potential + (_jump(problem) * tau) ** 2 * fraction
    return jnp.log(squares) - 2 * jnp.log(2 * response), overlap / jnp.sqrt(squares), fraction


def _equations(parameters: tuple[Problem, Array], root: Vector) -> Vector:
    """Return the equations at h = ∞, for the root (atanh m, log(τ/√q̃))."""
    norm, overlap, _ = _gaps(parameters[0], _conjugates(*parameters, root[0]), root[1])
    return jnp.stack([norm, overlap - jnp.tanh(root[0])])


def _guess(problem: Problem, alpha: Array) -> Vector:
    """Return the first m that reproduces itself, with the τ that puts the weights on the sphere."""

    def at(x: Array) -> tuple[Array, Array]:
        conjugates = _conjugates(problem, alpha, x)
        ends = jnp.array(-12.0), jnp.log(_GREATEST_THRESHOLD)
        threshold = bisect(lambda u: _gaps(problem, conjugates, u)[0] < 0, *ends, 36)
        return threshold, _gaps(problem, conjugates, threshold)[1] - jnp.tanh(x)

    grid = 9.0 * jnp.linspace(0, 1, 129) ** 2
    thresholds, gaps = jax.vmap(at)(grid if problem.teacher is not None else grid[:1])
    first = jnp.argmax(gaps <= 0)
    return jnp.stack([grid[first], thresholds[first]])


def _solve_one(problem: Problem, alpha: Array) -> SaddlePoint:
    """Return the saddle point at h = ∞ and one load, with its derivatives."""
    alpha = alpha + jax.lax.stop_gradient(jnp.maximum(_LEAST_ALPHA - alpha, 0))
    fixed = constant((problem, alpha))
    guess = _guess(*fixed)
    found = newton(lambda root: (_equations(fixed, root), None), guess, EXACT, 30)
    x, threshold = implicit(_equations, (problem, alpha), found.value)
    fraction = _gaps(problem, _conjugates(problem, alpha, x), threshold)[2]
    first = alpha * problem.patterns.hard_limit(x)[1]
    # γ₂ = E f′²/R², and for p = 0 it squares the jump of f.
    infinite = _jump(problem) > 0
    overlaps = Overlaps(jnp.ones(()), jnp.zeros(()), jnp.tanh(x))
    values: Fields = overlap_fields(problem, overlaps, overlaps) | {
        "free_entropy": jnp.array(-jnp.inf),
        "replicon": jnp.array(-jnp.inf) if infinite else 1 - first / fraction,
        "gamma_1": first,
        "gamma_2": jnp.array(jnp.inf) if infinite else 1 / fraction,
        "nonzero_fraction": fraction,
    }
    status = first_of(
        (~found.converged & (guess[1] < -11), Status.NO_ROOM),
        (~found.converged, Status.FAILED),
        otherwise=Status.UNSTABLE,
    )
    return SaddlePoint(status, **or_nan(status, values))


@compiled
def solve_limit(problem: Problem, alpha: Array) -> SaddlePoint:
    """Return the saddle point at h = ∞ for each load. Its γ₁ and γ₂ are scaled by (1 − q)^±2."""
    refuse_channel(problem, "h = inf")
    if not is_hard(problem.factor):
        raise ValueError(f"h = inf needs hard constraints, such as Margin, not {problem.factor!r}.")
    return elementwise(lambda alpha: _solve_one(problem, alpha), alpha)


class CriticalDilution(Solved):
    """The least h at which the replicon vanishes, with the overlaps and the error there."""

    h: Values
    overlap: Values
    teacher_overlap: Values | None
    generalization_error: Values | None


@dataclasses.dataclass(frozen=True)
class DilutionBoundary:
    """The line h_c(α), with its slope dh/dα. `reason` says where and why it ends."""

    alpha: np.ndarray
    h: np.ndarray
    slope: np.ndarray
    converged: bool
    reason: str


class _Critical(ThresholdKind):
    """The threshold in h at a fixed load. A root holds the unknowns, and then `stretch(h)`."""

    alpha: Array

    def _at(self, problem: Problem, root: Vector) -> tuple[Problem, Place, State]:
        """Return the problem at the root's h, its equations with the replicon, and its state."""
        problem = eqx.tree_at(lambda one: one.prior.h, problem, unstretch(root[-1]))
        place, state = on_branch(problem, self.alpha, root, jnp.array(False))
        return problem, place._replace(event=state.replicon), state

    @compiled
    def _too_coarse(self, problem: Problem, root: Vector) -> Array:
        """Return whether the quadrature fails its check at this root."""
        problem, _, state = self._at(problem, root)
        return quadrature_fails(problem, self.alpha, root, state)

    @compiled
    def locate(self, problem: Problem) -> Located:
        """Follow the plain sphere's saddle point as h grows, until its replicon vanishes."""
        sphere = problem.with_model(Model(Spherical(), problem.factor))
        chosen, found = find_saddles(sphere, self.alpha, None)
        start = jnp.append(chosen.coordinates, 0)
        heading, last = jnp.zeros_like(start).at[-1].set(1), stretch(_GREATEST_DILUTION)
        walk = follow(
            lambda x: self._at(problem, x)[1], start, heading, last, event_tolerance=1e-10
        )
        ended = why_ended(self._at(problem, walk.point)[0], walk.point)
        status = first_of(
            (~succeeded(chosen.status), chosen.status),
            (found.states.replicon[found.reached] < 0, Status.UNSTABLE_UNDILUTED),
            (walk.ending == int(Status.ARRIVED), Status.NEVER),
            (walk.ending != int(Status.EVENT), ended),
        )
        coarse = is_suspect(problem, status) & self._too_coarse(problem, walk.point)
        return Located(walk.point, jnp.where(coarse, int(Status.QUADRATURE), status))

    def equations(self, problem: Problem, root: Vector, found: Located) -> Place:
        residual, allowed, replicon, _ = self._at(problem, root)[1]
        return Place(jnp.append(residual, replicon), allowed & (root[-1] > 0))

    def confirms(self, problem: Problem, root: np.ndarray) -> bool:
        return not self._too_coarse(problem, jnp.asarray(root))

    @compiled
    def measured(self, problem: Problem, found: Located) -> CriticalDilution:
        """Return the result at a root that `locate` found, with its derivatives."""
        root = self.implicit_root(problem, found)
        overlaps = self._at(problem, root)[2].order.overlaps
        fields = overlap_fields(problem, overlaps, overlaps)
        m, error = fields["teacher_overlap"], fields["generalization_error"]
        values = unstretch(root[-1]), overlaps.overlap, m, error
        return CriticalDilution(found.status, *or_nan(found.status, values))


def _problem(
    p: ArrayLike, teacher: Teacher | None, factor: Factor | None, resolution: float
) -> Problem:
    """Return the problem of the diluted prior at h = 0."""
    return make_problem(Model(Diluted(0.0, p), factor or Margin(0.0)), teacher, resolution)


@in_float64
def critical_dilution(
    p: ArrayLike,
    alpha: ArrayLike,
    teacher: Teacher | None = None,
    *,
    factor: Factor | None = None,
    resolution: float = 1.0,
) -> CriticalDilution:
    """Return the h at which `Diluted(h, p)` breaks replica symmetry, at one load α or an array.

    It is differentiable in p, α, the teacher and the factor, which is `Margin(0)` by default.
    """
    problem = _problem(p, teacher, factor, resolution)

    def at(alpha: Array) -> CriticalDilution:
        found = _Critical(constant(alpha)).locate(constant(problem))
        return _Critical(alpha).measured(problem, found)

    return elementwise(at, as_float64("alpha", alpha))


class _DilutionLine(Line):
    """The line of h_c, whose parameter is the load."""

    problem: Problem

    def at(self, parameter: Array | float) -> tuple[ThresholdKind, Problem]:
        return _Critical(jnp.float64(parameter)), self.problem


@in_float64
def dilution_boundary(
    p: float,
    start: float,
    stop: float,
    teacher: Teacher | None = None,
    *,
    factor: Factor | None = None,
    points: int = 30,
    resolution: float = 1.0,
) -> DilutionBoundary:
    """Trace h_c as α goes from `start` to `stop`, as `phase_boundary` traces a threshold."""
    ends = float(positive("start", start)), float(positive("stop", stop))
    line = trace(_DilutionLine(_problem(p, teacher, factor, resolution)), *ends, points)
    return DilutionBoundary(*dataclasses.astuple(line))
