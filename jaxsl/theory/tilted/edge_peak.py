"""The peak of φ_t at q = 1, which is decided from the factor's edge since a grid can miss it."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxsl.models.by_row import at_row
from jaxsl.models.factor import edge_powers
from jaxsl.models.model import Model
from jaxsl.models.parameters import cast
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.float64 import float64_on_host


@compiled
def always_peaked(model: Model) -> Bool[Array, ""]:
    """Whether φ_t has a peak at q = 1 at every α > 0.

    If ψ goes as |s − edge|^β, the pull grows as (1 − q)^((β − 1)/2), with β = 0 for a jump. For
    discrete weights λ grows only as −2 log(1 − q), so it loses when β < 1.
    """
    factor, found = model.factor, jnp.array(False)
    if not model.prior.discrete:
        return found
    if model.channel is not None:
        return jnp.array(model.channel.only_walls)
    for power in edge_powers(factor, jnp.array(1e-9)):
        found |= power < 1 - 1e-5
    for edge in factor.breaks:
        steps = jnp.abs(jnp.diff(factor.log_weight(edge + jnp.array([-1e-8, -1e-11, 1e-11, 1e-8]))))
        found |= steps[1] > 1e-12 + steps[0] + steps[2]
    return found


def never_safe(model: Model) -> bool:
    """Whether SL fails on a model at every load, whatever the labels and the patterns' units."""
    with float64_on_host():
        one = Model(model.prior, at_row(model.factor, 0))
        return model.prior.discrete and bool(always_peaked(cast(one, jnp.float64)))
