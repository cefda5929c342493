"""Each chain's `ok` and errors, exactly as float64 would give them.

The device takes every stability in float32, and again in float64 the few whose rounding could
matter. The host is left with those that the rounding of the patterns themselves could decide. A
device that has no float64 leaves all of the few to the host.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxsl.backend.compiling import compiled
from jaxsl.backend.hardware import device_has_float64, has_float64
from jaxsl.backend.loops import iterate
from jaxsl.models.by_row import at_row, padded
from jaxsl.models.factor import Factor, allows, edges
from jaxsl.models.instance import Instance, offsets_of
from jaxsl.models.model import Model
from jaxsl.models.parameters import cast
from jaxsl.patterns.linear_map import Patterns
from jaxsl.run.devices import Placement
from jaxsl.stage import Arrays, Source

_UNIT = float(np.finfo(np.float32).eps) / 2
# Products below float32's range count as 0.
_UNDERFLOW = 1e-18
# The device looks again at one stability of each chain at a time, and at most this often.
_MOST_LOOKS = 256
# Entries of the patterns that the host gathers at a time.
_GATHERED = 1 << 15


class _Tally(NamedTuple):
    """Of one chain: the constraints that are surely broken, the sure errors, and what is open."""

    broken: Int[Array, ""]
    errors: Int[Array, ""]
    doubtful: Bool[Array, " m"]
    next_row: Int[Array, ""]  # to look at again, going backwards; −1 for none


def _in_doubt(factor: Factor, s: Array, bound: Array) -> Array:
    doubtful = factor.is_error(s - bound) != factor.is_error(s + bound)
    for edge in edges(factor):
        doubtful |= (jnp.abs(s - edge) <= bound) & (bound > 0)
    return doubtful


def _last(wanted: Bool[Array, " m"], before: Any) -> Int[Array, ""]:
    rows = jnp.arange(wanted.size, dtype=jnp.int32)
    return jnp.max(jnp.where(wanted & (rows < before), rows, -1))


def _first_look(factor: Factor, patterns: Patterns, w: Float[Array, " n"]) -> _Tally:
    s = patterns.stabilities(w)
    # In any order, a sum of N products is off by at most N roundings of Σ|x w| ≤ ‖x‖‖w‖.
    size = jnp.sqrt(patterns.norms) * jnp.sqrt(jnp.sum(w**2))
    bound = 1.1 * _UNIT * ((w.size + 8) * size + 8 * jnp.abs(s)) + _UNDERFLOW
    bound += 0 if patterns.offsets is None else 4 * _UNIT * jnp.abs(patterns.offsets)
    doubtful = _in_doubt(factor, s, bound) & patterns.present
    sure = patterns.present & ~doubtful
    faults = ~allows(factor, s), factor.is_error(s)
    broken, errors = (jnp.sum(x & sure, dtype=jnp.int32) for x in faults)
    return _Tally(broken, errors, doubtful, _last(doubtful, s.size))


def _second_look(factor: Factor, patterns: Patterns, exact: Any, w: Array, tally: _Tally) -> _Tally:
    """At one row, in float64. `exact` says that float32 holds the instance as it was given."""
    row = tally.next_row
    factor = at_row(factor, row)
    offset = 0.0 if patterns.offsets is None else patterns.offsets[row].astype(w.dtype)
    terms = patterns.matrix[row].astype(w.dtype) * w
    root = jnp.sign(patterns.signs[row]).astype(w.dtype) * w.size**0.5
    s = jnp.sum(terms) / root - offset
    bound = 1.1 * _UNIT * (jnp.sum(jnp.abs(terms / root)) + jnp.abs(offset)) + _UNDERFLOW
    sure = (row >= 0) & ~_in_doubt(factor, s, jnp.where(exact, 0, bound))
    return _Tally(
        tally.broken + (sure & ~allows(factor, s)).astype(jnp.int32),
        tally.errors + (sure & factor.is_error(s)).astype(jnp.int32),
        tally.doubtful.at[row].set(tally.doubtful[row] & ~sure),
        _last(tally.doubtful, row),
    )


@compiled
def _judged(model: Model, patterns: Patterns, exact: Any, weights: Any) -> tuple[Any, Array]:
    """Whether each chain is ok, its errors, and whether any is in doubt; and then what is."""
    narrow = cast(model.factor, jnp.float32)
    tally = jax.vmap(lambda w: _first_look(narrow, patterns, w))(weights)
    if has_float64():
        model, weights = cast((model, weights), jnp.float64)
        again = jax.vmap(lambda w, tally: _second_look(model.factor, patterns, exact, w, tally))
        tally = iterate(
            lambda now: again(weights, now),
            lambda now, _: jnp.all(now.next_row < 0),
            tally,
            _MOST_LOOKS,
        ).state
    ok = model.prior.contains(weights) & (tally.broken == 0)
    return (ok, tally.errors, jnp.any(tally.doubtful)), tally.doubtful


def _stabilities(instance: Instance, weights: np.ndarray, chain: Any, row: Any) -> np.ndarray:
    """Of these pairs of a chain and a row, in float64."""
    patterns, labels = np.asarray(instance.patterns), np.asarray(instance.labels, float)
    s, step = np.empty(len(row)), max(1, _GATHERED // instance.n)
    for part in (slice(k, k + step) for k in range(0, len(row), step)):
        s[part] = np.vecdot(patterns[row[part]].astype(float), weights[chain[part]].astype(float))
    return s / (labels[row] * np.sqrt(instance.n)) - offsets_of(instance)[row]


def verdicts(source: Source, placement: Placement, weights: Any) -> Arrays:
    """`ok` and `errors` for a batch of weights, which may be on the devices."""
    instance, chains = source.given, len(weights)
    arrays = jax.tree.leaves((instance.patterns, instance.offsets))
    exact = source.instance is instance and all(np.can_cast(x.dtype, np.float32) for x in arrays)
    with jax.enable_x64(device_has_float64()):
        model = Model(source.model.prior, padded(source.model.factor, source.patterns.shape[0]))
        given = model, source.patterns, np.bool_(exact), weights
        found, doubtful = placement.call(chains, _judged, *given)
    (ok, errors, any_doubtful), absent = placement.fetch(found), source.absent
    if not (any_doubtful or absent.any()):
        return {"ok": np.array(ok), "errors": errors.astype(int)}
    # A row that is too small for float32 is absent too, and yet it need not be all zero.
    factor, empty = jax.device_get(source.model.factor), absent.copy()
    empty[absent] = ~np.asarray(instance.patterns)[absent].any(axis=1)
    chain, row = np.nonzero(placement.fetch(doubtful)[:, : instance.m] | (absent & ~empty)[None])
    s = _stabilities(instance, placement.fetch(weights), chain, row)
    nothing = -offsets_of(instance)[empty]
    doubted, idle = at_row(factor, row), at_row(factor, empty)
    broken = np.bincount(chain[~allows(doubted, s)], minlength=chains)
    wrong = np.bincount(chain[np.asarray(doubted.is_error(s))], minlength=chains)
    return {
        "ok": ok & (broken == 0) & allows(idle, nothing).all(),
        "errors": errors + wrong + int(np.sum(idle.is_error(nothing))),
    }
