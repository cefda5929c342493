"""Patterns in units whose squares float32 cannot hold."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsl.inference.patterns import Patterns
from jaxsl.inference.transfer import Fingerprint, to_device
from jaxsl.models.factor import only_signs
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.sampling.sampler import Source

# A row's mean square is safe within this factor of 1. The samplers square it again.
_RANGE = 1e12


def _decade(sizes: Any) -> Any:
    return 10.0 ** np.round(np.log10(np.where(sizes > 0, sizes, 1)))


def source_of(
    model: Model,
    instance: Instance,
    put: Callable[[Instance], tuple[Patterns, Fingerprint]] = to_device,
    fetch: Callable[[Any], Any] = jax.device_get,
) -> Source:
    """What a run samples. If only the signs of the stabilities matter, extreme units are left."""
    patterns, fingerprint = put(instance)
    norms, signs = (x[: instance.m] for x in fetch((patterns.norms, patterns.signs)))
    source = Source(model, instance, instance, patterns, absent=signs == 0, fingerprint=fingerprint)
    unsafe = source.absent | (norms > _RANGE) | (norms < 1 / _RANGE)
    if not (unsafe.any() and only_signs(model.factor) and instance.offsets is None):
        return source
    rows = np.asarray(instance.patterns)
    if not rows[unsafe].any():
        return source
    sizes = np.abs(rows).mean(axis=1, dtype=float)
    usual = _decade(np.median(sizes[sizes > 0]))
    far = np.abs(np.log10(_decade(sizes) / usual)) > 3
    scaled = Instance(rows / np.where(far, _decade(sizes), usual)[:, None], instance.labels)
    patterns = put(scaled)[0]
    absent = fetch(patterns.signs)[: instance.m] == 0
    return dataclasses.replace(source, instance=scaled, patterns=patterns, absent=absent)
