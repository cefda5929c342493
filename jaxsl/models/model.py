"""A model: a prior on one weight, and a factor on one stability."""

import equinox as eqx
import numpy as np

from jaxsl.backend.compiling import is_traced
from jaxsl.models.channel import Channel
from jaxsl.models.declared import defines, has_member
from jaxsl.models.factor import Factor, hull, only_walls
from jaxsl.models.inferred import has_concave_density, has_density, is_log_concave, limits
from jaxsl.models.instance import Instance, offsets_of
from jaxsl.models.observed import Observed
from jaxsl.models.prior import Prior
from jaxsl.models.probed import traits_of


class Model(eqx.Module):
    """The measure ∏ᵢ prior(wᵢ) ∏_μ ψ(s_μ), with s_μ = y_μ x_μ·w/√N − b_μ.

    A `Channel` may stand in the factor's place. Each pattern then gives ψ(y_μ | x_μ·w/√N − b_μ).
    """

    prior: Prior
    factor: Factor

    def __init__(self, prior: Prior, factor: Factor | Channel) -> None:
        if not (isinstance(prior, Prior) and isinstance(factor, Factor | Channel)):
            raise TypeError(
                "A Model takes a prior and then a factor, as in Model(Spherical(), Margin(0.0)), "
                f"or a channel, not {prior!r} and {factor!r}."
            )
        self.prior = prior
        self.factor = factor  # type: ignore[assignment]  # a sampler gets `with_targets` of it

    @property
    def channel(self) -> Channel | None:
        """Its channel, with or without the targets."""
        factor: object = self.factor.channel if isinstance(self.factor, Observed) else self.factor
        return factor if isinstance(factor, Channel) else None

    def __repr__(self) -> str:
        return f"Model({self.prior!r}, {self.factor!r})"


def with_targets(model: Model, instance: Instance) -> Model:
    """The model whose factor holds the instance's targets, if it has a channel."""
    if (channel := model.channel) is None:
        return model
    targets = instance.targets
    return Model(model.prior, Observed(channel, targets, traits_of(channel, targets)))


def without_targets(model: Model) -> Model:
    """And back."""
    return model if model.channel is None else Model(model.prior, model.channel)


def is_mirrored(model: Model, offsets: object) -> bool:
    """Whether w and −w are equally likely, and the targets may favour one such pair."""
    return model.factor.mirror_symmetric and model.prior.mirror_symmetric and offsets is None


def check_model(model: object) -> None:
    """Refuse an argument that is not a model, as when two are in the wrong order, and a prior
    whose measure is open."""
    if not isinstance(model, Model):
        raise TypeError(f"model must be a jaxsl.Model(prior, factor), not {type(model).__name__}.")
    kind = type(model.prior)
    if not (defines(kind, "on_sphere") or defines(kind, "log_weight") or has_member(kind, "atoms")):
        raise ValueError(
            f"{kind.__name__} gives only log_partition, so it has to say whether its weights are "
            "held to ‖w‖² = N. Add `on_sphere = True` or `on_sphere = False` to the class."
        )


def is_convex(model: Model, instance: Instance) -> bool:
    """Whether it is known to be log-concave, or on the sphere uniform over a convex set. It has
    one mode then, and replica symmetry holds."""
    prior, factor = model.prior, model.factor
    if not has_density(prior):
        return False
    if not prior.on_sphere:
        return is_log_concave(factor) and has_concave_density(prior)
    if factor.per_row or is_traced(model, instance.offsets):
        return False
    (lower, upper), offsets = map(float, hull(factor)), offsets_of(instance)
    cap = upper == np.inf and (lower + offsets[np.isfinite(offsets)] >= 0).all()
    cone = all(end == 0 or np.isinf(end) for end in limits(prior))
    return bool(prior.uniform_on_support and cone and only_walls(factor) and cap)
