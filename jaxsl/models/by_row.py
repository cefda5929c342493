"""Factors that hold data for each row."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.backend.padding import pad_rows
from jaxsl.models.factor import Factor, Support, only_walls
from jaxsl.models.parameters import Parameter

Value = TypeVar("Value")


def row_data(factor: Factor) -> list[Array]:
    """Its fields that have a row a pattern."""
    return [getattr(factor, name) for name in factor.per_row]


def at_row(factor: Factor, row: Any) -> Factor:
    """The factor of one row, or of an array of them."""
    if not factor.per_row:
        return factor
    return eqx.tree_at(row_data, factor, [data[row, ...] for data in row_data(factor)])


class RowByRow(Factor):
    """A factor with data, for arrays that have an entry a row. Each row sees only its own data."""

    factor: Factor

    def _each(self, method: Callable[..., Value], *arrays: Array) -> Value:
        def one(data: list[Array], *entries: Array) -> Value:
            return method(eqx.tree_at(row_data, self.factor, data), *entries)

        data = row_data(self.factor)
        return jax.vmap(one)(data, *(jnp.broadcast_to(x, len(data[0])) for x in arrays))

    def log_weight(self, s: Array) -> Array:
        return self._each(type(self.factor).log_weight, s)

    def log_partition(self, omega: Array, variance: Array) -> Array:
        return self._each(type(self.factor).log_partition, omega, variance)

    def response(self, omega: Array, variance: Array) -> tuple[Array, Array]:
        return self._each(type(self.factor).response, omega, variance)

    @property
    def support(self) -> Support:
        return self.factor.support

    def is_error(self, s: Any) -> Any:
        return self.factor.is_error(s)

    @property
    def piecewise_constant(self) -> bool:  # type: ignore[override]
        return only_walls(self.factor)

    @property
    def mirror_symmetric(self) -> bool:
        return self.factor.mirror_symmetric

    @property
    def gaussian_noise(self) -> Parameter | None:
        return self.factor.gaussian_noise

    @property
    def finest(self) -> Parameter | None:
        return self.factor.finest


def padded(factor: Factor, rows: int) -> Factor:
    """With its data padded to this many rows."""
    if not factor.per_row:
        return factor
    return eqx.tree_at(row_data, factor, [pad_rows(x, rows, "edge") for x in row_data(factor)])


def over_rows(factor: Factor, rows: int) -> Factor:
    """The factor for patterns that are padded to this many rows."""
    return RowByRow(padded(factor, rows)) if factor.per_row else factor
