"""What several samplers advise, in words that work as they stand."""

from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.prior import Prior

ALLOW_ERRORS = (
    "To allow errors, use CrossEntropy(beta=1, gamma=1) (--factor cross-entropy --beta 1 "
    "--gamma 1, and no --kappa) or ErrorCount(beta=2) (--factor error-count --beta 2)."
)
EXACT_MOVES = (
    'For exact samples, use method="hmc" with geometry="whitened" '
    "(--method hmc --geometry whitened)."
)


def has_exact_moves(model: Model, instance: Instance) -> bool:
    """Whether HMC can sample this problem."""
    weighed = type(model.prior).log_weight is not Prior.log_weight
    return model.prior.on_sphere and weighed and instance.n > 1
