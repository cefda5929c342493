"""An ansatz: its order parameters, their coordinates, and the function that they minimise.

The ansatz at capacity, for weights on the sphere.

There q_k → 1, with m_l = μ_l V. Then Vφ is the same function of scaled order parameters, once V is
set to 1 and each integral is replaced by its largest term. The capacity is the least α at which it
can vanish.
"""

from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.scipy.stats import norm
from jaxtyping import Array, Float

from jaxsl.backend.compiling import compiled
from jaxsl.models.factor import Factor, panels
from jaxsl.models.inferred import hull_of
from jaxsl.models.model import Model
from jaxsl.models.prior import Prior
from jaxsl.numerics.averages import Layer
from jaxsl.numerics.derivatives import constant
from jaxsl.numerics.optimization import Derivatives
from jaxsl.numerics.roots import Vector, implicit
from jaxsl.theory.broken.free_entropy import Levels, energy, entropy_and_energy
from jaxsl.theory.problem import Problem


class Profile(NamedTuple):
    """The coordinates of an ansatz, taken apart on the host so that levels can be added.

    Attributes:
        gaps: 1 − q_l/Q, for l from 0 to k.
        sizes: m₁ to m_k.
        conjugates: the log of each step of q̂, over what it would be on the plain sphere.
        others: the coordinates that do not depend on k.
    """

    gaps: np.ndarray
    sizes: np.ndarray
    conjugates: np.ndarray
    others: np.ndarray


class Steps(eqx.Module):
    """k steps of breaking at the load α. φ is stationary in the first coordinates, and a minimum
    in the rest.

    The first are the conjugates, and then whichever of A, Q, m and m̂ the problem has. They are
    taken in units that make them 0 on the plain sphere, and so barely move with the others. The
    rest are the log-odds of each step's share of what is left to Q, and of each m_l/m_{l+1}.
    """

    problem: Problem
    alpha: Array
    k: int = eqx.field(static=True)
    jammed: ClassVar[bool] = False  # the last overlap is Q itself

    def with_steps(self, k: int) -> Any:
        """The same ansatz with another k."""
        return type(self)(self.problem, self.alpha, k)

    @property
    def logs(self) -> np.ndarray:
        """Which of the stationary coordinates are logarithms."""
        problem = self.problem
        others = [True] * problem.prior.on_sphere + [False, True] * problem.weights.free_norm
        others += [False] * 2 * (problem.teacher is not None)
        return np.array([True] * (self.k + 1) + others)

    def _shape(self, odds: Vector, square: Any) -> tuple[Array, Array, Array]:
        """The steps of q, the sizes, and V."""
        shares, ratios = odds[: self.k + 1], odds[self.k + 1 :]
        gaps = square * jnp.exp(jnp.cumsum(jax.nn.log_sigmoid(-shares)))
        sizes = jnp.exp(jnp.cumsum(jax.nn.log_sigmoid(ratios)[::-1])[::-1])
        return jnp.append(square, gaps[:-1]) * jax.nn.sigmoid(shares), sizes, gaps[-1]

    def levels(self, x: Vector) -> Levels:
        """The order parameters at these coordinates."""
        problem, others = self.problem, x[self.k + 1 : len(self.logs)]
        square = jnp.exp(others[1]) if problem.weights.free_norm else jnp.ones(())
        steps, sizes, variance = self._shape(x[len(self.logs) :], square)
        responses = variance + jnp.append(jnp.cumsum((sizes * steps[1:])[::-1])[::-1], 0)
        first, own, taught = responses[0], jnp.ones(()), (None, None)
        if problem.teacher is not None:
            overlap, own = jnp.sqrt(steps[0]) * jnp.tanh(others[-2]), jnp.cosh(others[-2]) ** -2
            taught = overlap, jnp.sinh(others[-1]) * jnp.sqrt(square) / first  # type: ignore[assignment]
        conjugates = jnp.exp(x[: self.k + 1]) * steps.at[0].multiply(own)
        conjugates /= responses * jnp.append(first, responses[:-1])
        # Below this sum, the averages diverge for a prior with Gaussian tails.
        precision: Any = sizes @ conjugates[1:]
        if problem.prior.fixed_square:
            precision = None
        else:
            precision += (jnp.sinh if problem.weights.free_norm else jnp.exp)(others[0]) / first
        return Levels(steps, conjugates, sizes, variance, square, precision, *taught)

    def value(self, x: Vector) -> Float[Array, ""]:
        """φ."""
        entropy, energy = entropy_and_energy(self.problem, self.levels(x))
        return entropy + self.alpha * energy

    def finer_value(self, x: Vector) -> Float[Array, ""]:
        """The value with half as many nodes again, as a check."""
        finer = type(self)(self.problem.scaled(1.5), self.alpha, self.k)
        return constant(finer).value(constant(x))

    def profile(self, x: np.ndarray) -> Profile:
        """The coordinates, taken apart."""
        conjugates, others, odds = np.split(x, [self.k + 1, len(self.logs)])
        gaps = np.cumprod(scipy.special.expit(-odds[: self.k + 1]))
        sizes = np.cumprod(scipy.special.expit(odds[: self.k : -1]))[::-1]
        return Profile(gaps, sizes, conjugates, others)

    def coordinates(self, profile: Profile) -> np.ndarray:
        """The inverse of `profile`."""
        shares = -scipy.special.logit(profile.gaps / np.append(1, profile.gaps[:-1]))
        ratios = scipy.special.logit(profile.sizes / np.append(profile.sizes[1:], 1))
        return np.concatenate([profile.conjugates, profile.others, shares, ratios])

    def stationary(self, root: Any) -> Vector:
        """Coordinates at which the gradient vanishes, with their derivatives in the problem."""
        return implicit(gradient, self, jnp.asarray(root))

    def derivatives(self) -> Derivatives:
        """Those of `value`, for a search on the host."""
        leaves, structure = jax.tree.flatten(self)

        def at(x: np.ndarray, rows: int) -> tuple[float, np.ndarray, np.ndarray]:
            ansatz = jax.tree.unflatten(structure, leaves)
            value, slope, hessian = map(np.array, _derivatives(ansatz, x, np.int32(rows)))
            return float(value), slope, hessian[:rows]

        return at


def gradient(ansatz: Steps, x: Vector) -> Vector:
    """The saddle-point equations."""
    return jax.grad(ansatz.value)(x)


@compiled
def _derivatives(ansatz: Steps, x: Any, rows: Any) -> tuple[Array, Array, Array]:
    """One program serves for any number of the Hessian's rows."""
    (value, slope), change = jax.linearize(jax.value_and_grad(ansatz.value), x)
    identity = jnp.eye(x.size)

    def fill(row: Array, hessian: Array) -> Array:
        return hessian.at[row].set(change(identity[row])[1])

    return value, slope, jax.lax.fori_loop(0, rows, fill, identity)


Ends = tuple[Any, Any]  # None where it is open
_BLUR = 0.15


class _Nearest(Factor):
    """V log Z tends to minus half the square distance from ω to the support."""

    ends: Ends

    def log_weight(self, s: Array) -> Array:
        return jnp.zeros_like(s)

    def log_partition(self, omega: Array, variance: Array) -> Array:
        return -((omega - jnp.clip(omega, *self.ends)) ** 2) / 2

    def convolution_layers(self, variance: Array) -> list[Layer]:
        return [(end, jnp.sqrt(variance)) for end in self.ends if end is not None]


class _Likeliest(Prior):
    """V log ζ tends to the greatest Bw − Aw²/2 on the support."""

    ends: Ends
    on_sphere: ClassVar[bool] = True

    def log_partition(self, precision: Array, field: Array) -> Array:
        w = jnp.clip(field / precision, *self.ends)
        return w * (field - precision * w / 2)

    def layers(self, precision: Array) -> tuple[Layer, ...]:
        return tuple((precision * end, jnp.ones(())) for end in self.ends if end is not None)


def open_ends(problem: Problem) -> tuple[bool, ...]:
    """Which ends of the prior's support are at infinity. The problem must have its numbers."""
    return tuple(bool(jnp.isinf(end)) for end in hull_of(problem.prior)[:2])


def at_capacity(problem: Problem, unbounded: tuple[bool, ...]) -> Problem:
    """The problem of which `Jammed` is an ansatz."""
    lower, *_, upper = (x if x is None else jnp.asarray(x) for x in panels(problem.factor))
    hull = hull_of(problem.prior)[:2]
    ends: Any = tuple(None if skip else end for end, skip in zip(hull, unbounded, strict=True))
    model = Model(_Likeliest(ends), _Nearest((lower, upper)))
    return problem.with_model(model)


class Jammed(Steps):
    """k steps with q_k = 1. Its sizes are the μ_l, and its `alpha` only has to be of order 1."""

    k: int = eqx.field(static=True)
    jammed: ClassVar[bool] = True

    def _shape(self, odds: Vector, square: Any) -> tuple[Array, Array, Array]:
        shares, ratios = odds[: self.k], odds[self.k : -1]
        gaps = jnp.exp(jnp.append(0, jnp.cumsum(jax.nn.log_sigmoid(-shares))))
        logs = jnp.cumsum(jnp.append(jax.nn.log_sigmoid(ratios), odds[-1])[::-1])[::-1]
        return gaps * jnp.append(jax.nn.sigmoid(shares), 1), jnp.exp(logs), jnp.ones(())

    def value(self, x: Vector) -> Float[Array, ""]:
        """log α."""
        entropy, cost = entropy_and_energy(self.problem, self.levels(x), jammed=True)
        return jnp.log(entropy / -cost)

    def contacts(self, x: Vector) -> Float[Array, ""]:
        """The share of the patterns that touch their wall."""
        levels = self.levels(x)
        # The grid cannot hold a jump. This smooth one differs from it by the cube of its width.
        width = _BLUR * jax.lax.rsqrt(1 / levels.steps[-1] + levels.sizes[-1])

        def changed(size: Array) -> Array:
            def last(omega: Array) -> Array:
                ends = zip((1, -1), self.problem.factor.ends, strict=True)  # type: ignore[attr-defined]
                past = [s * (end - omega) / width for s, end in ends if end is not None]
                touching = sum(norm.cdf(u) + u * norm.pdf(u) / 2 for u in past)
                return self.problem.patterns.log_z(omega, levels.variance) + size * touching

            return energy(self.problem, levels, last, jammed=True)

        return jax.jvp(changed, (jnp.zeros(()),), (jnp.ones(()),))[1]

    def profile(self, x: np.ndarray) -> Profile:
        conjugates, others, odds = np.split(x, [self.k + 1, len(self.logs)])
        factors = np.append(scipy.special.expit(odds[self.k : -1]), np.exp(odds[-1]))
        gaps = np.append(np.cumprod(scipy.special.expit(-odds[: self.k])), 0)
        return Profile(gaps, np.cumprod(factors[::-1])[::-1], conjugates, others)

    def coordinates(self, profile: Profile) -> np.ndarray:
        gaps, sizes = profile.gaps[:-1], profile.sizes
        logit = scipy.special.logit
        odds = -logit(gaps / np.append(1, gaps[:-1])), logit(sizes[:-1] / sizes[1:])
        return np.concatenate([profile.conjugates, profile.others, *odds, np.log(sizes[-1:])])
