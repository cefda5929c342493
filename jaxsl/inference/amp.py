"""Approximate message passing: algorithm 1 of Demyanenko et al., arXiv 2502.16292."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.inference.drift import (
    Belief,
    Drift,
    Tilt,
    blank_belief,
    damp,
    denoise,
    site_moments,
)
from jaxsl.inference.patterns import Patterns, RightFactor, product
from jaxsl.models.inferred import is_rotation_invariant, mean_square
from jaxsl.models.model import Model


class Messages(NamedTuple):
    """What AMP remembers. With damping, each is a running average."""

    force: Float[Array, " m"]  # g times the patterns' `signs`, as the product Xᵀg takes it
    variance: Array  # the v that V is made from
    mean: Float[Array, " n"]  # the m that enters B
    gain: Array | None  # Σ_μ (‖X_μ‖² ∂_ω g)²/N, kept for discrete weights and for modes
    anchor: Any = None  # see `Bfloat16Amp`


class Amp(Drift):
    """AMP with one variance for all weights: two matrix products an iteration.

        V = ‖X_μ‖² v                ω = X m − b − V g
        g = ∂_ω log Z(ω, V)         A = −Σ_μ ‖X_μ‖² ∂_ω g / N
        B = Xᵀg + A m               m, v = the prior's moments at (A + t, B + y)

    It assumes patterns with independent entries. Damping follows Rangan et al., arXiv 1402.3210:
    ω is built from the undamped mean.

    With `shares`, column i has that times the mean variance. Each weight then has its own v, V has
    their mean by share, and A is multiplied by the share.
    """

    patterns: Patterns
    matrix: RightFactor | None
    shares: Array | None
    needs_independence: ClassVar[bool] = True

    def __init__(self, patterns: Patterns, shares: Array | None = None) -> None:
        self.patterns, self.matrix, self.shares = patterns, RightFactor(patterns.matrix), shares

    @staticmethod
    def memory(m: int, n: int) -> int:
        return RightFactor.memory(m * n)

    def initial_variance(self) -> Array:
        return jnp.ones(
            () if self.shares is None else self.shares.shape, self.patterns.matrix.dtype
        )

    def cavity_variance(self, variance: Array) -> tuple[Float[Array, " m"], Float[Array, ""]]:
        """Return V as the product of a number for each row and one for the chain."""
        scale = variance if self.shares is None else jnp.mean(self.shares * variance)
        return self.patterns.norms, scale

    def cavity_precision(self, curvature: Float[Array, " m"]) -> Array:
        precision = product(
            curvature, -self.patterns.norms * self.patterns.signs**2
        )  # signs² = 1/N
        return precision if self.shares is None else precision * self.shares

    def stabilities(self, belief: Belief) -> Float[Array, " m"]:
        """X m."""
        return self.patterns.forward(belief.mean)

    def force(self, belief: Belief) -> Float[Array, " m"]:
        """Return g, from the signed form in which the messages hold it."""
        signs, n = self.patterns.signs, self.patterns.shape[1]
        return belief.messages.force.astype(signs.dtype) * (n * signs)

    def pull(self, signed_force: Float[Array, " m"]) -> Float[Array, " n"]:
        """Return Xᵀg, from g times the patterns' `signs`."""
        if self.matrix is None:
            return product(signed_force, self.patterns.matrix)
        return self.matrix.after(signed_force)

    def cavity_mean(self, belief: Belief, variance: Float[Array, " m"]) -> Float[Array, " m"]:
        """ω. Its second term, Onsager's, takes out each pattern's own pull on the mean."""
        return self.patterns.shifted(self.stabilities(belief)) - variance * self.force(belief)

    def start(self, model: Model) -> Belief:
        m, n = self.patterns.shape
        variance = self.initial_variance()
        variance *= mean_square(model.prior, variance.dtype)
        zeros = jnp.zeros(m, variance.dtype), jnp.zeros(n, variance.dtype)
        known = model.prior.discrete or self.by_mode(model)
        gain = jnp.zeros((), variance.dtype) if known else None
        messages = Messages(zeros[0], variance, zeros[1], gain)
        return blank_belief(model, self.patterns.norms, n, variance, messages)

    def step(self, model: Model, belief: Belief, tilt: Tilt, damping: Array | None) -> Belief:
        old = belief.messages
        weight_variance = damp(old.variance, belief.variance, damping)
        rows, scale = self.cavity_variance(weight_variance)
        omega = self.cavity_mean(belief, rows * scale)
        force, curvature = model.factor.response_by_rows(omega, rows, scale)
        # Nothing holds the stability of a row of zeros, so its force could grow without bound.
        force, curvature = (jnp.where(self.patterns.present, x, 0) for x in (force, curvature))
        force = damp(old.force, self.patterns.signs * force, damping).astype(old.force.dtype)
        precision = damp(belief.precision, self.cavity_precision(curvature), damping)
        mean = damp(old.mean, belief.mean, damping)
        new = old._replace(force=force, gain=None if old.gain is None else self._gain(curvature))
        if damping is not None:
            new = new._replace(variance=weight_variance, mean=mean)
        field = self.pull(force) + precision * mean
        belief = belief._replace(precision=precision, field=field, messages=new)
        return denoise(model.prior, belief, tilt)

    def pattern_terms(self, model: Model, belief: Belief) -> tuple[Array, Array]:
        variance = jnp.multiply(*self.cavity_variance(belief.variance))
        factors = model.factor.log_partition(self.cavity_mean(belief, variance), variance)
        return factors + variance * self.force(belief) ** 2 / 2, jnp.zeros((), variance.dtype)

    def _gain(self, curvature: Float[Array, " m"]) -> Array:
        return product(curvature**2, self.patterns.norms**2) / self.patterns.shape[1]

    def by_mode(self, model: Model) -> bool:
        return self.shares is not None and is_rotation_invariant(model.prior)

    def feedback(self, model: Model, belief: Belief, tilt: Tilt) -> Array | None:
        gain = belief.messages.gain
        if gain is None:
            return None
        own = self.by_mode(model)
        variances = belief.variance if own else site_moments(model.prior, belief, tilt)[1]
        return gain * jnp.mean((variances if self.shares is None else self.shares * variances) ** 2)


class SiteAmp(Amp):
    """AMP with the paper's variance for each weight: four products, and a squared matrix."""

    squares: Float[Array, "m n"]

    def __init__(self, patterns: Patterns, shares: Array | None = None) -> None:
        self.patterns, self.matrix, self.shares = patterns, None, shares
        self.squares = (patterns.signs[:, None] * patterns.matrix) ** 2

    @staticmethod
    def memory(m: int, n: int) -> int:
        return 4 * m * n

    def initial_variance(self) -> Array:
        return jnp.ones(self.squares.shape[1], self.squares.dtype)

    def cavity_variance(self, variance: Array) -> tuple[Float[Array, " m"], Float[Array, ""]]:
        rows = jnp.where(self.patterns.present, product(variance, self.squares.T), 1)
        return rows, jnp.ones((), rows.dtype)

    def cavity_precision(self, curvature: Float[Array, " m"]) -> Array:
        return -product(curvature, self.squares)
