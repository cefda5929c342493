"""A channel together with its targets is a factor with data for each row."""

import functools
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.models.channel import Channel
from jaxsl.models.declared import defines, vouches_for
from jaxsl.models.factor import Factor, allows, integrate, is_hard, panels
from jaxsl.models.parameters import Parameter
from jaxsl.numerics.averages import Layer
from jaxsl.numerics.derivatives import slope
from jaxsl.numerics.quadrature import log_convolution


class Traits(NamedTuple):
    """What a channel's class may leave unsaid.

    Attributes:
        even: ψ(y | −z) = ψ(y | z).
        at_zero: ψ bends sharply at z = 0.
        at_target: it does so at z = y.
    """

    even: bool = False
    at_zero: bool = False
    at_target: bool = False


class Observed(Factor):
    """ψ(s) is the channel's ψ(y | z = s), since the labels are all +1."""

    channel: Channel
    targets: Any
    traits: Traits = eqx.field(static=True)
    per_row: ClassVar[tuple[str, ...]] = ("targets",)

    def log_weight(self, s: Array) -> Array:
        return self.channel.log_weight(s, self.targets)

    @property
    def support(self) -> tuple[Parameter, Parameter]:
        return self.channel.support(self.targets)

    @property
    def breaks(self) -> tuple[Parameter, ...]:
        y, (_, at_zero, at_target) = self.targets, self.traits
        if not (at_zero and at_target):
            return (0.0,) if at_zero else (y,) if at_target else self.channel.breaks(y)
        other = y + (y == 0).astype(y.dtype)
        return other.clip(None, 0), other.clip(0)

    def log_partition(self, omega: Array, variance: Array) -> Array:
        if not self.closed_form:
            return integrate(self, omega, variance)
        return self.channel.log_partition(omega, variance, self.targets)

    def response(self, omega: Array, variance: Array) -> tuple[Array, Array]:
        if not self.closed_form:
            return jnp.vectorize(self._integrated_response)(omega, variance)
        return self.channel.response(omega, variance, self.targets)

    def _integrated_response(self, omega: Array, variance: Array) -> tuple[Array, Array]:
        """V·∂g/∂ω is the covariance of z and ∂ log ψ/∂z, which an unlisted kink leaves right."""

        def log_z(tilt: Array, mean: Array) -> Array:
            return log_convolution(
                lambda z: self.log_weight(z) + tilt * (z - mean), panels(self), mean, variance
            )

        def force(tilt: Array) -> Array:
            return slope(functools.partial(log_z, tilt), omega)

        g, covariance = jax.jvp(force, (jnp.zeros_like(omega),), (jnp.ones_like(omega),))
        return g, covariance / variance

    def convolution_layers(self, variance: Array) -> list[Layer]:
        if not defines(type(self.channel), "layers"):
            return super().convolution_layers(variance)
        return self.channel.layers(variance, self.targets)

    def is_error(self, s: Any) -> Any:
        """Only a field that the target rules out is one."""
        return ~allows(self, s) if is_hard(self) else s != s

    @property
    def piecewise_constant(self) -> bool:  # type: ignore[override]
        return self.channel.only_walls

    @property
    def log_concave(self) -> bool:  # type: ignore[override]
        return self.channel.log_concave

    @property
    def mirror_symmetric(self) -> bool:
        return self.traits.even

    @property
    def closed_form(self) -> bool:
        return defines(type(self.channel), "log_partition")

    @property
    def needs_quadrature(self) -> bool:
        return self.channel.needs_quadrature or not self.closed_form

    @property
    def gaussian_noise(self) -> Parameter | None:
        return self.channel.gaussian_noise

    @property
    def finest(self) -> Parameter | None:
        width = self.channel.width(self.targets)
        return None if width is None else width.min()

    @property
    def vouched(self) -> bool:
        return vouches_for(type(self.channel), "log_weight")

    def __repr__(self) -> str:
        return repr(self.channel)
