"""The ensemble of the theory that an instance with independent patterns could have come from."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.models.declared import defines, has_atoms
from jaxsl.models.factor import Factor, intervals, only_signs
from jaxsl.models.inferred import share_at_zero, usual_square
from jaxsl.models.instance import Instance, Teacher, row_blocks
from jaxsl.models.model import Model, without_targets
from jaxsl.models.parameters import Parameter, finite_or_none

# The theory is for entries of variance 1. This much of a departure moves κ by 2%.
_SCALE_SLACK = 0.04


class _Rescaled(Factor):
    """ψ(scale·s), which does to patterns of unit size what ψ does to those of that scale."""

    factor: Factor
    scale: Parameter

    def log_weight(self, s: Array) -> Array:
        return self.factor.log_weight(self.scale * s)

    @property
    def support(self) -> Any:
        return tuple(
            tuple(x if finite_or_none(x) is None else x / self.scale for x in interval)
            for interval in intervals(self.factor)
        )

    @property
    def breaks(self) -> tuple[Parameter, ...]:
        return tuple(x / self.scale for x in self.factor.breaks)


class _RescaledClosedForm(_Rescaled):
    def log_partition(self, omega: Array, variance: Array) -> Array:
        return self.factor.log_partition(self.scale * omega, self.scale**2 * variance)

    def convolution_layers(self, variance: Array) -> list[tuple[Array, Array]]:
        layers = self.factor.convolution_layers(self.scale**2 * variance)
        return [(jnp.asarray(x / self.scale), width / self.scale) for x, width in layers]


class Ensemble(NamedTuple):
    """A model for patterns of unit size, and the source of the labels.

    Attributes:
        guessed: the labels are not random, and the teacher is the dense one that fits them.
        scale: of the patterns' entries; exactly 1 if it is near that.
    """

    model: Model
    teacher: Teacher | None
    guessed: bool
    scale: float
    covariance: Any = None


def _of_targets(model: Model, instance: Instance, scale: float) -> Ensemble:
    """Without a teacher, it is the one that is like the model. None if there is no such one."""
    prior, channel, teacher = model.prior, model.channel, instance.teacher
    if channel is None or channel.target_shape or scale != 1:
        return Ensemble(model, None, True, scale)
    if teacher is not None and teacher.channel is not None:
        return Ensemble(model, teacher, False, scale)
    if not defines(type(channel), "draw") or abs(usual_square(prior) - 1) > _SCALE_SLACK:
        return Ensemble(model, None, True, scale)
    density = 1 - share_at_zero(prior) if has_atoms(prior) else 1.0
    return Ensemble(model, Teacher(density, binary=prior.discrete, channel=channel), True, scale)


def ensemble_of(model: Model, instance: Instance) -> Ensemble:
    """For an instance with no offsets."""
    if instance.covariance is not None:
        unknown = (model.channel is None) != (getattr(instance.teacher, "channel", None) is None)
        teacher = None if unknown else instance.teacher
        return Ensemble(without_targets(model), teacher, unknown, 1.0, instance.covariance)
    patterns, labels = np.asarray(instance.patterns), np.asarray(instance.labels, float)
    total, squares = np.zeros(instance.n), 0.0
    for rows in row_blocks(patterns):
        block = np.asarray(patterns[rows], float)
        total += np.einsum("m,mn->n", labels[rows], block)
        squares += float(np.einsum("mn,mn->", block, block))
    square, factor = squares / patterns.size, model.factor
    scale = square**0.5 if abs(square - 1) > _SCALE_SLACK + 5 * (2 / patterns.size) ** 0.5 else 1.0
    if model.channel is not None:
        return _of_targets(without_targets(model), instance, scale)
    if scale not in (0, 1) and not only_signs(factor):
        kind = _RescaledClosedForm if factor.closed_form else _Rescaled
        model = Model(model.prior, kind(factor, np.array(scale)))
    # Random labels make the signed patterns add up like a random walk. A teacher adds the drift
    # (2/π)·α/(1 + noise²).
    drift = float(total @ total / (squares or 1)) - 1
    if instance.teacher is not None or drift < 5 * math.sqrt(2 / instance.n):
        return Ensemble(model, instance.teacher, False, scale)
    noise = math.sqrt(max(2 / math.pi * instance.alpha / drift - 1, 0))
    return Ensemble(model, Teacher(noise=noise), True, scale)
