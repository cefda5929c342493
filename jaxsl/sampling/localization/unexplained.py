"""A sign that SL may have found only one of several modes: rows that its samples do not explain.

A channel with heavy tails can set many rows aside as outliers. If there are far more of those than
the channel itself would give, other weights may fit them, and that mode may be the heavier one.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.inference.mode_search import needs_search
from jaxsl.models.channel import Channel
from jaxsl.models.instance import Instance, offsets_of
from jaxsl.models.model import Model
from jaxsl.models.parameters import cast
from jaxsl.models.probed import simulated
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.float64 import float64_on_host

# So many rows are looked at, and so many targets are simulated for each.
_ROWS, _DRAWS = 512, 8
# A row is unexplained if it is less likely than all but this fraction of the simulated ones.
_RARE = 0.02
# The fraction of unexplained rows from which there may be another mode.
_MANY = 0.15


@compiled
def _log_weights(channel: Channel, z: np.ndarray, targets: np.ndarray) -> Array:
    return jax.vmap(cast(channel, jnp.float64).log_weight, (None, 1), 1)(
        *map(jnp.asarray, (z, targets))
    )


def leaves_many_rows_unexplained(model: Model, instance: Instance, weights: np.ndarray) -> bool:
    """Return whether one sample does so, under a channel that may give the measure several modes.

    A channel that cannot tell z from −z is left to the theory, which knows its branches.
    """
    channel = model.channel
    if channel is None or channel.log_concave or channel.target_shape:
        return False
    if model.factor.mirror_symmetric or not needs_search(model):
        return False
    rows = np.arange(_ROWS) * instance.m // _ROWS
    z = np.asarray(instance.patterns)[rows] @ weights.astype(float) / instance.n**0.5
    z -= offsets_of(instance)[rows]
    targets = np.c_[instance.targets[rows], simulated(channel, z, _DRAWS)]
    with float64_on_host():
        logs = np.asarray(_log_weights(channel, z, targets))
    return bool(np.mean(logs[:, 0] < np.quantile(logs[:, 1:], _RARE)) > _MANY)
