"""A likelihood whose rows each count a number of times that need not be whole."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.models.channel import Channel
from jaxsl.models.factor import Factor, Support, integrate
from jaxsl.models.inferred import is_log_concave
from jaxsl.models.observed import Observed, Traits
from jaxsl.models.parameters import Parameter
from jaxsl.numerics.tails import LOG_SQRT_2PI


class Weighted(Factor):
    """ψ(s)^count, with a positive count for each row. `targets` are zeros under a factor."""

    likelihood: Factor | Channel
    counts: Any
    targets: Any
    per_row: ClassVar[tuple[str, ...]] = "counts", "targets"

    @property
    def _once(self) -> Factor:
        if isinstance(self.likelihood, Factor):
            return self.likelihood
        return Observed(self.likelihood, self.targets, Traits())

    def log_weight(self, s: Array) -> Array:
        return self.counts * self._once.log_weight(s)

    @property
    def support(self) -> Support:
        return self._once.support

    @property
    def breaks(self) -> tuple[Parameter, ...]:
        return self._once.breaks

    def log_partition(self, omega: Array, variance: Array) -> Array:
        if (noise := self._once.gaussian_noise) is None:
            return integrate(self, omega, variance)
        ratio = self.counts / noise**2
        square = ratio * (self.targets - omega) ** 2 / (1 + ratio * variance)
        top = self.counts * (LOG_SQRT_2PI + jnp.log(noise))
        return -top - (square + jnp.log1p(ratio * variance)) / 2

    def is_error(self, s: Any) -> Any:
        return self._once.is_error(s)

    @property
    def piecewise_constant(self) -> bool:  # type: ignore[override]
        return self._once.piecewise_constant

    @property
    def log_concave(self) -> bool:  # type: ignore[override]
        return is_log_concave(self._once)

    @property
    def vouched(self) -> bool:
        return self._once.vouched

    def __repr__(self) -> str:
        return f"{self.likelihood!r} with weighted rows"
