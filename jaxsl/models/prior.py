"""The base class of priors, with the integrals that it supplies to a class that has no closed
forms.

Message passing and the replica theory see a prior only through its Gaussian convolution,

    ζ(A, B) = ∫ prior(w) exp(Bw − Aw²/2) dw,

in which A is called the precision, and B the field.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxsl.models.component import Component, defines, has_member, vouches_for
from jaxsl.models.parameters import Parameter, cast, finite_or_none
from jaxsl.numerics.averages import Layer
from jaxsl.numerics.derivatives import constant, slope_and_curvature
from jaxsl.numerics.roots import implicit, rising_root
from jaxsl.numerics.scanning import sharpest_bends
from jaxsl.numerics.tilting import NODES, Terms, tilted_terms, unit_of

# The log of the sphere's area, per weight at large N. Free entropies on the sphere leave it out.
LOG_SPHERE_AREA = 0.5 * math.log(2 * math.pi * math.e)
# How far ‖w‖²/N may be from 1 on the sphere. Rounding to float32 leaves about 1e-7.
NORM_TOLERANCE = 1e-5
# How far a weight may be from an atom or beyond a bound, relative to its size, by rounding.
_ROUNDING = 2e-7
# The search for the sphere's multiplier runs in log A, over this range.
LOG_PRECISION_RANGE = (-11.0, 23.0)
# Its last Newton step is within this, which leaves an error near float32 rounding.
_MULTIPLIER_TOLERANCE = 1e-4
# A field that leaves a weight of ±1 no choice, and what float32 rounding does to log ζ there.
_STRONG_FIELD, _SPIN_TOLERANCE = 20.0, 1e-4


# A function of unknown shape is probed at these points, in units of its usual size.
PROBES = np.sinh(np.linspace(-7, 7, 2048)) / 10
# A prior that gives only log ζ is searched for up to this many atoms.
_MOST_ATOMS = 32
# The bends of log ζ have a closed form for up to this many atoms. Otherwise four are searched for.
_MOST_LISTED, _SEARCHED_BENDS = 12, 4
# That search covers this many times the field that moves a weight by its usual size.
_REACH = 12.0

# The members that make up a prior's measure, and those that follow from it.
_MEASURE = "log_partition", "log_weight", "support", "atoms", "atom_log_weights"
_CLOSED_FORMS = "log_partition", "moments", "total_precision", "layers"
_CLAIMS = "fixed_square", "mirror_symmetric", "uniform_on_support", "log_concave"
_GAUSSIAN = "gaussian_scale", "slab_precision"

Value = TypeVar("Value")


class _ByDefault:
    """A class attribute whose default follows from what else a subclass defines."""

    def __init__(self, rule: Callable[[type], bool]) -> None:
        self.rule = rule

    def __get__(self, _: object, kind: type) -> bool:
        return self.rule(kind)


def _only_atoms(kind: type) -> bool:
    return has_member(kind, "atoms") and not has_member(kind, "support")


def _is_integrated(kind: type) -> bool:
    return not (defines(kind, "log_partition") or kind.discrete)  # type: ignore[attr-defined]


class Prior(Component):
    """The weight of one coordinate w.

    A subclass defines `log_weight`, with a `support` and `breaks` as a factor does; or it lists its
    values in `atoms`; or both, for a spike and a slab. Instead it may define `log_partition`.

    Attributes:
        on_sphere: a multiplier holds the weights to ‖w‖² = N. False by default. A subclass that
            gives only `log_partition` has to say.
        discrete: w takes finitely many values, and so localizes exponentially fast.
        fixed_square: w² is always 1, so the theory needs no order parameter for the norm.
        mirror_symmetric: prior(−w) = prior(w). It halves the theory's quadrature.
        uniform_on_support: prior(w) is constant, so HMC needs no kicks from it.
        needs_quadrature: `log_partition` is itself an integral, and costly. A summary then leaves
            out the SL threshold. The sampler tabulates a `log_partition` that says so, if the
            prior is on the sphere and mirror symmetric.
        log_concave: log prior(w) is concave, and need not be probed for that.
        self_described: the closed forms of this very class are those of its own `log_weight`,
            `support` and `atoms`. They are then not probed, and a subclass that redefines the
            measure loses them.
        amp_damping: the default damping of `jaxsl.amp`.
    """

    on_sphere: ClassVar[bool] = False
    discrete: ClassVar[bool] = _ByDefault(_only_atoms)  # type: ignore[assignment]
    fixed_square: ClassVar[bool] = False
    mirror_symmetric: ClassVar[bool] = False
    uniform_on_support: ClassVar[bool] = False
    needs_quadrature: ClassVar[bool] = _ByDefault(_is_integrated)  # type: ignore[assignment]
    log_concave: ClassVar[bool] = False
    amp_damping: ClassVar[float] = 0.2
    _derived_from: ClassVar[dict[str, tuple[str, ...]]] = dict.fromkeys(
        (*_CLOSED_FORMS, *_CLAIMS, *_GAUSSIAN), _MEASURE
    ) | dict.fromkeys(("project", "contains"), ("support", "atoms"))

    def __check_init__(self) -> None:
        kind = type(self)
        if not (defines(kind, "log_partition") or defines(kind, "log_weight") or self.discrete):
            raise TypeError(f"{kind.__name__} must define log_weight, atoms or log_partition.")

    def log_weight(self, w: Array) -> Array:
        """Return log prior(w), elementwise. It is only called on the support."""
        raise ValueError(f"HMC needs {type(self).__name__} to define log_weight(w).")

    def atom_log_weights(self, atoms: Array) -> Array:
        """Return the log of each atom's mass.

        By default every atom has the mass 1. A prior with only atoms may weigh them by
        `log_weight`.
        """
        weighed = self.discrete and defines(type(self), "log_weight")
        return self.log_weight(atoms) if weighed else jnp.zeros_like(atoms)

    def log_partition(self, precision: Array, field: Array) -> Array:
        """Return log ζ(A, B) = log ∫ prior(w) exp(Bw − Aw²/2) dw, elementwise."""
        return integrate_prior(self, precision, field)

    def moments(self, precision: Array, field: Array) -> tuple[Array, Array]:
        """Return the mean and the variance of w under the tilt (A, B), elementwise."""
        if defines(type(self), "log_partition"):
            return slope_and_curvature(lambda b: self.log_partition(precision, b), field)
        if not self.discrete:
            return over_nodes(Terms.moments, self, precision, field, NODES)
        # Sums over a short leading axis are several times slower than these.
        atoms = atoms_of(self, jnp.result_type(field, float))
        exponents = [mass + w * (field - precision * w / 2) for w, mass in zip(*atoms, strict=True)]
        peak = jax.lax.stop_gradient(functools.reduce(jnp.maximum, exponents))
        terms = [(w, jnp.exp(x - peak)) for w, x in zip(atoms.values, exponents, strict=True)]
        total = functools.reduce(jnp.add, [mass for _, mass in terms])
        mean = sum(w * mass for w, mass in terms) / total
        return mean, sum((w - mean) ** 2 * mass for w, mass in terms) / total

    def total_precision(self, precision: Array, field: Float[Array, " n"]) -> Array:
        """Return A + λ, with the Lagrange multiplier λ that makes the mean of ⟨w²⟩ equal 1.

        Off the sphere λ is 0. If no multiplier reaches the sphere, the weights are left short of
        it, and the sampler reports that.
        """
        if not self.on_sphere:
            return precision
        excess = precision - jnp.min(precision)
        fixed = constant((self, excess, field))
        lower, upper = (jnp.asarray(end, field.dtype) for end in LOG_PRECISION_RANGE)
        whole = gaussian_precision(field)
        guess = constant(jnp.log(whole**2 / (whole + jnp.mean(excess))))
        root = rising_root(
            lambda x: _minus_log_square(*fixed, x), lower, upper, guess, _MULTIPLIER_TOLERANCE
        ).value
        inside = jnp.minimum(root - lower, upper - root) > 2 * _MULTIPLIER_TOLERANCE
        given = self, excess, field, inside
        return excess + jnp.exp(implicit(_multiplier_equation, given, root[None])[0])

    def layers(self, precision: Array) -> tuple[Layer, ...]:
        """Return each field B near which log ζ(A, ·) bends sharply, with the width of the bend.

        The theory puts its quadrature nodes in these boundary layers. Only a Gaussian has none. By
        default they are searched for.
        """
        return find_layers(*constant((self, precision)))

    def project(self, mean: Float[Array, " n"]) -> Float[Array, " n"]:
        """Return the point of the support that is nearest to a posterior mean."""
        if self.discrete:
            return atoms_of(self, mean.dtype).nearest(mean)
        w = mean / jnp.sqrt(jnp.mean(mean**2)) if self.on_sphere else mean
        return jnp.clip(w, *bounds(self))

    def contains(self, weights: Any) -> Any:
        """Return whether each row of `weights` is on the support, for NumPy or JAX arrays."""
        slack, (lower, upper) = _ROUNDING * abs(weights), bounds(self)
        allowed = (weights + slack >= lower) & (weights - slack <= upper) & (not self.discrete)
        if self.discrete or has_atoms(self):
            values = atoms_of(cast(self, jnp.float32), jnp.float32).values
            for value in np.asarray(values) if isinstance(weights, np.ndarray) else values:
                allowed |= abs(weights - value.astype(slack.dtype)) <= slack
        inside = (allowed & (slack < math.inf)).all(axis=-1)
        if self.on_sphere:
            inside &= abs((weights**2).mean(axis=-1) - 1) <= NORM_TOLERANCE
        return inside

    def spin_log_weights(self, dtype: DTypeLike) -> Float[Array, "2"]:
        """Return log prior(−1) and log prior(+1), or NaN if w can have any other value.

        They are read off `log_partition`. Moves that flip a weight need them.
        """
        if not self.discrete:
            return jnp.full(2, jnp.nan, dtype)
        fields = jnp.array([-_STRONG_FIELD, 0, _STRONG_FIELD], dtype)
        # These rows are equal only if w² is always 1.
        rows = jax.vmap(lambda a: self.log_partition(a, fields).astype(dtype) + a / 2)(
            jnp.array([0, 2, 8], dtype)
        )
        spins = jnp.ptp(rows, axis=0).max() < _SPIN_TOLERANCE
        return jnp.where(spins, rows[0, ::2] - _STRONG_FIELD, jnp.nan)

    @property
    def gaussian_scale(self) -> Parameter | None:
        """The standard deviation σ if every weight is N(0, σ²), and otherwise None.

        With it, EP and `evidence` use closed forms.
        """
        return None

    @property
    def slab_precision(self) -> Parameter | None:
        """The precision 1/σ² if a weight is either 0 or N(0, σ²), and otherwise None.

        With it, the exact moves integrate the Gaussian slab out, and mix far faster.
        """
        return None

    @property
    def weight_count(self) -> int | None:
        """The number of weights N if the prior has a parameter for each, and otherwise None.

        The methods of such a prior take arrays of shape (N,).
        """
        return None

    @property
    def threshold_jump(self) -> float | None:
        """The jump j if the prior is a limit that thresholds the field, and otherwise None.

        In such a limit a weight is 0 while its field b is under a threshold τ, and ±(|b| − τ + jτ)
        beyond. It has no density, so only `theory.solve` takes it.
        """
        return None

    def with_resolution(self, resolution: float) -> Self:
        """Return this prior with `resolution` times the nodes in its own quadrature, if any."""
        return self


def gaussian_precision(field: Float[Array, " n"]) -> Float[Array, ""]:
    """Return the A that puts Gaussian weights on the sphere: mean(B²)/A² + 1/A = 1."""
    return 0.5 + jnp.sqrt(0.25 + jnp.mean(field**2))


def _minus_log_square(prior: Prior, excess: Array, field: Array, log_least: Array) -> Array:
    mean, variance = prior.moments(excess + jnp.exp(log_least), field)
    return -jnp.log(jnp.mean(mean**2 + variance))


def _multiplier_equation(given: tuple[Prior, Array, Array, Array], log_least: Array) -> Array:
    """Return the residual of the sphere's constraint, as a function of the log multiplier.

    A multiplier that is not `inside` its range stays at the end, and has no derivative.
    """
    prior, excess, field, inside = given
    return jnp.where(inside, _minus_log_square(prior, excess, field, log_least[0]), log_least)


def is_described(prior: Prior) -> bool:
    """Return whether a prior's `atoms`, `support` and `log_weight` are known to be its measure.

    A `log_partition` overrules them, unless its class is `self_described`.
    """
    kind = type(prior)
    return vouches_for(kind, "log_partition") or not defines(kind, "log_partition")


def has_atoms(prior: Prior) -> bool:
    """Return whether a prior lists values that have a mass of their own."""
    kind = type(prior)
    return has_member(kind, "atoms") and (is_described(prior) or has_member(kind, "support"))


def bounds(prior: Prior) -> tuple[Parameter, Parameter]:
    """Return the ends of the support that a prior declares for its density."""
    given = getattr(prior, "support", ())
    given = tuple(given) if getattr(given, "shape", None) == (2,) else given
    lower, upper = given if isinstance(given, tuple | list) and len(given) == 2 else (None, None)
    return -math.inf if lower is None else lower, math.inf if upper is None else upper


def prior_panels(prior: Prior) -> tuple[Parameter, ...]:
    """Return the ends of a density's support, with None for infinity, and its breaks between."""
    lower, upper = bounds(prior)
    return finite_or_none(lower), *getattr(prior, "breaks", ()), finite_or_none(upper)


class Atoms(NamedTuple):
    """The values that have a mass of their own, in increasing order, with the logs of the masses.

    To fill a fixed size, the last value may be repeated with no mass.
    """

    values: Float[Array, " k"]
    log_masses: Float[Array, " k"]

    @property
    def grain(self) -> Float[Array, ""]:
        """The square of half the least gap between two atoms, which is 1 for ±1.

        It is the variance of a weight that is undecided between those two.
        """
        gaps = jnp.diff(self.values)
        least = jnp.min(jnp.where(gaps > 0, gaps, jnp.inf), initial=jnp.inf)
        return jnp.where(jnp.isfinite(least), least / 2, 1) ** 2

    def nearest(self, w: Array) -> Array:
        """Return the atom that is closest to each w."""
        middles = (self.values[1:] + self.values[:-1]) / 2
        index = jnp.searchsorted(middles, w, side="right", method="compare_all")
        return jnp.where(jnp.isnan(w), w, self.values[index])

    def exponents(self, precision: Array, field: Array) -> Array:
        """Return the log of each atom's term in ζ(A, B), along a new first axis."""
        precision, field = jnp.broadcast_arrays(precision, field)
        w, log_mass = (x.reshape(-1, *[1] * field.ndim) for x in self)
        return log_mass + w * (field[None] - precision[None] * w / 2)


def listed_atoms(prior: Prior, dtype: DTypeLike) -> Atoms:
    """Return the atoms that a prior lists."""
    values = jnp.asarray(prior.atoms, dtype)  # type: ignore[attr-defined]
    order = jnp.argsort(values)
    return Atoms(values[order], jnp.asarray(prior.atom_log_weights(values), dtype)[order])


def atoms_of(prior: Prior, dtype: DTypeLike) -> Atoms:
    """Return the atoms of a prior that lists them, or that is discrete and gives only log ζ.

    In the second case they are read off the mean, which at a huge A is the atom nearest to B/A. The
    values are NaN if those atoms do not add up to log ζ.
    """
    if has_atoms(prior):
        return listed_atoms(prior, dtype)
    x, huge = jnp.asarray(PROBES, dtype), jnp.asarray(1e-2 / jnp.finfo(dtype).eps, dtype)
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


def prior_unit(prior: Prior, dtype: DTypeLike) -> Array:
    """Return the unit of length in which a prior's density is of order one."""
    if prior.on_sphere:
        return jnp.ones((), dtype)
    return unit_of(prior.log_weight, prior_panels(prior), dtype)


def over_nodes(
    result: Callable[[Terms], Value], prior: Prior, precision: Array, field: Array, nodes: int
) -> Value:
    """Return `result` of the terms of the prior's quadrature, at each (A, B)."""
    precision, field = jnp.broadcast_arrays(precision, field)
    field = field.astype(jnp.result_type(field, float))
    atoms = listed_atoms(prior, field.dtype) if has_atoms(prior) else None
    measure = prior.log_weight, prior_panels(prior), atoms, prior_unit(prior, field.dtype)
    found = jax.vmap(lambda a, b: result(tilted_terms(*measure, a, b, nodes)))(
        precision.astype(field.dtype).ravel(), field.ravel()
    )
    return jax.tree.map(lambda x: x.reshape(field.shape), found)


def integrate_prior(prior: Prior, precision: Array, field: Array, nodes: int = NODES) -> Array:
    """Return log ζ(A, B) by summing over atoms and nodes, even if there is a closed form."""
    if prior.discrete:
        atoms = listed_atoms(prior, jnp.result_type(field, float))
        return jax.nn.logsumexp(atoms.exponents(precision, field), axis=0)
    return over_nodes(Terms.log_mass, prior, precision, field, nodes)


def mean_square(prior: Prior, dtype: DTypeLike) -> Float[Array, ""]:
    """Return the greatest ⟨w²⟩ of any weight under the prior alone, with heavy tails cut off.

    It sets the scale of the weights.
    """
    square = jnp.ones((), dtype)
    if prior.on_sphere or prior.fixed_square:
        return square
    # A user's closed form may divide by A. So A is slight beside the scale that was found before.
    for slight in (0.0,) if is_described(prior) else (1e-3,) * 4:
        mean, variance = prior.moments(slight / square, jnp.zeros(1, dtype))
        found = jnp.max(jax.lax.stop_gradient(mean**2 + variance)).astype(dtype)
        square = jnp.where((found > 0) & (found < jnp.inf), jnp.maximum(found, 1e-30), square)
    return square


def _takeovers(values: Array, log_masses: Array, precision: Array) -> tuple[Layer, ...]:
    """Return for each gap between two atoms the field at which the likeliest atom crosses it.

    An atom may never be the likeliest, as 0 is not between ±1 when A < 0. Its neighbours then take
    over from each other.
    """
    layers = []
    for k in range(1, len(values)):
        gaps, sums = values[None, k:] - values[:k, None], values[None, k:] + values[:k, None]
        ties = precision * sums / 2 - (log_masses[None, k:] - log_masses[:k, None]) / gaps
        below = jnp.argmax(ties.min(axis=1))
        layers.append((ties[below].min(), 2 / gaps[below, jnp.argmin(ties[below])]))
    return tuple(layers)


def find_layers(prior: Prior, precision: Array) -> tuple[Layer, ...]:
    """Return the fields near which log ζ bends, in increasing order, with the bends' widths."""
    if prior.discrete and has_atoms(prior):
        values, log_masses = atoms_of(prior, precision.dtype)
        if 1 < len(values) <= _MOST_LISTED:
            return _takeovers(values, log_masses, precision)
    size = jnp.sqrt(mean_square(prior, precision.dtype))
    unit = jnp.sqrt(jnp.abs(precision) + size**-2)
    reach, mirrored = _REACH * (unit + jnp.abs(precision) * size), prior.mirror_symmetric
    places, variances = sharpest_bends(
        lambda field: prior.moments(precision, field)[0],
        unit,
        0 * reach if mirrored else -reach,
        reach,
        _SEARCHED_BENDS // (1 + mirrored),
    )
    widths = jnp.fmin(jax.lax.rsqrt(jnp.abs(variances)), 2 * unit)
    if mirrored:
        places = jnp.sort(jnp.abs(places))
        places, widths = jnp.append(-places[::-1], places), jnp.append(widths[::-1], widths)
    return tuple(zip(places, widths, strict=True))
