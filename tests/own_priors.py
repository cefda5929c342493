"""Priors as users write them: by a closed form of log ζ, or by a log weight or atoms alone."""

import math
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr

import jaxsl


class Positive(jaxsl.Prior):
    on_sphere: ClassVar[bool] = True

    def log_partition(self, precision, field):
        gaussian = field**2 / (2 * precision) + 0.5 * jnp.log(2 * jnp.pi / precision)
        return gaussian + log_ndtr(field / jnp.sqrt(precision))


class Ternary(jaxsl.Prior):
    on_sphere: ClassVar[bool] = False
    discrete: ClassVar[bool] = True

    def log_partition(self, precision, field):
        values = -(1.5**0.5), 0.0, 1.5**0.5
        terms = jnp.stack([field * w - precision * w**2 / 2 for w in values])
        return jax.nn.logsumexp(terms, axis=0)


class Normal(jaxsl.Prior):
    on_sphere: ClassVar[bool] = False

    def log_partition(self, precision, field):
        return field**2 / (2 * (1 + precision)) - 0.5 * jnp.log1p(precision)


class Listed(jaxsl.Prior):
    atoms: np.ndarray


class Interval(jaxsl.Prior):
    ends: np.ndarray

    @property
    def support(self):
        return self.ends[0], self.ends[1]

    def log_weight(self, w):
        return jnp.zeros_like(w)


class Mixture(jaxsl.Prior):
    means: np.ndarray
    deviations: np.ndarray

    def log_weight(self, w):
        terms = [
            jax.scipy.stats.norm.logpdf(w, *pair)
            for pair in zip(self.means, self.deviations, strict=True)
        ]
        return jnp.logaddexp(*terms)


class SpikeAndExponential(jaxsl.Prior):
    atoms = (0.0,)
    support = 0.0, math.inf

    def log_weight(self, w):
        return -w


class Laplace(jaxsl.Prior):
    scale: np.ndarray = eqx.field(converter=jnp.asarray)
    breaks = (0.0,)

    def log_weight(self, w):
        return -jnp.abs(w) / self.scale


class Cauchy(jaxsl.Prior):
    scale: np.ndarray = eqx.field(converter=jnp.asarray)

    def log_weight(self, w):
        return -jnp.log1p((w / self.scale) ** 2)
