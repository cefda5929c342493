"""Likelihoods that the package builds from a user's factor or channel, and from each row's data.

All of them have the methods of a `Factor`, so no sampler has code of its own for targets. Their
traits are worked out once, by `traits.py`, and each one hands that record on whole.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxsl.backend.padding import pad_rows
from jaxsl.models.component import defines
from jaxsl.models.likelihood import (
    Channel,
    Factor,
    Support,
    allows,
    holes,
    integrate,
    is_hard,
    only_walls,
    panels,
)
from jaxsl.models.parameters import Parameter, Values
from jaxsl.models.traits import FactorTraits, channel_traits, factor_traits, is_concave_at_any_scale
from jaxsl.numerics.averages import Layer
from jaxsl.numerics.derivatives import slope
from jaxsl.numerics.quadrature import log_convolution
from jaxsl.numerics.tails import LOG_SQRT_2PI


def _trait(name: str) -> Any:
    """Return a property that reads one field of the record of traits."""
    return property(lambda self: getattr(self.traits, name))


class Likelihood(Factor):
    """A factor whose traits come from a record, and not from its class."""

    traits: FactorTraits = eqx.field(static=True)

    piecewise_constant = _trait("piecewise_constant")
    log_concave = _trait("log_concave")
    mirror_symmetric = _trait("mirror_symmetric")
    closed_form = _trait("closed_form")
    needs_quadrature = _trait("needs_quadrature")
    vouched = _trait("vouched")


class Observed(Likelihood):
    """A channel with its targets: ψ(s) is the channel's ψ(y | z = s), since all labels are +1."""

    channel: Channel
    targets: Parameter
    per_row: ClassVar[tuple[str, ...]] = ("targets",)

    def __init__(
        self, channel: Channel, targets: Parameter, traits: FactorTraits | None = None
    ) -> None:
        self.channel, self.targets = channel, targets
        self.traits = traits or channel_traits(channel, targets)

    def log_weight(self, s: Array) -> Array:
        return self.channel.log_weight(s, self.targets)

    @property
    def support(self) -> tuple[Parameter, Parameter]:
        return self.channel.support(self.targets)

    @property
    def breaks(self) -> tuple[Parameter, ...]:
        y, at_zero, at_target = self.targets, self.traits.bends_at_zero, self.traits.bends_at_target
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
        """Return g and ∂g/∂ω by quadrature.

        V·∂g/∂ω is the covariance of z and ∂ log ψ/∂z. That form stays right if ψ has a kink that is
        not among its breaks.
        """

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

    def is_error(self, s: Values) -> Values:
        """Return whether the target rules the field out. No other field is an error."""
        return ~allows(self, s) if is_hard(self) else s != s

    @property
    def gaussian_noise(self) -> Parameter | None:
        return self.channel.gaussian_noise

    @property
    def finest(self) -> Parameter | None:
        width = self.channel.width(self.targets)
        return None if width is None else width.min()

    def __repr__(self) -> str:
        return repr(self.channel)


class Wrapper(Likelihood):
    """A likelihood that equals another, `factor`, in all that a subclass does not change."""

    factor: Factor

    def log_weight(self, s: Array) -> Array:
        return self.factor.log_weight(s)

    @property
    def support(self) -> Support:
        return self.factor.support

    @property
    def breaks(self) -> tuple[Parameter, ...]:
        return self.factor.breaks

    def is_error(self, s: Values) -> Values:
        return self.factor.is_error(s)


class Weighted(Wrapper):
    """ψ(s)^count, for rows that each count a positive number of times, which need not be whole."""

    counts: Parameter

    def __init__(self, factor: Factor, counts: Parameter) -> None:
        self.factor, self.counts = factor, counts
        self.traits = factor_traits(factor)._replace(closed_form=True, needs_quadrature=False)

    @property
    def per_row(self) -> tuple[str, ...]:  # type: ignore[override]
        return "counts", *(f"factor.{name}" for name in self.factor.per_row)

    def log_weight(self, s: Array) -> Array:
        return self.counts * self.factor.log_weight(s)

    def log_partition(self, omega: Array, variance: Array) -> Array:
        if (noise := self.factor.gaussian_noise) is None:
            return integrate(self, omega, variance)
        ratio, (targets,) = self.counts / noise**2, row_data(self.factor)
        square = ratio * (targets - omega) ** 2 / (1 + ratio * variance)
        top = self.counts * (LOG_SQRT_2PI + jnp.log(noise))
        return -top - (square + jnp.log1p(ratio * variance)) / 2

    def __repr__(self) -> str:
        return f"{self.factor!r} with weighted rows"


class RowByRow(Wrapper):
    """A factor with data, applied to arrays with an entry a row. Each row sees its own data.

    It has no breaks, since those may differ from row to row.
    """

    breaks = ()

    def __init__(self, factor: Factor) -> None:
        self.factor = factor
        self.traits = factor_traits(factor)._replace(
            piecewise_constant=only_walls(factor), closed_form=True, needs_quadrature=False
        )

    def _each(self, method: str, *arrays: Array) -> Any:
        def one(data: list[Array], *entries: Array) -> object:
            return getattr(eqx.tree_at(row_data, self.factor, data), method)(*entries)

        data = row_data(self.factor)
        return jax.vmap(one)(data, *(jnp.broadcast_to(x, len(data[0])) for x in arrays))

    def log_weight(self, s: Array) -> Array:
        return self._each("log_weight", s)

    def log_partition(self, omega: Array, variance: Array) -> Array:
        return self._each("log_partition", omega, variance)

    def response(self, omega: Array, variance: Array) -> tuple[Array, Array]:
        return self._each("response", omega, variance)

    @property
    def gaussian_noise(self) -> Parameter | None:
        return self.factor.gaussian_noise

    @property
    def finest(self) -> Parameter | None:
        return self.factor.finest


def with_data(
    likelihood: Factor | Channel,
    targets: Values | None,
    counts: Values | None = None,
    traits: FactorTraits | None = None,
) -> Factor:
    """Return a likelihood that holds its rows' targets, if it takes any, and any counts.

    Pass a channel's `traits` where they are already known, as they must be inside a program.
    """
    factor = (
        Observed(likelihood, targets, traits) if isinstance(likelihood, Channel) else likelihood
    )
    return factor if counts is None else Weighted(factor, counts)


def row_data(factor: Factor) -> list[Array]:
    """Return the fields of a factor that have an entry for each pattern."""
    return [operator.attrgetter(name)(factor) for name in factor.per_row]


def _with_each(change: Callable[[Array], Array], factor: Factor) -> Factor:
    """Return the factor with a change applied to each array of its rows' data."""
    return eqx.tree_at(row_data, factor, replace_fn=change) if factor.per_row else factor


def at_row(factor: Factor, row: ArrayLike | slice) -> Factor:
    """Return the factor of one row, or of an array of rows."""
    return _with_each(lambda data: data[row, ...], factor)


def padded(factor: Factor, rows: int) -> Factor:
    """Return the factor with its data padded to this many rows, by repeating the last."""
    return _with_each(lambda data: pad_rows(data, rows, "edge"), factor)


def over_rows(factor: Factor, rows: int) -> Factor:
    """Return the factor for whole vectors of stabilities, which are padded to this many rows."""
    return RowByRow(padded(factor, rows)) if factor.per_row else factor


def is_concave_in_rows(factor: Factor) -> bool:
    """Return whether a likelihood is log-concave. One with data is probed on a few of its rows."""
    if factor_traits(factor).log_concave or factor.vouched or not factor.per_row:
        return factor_traits(factor).log_concave
    rows = np.linspace(0, len(row_data(factor)[0]) - 1, 8).astype(int)
    return not holes(factor) and all(is_concave_at_any_scale(at_row(factor, row)) for row in rows)
