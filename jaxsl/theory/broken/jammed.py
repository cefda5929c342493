"""The ansatz at capacity, for weights on the sphere.

There q_k → 1, with m_l = μ_l V. Then Vφ is the same function of scaled order parameters, once V is
set to 1 and each integral is replaced by its largest term. The capacity is the least α at which it
can vanish.
"""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.scipy.stats import norm
from jaxtyping import Array, Float

from jaxsl.models.factor import Factor, panels
from jaxsl.models.inferred import hull_of
from jaxsl.models.model import Model
from jaxsl.models.prior import Prior
from jaxsl.numerics.averages import Layer
from jaxsl.numerics.newton import Vector
from jaxsl.theory.broken.ansatz import Profile, Steps
from jaxsl.theory.broken.free_entropy import energy, entropy_and_energy
from jaxsl.theory.problem import Problem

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
