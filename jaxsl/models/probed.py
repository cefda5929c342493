"""What a user's channel leaves unsaid, read off its `log_weight` and its `draw`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.backend.compiling import compiled, concrete, is_traced
from jaxsl.backend.hardware import float64_on_host
from jaxsl.backend.padding import pad_rows, padded_rows
from jaxsl.models.channel import Channel, Outcomes
from jaxsl.models.declared import defines, vouches_for
from jaxsl.models.observed import Traits
from jaxsl.models.parameters import cast, computed_once

# What a target can be is read off draws at these fields. Up to so many values are classes.
_FIELDS = np.linspace(-6, 6, 4096)
_MOST_CLASSES = 24
# Moments that a channel does not give are taken from about so many draws in all.
_MOST_DRAWS = 10_000_000


@compiled
def _log_weights(channel: Channel, z: np.ndarray, targets: np.ndarray) -> Array:
    return jax.vmap(cast(channel, jnp.float64).log_weight)(jnp.asarray(z), jnp.asarray(targets))


def _bends(fine: np.ndarray, coarse: np.ndarray) -> bool:
    """From log ψ at five even steps about a point: it has a kink, or is far from a parabola."""
    second, fourth = np.abs(np.diff(fine, 2)[:, 1]), np.abs(np.diff(fine, 4)[:, 0])
    kinks = fourth > second / 2 + 1e-12 * (1 + np.abs(fine[:, 2]))
    return bool(np.mean(kinks | (np.abs(np.diff(coarse, 3)).max(axis=1) > 0.1)) >= 0.5)


def traits_of(channel: Channel, targets: Any) -> Traits:
    """Where a trace hides its numbers, it is taken to bend at 0, and else at its word."""
    kind, (channel, targets) = type(channel), concrete((channel, targets))
    if vouches_for(kind, "log_weight") or defines(kind, "support") or channel.target_shape:
        return Traits(channel.mirror_symmetric)
    unlisted = not (defines(kind, "breaks") or defines(kind, "log_partition"))
    if is_traced(channel, targets):
        return Traits(channel.mirror_symmetric, unlisted)
    y = np.asarray(targets, float)[np.linspace(0, len(targets) - 1, 16).astype(int)]
    fine, coarse = np.arange(-2, 3) * np.array([[1e-4], [0.25]])
    sizes, column = np.logspace(-2, 2, 5), y[:, None]
    places = sizes, -sizes, fine, coarse, column * (1 + fine), column + coarse
    z = np.hstack([np.broadcast_to(x, (len(y), 5)) for x in places])
    with float64_on_host(), jax.core.eval_context():
        right, left, *near = np.split(np.asarray(_log_weights(channel, z, y)), len(places), axis=1)
    even = channel.mirror_symmetric or np.allclose(right, left, 1e-9, 0, equal_nan=True)
    with np.errstate(invalid="ignore", over="ignore"):
        peaks = np.mean(near[2].argmax(axis=1) == 2) >= 0.5
        return Traits(
            even, unlisted and _bends(*near[:2]), bool(unlisted and peaks and _bends(*near[2:]))
        )


@compiled
def _draws(channel: Channel, fields: np.ndarray) -> Array:
    return cast(channel, jnp.float64).draw(jax.random.key(0), jnp.asarray(fields))


@computed_once
def _outcomes_of_draws(channel: Channel) -> Outcomes:
    drawn = np.asarray(_draws(channel, _FIELDS), np.float64)
    if drawn.shape != _FIELDS.shape or not np.isfinite(drawn).all():
        raise ValueError(f"draw of {channel!r} must give one finite number for each field.")
    if len(values := np.unique(drawn)) <= _MOST_CLASSES:
        return Outcomes("classes", tuple(values.tolist()))
    if (values == np.abs(np.round(values))).all():
        return Outcomes("counts")
    return Outcomes("positive" if values[0] > 0 else "real")


def outcomes_of(channel: Channel) -> Outcomes:
    """What the targets of a channel that can `draw` may be."""
    if channel.outcomes is not None:
        return channel.outcomes
    if is_traced(channel := concrete(channel)):
        raise TypeError(f"Under jit or vmap, {type(channel).__name__} has to declare its outcomes.")
    return _outcomes_of_draws(channel)


def simulated(channel: Channel, z: np.ndarray, repeats: int) -> np.ndarray:
    """So many targets for each field, along a new last axis. They are the same at every call."""
    fields = np.repeat(z.ravel(), repeats)
    with float64_on_host():
        drawn = np.asarray(_draws(channel, pad_rows(fields, padded_rows(fields.size))), float)
    return drawn[: fields.size].reshape(*z.shape, repeats)


def expected_targets(channel: Channel, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the variance of the target at each field."""
    if defines(type(channel), "moments"):
        return jax.device_get(channel).moments(z)
    drawn = simulated(channel, z, max(16, min(_MOST_DRAWS // z.size, 1024)))
    return drawn.mean(axis=-1), drawn.var(axis=-1, ddof=1)
