"""Where the weights of a prior can lie: as it declares, or as its log ζ shows."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxsl.models.parameters import Parameter, finite_or_none

# A log ζ is searched for this many atoms, and for the ends of its support out to this distance.
_MOST_ATOMS, _FARTHEST = 32, 1e3
_PROBES = np.sinh(np.linspace(-7, 7, 2048)) / 10


def has_member(kind: type, name: str) -> bool:
    """Whether a class has an attribute or a field of this name."""
    return any(name in vars(k) or name in vars(k).get("__annotations__", ()) for k in kind.__mro__)


def is_described(prior: Any) -> bool:
    """Whether its `atoms`, `support` and `log_weight` are known to be its measure.

    A user's own `log_partition` overrules them.
    """
    return type(prior).log_partition.__module__.startswith("jaxsl.")


def has_atoms(prior: Any) -> bool:
    """Whether it declares values that have a mass of their own."""
    kind = type(prior)
    return has_member(kind, "atoms") and (is_described(prior) or has_member(kind, "support"))


def prior_panels(prior: Any) -> tuple[Parameter, ...]:
    """The ends of its density's support (None for infinity), with the breaks between them."""
    lower, upper = bounds(prior)
    return finite_or_none(lower), *getattr(prior, "breaks", ()), finite_or_none(upper)


def bounds(prior: Any) -> tuple[Parameter, Parameter]:
    """The ends that it declares for its density."""
    given: Any = getattr(prior, "support", None)
    given = tuple(given) if getattr(given, "shape", None) == (2,) else given
    lower, upper = given if isinstance(given, tuple | list) and len(given) == 2 else (None, None)
    return -math.inf if lower is None else lower, math.inf if upper is None else upper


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


def _probed_atoms(prior: Any, dtype: DTypeLike) -> Atoms:
    """At a huge A, the mean is the atom nearest to B/A. The values are NaN if log ζ has others."""
    x, huge = jnp.asarray(_PROBES, dtype), jnp.asarray(1e-2 / jnp.finfo(dtype).eps, dtype)
    mean, variance = prior.moments(huge, huge * x)
    mean = jax.lax.cummax(jnp.where(variance < 1e-12, mean, mean[0]).astype(dtype))
    new = jnp.append(True, jnp.diff(mean) > 1e-4)
    (first,) = jnp.nonzero(new, size=_MOST_ATOMS, fill_value=-1)
    found = Atoms(mean[first[jnp.minimum(jnp.arange(_MOST_ATOMS), new.sum() - 1)]], x[:_MOST_ATOMS])
    w, stiff = found.values, jax.lax.stop_gradient(30 / found.grain)
    masses = prior.log_partition(stiff, stiff * w).astype(dtype) - stiff * w**2 / 2
    found = Atoms(w, jnp.where(first >= 0, masses, -jnp.inf))
    one, fields = jnp.ones((), dtype), jnp.array([-2, 0, 1], dtype)
    gap = jax.nn.logsumexp(found.exponents(one, fields), 0) - prior.log_partition(one, fields)
    return found._replace(values=jnp.where(jnp.abs(gap).max() < 1e-2, w, jnp.nan))


def atoms_of(prior: Any, dtype: DTypeLike) -> Atoms:
    """Those of a prior that is discrete, or `has_atoms`."""
    if not has_atoms(prior):
        return _probed_atoms(prior, dtype)
    values = jnp.asarray(prior.atoms, dtype)
    order = jnp.argsort(values)
    return Atoms(values[order], jnp.asarray(prior.atom_log_weights(values), dtype)[order])


class Hull(NamedTuple):
    """The least interval that holds the support, and whether the support is all of it."""

    lower: Float[Array, ""]
    upper: Float[Array, ""]
    filled: Bool[Array, ""]


def hull_of(prior: Any) -> Hull:
    """That of a prior with a density. It needs float64."""
    if is_described(prior):
        lower, upper = (jnp.asarray(end, jnp.float64) for end in bounds(prior))
        values = atoms_of(prior, jnp.float64).values if has_atoms(prior) else lower
        return Hull(lower, upper, jnp.all((values >= lower) & (values <= upper)))

    def distance(x: Array, precision: float = 1e12) -> Array:
        """From x to the support: log ζ(A, Ax)/A tends to (x² − distance²)/2."""
        square = x**2 - 2 * prior.log_partition(jnp.float64(precision), precision * x) / precision
        return jnp.sqrt(jnp.maximum(square, 1e-30))

    sides = jnp.array([-1.0, 1.0])
    far = distance(_FARTHEST * sides)
    lower, upper = sides * jnp.where(far < 0.1 * _FARTHEST, jnp.inf, _FARTHEST - far)
    inner = jnp.clip(jnp.asarray(_PROBES), lower, upper)
    return Hull(lower, upper, jnp.all(distance(inner) < 1e-3 * (1 + jnp.abs(inner))))


def mean_square(prior: Any, dtype: DTypeLike) -> Float[Array, ""]:
    """⟨w²⟩ under the prior alone. It sets the scale of the weights."""
    if prior.on_sphere or prior.fixed_square:
        return jnp.ones((), dtype)
    slight = 0.0 if is_described(prior) else 1e-3  # a user's closed form may divide by A
    mean, variance = prior.moments(jnp.asarray(slight, dtype), jnp.zeros(1, dtype))
    square = jax.lax.stop_gradient(mean**2 + variance)[0].astype(dtype)
    return jnp.where((square > 0) & (square < jnp.inf), square, 1)
