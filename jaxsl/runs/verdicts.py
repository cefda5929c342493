"""Each chain's `ok` and errors, exactly as float64 would give them, from products in float32.

The device judges every stability whose rounding cannot matter. The host takes up the others.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.models.factor import Factor, allows, edges
from jaxsl.models.instance import Instance, offsets_of
from jaxsl.numerics.compiling import compiled
from jaxsl.runs.engine import Engine
from jaxsl.sampling.patterns import Patterns

_UNIT = float(np.finfo(np.float32).eps) / 2
# Entries of the patterns that are gathered at a time.
_GATHERED = 1 << 15


def _screen(factor: Factor, patterns: Patterns, empty: Any, weights: Any) -> tuple[Array, ...]:
    """For each chain: the constraints that are surely broken, the sure errors, and a bit for each
    stability that is in doubt. `empty` marks the rows that truly are all zero, or are padding."""

    def one(w: Array) -> tuple[Array, ...]:
        s = patterns.stabilities(w)
        # In any order, a sum of N products is off by at most N roundings of Σ|x w| ≤ ‖x‖‖w‖.
        size = jnp.sqrt(jnp.where(patterns.present, patterns.norms, 0) * jnp.sum(w**2))
        bound = 1.1 * _UNIT * ((w.size + 8) * size + 8 * jnp.abs(s)) + 1e-18
        bound += 0 if patterns.offsets is None else 4 * _UNIT * jnp.abs(patterns.offsets)
        doubtful = (factor.is_error(s - bound) != factor.is_error(s + bound)) | ~patterns.present
        for edge in edges(factor):
            doubtful |= jnp.abs(s - edge) <= bound
        sure = ~(doubtful | empty)
        broken, errors = (jnp.sum(x & sure) for x in (~allows(factor, s), factor.is_error(s)))
        return broken, errors, jnp.packbits(doubtful & ~empty)

    return jax.vmap(one)(weights)


_screened = compiled(_screen, hot=True)


def verdicts(engine: Engine, instance: Instance, weights: np.ndarray, batch: int) -> Any:
    """`ok` and the errors of these weights."""
    source, placement, model = engine.source, engine.placement, jax.device_get(engine.source.model)
    patterns, labels = np.asarray(instance.patterns), np.asarray(instance.labels)
    empty = ~placement.fetch(source.patterns.present)
    for index in np.flatnonzero(empty[: instance.m]):
        empty[index] = not patterns[index].any()
    offsets = offsets_of(instance)
    nothing = -offsets[empty[: instance.m]]
    ok, errors = np.empty(len(weights), bool), np.empty(len(weights), int)
    for first in range(0, len(weights), batch):
        chains = np.arange(first, first + batch) % len(weights)
        w, given = weights[chains], (source.rounded_model.factor, source.patterns, empty)
        broken, wrong, bits = placement.fetch(placement.call(batch, _screened, *given, w))
        chain, byte = np.nonzero(bits)
        which, bit = np.nonzero(np.unpackbits(bits[chain, byte, None], axis=1))
        chain, row = chain[which], 8 * byte[which] + bit
        s, step = np.empty(len(row)), max(1, _GATHERED // instance.n)
        for part in (slice(k, k + step) for k in range(0, len(row), step)):
            s[part] = np.vecdot(patterns[row[part]].astype(float), w[chain[part]].astype(float))
        s = s / (labels[row].astype(float) * np.sqrt(instance.n)) - offsets[row]
        broken = broken + np.bincount(chain[~allows(model.factor, s)], minlength=batch)
        wrong = wrong + np.bincount(chain[np.asarray(model.factor.is_error(s))], minlength=batch)
        held = [model.prior.contains(x.astype(float)) for x in np.array_split(w, min(batch, 8))]
        ok[chains] = np.concatenate(held) & (broken == 0) & allows(model.factor, nothing).all()
        errors[chains] = wrong + np.sum(model.factor.is_error(nothing))
    return ok, errors
