"""What a prior on one weight has to provide, and what it gets for free."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxsl.models.declared import bounds, defines, drop_stale_shortcuts, has_atoms, has_member
from jaxsl.models.inferred import atoms_of, find_layers
from jaxsl.models.integrals import integrate, over_nodes
from jaxsl.models.parameters import Parameter, cast, describe
from jaxsl.numerics.averages import Layer
from jaxsl.numerics.derivatives import constant, slope_and_curvature
from jaxsl.numerics.roots import implicit, rising_root
from jaxsl.numerics.tilting import NODES, Terms

# Per weight, at large N. Free entropies on the sphere leave it out.
LOG_SPHERE_AREA = 0.5 * math.log(2 * math.pi * math.e)
# How far ‖w‖²/N may be from 1 on the sphere. Rounding to float32 leaves about 1e-7.
NORM_TOLERANCE = 1e-5
# How far a weight may be from an atom or beyond a bound, as a share of its size, from that too.
_ROUNDING = 2e-7
# The search for the sphere's multiplier runs in log A, over this range.
LOG_PRECISION_RANGE = (-11.0, 23.0)
# Its last Newton step is within this, which leaves an error near float32 rounding.
_MULTIPLIER_TOLERANCE = 1e-4
# A field that leaves a weight of ±1 no choice, and what float32 rounding does to log ζ there.
_STRONG_FIELD, _SPIN_TOLERANCE = 20.0, 1e-4


def gaussian_precision(field: Float[Array, " n"]) -> Float[Array, ""]:
    """The A that puts Gaussian weights on the sphere: the root of mean(B²)/A² + 1/A = 1."""
    return 0.5 + jnp.sqrt(0.25 + jnp.mean(field**2))


def _minus_log_square(prior: "Prior", excess: Array, field: Array, log_least: Array) -> Array:
    mean, variance = prior.moments(excess + jnp.exp(log_least), field)
    return -jnp.log(jnp.mean(mean**2 + variance))


def _multiplier_equation(given: tuple["Prior", Array, Array, Array], log_least: Array) -> Array:
    """A multiplier that is not `inside` its range stays at the end, and has no derivative."""
    prior, excess, field, inside = given
    return jnp.where(inside, _minus_log_square(prior, excess, field, log_least[0]), log_least)


class _ByDefault:
    """A class attribute that follows from what a subclass defines, unless that sets it."""

    def __init__(self, rule: Callable[[Any], bool]) -> None:
        self.rule = rule

    def __get__(self, _: Any, kind: type) -> bool:
        return self.rule(kind)


def _by_default(rule: Callable[[Any], bool]) -> Any:
    return _ByDefault(rule)


def _only_atoms(kind: type) -> bool:
    return has_member(kind, "atoms") and not has_member(kind, "support")


class Prior(eqx.Module):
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

    on_sphere: ClassVar[bool] = _by_default(lambda kind: False)
    discrete: ClassVar[bool] = _by_default(_only_atoms)
    fixed_square: ClassVar[bool] = False
    mirror_symmetric: ClassVar[bool] = False
    uniform_on_support: ClassVar[bool] = False
    needs_quadrature: ClassVar[bool] = _by_default(
        lambda kind: not (defines(kind, "log_partition") or kind.discrete)
    )
    log_concave: ClassVar[bool] = False
    self_described: ClassVar[bool] = False
    amp_damping: ClassVar[float] = 0.2

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        measure = "log_partition", "log_weight", "support", "atoms", "atom_log_weights"
        shortcuts = "log_partition", "moments", "total_precision", "layers", "fixed_square"
        claims = "mirror_symmetric", "uniform_on_support", "log_concave", "gaussian_scale"
        drop_stale_shortcuts(cls, measure, (*shortcuts, *claims, "slab_precision"))
        drop_stale_shortcuts(cls, ("support", "atoms"), ("project", "contains"))

    def __check_init__(self) -> None:
        kind = type(self)
        if not (defines(kind, "log_partition") or defines(kind, "log_weight") or self.discrete):
            raise TypeError(f"{kind.__name__} must define log_weight, atoms or log_partition.")

    def log_weight(self, w: Array) -> Array:
        """log prior(w), elementwise. It is only called on the support."""
        raise ValueError(f"HMC needs {type(self).__name__} to define log_weight(w).")

    def atom_log_weights(self, atoms: Array) -> Array:
        """The log of each atom's mass: by default 0, or `log_weight` if there are only atoms."""
        weighed = self.discrete and defines(type(self), "log_weight")
        return self.log_weight(atoms) if weighed else jnp.zeros_like(atoms)

    def log_partition(self, precision: Array, field: Array) -> Array:
        """log ζ(A, B) = log ∫ prior(w) exp(Bw − Aw²/2) dw, elementwise."""
        return integrate(self, precision, field)

    def moments(self, precision: Array, field: Array) -> tuple[Array, Array]:
        """The mean and the variance of w at (A, B), elementwise."""
        if defines(type(self), "log_partition"):
            return slope_and_curvature(lambda b: self.log_partition(precision, b), field)
        if not self.discrete:
            return over_nodes(Terms.moments, self, precision, field, NODES)
        # Sums over a short leading axis are several times slower than these.
        atoms = atoms_of(self, jnp.result_type(field, float))
        exponents = [mass + w * (field - precision * w / 2) for w, mass in zip(*atoms, strict=True)]
        peak = jax.lax.stop_gradient(functools.reduce(jnp.maximum, exponents))
        terms = [(w, jnp.exp(x - peak)) for w, x in zip(atoms.values, exponents, strict=True)]
        total: Any = sum(mass for _, mass in terms)
        mean = sum(w * mass for w, mass in terms) / total
        return mean, sum((w - mean) ** 2 * mass for w, mass in terms) / total

    def total_precision(self, precision: Array, field: Float[Array, " n"]) -> Array:
        """A + λ, with the multiplier λ that makes the mean of ⟨w²⟩ 1. Just A off the sphere.

        If none does, the weights are left short of the sphere, and the sampler reports it.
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
        """Each field B near which log ζ(A, ·) bends, with the width of the bend.

        The theory puts its quadrature nodes there. Only a Gaussian has none. By default they are
        searched for.
        """
        return find_layers(*constant((self, precision)))

    def project(self, mean: Float[Array, " n"]) -> Float[Array, " n"]:
        """The point of the support nearest to a posterior mean that has localized."""
        if self.discrete:
            return atoms_of(self, mean.dtype).nearest(mean)
        w = mean / jnp.sqrt(jnp.mean(mean**2)) if self.on_sphere else mean
        return jnp.clip(w, *bounds(self))

    def contains(self, weights: Any) -> Any:
        """Whether each row of `weights` is on the support, for NumPy or JAX arrays."""
        slack, (lower, upper) = _ROUNDING * abs(weights), bounds(self)
        allowed = (weights + slack >= lower) & (weights - slack <= upper) & (not self.discrete)
        if self.discrete or has_atoms(self):
            values: Any = atoms_of(cast(self, jnp.float32), jnp.float32).values
            for value in np.asarray(values) if isinstance(weights, np.ndarray) else values:
                allowed |= abs(weights - value.astype(slack.dtype)) <= slack
        inside = (allowed & (slack < math.inf)).all(axis=-1)
        if self.on_sphere:
            inside &= abs((weights**2).mean(axis=-1) - 1) <= NORM_TOLERANCE
        return inside

    def spin_log_weights(self, dtype: DTypeLike) -> Float[Array, "2"]:
        """log prior(−1) and log prior(+1), if those are the only values of w. Else NaN.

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
        """σ, if every weight is N(0, σ²). EP and `evidence` then take shorter ways."""
        return None

    @property
    def slab_precision(self) -> Parameter | None:
        """1/σ², if a weight is either 0 or N(0, σ²). Moves can then integrate the slab out."""
        return None

    @property
    def weight_count(self) -> int | None:
        """N, if it has a parameter for each weight. Its methods then take arrays of shape (N,)."""
        return None

    @property
    def threshold_jump(self) -> float | None:
        """j, if it is a limit in which each weight is a thresholded field. Only `solve` takes it.

        A weight is 0 up to the threshold τ of its field b, and ±(|b| − τ + jτ) beyond.
        """
        return None

    def with_resolution(self, resolution: float) -> "Prior":
        """The same prior with this many times the nodes, if it `needs_quadrature`."""
        return self

    def __repr__(self) -> str:
        return describe(self)
