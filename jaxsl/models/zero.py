"""The single point w = 0, where it has a mass of its own and lies on a jump of the factor.

Under `Margin(0)` it meets every constraint, and none of its neighbours does. No chain would find it
or leave it. So the moves keep off it, and its mass, which is known exactly, is added afterwards.
"""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.backend.compiling import compiled
from jaxsl.backend.hardware import float64_on_host
from jaxsl.backend.padding import pad_rows, padded_rows
from jaxsl.models.by_row import at_row, over_rows
from jaxsl.models.declared import has_atoms
from jaxsl.models.factor import Factor, allows, edges, total_log_weight
from jaxsl.models.inferred import atoms_of
from jaxsl.models.instance import FARTHEST, Instance, offsets_of
from jaxsl.models.model import Model
from jaxsl.models.parameters import cast, log_weights
from jaxsl.models.prior import Prior

_BESIDE = np.array([-1e-9, 1e-9])


@compiled
def _log_mass_at_zero(prior: Prior) -> Array:
    values, log_masses = atoms_of(cast(prior, jnp.float64), jnp.float64)
    return jnp.max(jnp.where(values == 0, log_masses, -jnp.inf))


def _jumps_at(factor: Factor, edge: float) -> bool:
    if not allows(factor, edge + _BESIDE).all():
        return True
    return bool(np.ptp(log_weights(factor, edge + _BESIDE)) > 1e-4)


@compiled
def _total(factor: Factor, s: Array, rows: Array) -> Array:
    factor = cast(over_rows(factor, len(s)), jnp.float64)
    return total_log_weight(factor, jnp.clip(s, -FARTHEST, FARTHEST), rows)


def log_weight_at_zero(factor: Factor, instance: Instance, rows: np.ndarray) -> float:
    """What these rows give to w = 0. A row that is all zero gives that to every w."""
    if not rows.any():
        return 0.0
    padded = (pad_rows(x, padded_rows(instance.m)) for x in (-offsets_of(instance), rows))
    with float64_on_host():
        return float(_total(factor, *padded))


def log_mass_of_zero(model: Model, instance: Instance) -> float:
    """Its term in Z. −∞ if it has none, or is a point like any other, which the moves visit."""
    if not has_atoms(model.prior):
        return -math.inf
    factor, s = model.factor, -offsets_of(instance)
    touching = [int(row) for edge in edges(factor) for row in np.flatnonzero(s == edge)[:1]]
    if not (allows(factor, s).all() and any(_jumps_at(at_row(factor, k), s[k]) for k in touching)):
        return -math.inf
    with float64_on_host():
        own = instance.n * float(_log_mass_at_zero(model.prior))
    return own + log_weight_at_zero(factor, instance, np.ones(instance.m, bool))
