"""A model with a spike and a Gaussian slab, and a Gaussian stand-in for its factors."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsl.inference.ep import propagate
from jaxsl.inference.sites import Sites
from jaxsl.inference.table import make_table
from jaxsl.models.inferred import usual_square
from jaxsl.models.instance import offsets_of
from jaxsl.models.model import Model
from jaxsl.models.priors import Gaussian
from jaxsl.numerics.float64 import float64
from jaxsl.numerics.padding import pad_rows
from jaxsl.sampling.mcmc.single.target import SingleTarget, single_target
from jaxsl.sampling.sampler import Source

# The moves are exact anyway, so EP need not be fine.
_EP_TOLERANCE, _MOST_EP_ITERATIONS = 0.05, 60


class SlabTarget(SingleTarget):
    """Each factor is like exp(νz − τz²/2), with z = x·w/√N. It needs x64.

    Attributes:
        sites: τ and ν, in float64. They are exact for Gaussian noise, and else EP's.
        centre: where the chains start, if the sites are EP's and hold only there.
    """

    sites: Sites
    centre: Float[Array, " n"] | None

    def start(self, keys: PRNGKeyArray, weights: Array | None) -> Float[Array, "chains n"]:
        if self.centre is None or weights is not None:
            return super().start(keys, weights)
        return jnp.tile(self.centre, (len(keys), 1))


def slab_target(source: Source) -> SlabTarget:
    """EP runs under the Gaussian prior that has the same variance."""
    model, instance, rows = source.model, source.instance, source.patterns.shape[0]
    base = vars(single_target(source.rounded_model, source.patterns, False))
    if (noise := model.factor.gaussian_noise) is not None:
        precision = ~source.absent / float(noise) ** 2
        means = np.where(source.absent, 0, instance.targets + offsets_of(instance))
        sites = (pad_rows(x, rows) for x in (precision, precision * means))
        return SlabTarget(**base, sites=Sites(*sites), centre=None)
    with float64():
        dense = Model(Gaussian(usual_square(model.prior) ** 0.5), model.factor)
        table = make_table(dense, instance, rows)
        found = propagate(table, np.array(_EP_TOLERANCE), np.int32(_MOST_EP_ITERATIONS))
        centre = table.to_weights(found.normal.mean).astype(jnp.float32)
    return SlabTarget(**base, sites=found.sites, centre=centre)
