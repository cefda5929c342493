"""A model with a spike and a Gaussian slab, and a Gaussian stand-in for its factors."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsl.inference.ep import propagate
from jaxsl.inference.mode_search import needs_search, search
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
        centres: where the chains start, if the sites are EP's and hold only there. If there are
            several modes, some start in each, so that R-hat shows whether they cross.
    """

    sites: Sites
    centres: Float[Array, "modes n"] | None

    def start(self, keys: PRNGKeyArray, weights: Array | None) -> Float[Array, "chains n"]:
        if self.centres is None or weights is not None:
            return super().start(keys, weights)
        return self.centres[np.arange(len(keys)) % len(self.centres)]


def gaussian_sites(source: Source) -> Sites:
    """Return the sites that equal the factors of a channel with Gaussian noise."""
    instance, rows = source.instance, source.patterns.shape[0]
    precision = ~source.absent / float(source.model.factor.gaussian_noise) ** 2  # type: ignore[arg-type]
    means = np.where(source.absent, 0, instance.targets + offsets_of(instance))
    return Sites(*(pad_rows(x, rows) for x in (precision, precision * means)))


def slab_target(source: Source) -> SlabTarget:
    """EP runs under the Gaussian prior that has the same variance."""
    model, instance, rows = source.model, source.instance, source.patterns.shape[0]
    base = vars(single_target(source.rounded_model, source.patterns, False))
    if model.factor.gaussian_noise is not None:
        return SlabTarget(**base, sites=gaussian_sites(source), centres=None)
    with float64():
        dense = Model(Gaussian(usual_square(model.prior) ** 0.5), model.factor)
        table = make_table(dense, instance, rows)
        modes = search(table) if needs_search(dense) else None
        limits = np.array(_EP_TOLERANCE), np.int32(_MOST_EP_ITERATIONS)
        found = propagate(table, *limits, None if modes is None else modes.heaviest)
        means = found.normal.mean[None] if modes is None else modes.normals.mean
        centres = table.to_weights(means).astype(jnp.float32)
    return SlabTarget(**base, sites=found.sites, centres=centres)
