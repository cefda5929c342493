"""Factors that hold data for each row."""

from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.models.factor import Factor
from jaxsl.models.parameters import Parameter
from jaxsl.numerics.padding import pad_rows

Value = TypeVar("Value")


def row_data(factor: Factor) -> list[Array]:
    """Its fields that have a row a pattern."""
    return [getattr(factor, name) for name in factor.per_row]


def at_row(factor: Factor, row: int) -> Factor:
    """The factor of one row."""
    if not factor.per_row:
        return factor
    return eqx.tree_at(row_data, factor, [data[row, ...] for data in row_data(factor)])


class RowByRow(Factor):
    """A factor with data, for arrays that have an entry a row. Each row sees only its own data."""

    factor: Factor

    def _each(self, method: Callable[..., Value], *arrays: Array) -> Value:
        def one(data: list[Array], *entries: Array) -> Value:
            return method(eqx.tree_at(row_data, self.factor, data), *entries)

        return jax.vmap(one)(row_data(self.factor), *jnp.broadcast_arrays(*arrays))

    def log_weight(self, s: Array) -> Array:
        return self._each(type(self.factor).log_weight, s)

    def log_partition(self, omega: Array, variance: Array) -> Array:
        return self._each(type(self.factor).log_partition, omega, variance)

    def response(self, omega: Array, variance: Array) -> tuple[Array, Array]:
        return self._each(type(self.factor).response, omega, variance)

    @property
    def support(self) -> tuple[Parameter, Parameter]:
        return self.factor.support


def over_rows(factor: Factor, rows: int) -> Factor:
    """The factor for patterns that are padded to this many rows."""
    if not factor.per_row:
        return factor
    padded = [pad_rows(data, rows, "edge") for data in row_data(factor)]
    return RowByRow(eqx.tree_at(row_data, factor, padded))
