"""What the class of a prior or a factor says of itself. The rest is in `inferred`."""

import math
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxsl.models.parameters import Parameter, finite_or_none

if TYPE_CHECKING:
    from jaxsl.models.prior import Prior


def _owner(kind: type, name: str) -> type:
    return next(parent for parent in kind.__mro__ if name in vars(parent))


def _base(kind: type) -> type:
    """`Prior`, `Factor` or `Channel`."""
    return next(parent for parent in reversed(kind.__mro__) if "self_described" in vars(parent))


def has_member(kind: type, name: str) -> bool:
    """Whether a class has an attribute or a field of this name."""
    return any(name in vars(k) or name in vars(k).get("__annotations__", ()) for k in kind.__mro__)


def defines(kind: type, name: str) -> bool:
    """Whether a class has its own form of this member, and not the default."""
    return vars(_owner(kind, name))[name] is not vars(_base(kind))[name]


def vouches_for(kind: type, name: str) -> bool:
    """Whether a class has this member from one that is `self_described`."""
    return bool(vars(_owner(kind, name)).get("self_described"))


def drop_stale_shortcuts(kind: type, defining: tuple[str, ...], shortcuts: tuple[str, ...]) -> None:
    """If `kind` redefines the measure, it loses the shortcuts of a `self_described` parent.

    A biased subclass of `Binary` would otherwise keep the mean and the symmetry of the fair one.
    """
    if vars(kind).keys().isdisjoint(defining):
        return
    for name in shortcuts:
        owner = _owner(kind, name)
        if owner is not kind and vars(owner).get("self_described"):
            setattr(kind, name, vars(_base(kind))[name])


def is_described(prior: "Prior") -> bool:
    """Whether its `atoms`, `support` and `log_weight` are known to be its measure.

    A `log_partition` overrules them, unless its class is `self_described`.
    """
    kind = type(prior)
    return vouches_for(kind, "log_partition") or not defines(kind, "log_partition")


def has_atoms(prior: "Prior") -> bool:
    """Whether it lists values that have a mass of their own."""
    kind = type(prior)
    return has_member(kind, "atoms") and (is_described(prior) or has_member(kind, "support"))


def bounds(prior: "Prior") -> tuple[Parameter, Parameter]:
    """The ends that it declares for its density."""
    given = getattr(prior, "support", ())
    given = tuple(given) if getattr(given, "shape", None) == (2,) else given
    lower, upper = given if isinstance(given, tuple | list) and len(given) == 2 else (None, None)
    return -math.inf if lower is None else lower, math.inf if upper is None else upper


def prior_panels(prior: "Prior") -> tuple[Parameter, ...]:
    """The ends of its density's support (None for infinity), with the breaks between them."""
    lower, upper = bounds(prior)
    return finite_or_none(lower), *getattr(prior, "breaks", ()), finite_or_none(upper)


class Atoms(NamedTuple):
    """Values in increasing order, and the logs of their masses. The last may be repeated, at −∞."""

    values: Float[Array, " k"]
    log_masses: Float[Array, " k"]

    @property
    def grain(self) -> Float[Array, ""]:
        """The variance between the two closest values, at even odds: 1 for ±1."""
        gaps = jnp.diff(self.values)
        least = jnp.min(jnp.where(gaps > 0, gaps, jnp.inf), initial=jnp.inf)
        return jnp.where(jnp.isfinite(least), least / 2, 1) ** 2

    def nearest(self, w: Array) -> Array:
        """The value that is closest to each w."""
        middles = (self.values[1:] + self.values[:-1]) / 2
        index = jnp.searchsorted(middles, w, side="right", method="compare_all")
        return jnp.where(jnp.isnan(w), w, self.values[index])

    def exponents(self, precision: Array, field: Array) -> Array:
        """The log of each value's term in ζ, along a new first axis."""
        precision, field = jnp.broadcast_arrays(precision, field)
        w, log_mass = (x.reshape(-1, *[1] * field.ndim) for x in self)
        return log_mass + w * (field[None] - precision[None] * w / 2)


def listed_atoms(prior: "Prior", dtype: DTypeLike) -> Atoms:
    """Those of a prior that `has_atoms`."""
    values = jnp.asarray(prior.atoms, dtype)  # type: ignore[attr-defined]
    order = jnp.argsort(values)
    return Atoms(values[order], jnp.asarray(prior.atom_log_weights(values), dtype)[order])
