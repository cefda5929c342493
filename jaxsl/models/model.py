"""A model: a prior on one weight, and a factor on one stability."""

import equinox as eqx

from jaxsl.models.factor import Factor
from jaxsl.models.prior import Prior, declares, defines
from jaxsl.models.support import has_member


class Model(eqx.Module):
    """The measure ∏ᵢ prior(wᵢ) ∏_μ ψ(s_μ), with s_μ = y_μ x_μ·w/√N − b_μ."""

    prior: Prior
    factor: Factor

    def __check_init__(self) -> None:
        if not (isinstance(self.prior, Prior) and isinstance(self.factor, Factor)):
            raise TypeError(
                "A Model takes a prior and then a factor, as in Model(Spherical(), Margin(0.0)), "
                f"not {self.prior!r} and {self.factor!r}."
            )

    def __repr__(self) -> str:
        return f"Model({self.prior!r}, {self.factor!r})"


def check_model(model: object) -> None:
    """Refuse an argument that is not a model, as when two are in the wrong order, and a prior
    whose measure is open."""
    if not isinstance(model, Model):
        raise TypeError(f"model must be a jaxsl.Model(prior, factor), not {type(model).__name__}.")
    kind = type(model.prior)
    if not (
        declares(kind, "on_sphere") or defines(kind, "log_weight") or has_member(kind, "atoms")
    ):
        raise ValueError(
            f"{kind.__name__} gives only log_partition, so it has to say whether its weights are "
            "held to ‖w‖² = N. Add `on_sphere = True` or `on_sphere = False` to the class."
        )
