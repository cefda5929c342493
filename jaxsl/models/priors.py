"""The built-in priors."""

import math
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxsl.models.parameters import Parameter, known_value, numbers, parameter, positive
from jaxsl.models.prior import Prior, gaussian_precision
from jaxsl.numerics.averages import Layer
from jaxsl.numerics.derivatives import softplus
from jaxsl.numerics.roots import bisect
from jaxsl.numerics.tails import LOG_SQRT_2PI, log_mills, log_pdf, truncated
from jaxsl.numerics.tilting import half_line_rule

# `Diluted` has this many nodes in each of the four panels of its integral. They give about 1e-9.
_NODES = 40
# The closed forms of `Laplace` divide by A, so they add this much to it, in units of 1/scale².
_SLIGHT = 1e-14


class Spherical(Prior):
    """The uniform prior on the sphere ‖w‖² = N."""

    on_sphere: ClassVar[bool] = True
    uniform_on_support: ClassVar[bool] = True
    mirror_symmetric: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

    def log_weight(self, w: Array) -> Array:
        return jnp.zeros_like(w)

    def log_partition(self, precision: Array, field: Array) -> Array:
        return field**2 / (2 * precision) - 0.5 * jnp.log(precision) + LOG_SQRT_2PI

    def moments(self, precision: Array, field: Array) -> tuple[Array, Array]:
        variance = 1 / precision
        return field * variance, jnp.broadcast_to(variance, jnp.shape(field))

    def total_precision(self, precision: Array, field: Float[Array, " n"]) -> Array:
        if jnp.ndim(precision) > 0:
            return super().total_precision(precision, field)
        return gaussian_precision(field)

    def layers(self, precision: Array) -> tuple[Layer, ...]:
        return ()


class NonNegative(Prior):
    """The uniform prior on the part of the sphere where every w ≥ 0.

    Z is a fraction of the whole sphere.
    """

    on_sphere: ClassVar[bool] = True
    uniform_on_support: ClassVar[bool] = True
    support: ClassVar[tuple[float, float]] = 0.0, math.inf
    self_described: ClassVar[bool] = True

    def log_weight(self, w: Array) -> Array:
        return jnp.zeros_like(w)

    def log_partition(self, precision: Array, field: Array) -> Array:
        return log_mills(field / jnp.sqrt(precision)) - 0.5 * jnp.log(precision)

    def moments(self, precision: Array, field: Array) -> tuple[Array, Array]:
        deviation = jax.lax.rsqrt(precision)
        tail = truncated(field * deviation)
        return deviation * tail.excess, deviation**2 * tail.variance

    def total_precision(self, precision: Array, field: Float[Array, " n"]) -> Array:
        """Return A + λ on the sphere, by a short iteration.

        Integration by parts gives A⟨w²⟩ = 1 + B⟨w⟩. So A = mean(B₊²)/A + c, where c barely depends
        on A.
        """
        if jnp.ndim(precision) > 0:
            return super().total_precision(precision, field)
        squares = jnp.mean(jnp.maximum(field, 0) ** 2)

        def root(c: Array | float) -> Array:
            return c / 2 + jnp.sqrt(c**2 / 4 + squares)

        total = root(0.75)
        for _ in range(2):
            x = field * jax.lax.rsqrt(total)
            total = root(1 + jnp.mean(x * (truncated(x).excess - jnp.maximum(x, 0))))
        return total

    def layers(self, precision: Array) -> tuple[Layer, ...]:
        return ((jnp.zeros_like(precision), jnp.sqrt(precision)),)


class Gaussian(Prior):
    """Independent weights, each N(0, scale²). `scale` is one number, or one for each weight."""

    scale: Parameter
    on_sphere: ClassVar[bool] = False
    mirror_symmetric: ClassVar[bool] = True
    log_concave: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

    def __init__(self, scale: ArrayLike = 1.0) -> None:
        if np.ndim(scale) == 0:
            self.scale = positive("scale", scale)
        else:
            self.scale = numbers(
                "scale", scale, "positive and finite", lambda x: (x > 0) & (x < math.inf)
            )

    @property
    def gaussian_scale(self) -> Parameter | None:
        return None if self.weight_count else self.scale

    @property
    def weight_count(self) -> int | None:
        return self.scale.size if self.scale.ndim else None

    def log_weight(self, w: Array) -> Array:
        return log_pdf(w / self.scale) - jnp.log(self.scale)

    def log_partition(self, precision: Array, field: Array) -> Array:
        ratio = precision * self.scale**2
        return ((field * self.scale) ** 2 / (1 + ratio) - jnp.log1p(ratio)) / 2

    def moments(self, precision: Array, field: Array) -> tuple[Array, Array]:
        variance = 1 / (precision + self.scale**-2)
        mean = field * variance
        return mean, jnp.broadcast_to(variance, jnp.shape(mean))

    def layers(self, precision: Array) -> tuple[Layer, ...]:
        return ()


class Laplace(Prior):
    """Independent weights with the density exp(−|w|/scale)/(2·scale), whose mode is the LASSO."""

    scale: Parameter
    breaks: ClassVar[tuple[float, ...]] = (0.0,)
    on_sphere: ClassVar[bool] = False
    mirror_symmetric: ClassVar[bool] = True
    log_concave: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

    def __init__(self, scale: ArrayLike = 1.0) -> None:
        self.scale = positive("scale", scale)

    def log_weight(self, w: Array) -> Array:
        return -jnp.abs(w) / self.scale - jnp.log(2 * self.scale)

    def _halves(self, precision: Array, field: Array) -> tuple[Array, Array, Array]:
        """Return 1/√A, and the standardized means of the Gaussians on w > 0 and on w < 0."""
        deviation = jax.lax.rsqrt(precision + _SLIGHT / self.scale**2)
        return (
            deviation,
            (field - 1 / self.scale) * deviation,
            (-field - 1 / self.scale) * deviation,
        )

    def log_partition(self, precision: Array, field: Array) -> Array:
        deviation, plus, minus = self._halves(precision, field)
        return jnp.logaddexp(log_mills(plus), log_mills(minus)) + jnp.log(
            deviation / (2 * self.scale)
        )

    def moments(self, precision: Array, field: Array) -> tuple[Array, Array]:
        deviation, plus, minus = self._halves(precision, field)
        odds, right, left = log_mills(plus) - log_mills(minus), truncated(plus), truncated(minus)
        up, down = jax.nn.sigmoid(odds), jax.nn.sigmoid(-odds)
        variance = (
            up * right.variance
            + down * left.variance
            + up * down * (right.excess + left.excess) ** 2
        )
        return deviation * (up * right.excess - down * left.excess), deviation**2 * variance

    def layers(self, precision: Array) -> tuple[Layer, ...]:
        """Return the fields ±1/scale, beyond which the field overcomes the penalty."""
        width = 1 / self._halves(precision, 0 * precision)[0]
        return (-1 / self.scale, width), (1 / self.scale, width)


class Sparse(Prior):
    """A spike and a slab: each weight is 0, or with probability `density` N(0, scale²/density).

    `scale` is 1 by default.
    """

    density: Parameter
    scale: Parameter | None = None
    on_sphere: ClassVar[bool] = False
    mirror_symmetric: ClassVar[bool] = True
    atoms: ClassVar[tuple[float, ...]] = (0.0,)
    support: ClassVar[tuple[float, float]] = -math.inf, math.inf
    self_described: ClassVar[bool] = True

    def __init__(self, density: ArrayLike, scale: ArrayLike | None = None) -> None:
        self.density = parameter("density", density, "in (0, 1]", lambda x: 0 < x <= 1)
        self.scale = None if scale is None else positive("scale", scale)

    @property
    def slab_precision(self) -> Parameter:
        return self.density if self.scale is None else self.density / self.scale**2

    @property
    def _log_spike(self) -> Array:
        return jnp.log(jnp.maximum(1 - self.density, 1e-30))

    def _log_slab(self, precision: Array, field: ArrayLike) -> Array:
        own = self.slab_precision
        gaussian = field * (field / (precision + own)) - jnp.log1p(precision / own)
        return jnp.log(self.density) + gaussian / 2

    def log_weight(self, w: Array) -> Array:
        root = jnp.sqrt(self.slab_precision)
        return log_pdf(w * root) + jnp.log(root * self.density)

    def atom_log_weights(self, atoms: Array) -> Array:
        return jnp.full_like(atoms, self._log_spike)

    def log_partition(self, precision: Array, field: Array) -> Array:
        return self._log_spike + softplus(self._log_slab(precision, field) - self._log_spike)

    def moments(self, precision: Array, field: Array) -> tuple[Array, Array]:
        odds, variance = (
            self._log_slab(precision, field) - self._log_spike,
            1 / (precision + self.slab_precision),
        )
        decay, mean = jnp.exp(-jnp.abs(odds)), field * variance
        on = jnp.where(odds > 0, 1, decay) / (1 + decay)
        return on * mean, on * variance + mean**2 * decay / (1 + decay) ** 2

    def layers(self, precision: Array) -> tuple[Layer, ...]:
        """Return the two fields at which the slab takes over from the spike, with their widths."""
        unit = jnp.sqrt(precision + self.slab_precision)
        x = jnp.sqrt(2 * jnp.maximum(self._log_spike - self._log_slab(precision, 0), 1e-4))
        return (-x * unit, unit / (1 + x)), (x * unit, unit / (1 + x))


class Discrete(Prior):
    """Each weight is one of `values`, with the given `probabilities`.

    Without probabilities each value has the weight 1, so that Z counts solutions.
    """

    values: Parameter
    probabilities: Parameter | None
    discrete: ClassVar[bool] = True

    def __init__(self, values: object, probabilities: object = None) -> None:
        self.values = numbers("values", values, "finite", np.isfinite)
        numbers(
            "values", values, "two or more different numbers", lambda x: 1 < len(set(x)) == len(x)
        )
        self.probabilities = None
        if probabilities is not None:
            self.probabilities = chances = numbers(
                "probabilities",
                probabilities,
                "positive, and add up to 1",
                lambda p: (p > 0) & (abs(p.sum() - 1) < 1e-5),
            )
            if chances.shape != self.values.shape:
                raise ValueError(
                    f"There are {len(self.values)} values, but {len(chances)} probabilities."
                )

    @property
    def atoms(self) -> Parameter:
        return self.values

    def atom_log_weights(self, atoms: Array) -> Array:
        own = 0 if self.probabilities is None else jnp.log(self.probabilities).astype(atoms.dtype)
        return own + super().atom_log_weights(atoms)


class Binary(Prior):
    """Each weight is +1 or −1."""

    on_sphere: ClassVar[bool] = False
    discrete: ClassVar[bool] = True
    fixed_square: ClassVar[bool] = True
    mirror_symmetric: ClassVar[bool] = True
    atoms: ClassVar[tuple[float, ...]] = -1.0, 1.0
    self_described: ClassVar[bool] = True

    def log_partition(self, precision: Array, field: Array) -> Array:
        return jnp.logaddexp(field, -field) - precision / 2

    def moments(self, precision: Array, field: Array) -> tuple[Array, Array]:
        # 1 − tanh² would round to 0 long before the variance is negligible.
        decay = jnp.exp(-2 * jnp.abs(field))
        return jnp.tanh(field), 4 * decay / (1 + decay) ** 2

    def layers(self, precision: Array) -> tuple[Layer, ...]:
        return ((jnp.zeros_like(precision), jnp.ones_like(precision)),)

    def project(self, mean: Float[Array, " n"]) -> Float[Array, " n"]:
        return jnp.where(mean == 0, 1, jnp.sign(mean))

    def contains(self, weights: Any) -> Any:
        return (abs(weights) == 1).all(axis=-1)


class Diluted(Prior):
    """The weight exp(−h Σ|wᵢ|^p) on the sphere, for 0 < p ≤ 2.

    It is the prior of Lage-Castellanos, Pagnani and Quintero Angulo, arXiv 1209.5941. No weight is
    exactly 0 at finite h. The theory also takes h = `math.inf`, with p = 1 or with p = 0, which
    counts the non-zero weights.
    """

    h: Parameter
    p: Parameter
    _limit: int | None = eqx.field(static=True)  # p, if h is infinite
    _nodes: int = eqx.field(static=True)
    on_sphere: ClassVar[bool] = True
    mirror_symmetric: ClassVar[bool] = True
    needs_quadrature: ClassVar[bool] = True
    # Its iteration tends to oscillate. Fitted: `python -m benchmarks.constants amp-damping`.
    amp_damping: ClassVar[float] = 0.5
    self_described: ClassVar[bool] = True

    def __init__(self, h: ArrayLike, p: ArrayLike = 1.0) -> None:
        self.h = parameter("h", h, "zero or positive", lambda x: x >= 0)
        self.p = parameter("p", p, "in (0, 2]", lambda x: 0 <= x <= 2)
        self._limit, self._nodes = None, _NODES
        if known_value(self.h) == math.inf:
            if known_value(self.p) not in (0, 1):
                raise ValueError(f"h = inf needs p = 1 or p = 0, not p = {p}.")
            self._limit = int(self.p)
        elif known_value(self.p) == 0:
            raise ValueError(
                "p = 0 has no effect at finite h, because exact zeros have no volume. Use p = 0.1, "
                "or h = inf in the theory."
            )

    @property
    def threshold_jump(self) -> float | None:
        return None if self._limit is None else 1.0 - self._limit

    def with_resolution(self, resolution: float) -> Self:
        refined = eqx.tree_at(lambda prior: prior.h, self, self.h)
        object.__setattr__(refined, "_nodes", round(resolution * _NODES))
        return refined

    def _terms(self, precision: Array, field: Array) -> tuple[Array, Array, Array]:
        """Return the nodes w, the log of each one's mass, and a constant left out of those logs.

        The precision and the field are scalars.
        """
        h, p = (jnp.asarray(x, field.dtype) for x in (self.h, self.p))
        # At p = 2 the weight is constant on the sphere, and is kept out of A, which stays positive.
        flat = jnp.where(p == 2, h, 0)
        signs = jnp.array([1.0, -1.0], field.dtype)
        log_size, log_weights = jax.vmap(
            lambda b: half_line_rule(precision, b, h - flat, p, self._nodes)
        )(signs * field)
        w = signs[:, None] * jnp.exp(log_size)
        # Far from 0 the exponent is large, and only differences from the peak keep their digits.
        centre = jax.lax.stop_gradient(
            jnp.where(field > 0, w[0, -self._nodes // 2], w[1, -self._nodes // 2])
        )
        gaussian = (w - centre) * (field - precision * (w + centre) / 2)
        exponent = log_weights + gaussian - h * jnp.exp(p * log_size) + flat * w**2
        return w.ravel(), exponent.ravel(), centre * (field - precision * centre / 2) - flat

    def log_weight(self, w: Array) -> Array:
        return -self.h * jnp.maximum(jnp.abs(w), 1e-30) ** self.p

    def log_partition(self, precision: Array, field: Array) -> Array:
        def at(precision: Array, field: Array) -> Array:
            _, exponent, constant = self._terms(precision, field)
            return constant + jax.nn.logsumexp(exponent)

        return jnp.vectorize(at)(*jnp.broadcast_arrays(precision, field))

    def moments(self, precision: Array, field: Array) -> tuple[Array, Array]:
        def at(precision: Array, field: Array) -> tuple[Array, Array]:
            w, exponent, _ = self._terms(precision, field)
            masses = jax.nn.softmax(exponent)
            mean = jnp.sum(masses * w)
            return mean, jnp.sum(masses * (w - mean) ** 2)

        return jnp.vectorize(at)(*jnp.broadcast_arrays(precision, field))

    def layers(self, precision: Array) -> tuple[tuple[Array, Array], ...]:
        """Return the fields ±B* at which the mean switches on, with their widths.

        There a weight of some size w* outweighs the cusp at 0.
        """
        a, h, p = jax.lax.stop_gradient(
            (precision, *(jnp.asarray(x, precision.dtype) for x in (self.h, self.p)))
        )
        h = jnp.where(p == 2, 0, h) + 1e-20
        # For p < 1, Laplace's method on the peak against the whole mass of the cusp.
        cusp = jnp.log(2) + jax.lax.lgamma(1 + 1 / p) - jnp.log(h) / p - jnp.log(2 * jnp.pi / a) / 2
        concave = h * jnp.maximum(1 - p, 0)

        def too_light(u: Array) -> Array:
            return a * jnp.exp(2 * u) / 2 - concave * jnp.exp(p * u) < jnp.minimum(cusp, 0)

        least = jnp.maximum(jnp.log(p * concave / a) / (2 - jnp.minimum(p, 1)), -30)
        jump = jnp.exp(bisect(too_light, least, jnp.full_like(a, 30), 30))
        spread = jnp.minimum(a**-0.5, (h * jnp.maximum(p - 1, 0)) ** (-1 / p))
        position = a * jump + h * p * jnp.where(p > 1, spread, jump) ** (p - 1)
        width = 1 / (spread + jump)
        return (-position, width), (position, width)
