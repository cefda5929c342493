"""The limit h = ∞ of the diluted prior under hard constraints, for p = 1 and p = 0.

There q → 1, and each weight is a thresholded field, w = f(b)/R with b = m̃w₀ + √q̃ z:

    f(b) = sign(b) max(|b| − τ, 0) for p = 1,       f(b) = b Θ(|b| − τ) for p = 0.

With Ψ = E ∫₀ᵇ f, and e(m) = −E[2Φ(u) d²]/2 for the distance d from ω to the factor's support,

    q̃ = −2αe,     m̃ = α e′(m),     R = 2 ∂Ψ/∂q̃,     E f² = R²,     m = (∂Ψ/∂m̃)/R.

These saddle points are unstable, so they are estimates.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.models.factor import is_hard
from jaxsl.numerics.bisection import bisect
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.implicit import implicit
from jaxsl.numerics.loop_derivatives import constant
from jaxsl.numerics.newton import EXACT, Vector, newton
from jaxsl.numerics.tails import log_cdf, truncated
from jaxsl.status import Status, first_of, or_nan
from jaxsl.theory.float64 import elementwise
from jaxsl.theory.problem import Problem, refuse_channel
from jaxsl.theory.sides.order import Overlaps
from jaxsl.theory.symmetric.saddle import SaddlePoint, overlap_fields

# τ/√q̃ is looked for up to this.
_GREATEST_THRESHOLD = 1e9
_LEAST_ALPHA = 1e-12


def _jump(problem: Problem) -> float:
    return problem.prior.threshold_jump or 0.0


def _moments(problem: Problem, tau: Array, variance: Array, signal: Array) -> tuple[Array, Array]:
    """Ψ, and the share ρ of non-zero weights."""
    parts = problem.weights.field_mixture(variance, signal)
    potential = share = jnp.zeros(())
    for weight, mean, spread in parts:  # b is symmetric, so b > τ counts twice
        x = (mean - tau) / jnp.sqrt(spread)
        mass, tail = 2 * weight * jnp.exp(log_cdf(x)), truncated(x)
        above = spread * (tail.variance + tail.excess**2) / 2
        above += _jump(problem) * tau * jnp.sqrt(spread) * tail.excess
        potential, share = potential + mass * above, share + mass
    return potential, share


def _conjugates(problem: Problem, alpha: Array, x: Array) -> tuple[Array, Array]:
    """q̃ and m̃ at m = tanh x."""
    value, slope = jax.jvp(lambda x: problem.patterns.hard_limit(x)[0], (x,), (jnp.ones_like(x),))
    return alpha * value, -alpha * slope * jnp.cosh(x) ** 2 / 2


def _gaps(
    problem: Problem, conjugates: tuple[Array, Array], log_threshold: Array
) -> tuple[Array, Array, Array]:
    """log(E f²/R²), which rises with τ; the m that the weights have; and ρ."""
    tau = jnp.exp(log_threshold) * jnp.sqrt(conjugates[0])
    moments = jax.value_and_grad(_moments, (2, 3), has_aux=True)
    (potential, share), (response, overlap) = moments(problem, tau, *conjugates)
    squares = 2 * potential + (_jump(problem) * tau) ** 2 * share
    return jnp.log(squares) - 2 * jnp.log(2 * response), overlap / jnp.sqrt(squares), share


def _equations(parameters: tuple[Problem, Array], root: Vector) -> Vector:
    norm, overlap, _ = _gaps(parameters[0], _conjugates(*parameters, root[0]), root[1])
    return jnp.stack([norm, overlap - jnp.tanh(root[0])])


def _guess(problem: Problem, alpha: Array) -> Vector:
    """The first m that reproduces itself, with the τ that puts the weights on the sphere."""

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
    alpha = alpha + jax.lax.stop_gradient(jnp.maximum(_LEAST_ALPHA - alpha, 0))
    fixed = constant((problem, alpha))
    guess = _guess(*fixed)
    found = newton(lambda root: (_equations(fixed, root), None), guess, EXACT, 30)
    x, threshold = implicit(_equations, (problem, alpha), found.value)
    share = _gaps(problem, _conjugates(problem, alpha, x), threshold)[2]
    first = alpha * problem.patterns.hard_limit(x)[1]
    # γ₂ = E f′²/R², and for p = 0 it squares the jump of f.
    infinite = _jump(problem) > 0
    overlaps = Overlaps(jnp.ones(()), jnp.zeros(()), jnp.tanh(x))
    values = overlap_fields(problem, overlaps, overlaps) | {
        "free_entropy": jnp.array(-jnp.inf),
        "replicon": jnp.array(-jnp.inf) if infinite else 1 - first / share,
        "gamma_1": first,
        "gamma_2": jnp.array(jnp.inf) if infinite else 1 / share,
        "nonzero_fraction": share,
    }
    status = first_of(
        (~found.converged & (guess[1] < -11), Status.NO_ROOM),
        (~found.converged, Status.FAILED),
        otherwise=Status.UNSTABLE,
    )
    return SaddlePoint(status, **or_nan(status, values))


@compiled
def solve_limit(problem: Problem, alpha: Array) -> SaddlePoint:
    """Return the saddle point at each load. Its γ₁ and γ₂ are scaled by (1 − q)^±2."""
    refuse_channel(problem, "h = inf")
    if not is_hard(problem.factor):
        raise ValueError(f"h = inf needs hard constraints, such as Margin, not {problem.factor!r}.")
    return elementwise(lambda alpha: _solve_one(problem, alpha), alpha)
