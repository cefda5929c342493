"""What several warnings advise, in words that work as they stand."""

from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.sampling.mcmc.samplers import geometries

ALLOW_ERRORS = (
    "To allow errors, use CrossEntropy(beta=1, gamma=1) (--factor cross-entropy --beta 1 "
    "--gamma 1, and no --kappa) or ErrorCount(beta=2) (--factor error-count --beta 2)."
)
USE_FIT = "For classes that overlap, use jaxsl.fit (jaxsl fit FILE), which is logistic regression. "


def exact_moves_advice(model: Model, instance: Instance) -> str | None:
    """How to ask for exact moves, if there are any."""
    found = geometries(model, instance)
    if "whitened" in found:
        return (
            'For exact samples, use method="hmc" with geometry="whitened" '
            "(--method hmc --geometry whitened)."
        )
    return "For exact moves of single weights, use refine=20 (--refine 20)." if found else None
