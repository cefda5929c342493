"""Checks of a model that need its numbers, and so are made before a run and outside any trace."""

from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.models.factor import Factor, allows, edges, panels
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model, check_model
from jaxsl.models.parameters import cast
from jaxsl.models.prior import Prior, declares, defines, integrate
from jaxsl.models.support import atoms_of, has_atoms, prior_panels
from jaxsl.numerics.compiling import compiled, is_traced
from jaxsl.numerics.tilting import NODES

# log ψ is probed densely where stabilities lie, and then far out.
_NEAR = np.linspace(-12, 12, 2401) + 1e-4
_FAR = np.array([-400.0, -200.0, 200.0, 400.0])
# Distances from a hard edge, at which the power of ψ there is read.
_CLOSE = np.array([1e-3, 1e-5])
# The (A, B) at which a prior's quadrature is tried, and the error of log ζ that is allowed there.
_TILTS = np.array([[1.0, 0.0], [1.0, 1.5], [1.0, -1.5], [30.0, 20.0], [30.0, -5.0]]).T
_QUADRATURE_ERROR = 1e-4


@compiled
def _log_weight(factor: Factor, s: Any) -> Array:
    return cast(factor, jnp.float32).log_weight(s)


def check_factor(factor: Factor) -> None:
    """Refuse a factor that gives NaN, or whose integral against a Gaussian diverges."""
    lower, *_, upper = panels(factor)
    points = [float(point) for point in edges(factor)]
    if any(a >= b for a, b in pairwise(points)):
        raise ValueError(
            f"The support and the breaks of {factor!r} must increase, but are {points}."
        )
    ends = [(float(end), side) for end, side in ((lower, 1), (upper, -1)) if end is not None]
    s = np.concatenate([_FAR, *(end + side * _CLOSE for end, side in ends), _NEAR])
    inside = allows(factor, s)
    values = np.asarray(_log_weight(factor, s.astype(np.float32)))
    if values.shape != s.shape:
        raise ValueError(f"log_weight of {factor!r} must return one value for each stability.")

    bad = (inside & ~np.isfinite(values))[_FAR.size :]
    if bad.any():
        index = _FAR.size + np.flatnonzero(bad)[np.argmin(np.abs(s[_FAR.size :][bad]))]
        if not values[index] < 0 or abs(s[index]) < 4:  # far out, ψ may underflow to 0
            raise ValueError(
                f"{factor!r} gives log ψ = {'NaN' if np.isnan(values[index]) else values[index]} "
                f"at s = {s[index]:.3g}, inside its support. If ψ vanishes or is undefined there, "
                "give the support (for a Potential, kappa)."
            )
    for outer, inner in ((0, 1), (3, 2)):
        growth = (values[outer] - s[outer] ** 2 / 2, values[inner] - s[inner] ** 2 / 2)
        if inside[outer] and (growth[0] == np.inf or growth[0] >= growth[1] - 1 > -np.inf):
            raise ValueError(
                f"The integral of {factor!r} against a Gaussian diverges: log ψ grows as fast as "
                f"s²/2 as s → {'+' if outer else '-'}∞."
            )
    for k, (end, _) in enumerate(ends):
        near, nearer = values[_FAR.size + 2 * k :][:2]
        if nearer - near > 0.98 * np.log(_CLOSE[0] / _CLOSE[1]):
            raise ValueError(f"The integral of {factor!r} diverges at the edge s = {end:g}.")


@compiled
def _integrals(prior: Prior) -> tuple[Array, Array]:
    """log ζ by the usual rule and by a finer one."""
    precisions, fields = jnp.asarray(_TILTS)
    if not prior.on_sphere:
        precisions, fields = jnp.append(precisions, 0), jnp.append(fields, 0)
    usual, finer = (integrate(prior, precisions, fields, k * NODES) for k in (1, 3))
    return usual, finer


@compiled
def _squares(prior: Prior) -> Array:
    """⟨w²⟩ as A falls to 0."""
    mean, variance = prior.moments(jnp.array([1e-5, 1e-7]), jnp.zeros(2))
    return mean**2 + variance


@compiled
def _values(prior: Prior) -> Array:
    return atoms_of(prior, jnp.float64).values


def _check_variance(prior: Prior) -> None:
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        squares = np.asarray(_squares(cast(prior, jnp.float64)))
    if not squares[1] < 1.1 * squares[0]:
        raise ValueError(
            f"{prior!r} has no finite variance, or one far above 1000. Bound its `support`, make "
            "its tails lighter, or put it on the sphere with `on_sphere = True`."
        )


def _check_defaults(prior: Prior) -> None:
    """Refuse a closed form that does not fit what its class leaves to the defaults."""
    if prior.discrete and not declares(type(prior), "discrete"):
        with jax.enable_x64(True), jax.ensure_compile_time_eval():
            values = np.asarray(_values(cast(prior, jnp.float64)))
        if np.isnan(values).any():
            raise ValueError(
                f"{prior!r} lists only `atoms`, and its log_partition has other values too. Give "
                "their `support`."
            )
    if not (prior.discrete or declares(type(prior), "on_sphere")):
        _check_variance(prior)


def check_prior(prior: Prior) -> None:
    """Refuse a prior whose atoms or density cannot be integrated."""
    if defines(type(prior), "log_partition"):
        return _check_defaults(prior)
    if has_atoms(prior):
        atoms = np.asarray(prior.atoms, np.float64)  # type: ignore[attr-defined]
        if atoms.ndim != 1 or not np.isfinite(atoms).all() or not 0 < len(set(atoms)) == len(atoms):
            raise ValueError(f"The atoms of {prior!r} must be different numbers, not {atoms}.")
    if prior.discrete:
        return
    points = [float(point) for point in prior_panels(prior) if point is not None]
    if any(a >= b for a, b in pairwise(points)):
        raise ValueError(f"The support and the breaks of {prior!r} must increase: {points}.")
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        usual, finer = map(np.asarray, _integrals(cast(prior, jnp.float64)))
    if not np.isfinite(finer).all():
        raise ValueError(
            f"log_weight of {prior!r} is not finite on its support. If the weight vanishes or is "
            "undefined somewhere, give the `support`."
        )
    if not prior.on_sphere:
        _check_variance(prior)
    if np.abs(usual - finer).max() > _QUADRATURE_ERROR:
        raise ValueError(
            f"{prior!r} cannot be integrated accurately. List its kinks, jumps and narrow peaks in "
            "`breaks`, or define `log_partition`."
        )


def check_problem(model: Model, instance: Instance) -> None:
    """Refuse arguments that are of the wrong kind, or in the wrong order."""
    check_model(model)
    if not isinstance(instance, Instance):
        raise TypeError(
            f"instance must be a jaxsl.Instance(patterns, labels), not {type(instance).__name__}."
        )
    if not is_traced(model.prior):
        check_prior(model.prior)
    if model.prior.sparse_limit is not None:
        raise ValueError("h = inf is a limit of the theory. To sample, give a finite h.")
