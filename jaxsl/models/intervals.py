"""The built-in channels whose target is an interval that holds the noisy field."""

import abc
import math
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax.typing import ArrayLike
from jaxtyping import Array, PRNGKeyArray

from jaxsl.models.instance import FARTHEST
from jaxsl.models.likelihood import Channel, Interval, Outcomes, refuse_rows
from jaxsl.models.parameters import (
    Parameter,
    Values,
    array_module,
    known_value,
    non_negative,
    numbers,
)
from jaxsl.numerics.averages import Layer
from jaxsl.numerics.tails import log_interval, log_pdf

# An open end is put this many deviations beyond the mean and the other end.
_FAR = 40.0
# An interval whose length times 1 + |its middle| is under this takes a series about its middle.
_SHORT = 0.1


def _log_between(low: Array, high: Array, mean: Array, deviation: Array) -> Array:
    """Return log P(low ≤ mean + deviation·ξ ≤ high), or the log density where low = high."""
    open_below, open_above, scale = low <= -FARTHEST / 2, high >= FARTHEST / 2, 1 / deviation
    low, high = jnp.where(open_below, 0, low), jnp.where(open_above, 0, high)
    a, b = (low - mean) * scale, (high - mean) * scale
    a = jnp.where(open_below, jnp.minimum(jnp.where(open_above, 0, b), 0) - _FAR, a)
    b = jnp.where(open_above, jnp.maximum(a, 0) + _FAR, b)
    length = jnp.where(open_below | open_above, _FAR, (high - low) * scale)
    short = length * (1 + jnp.abs(a + b) / 2) < _SHORT
    middle, length = jnp.where(short, (a + b) / 2, 0), jnp.where(short, length, 0)
    x, h = (middle * length) ** 2, length**2
    series = jnp.log1p((x - h) / 24 + (x * x - 6 * x * h + 3 * h * h) / 1920)
    near = log_pdf(middle) + series + jnp.log(jnp.where(length > 0, length, scale))
    return jnp.where(short, near, log_interval(jnp.where(short, -1, a), jnp.where(short, 1, b)))


class _Interval(Channel):
    """The channel ψ = P(low ≤ z + noise·ξ ≤ high). With no noise it is a pair of walls."""

    noise: Parameter
    _walled: bool = eqx.field(static=True)
    log_concave: ClassVar[bool] = True
    self_described: ClassVar[bool] = True

    def _set_noise(self, noise: ArrayLike) -> None:
        self.noise = non_negative("noise", noise)
        self._walled = known_value(self.noise) == 0

    @abc.abstractmethod
    def ends(self, y: Values) -> Interval:
        """Return the low and the high of each target, clipped to ±`FARTHEST`.

        They are NumPy arrays if the targets and the channel's numbers are.
        """

    @property
    def only_walls(self) -> bool:
        return self._walled

    def support(self, y: Values) -> tuple[Parameter, Parameter]:
        return self.ends(y) if self._walled else (-math.inf, math.inf)

    def log_weight(self, z: Array, y: Array) -> Array:
        return jnp.zeros_like(z) if self._walled else _log_between(*self.ends(y), z, self.noise)

    def breaks(self, y: Values) -> tuple[Parameter, ...]:
        return ()

    def log_partition(self, omega: Array, variance: Array, y: Array) -> Array:
        return _log_between(*self.ends(y), omega, jnp.sqrt(variance + self.noise**2))

    def layers(self, variance: Array, y: Array) -> list[Layer]:
        return [(end, jnp.sqrt(variance + self.noise**2)) for end in self.ends(y)]

    def width(self, y: Values) -> Parameter:
        low, high = self.ends(y)
        return self.noise + (high - low) / 4

    def _share_below(self, z: np.ndarray, level: np.ndarray) -> np.ndarray:
        return 1.0 * (z <= level) if self._walled else scipy.special.ndtr((level - z) / self.noise)


class Between(_Interval):
    """Each target is a pair: z + noise·ξ lies from its low to its high, which may be infinite.

    Where they are equal, the value was seen exactly, and ψ is its density. This is censored
    regression, and with no noise a polytope with two walls a row. It predicts the value itself.
    """

    additive: ClassVar[bool] = True
    target_shape: ClassVar[tuple[int, ...]] = (2,)
    self_described: ClassVar[bool] = True

    def __init__(self, noise: ArrayLike = 0.0) -> None:
        self._set_noise(noise)

    def ends(self, y: Values) -> Interval:
        return y[..., 0].clip(-FARTHEST, FARTHEST), y[..., 1].clip(-FARTHEST, FARTHEST)

    def check_targets(self, y: np.ndarray) -> None:
        low, high = y.T
        refuse_rows(y, low > high, "a low cannot be above its high")
        refuse_rows(y, (low == high) & np.isinf(low), "no number lies between those")
        why = f"{self!r} has no density at an exact value. Give a positive noise"
        refuse_rows(y, (low == high) & self._walled, why)

    def moments(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return z, np.full_like(z, self.noise**2)

    def cdf(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self._share_below(z, y)


class Ordinal(_Interval):
    """y = 0, 1, … is the number of `cuts` below z + noise·ξ: the ordered probit."""

    cuts: Parameter
    self_described: ClassVar[bool] = True

    def __init__(self, cuts: object, noise: ArrayLike = 1.0) -> None:
        self.cuts = numbers(
            "cuts",
            cuts,
            "finite and increasing",
            lambda x: np.isfinite(x).all() & np.all(np.diff(x) > 0),
        )
        self._set_noise(noise)

    def ends(self, y: Values) -> Interval:
        xp = array_module(y, self.cuts)
        edges = xp.pad(self.cuts, 1, constant_values=(-FARTHEST, FARTHEST))
        index = xp.asarray(y).astype(np.int32)
        return edges[index], edges[index + 1]

    def draw(self, key: PRNGKeyArray, z: Array) -> Array:
        noisy = z + self.noise * jax.random.normal(key, z.shape, z.dtype)
        return jnp.searchsorted(self.cuts, noisy).astype(z.dtype)

    @property
    def outcomes(self) -> Outcomes:
        return Outcomes("classes", tuple(map(float, range(len(self.cuts) + 1))))

    def moments(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        above = [1 - self._share_below(z, cut) for cut in self.cuts]
        mean = np.sum(above, axis=0)
        return mean, np.sum([(2 * k + 1) * x for k, x in enumerate(above)], axis=0) - mean**2

    def cdf(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        edges = np.pad(self.cuts, 1, constant_values=(-np.inf, np.inf))
        return self._share_below(z, edges[np.clip(np.floor(y) + 1, 0, len(edges) - 1).astype(int)])

    def check_targets(self, y: np.ndarray) -> None:
        last = len(self.cuts)
        refuse_rows(y, ~np.isin(y, range(last + 1)), f"the classes of {self!r} are 0 to {last}")
