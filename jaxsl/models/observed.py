"""A channel together with its targets is a factor with data for each row."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.models.channel import Channel, Outcomes
from jaxsl.models.declared import defines, vouches_for
from jaxsl.models.factor import Factor, allows, is_hard
from jaxsl.models.parameters import Parameter, cast, computed_once
from jaxsl.numerics.averages import Layer
from jaxsl.numerics.compiling import compiled, concrete, is_traced
from jaxsl.numerics.padding import pad_rows, padded_rows

# What a target can be is read off draws at these fields. Up to so many values are classes.
_FIELDS = np.linspace(-6, 6, 4096)
_MOST_CLASSES = 24
# Moments that a channel does not give are taken from about so many draws in all.
_MOST_DRAWS = 10_000_000


class Observed(Factor):
    """ψ(s) is the channel's ψ(y | z = s), since the labels are all +1."""

    channel: Channel
    targets: Any
    _even: bool = eqx.field(static=True)
    per_row: ClassVar[tuple[str, ...]] = ("targets",)

    def log_weight(self, s: Array) -> Array:
        return self.channel.log_weight(s, self.targets)

    @property
    def support(self) -> tuple[Parameter, Parameter]:
        return self.channel.support(self.targets)

    @property
    def breaks(self) -> tuple[Parameter, ...]:
        return self.channel.breaks(self.targets)

    def log_partition(self, omega: Array, variance: Array) -> Array:
        return self.channel.log_partition(omega, variance, self.targets)

    def response(self, omega: Array, variance: Array) -> tuple[Array, Array]:
        return self.channel.response(omega, variance, self.targets)

    def convolution_layers(self, variance: Array) -> list[Layer]:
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
        return self._even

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


@compiled
def _on_both_sides(channel: Channel, targets: Array) -> Array:
    channel, targets = cast((channel, targets), jnp.float64)
    z = jnp.outer(jnp.array([1.0, -1.0]), jnp.logspace(-3, 3, 25))
    return jax.vmap(lambda y: channel.log_weight(z, y))(targets)


def is_even(channel: Channel, targets: Any) -> bool:
    """Whether ψ(y | −z) = ψ(y | z). What a trace hides is taken at its word."""
    channel, targets = concrete((channel, targets))
    declared = channel.mirror_symmetric or vouches_for(type(channel), "log_weight")
    if declared or defines(type(channel), "support") or is_traced(channel, targets):
        return channel.mirror_symmetric
    some = np.asarray(targets)[np.linspace(0, len(targets) - 1, 16).astype(int)]
    with jax.enable_x64(True), jax.core.eval_context():
        values = np.asarray(_on_both_sides(channel, some))
    return np.allclose(values[:, 0], values[:, 1], rtol=1e-9, atol=0, equal_nan=True)


@compiled
def _draws(channel: Channel, fields: np.ndarray) -> Array:
    return cast(channel, jnp.float64).draw(jax.random.key(0), jnp.asarray(fields))


@computed_once
def _outcomes_of_draws(channel: Channel) -> Outcomes:
    drawn = np.asarray(_draws(channel, _FIELDS), np.float64)
    if drawn.shape != _FIELDS.shape or not np.isfinite(drawn).all():
        raise ValueError(f"draw of {channel!r} must give one finite number for each field.")
    if len(values := np.unique(drawn)) <= _MOST_CLASSES:
        return Outcomes("classes", tuple(values.tolist()))
    if (values == np.abs(np.round(values))).all():
        return Outcomes("counts")
    return Outcomes("positive" if values[0] > 0 else "real")


def outcomes_of(channel: Channel) -> Outcomes:
    """What the targets of a channel that can `draw` may be."""
    if channel.outcomes is not None:
        return channel.outcomes
    if is_traced(channel := concrete(channel)):
        raise TypeError(f"Under jit or vmap, {type(channel).__name__} has to declare its outcomes.")
    return _outcomes_of_draws(channel)


def simulated(channel: Channel, z: np.ndarray, repeats: int) -> np.ndarray:
    """So many targets for each field, along a new last axis. They are the same at every call."""
    fields = np.repeat(z.ravel(), repeats)
    with jax.enable_x64(True):
        drawn = np.asarray(_draws(channel, pad_rows(fields, padded_rows(fields.size))), float)
    return drawn[: fields.size].reshape(*z.shape, repeats)


def expected_targets(channel: Channel, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the variance of the target at each field."""
    if defines(type(channel), "moments"):
        return jax.device_get(channel).moments(z)
    drawn = simulated(channel, z, max(16, min(_MOST_DRAWS // z.size, 1024)))
    return drawn.mean(axis=-1), drawn.var(axis=-1, ddof=1)
