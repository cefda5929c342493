"""The diluted prior of Lage-Castellanos, Pagnani and Quintero Angulo, arXiv 1209.5941."""

import math
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from jaxsl.backend.compiling import is_traced
from jaxsl.models.parameters import Parameter, describe, parameter
from jaxsl.models.prior import Prior
from jaxsl.numerics.roots import bisect
from jaxsl.numerics.tilting import half_line_rule

# Nodes in each of the four panels of the integral over w. They give about 1e-9.
_NODES = 40


class Diluted(Prior):
    """On the sphere, with the weight exp(−h Σ|wᵢ|^p), for 0 < p ≤ 2.

    No weight is exactly 0 at finite h. The theory also takes h = `math.inf`, with p = 1 or with
    p = 0, which counts the non-zero weights.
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
        if not is_traced(h) and math.isinf(self.h):
            if is_traced(p) or float(self.p) not in (0, 1):
                raise ValueError(f"h = inf needs p = 1 or p = 0, not p = {p}.")
            self._limit = int(self.p)
        elif not is_traced(p) and self.p == 0:
            raise ValueError(
                "p = 0 has no effect at finite h, because exact zeros have no volume. Use p = 0.1, "
                "or h = inf in the theory."
            )

    @property
    def threshold_jump(self) -> float | None:
        return None if self._limit is None else 1.0 - self._limit

    def with_resolution(self, resolution: float) -> "Diluted":
        refined = eqx.tree_at(lambda prior: prior.h, self, self.h)
        object.__setattr__(refined, "_nodes", round(resolution * _NODES))
        return refined

    def _terms(self, precision: Array, field: Array) -> tuple[Array, Array, Array]:
        """For scalars: the nodes w, the log of each one's mass, and the constant left out of it."""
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
        """The mean switches on at a field ±B*, where a weight of size w* outweighs the cusp."""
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

    __repr__ = describe
