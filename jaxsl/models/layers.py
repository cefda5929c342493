"""The fields near which a prior's log ζ bends, for a prior that does not list them."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.models.support import atoms_of, has_atoms, mean_square
from jaxsl.numerics.averages import Layer
from jaxsl.numerics.bends import sharpest_bends

# This many bends are searched for. Up to so many atoms, each gap between two has its own.
_SEARCHED, _MOST_LISTED = 4, 12
# The search covers this many times the field that moves a weight by its usual size.
_REACH = 12.0


def _between_atoms(prior: Any, precision: Array) -> tuple[Array, Array]:
    """Where one value takes over from the one before, which is in order once A is large."""
    values, log_masses = atoms_of(prior, precision.dtype)
    gaps = jnp.diff(values)
    places = precision * (values[1:] + values[:-1]) / 2 - jnp.diff(log_masses) / gaps
    order = jnp.argsort(places)
    return places[order], 2 / gaps[order]


def _searched(prior: Any, precision: Array) -> tuple[Array, Array]:
    size = jnp.sqrt(mean_square(prior, precision.dtype))
    unit = jnp.sqrt(jnp.abs(precision) + size**-2)
    reach, mirrored = _REACH * (unit + jnp.abs(precision) * size), prior.mirror_symmetric
    places, variances = sharpest_bends(
        lambda field: prior.moments(precision, field)[0],
        unit,
        0 * reach if mirrored else -reach,
        reach,
        _SEARCHED // (1 + mirrored),
    )
    widths = jnp.fmin(jax.lax.rsqrt(jnp.abs(variances)), 2 * unit)
    if mirrored:
        places = jnp.sort(jnp.abs(places))
        return jnp.append(-places[::-1], places), jnp.append(widths[::-1], widths)
    return places, widths


def find_layers(prior: Any, precision: Array) -> tuple[Layer, ...]:
    """In increasing order. They are constants under differentiation."""
    prior, precision = jax.tree.map(
        lambda x: jax.lax.stop_gradient(x) if isinstance(x, jax.Array) else x, (prior, precision)
    )
    listed = prior.discrete and has_atoms(prior) and 1 < len(prior.atoms) <= _MOST_LISTED
    return tuple(zip(*(_between_atoms if listed else _searched)(prior, precision), strict=True))
