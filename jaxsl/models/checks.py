"""Checks of a model that need its numbers, and so are made before a run and outside any trace."""

import contextlib
from itertools import pairwise

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxsl.backend.compiling import compiled, concrete, is_traced
from jaxsl.models.by_row import at_row, row_data
from jaxsl.models.channel import Channel
from jaxsl.models.declared import defines, has_atoms, prior_panels, vouches_for
from jaxsl.models.factor import Factor, allows, edges, intervals
from jaxsl.models.inferred import TILTS, atoms_of, has_density, has_variance, tail_power
from jaxsl.models.instance import Instance
from jaxsl.models.integrals import integrate, prior_unit
from jaxsl.models.model import Model, check_model, with_targets
from jaxsl.models.parameters import cast, computed_once
from jaxsl.models.prior import Prior
from jaxsl.models.unlisted import refuse_unlisted_jumps, refuse_unlisted_peaks
from jaxsl.numerics.tilting import NODES

# log ψ is probed densely where stabilities lie, and then far out.
_NEAR = np.linspace(-12, 12, 2401) + 1e-4
_FAR = np.array([-400.0, -200.0, 200.0, 400.0])
# Distances from a hard edge, at which the power of ψ there is read.
_CLOSE = np.array([1e-3, 1e-5])
# The error of log ζ that a prior's quadrature is allowed.
_QUADRATURE_ERROR = 1e-4


@compiled
def _log_weight(factor: Factor, s: np.ndarray) -> Array:
    return cast(factor, jnp.float32).log_weight(jnp.asarray(s))


def check_factor(factor: Factor) -> None:
    """Refuse a factor that gives NaN, whose integral diverges, or that has an unlisted jump.

    One with data is tried on the rows that hold its extremes. One whose numbers are hidden by `jit`
    or `vmap`, in its fields or in a function that it holds, cannot be tried.
    """
    if not (factor.vouched or is_traced(factor := concrete(factor))):
        with contextlib.suppress(jax.errors.TracerArrayConversionError):
            _check_rows_of(factor)


@computed_once
def _check_rows_of(factor: Factor) -> None:
    columns = [np.reshape(data, (len(data), -1)) for data in row_data(factor)]
    rows = {int(k) for x in columns for k in (*x.argmin(axis=0), *x.argmax(axis=0))}
    for row in sorted(rows) or [0]:
        _check_one_row(at_row(factor, row))


def _check_one_row(factor: Factor) -> None:
    walls = [pair for ends in intervals(factor) for pair in zip(ends, (1, -1), strict=True)]
    ends = [(float(end), side) for end, side in walls if np.isfinite(end)]
    points = [float(point) for point in edges(factor)]
    if any(a >= b for a, b in pairwise(points)):
        raise ValueError(
            f"The support and the breaks of {factor!r} must increase, but are {points}."
        )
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
    if not (factor.closed_form or vouches_for(type(factor), "log_weight")):
        refuse_unlisted_jumps(factor)


@compiled
def _integrals(prior: Prior) -> tuple[Array, Array]:
    """log ζ by the usual rule and by a finer one."""
    unit = prior_unit(prior, jnp.float64)
    precisions, fields = TILTS[0] / unit**2, TILTS[1] / unit
    if not prior.on_sphere:
        precisions, fields = jnp.append(precisions, 0), jnp.append(fields, 0)
    usual, finer = (integrate(prior, precisions, fields, k * NODES) for k in (1, 3))
    return usual, finer


def _check_tails(prior: Prior) -> None:
    """Heavy tails are left to the methods, but the mass has to be finite."""
    if not (has_variance(prior) or (has_density(prior) and tail_power(prior) > 1.1)):
        raise ValueError(
            f"{prior!r} has no finite variance, and is not a density with a finite mass either. "
            "Bound its `support`, make its tails lighter, or put it on the sphere with "
            "`on_sphere = True`."
        )


@computed_once
def check_prior(prior: Prior) -> None:
    """Refuse a prior whose atoms or density cannot be integrated."""
    if is_traced(prior):
        return
    if defines(type(prior), "log_partition"):  # it has to fit what is left to the defaults
        if prior.discrete and not defines(type(prior), "discrete"):
            values = compiled(atoms_of)(cast(prior, jnp.float64), jnp.float64).values
            if np.isnan(np.asarray(values)).any():
                raise ValueError(
                    f"{prior!r} lists only `atoms`, and its log_partition has other values too. "
                    "Give their `support`."
                )
        if not defines(type(prior), "on_sphere"):
            _check_tails(prior)
        return
    if has_atoms(prior):
        atoms = np.asarray(prior.atoms, np.float64)  # type: ignore[attr-defined]
        if atoms.ndim != 1 or not np.isfinite(atoms).all() or not 0 < len(set(atoms)) == len(atoms):
            raise ValueError(f"The atoms of {prior!r} must be different numbers, not {atoms}.")
    if prior.discrete:
        return
    points = [float(point) for point in prior_panels(prior) if point is not None]
    if any(a >= b for a, b in pairwise(points)):
        raise ValueError(f"The support and the breaks of {prior!r} must increase: {points}.")
    usual, finer = map(np.asarray, _integrals(cast(prior, jnp.float64)))
    if not np.isfinite(finer).all():
        raise ValueError(
            f"log_weight of {prior!r} is not finite on its support. If the weight vanishes or is "
            "undefined somewhere, give the `support`."
        )
    _check_tails(prior)
    if not prior.on_sphere:
        refuse_unlisted_peaks(prior)
    if np.abs(usual - finer).max() > _QUADRATURE_ERROR:
        raise ValueError(
            f"{prior!r} cannot be integrated accurately. List its kinks, jumps and narrow peaks in "
            "`breaks`, or define `log_partition`."
        )


def needs_ep(model: Model) -> str | None:
    """What in a model only EP and whitened moves can take, if anything."""
    return None if has_variance(model.prior) else f"{model.prior!r} has no finite variance"


def refuse_what_needs_ep(model: Model, method: str) -> None:
    """For a method that starts from the prior's variance."""
    if reason := needs_ep(model):
        raise ValueError(
            f"{method} cannot take this model: {reason}. For a prior with a density, jaxsl.sample "
            'with its defaults, jaxsl.hmc, jaxsl.evidence and jaxsl.amp with method="ep" can.'
        )


def _check_rows(factor: Factor, m: int) -> None:
    for name, data in zip(factor.per_row, row_data(factor), strict=True):
        if not eqx.is_array(data) or data.shape[:1] != (m,):
            raise ValueError(
                f"The factor's {name} must be an array with a row for each of the {m} patterns, "
                f"not a {type(data).__name__} of shape {np.shape(data)}."
            )


def _check_targets(channel: Channel | None, factor: Factor, instance: Instance) -> None:
    targets = instance.targets
    if channel is None and targets is not None:
        raise ValueError(
            f"The instance has targets, but the factor {factor!r} takes labels of two classes. For "
            "targets use a channel, such as Linear(noise) (--channel linear --noise 1)."
        )
    if channel is None:
        return
    if targets is None:
        raise ValueError(
            f"The instance has labels, but the channel {channel!r} takes targets. Give "
            "Instance(patterns, targets=y), load_instance(..., targets=True), or a Teacher with a "
            "channel."
        )
    if targets.shape[1:] != channel.target_shape:
        wanted = (instance.m, *channel.target_shape)
        raise ValueError(f"{channel!r} takes targets of shape {wanted}, not {targets.shape}.")
    if not is_traced(targets := concrete(targets)):
        channel.check_targets(np.asarray(targets))


def checked_problem(model: Model, instance: Instance) -> Model:
    """The model `with_targets`. It refuses arguments of the wrong kind, or in the wrong order."""
    check_model(model)
    if not isinstance(instance, Instance):
        raise TypeError(
            f"instance must be a jaxsl.Instance(patterns, labels), not {type(instance).__name__}."
        )
    check_prior(model.prior)
    _check_targets(model.channel, model.factor, instance)
    model = with_targets(model, instance)
    _check_rows(model.factor, instance.m)
    if model.prior.weight_count not in (None, instance.n):
        raise ValueError(
            f"The prior has {model.prior.weight_count} scales, one for each weight, but the "
            f"patterns have {instance.n} columns."
        )
    if model.prior.threshold_jump is not None:
        raise ValueError("h = inf is a limit of the theory. To sample, give a finite h.")
    check_factor(model.factor)
    return model
