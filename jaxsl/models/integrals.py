"""A prior's integrals by quadrature, from its atoms and its density."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxsl.models.declared import has_atoms, listed_atoms, prior_panels
from jaxsl.numerics.tilting import NODES, Terms, tilted_terms, unit_of

if TYPE_CHECKING:
    from jaxsl.models.prior import Prior

Value = TypeVar("Value")


def prior_unit(prior: "Prior", dtype: DTypeLike) -> Array:
    """The length in which its density is of order one."""
    if prior.on_sphere:
        return jnp.ones((), dtype)
    return unit_of(prior.log_weight, prior_panels(prior), dtype)


def over_nodes(
    result: Callable[[Terms], Value], prior: "Prior", precision: Array, field: Array, nodes: int
) -> Value:
    """A `result` of the quadrature at each (A, B)."""
    precision, field = jnp.broadcast_arrays(precision, field)
    field = field.astype(jnp.result_type(field, float))
    atoms = listed_atoms(prior, field.dtype) if has_atoms(prior) else None
    measure = prior.log_weight, prior_panels(prior), atoms, prior_unit(prior, field.dtype)
    found = jax.vmap(lambda a, b: result(tilted_terms(*measure, a, b, nodes)))(
        precision.astype(field.dtype).ravel(), field.ravel()
    )
    return jax.tree.map(lambda x: x.reshape(field.shape), found)


def integrate(prior: "Prior", precision: Array, field: Array, nodes: int = NODES) -> Array:
    """log ζ(A, B), whether or not the prior has a closed form."""
    if prior.discrete:
        atoms = listed_atoms(prior, jnp.result_type(field, float))
        return jax.nn.logsumexp(atoms.exponents(precision, field), axis=0)
    return over_nodes(Terms.log_mass, prior, precision, field, nodes)
