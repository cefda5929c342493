"""What several samplers advise, in words that work as they stand."""

from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.outline import has_density, outline
from jaxsl.models.support import has_atoms

ALLOW_ERRORS = (
    "To allow errors, use CrossEntropy(beta=1, gamma=1) (--factor cross-entropy --beta 1 "
    "--gamma 1, and no --kappa) or ErrorCount(beta=2) (--factor error-count --beta 2)."
)


def geometries(model: Model, instance: Instance) -> tuple[str, ...]:
    """Those of the exact moves that can sample this problem. The first serves any patterns."""
    prior = model.prior
    if has_atoms(prior):
        return () if prior.on_sphere else ("single",)
    if not has_density(prior) or (prior.on_sphere and instance.n < 2):
        return ()
    plain = prior.on_sphere and instance.offsets is None and not outline(prior).bounded
    return ("whitened", "sphere") if plain else ("whitened",)


def exact_moves_advice(model: Model, instance: Instance) -> str | None:
    """How to ask for exact moves, if there are any."""
    found = geometries(model, instance)
    if "whitened" in found:
        return (
            'For exact samples, use method="hmc" with geometry="whitened" '
            "(--method hmc --geometry whitened)."
        )
    return "For exact moves of single weights, use refine=20 (--refine 20)." if found else None
