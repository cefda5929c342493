"""The laws of a teacher's weights and labels, where those come from a prior and from a factor.

`random_instance` draws from these laws, and the theory averages over them, so the two agree.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxsl.backend.compiling import compiled, concrete, is_traced
from jaxsl.models.checks import check_factor, check_prior
from jaxsl.models.component import defines
from jaxsl.models.likelihood import Factor, allows, edges, inner_point
from jaxsl.models.parameters import Parameter, cast, computed_once, input_check
from jaxsl.models.prior import (
    Prior,
    atoms_of,
    bounds,
    has_atoms,
    is_described,
    listed_atoms,
    prior_panels,
    prior_unit,
)
from jaxsl.models.traits import prior_traits
from jaxsl.numerics.tilting import NODES, tilted_terms

# The log of the probability of an impossible label. It is finite so that derivatives are too.
_LOG_ZERO = -1e30
# On the sphere, the mean square of a weight's law has to be this close to 1.
_NORM_TOLERANCE = 1e-3
# Weights beyond this many times the mean |w| may hold the second fraction of the mean square. That
# admits a tail |w|⁻⁵, of whose mean square the quadrature then misses 1e-5.
_FAR, _MOST_FAR = 300.0, 3e-4


class WeightLaw(NamedTuple):
    """The law of one weight, as a mixture of Gaussians.

    An atom is a component of variance 0. A density that is not Gaussian becomes one such component
    at each node of a quadrature, and `cells` has the length of the line that each stands for.
    `precision` is the multiplier that holds the weights on the sphere, or 0. `far` is the part
    of the mean square that lies so far out that the quadrature may have missed more.
    """

    fractions: Float[Array, " k"]
    means: Float[Array, " k"]
    variances: Float[Array, " k"]
    cells: Float[Array, " k"]
    precision: Float[Array, ""]
    far: Array | float = 0.0

    @property
    def square(self) -> Float[Array, ""]:
        """The mean square of a weight."""
        return self.fractions @ (self.means**2 + self.variances)

    def is_accurate(self, on_sphere: bool) -> Array:
        """Return whether the quadrature holds the tails, and any sphere's norm is reached."""
        short = on_sphere & ~(jnp.abs(self.square - 1) < _NORM_TOLERANCE)
        return ~short & (self.far < _MOST_FAR * self.square)


def is_centred_gaussian(prior: Prior) -> bool:
    """Return whether a weight is Gaussian with mean 0 at large N, unless it is exactly 0."""
    return prior.slab_precision is not None or prior_traits(prior).rotation_invariant


def _split_panels(prior: Prior, unit: Array) -> tuple[Parameter, ...]:
    """Return the prior's panels. A single one is split near 0, where most students bend sharply."""
    (lower, upper), ends = bounds(prior), prior_panels(prior)
    inset = jnp.minimum(unit, upper - lower) / 8
    cut = jax.lax.stop_gradient(jnp.clip(0, lower + inset, upper - inset))
    return ends if len(ends) > 2 else (ends[0], cut, ends[1])


@compiled
def weight_law(prior: Prior, dtype: DTypeLike, nodes: int) -> WeightLaw:
    """Return the law of one weight under a prior, with this many nodes in a panel of a density.

    On the sphere at large N it is prior(w)·exp(−Aw²/2), with the A that makes ⟨w²⟩ = 1.
    """
    zero = jnp.zeros(1, dtype)
    precision = prior.total_precision(zero[0], zero).astype(dtype)
    if is_centred_gaussian(prior):
        square = prior.moments(precision, zero)[1]
        if prior.slab_precision is None:
            return WeightLaw(zero + 1, zero, square, zero, precision)
        slab, zeros = square * prior.slab_precision, jnp.zeros(2, dtype)
        variances = jnp.append(zero, square / slab)
        return WeightLaw(jnp.append(1 - slab, slab), zeros, variances, zeros, precision)
    if prior.discrete:
        atoms = atoms_of(prior, dtype)
        fractions, zeros = jax.nn.softmax(atoms.exponents(precision, zero[0])), 0 * atoms.values
        return WeightLaw(fractions, atoms.values, zeros, zeros, precision)
    unit, listed = (
        prior_unit(prior, dtype),
        listed_atoms(prior, dtype) if has_atoms(prior) else None,
    )
    ends = _split_panels(prior, unit)
    size = nodes * (len(ends) - 1)
    # The rule reaches 1000 units, so a second pass takes the density's mean |w| for its unit.
    for _ in range(2):
        points, logs, _ = tilted_terms(
            prior.log_weight, ends, listed, unit, precision, zero[0], nodes
        )
        unit = jax.lax.stop_gradient(jax.nn.softmax(logs[:size]) @ jnp.abs(points[:size]))
    cells = jnp.asarray(jnp.gradient(points[:size].reshape(-1, nodes), axis=1))
    cells, fractions = jnp.append(cells, 0 * points[size:]), jax.nn.softmax(logs)
    far = jnp.sum(fractions * points**2, where=(cells > 0) & (jnp.abs(points) > _FAR * unit))
    return WeightLaw(fractions, points, 0 * cells, cells, precision, far)


class LabelLaw(Factor):
    """The probability ψ(z)/(ψ(z) + ψ(−z)) that a teacher with the field z gives the label +1.

    It is 0 wherever ψ(z) is. Where ψ(−z) is 0 as well, the pattern cannot occur.
    """

    factor: Factor

    def log_weight(self, s: Array) -> Array:
        inner = inner_point(self.factor).astype(s.dtype)
        possible, opposed = allows(self.factor, s), allows(self.factor, -s)
        own = self.factor.log_weight(jnp.where(possible, s, inner))
        other = self.factor.log_weight(jnp.where(opposed, -s, inner))
        odds = jnp.maximum(own, _LOG_ZERO) - jnp.maximum(other, _LOG_ZERO)
        return jnp.where(possible, jnp.where(opposed, jax.nn.log_sigmoid(odds), 0), _LOG_ZERO)

    @property
    def breaks(self) -> tuple[Parameter, ...]:
        """The factor's edges and their mirror images, with 0, where a smooth ψ's odds change sign.

        Two of them may coincide, so they are moved apart by a little more than rounding error.
        """
        own = [x for x in edges(self.factor) if not (isinstance(x, float) and x == 0)]
        if not own:
            return (0.0,)
        stepwise = self.factor.piecewise_constant and len(own) == len(edges(self.factor))
        points = jnp.sort(jnp.array([*own, *(-x for x in own), *([] if stepwise else [0.0])]))
        gap = jax.lax.stop_gradient(1e-13 * points[-1] + 1e-25)
        return tuple(points + gap * (np.arange(len(points)) - (len(points) - 1) / 2))


@computed_once
def weight_moments(prior: Prior) -> tuple[float, float]:
    """Return the mean and the mean square of a weight, for a prior whose numbers are known."""
    law = weight_law(cast(prior, jnp.float64), jnp.float64, NODES)
    return float(law.fractions @ law.means), float(law.square)


def is_centred(prior: Prior) -> bool:
    """Return whether the mean of a weight is known to be 0."""
    if prior.mirror_symmetric or is_traced(prior := concrete(prior)):
        return prior.mirror_symmetric
    mean, square = weight_moments(prior)
    return mean**2 < 1e-14 * square


@input_check
def _check_spread(prior: Prior) -> None:
    """Refuse a prior whose weights have no finite mean square, or cannot fill its sphere."""
    if not prior_traits(prior).has_variance:
        raise ValueError(f"{prior!r} cannot teach: it has no finite variance.")
    square = weight_moments(prior)[1]
    if not square > 0:
        raise ValueError(f"{prior!r} cannot teach: it has no variance, since every weight is 0.")
    if prior.on_sphere and not abs(square - 1) < _NORM_TOLERANCE:
        raise ValueError(
            f"{prior!r} cannot teach: no positive multiplier gives independent weights the "
            "sphere's norm, so that the norm would condense on a few of them."
        )


def check_teaching_prior(prior: Prior) -> None:
    """Refuse a prior from which independent weights with a finite variance cannot be drawn."""
    if not isinstance(prior, Prior):
        raise TypeError(f"prior must be a Prior, such as Gaussian(2.0), not {prior!r}.")
    if prior.weight_count or prior.threshold_jump is not None:
        raise ValueError(f"{prior!r} cannot teach: it needs one finite scale for all weights.")
    trusted = is_described(prior) or prior_traits(prior).has_density
    if not (prior.discrete or (defines(type(prior), "log_weight") and trusted)):
        raise ValueError(f"{prior!r} cannot teach: no `log_weight` or `atoms` give its measure.")
    check_prior(prior)
    _check_spread(prior)


def check_teaching_factor(factor: Factor) -> None:
    """Refuse a factor that cannot give the labels of new patterns."""
    if not isinstance(factor, Factor):
        raise TypeError(
            f"factor must be a Factor, such as Logistic(2.0), not {factor!r}. Give a Channel as "
            "channel=."
        )
    if factor.per_row:
        raise ValueError(f"{factor!r} cannot teach: it has data for each row.")
    check_factor(factor)
