"""Giving the point w = 0 its share of the samples, after moves that have kept off it."""

import math

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl.models.instance import offsets_of
from jaxsl.runs.devices import Placement
from jaxsl.runs.smc import Smc, population_size
from jaxsl.sampling.outcome import Arrays
from jaxsl.sampling.sampler import Source
from jaxsl.sampling.smc.population import ExtinctError
from jaxsl.sampling.zero import log_mass_of_zero

# The share is measured at the effort 1 for so many chains. Its error then stays below theirs.
_CHAINS_AN_EFFORT = 256


def with_zero(key: PRNGKeyArray, source: Source, placement: Placement, arrays: Arrays) -> Arrays:
    """The judged arrays, with each chain put at 0 with the probability that the measure gives."""
    log_mass, chains = log_mass_of_zero(source.model, source.instance), len(arrays["ok"])
    if log_mass == -math.inf:
        return arrays
    count_key, choice_key = jax.random.split(jax.random.fold_in(key, 2**32 - 1))
    effort = max(1.0, chains / _CHAINS_AN_EFFORT)
    try:
        found = Smc(
            count_key, source, placement, effort, population_size(source.instance)
        ).with_atoms()
        share, known = math.exp(log_mass - found.log_z), not found.doubt
        known |= log_mass < found.log_z - 5 * found.error - 10  # a poor count only falls short
    except ExtinctError:
        share, known = 1.0, False
    seed = np.asarray(jax.random.key_data(choice_key))
    chosen = np.random.default_rng(seed).random(chains) < share
    errors = source.model.factor.is_error(-offsets_of(source.instance)).sum()
    values = {"weights": 0, "draws": 0, "ok": True, "errors": errors, "converged": True}
    changed = {name: arrays[name].copy() for name in values if name in arrays}
    for name, array in changed.items():
        array[chosen] = values[name]
    return arrays | changed | {"converged": changed["converged"] & known}
