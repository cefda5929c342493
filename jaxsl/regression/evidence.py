"""The evidence of a table by EP, with its gradient in the prior's scale and in the likelihood.

At EP's fixed point log Z is stationary in the sites. So its gradient is that of each factor's own
log Z under its cavity, which is held fixed (Seeger, Expectation propagation for exponential
families, 2005).

A table's evidence and its gradient, at any scale of the prior and any likelihood.

There are two ways to them: EP, which takes any model, and the Gaussian at the peak, which is far
quicker. That one is exact under Gaussian noise, and nearly so with many rows a column.
"""

import dataclasses
import functools
import math
import types
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxsl.backend.compiling import compiled
from jaxsl.backend.hardware import float64, float64_on_host
from jaxsl.backend.padding import pad_rows, padded_rows
from jaxsl.inference.ep import estimates, propagate, row_cavities, weight_cavities
from jaxsl.inference.modes import needs_search, search
from jaxsl.inference.peak import Peak, Regression, find_peak
from jaxsl.inference.sites import EpProblem, ep_problem_of_arrays, finite_limits, is_isotropic
from jaxsl.models.by_row import at_row, over_rows
from jaxsl.models.channel import Channel
from jaxsl.models.factor import Factor
from jaxsl.models.inferred import is_likelihood
from jaxsl.models.instance import Instance, offsets_of
from jaxsl.models.model import Model
from jaxsl.models.observed import Observed, Traits
from jaxsl.models.parameters import cast
from jaxsl.models.prior import Prior
from jaxsl.models.probed import traits_of
from jaxsl.models.weighted import Weighted
from jaxsl.regression.design import DesignMatrix

_TOLERANCE, _MOST_ITERATIONS = 1e-3, 200


class Rows(eqx.Module):
    """A table, padded with rows whose label is 0.

    Attributes:
        scaled: which columns the prior's scale multiplies.
        counts: how often each row counts; None for once.
    """

    patterns: Float[Array | np.ndarray, "m n"]
    labels: Float[Array | np.ndarray, " m"]
    offsets: Float[Array | np.ndarray, " m"]
    targets: Any
    counts: Any
    scaled: Bool[Array | np.ndarray, " n"]
    traits: Traits = eqx.field(static=True)

    def factor(self, likelihood: Factor | Channel) -> Factor:
        """The likelihood with these rows' data."""
        if self.counts is not None:
            targets = 0 * self.counts if self.targets is None else self.targets
            return Weighted(likelihood, self.counts, targets)
        if isinstance(likelihood, Factor):
            return likelihood
        return Observed(likelihood, self.targets, self.traits)


class Score(NamedTuple):
    """What EP says at one point.

    Attributes:
        scale_slope: of log Z, in the log of the scale.
        slopes: of log Z, in each number of the likelihood, as a tree like it.
        mean: of each weight.
        variance: likewise.
        cavity: the mean and the variance of each row's stability, given all the other rows.
    """

    log_z: Float[Array, ""]
    scale_slope: Float[Array, ""]
    slopes: Any
    mean: Float[Array, " n"]
    variance: Float[Array, " n"]
    cavity: tuple[Array, Array]
    converged: Bool[Array, ""]


def _table(
    prior: Prior, ends: list[Any], isotropic: bool, rows: Rows, scale: Any, likelihood: Any
) -> EpProblem:
    patterns = rows.patterns * jnp.where(rows.scaled, scale, 1)[None]
    arrays: list[Any] = [patterns, rows.labels, rows.offsets]
    return ep_problem_of_arrays(
        Model(prior, rows.factor(likelihood)), arrays, ends, patterns.shape[1], isotropic
    )


@compiled
def heaviest_mode(
    prior: Prior,
    ends: list[Any],
    isotropic: bool,
    likelihood: Factor | Channel,
    rows: Rows,
    scale: Any,
) -> Float[Array, " n"]:
    """Return the weights of the heaviest mode, as they would be at the scale 1. It needs x64."""
    modes = search(_table(prior, ends, isotropic, rows, scale, cast(likelihood, jnp.float64)))
    return modes.heaviest * jnp.where(rows.scaled, scale, 1)


@compiled
def score(
    prior: Prior,
    ends: list[Any],
    isotropic: bool,
    likelihood: Factor | Channel,
    rows: Rows,
    scale: Any,
    near: Any = None,
) -> Score:
    """Return what EP says of the mode that is `near` these weights at the scale 1, or else near 0.

    It needs x64. `ends` and `isotropic` are the prior's, as for `ep_problem_of_arrays`.
    """
    likelihood = cast(likelihood, jnp.float64)
    table_under = functools.partial(_table, prior, ends, isotropic, rows, scale)
    table = table_under(likelihood)
    near = None if near is None else near / jnp.where(rows.scaled, scale, 1)
    found = propagate(table, _TOLERANCE, _MOST_ITERATIONS, near)
    mean, variance, log_z = estimates(table, found)
    centre, spread = row_cavities(table, found)
    centre -= table.offsets

    def of_the_factors(likelihood: Factor | Channel) -> Array:
        under = table_under(likelihood)
        terms = under.model.factor.log_partition(centre, spread)
        return jnp.sum(terms, where=table.counted) + under.constant

    # A weight that is k times larger has the cavity exp(kBw − k²Aw²/2).
    precision, field = weight_cavities(table, found)
    first, second = table.model.prior.moments(precision, field)
    precision -= found.normal.stiffness if prior.on_sphere else 0
    scale_slope = jnp.sum(field * first - precision * (first**2 + second), where=rows.scaled)
    slopes = eqx.filter_grad(of_the_factors)(likelihood) if rows.targets is not None else None
    cavity = (
        jnp.where(table.present, centre, -rows.offsets),
        jnp.where(table.present, spread, jnp.finfo(spread.dtype).eps ** 2),
    )
    return Score(log_z, scale_slope, slopes, mean, variance, cavity, found.converged)


@compiled
def left_out(
    likelihood: Factor | Channel, rows: Rows, cavity: tuple[Array, Array]
) -> Float[Array, " m"]:
    """The log probability of each row's label or target, given all the other rows."""
    factor = dataclasses.replace(rows, counts=None).factor(cast(likelihood, jnp.float64))
    if rows.targets is not None:
        one = jax.vmap(lambda y, *x: dataclasses.replace(factor, targets=y).log_partition(*x))  # type: ignore[call-arg]
        return one(rows.targets, *cavity)
    centre, spread = cavity
    own, other = factor.log_partition(jnp.stack([centre, -centre - 2 * rows.offsets]), spread[None])
    return own - jnp.logaddexp(own, other)


Likelihood = Factor | Channel


class Scorer:
    """A design, prepared once at the scale `reference`.

    Attributes:
        patterns: those of `instance`. A Gaussian prior sees only the span of the rows, so for a
            wide table they are in the `basis` of that.
        rows: all that the rows have but their patterns, padded.
        tolerance: how near to the top a search can get, in standard errors of what it chooses.
    """

    tolerance = 0.05

    def __init__(
        self, design: DesignMatrix, prior: Prior, likelihood: Likelihood, scale: float | None
    ) -> None:
        self.prior, self.reference = prior, scale or 1.0
        self.instance = instance = design.instance(self.reference)
        self.patterns, self.basis, m, k = instance.patterns, None, instance.m, design.columns
        if prior.gaussian_scale is not None and m < k:
            self.basis, triangle = np.linalg.qr(self.patterns[:, :k].T)
            self.patterns, k = np.c_[triangle.T, self.patterns[:, k:]], m
            self.patterns *= math.sqrt(self.patterns.shape[1] / instance.n)
        size, targets, counts = (
            padded_rows(*self.patterns.shape),
            instance.targets,
            design.data.counts,
        )
        labels = np.asarray(instance.labels, float)
        own: list[Any] = [
            pad_rows(x, size) for x in (np.zeros((m, 0)), labels, offsets_of(instance))
        ]
        own += [None if x is None else pad_rows(x, size, "edge") for x in (targets, counts)]
        traits = traits_of(likelihood, targets) if isinstance(likelihood, Channel) else Traits()
        self.scaled = np.arange(self.patterns.shape[1]) < k
        self.rows = Rows(*own, np.zeros(0, bool), traits=traits)  # type: ignore[misc, call-arg]

    def look_for_modes(self, likelihood: Likelihood, scale: float) -> bool:
        """Go on from the heaviest mode at this point, and return whether there may be several."""
        return False

    def score(self, likelihood: Likelihood, scale: float) -> Score:
        """Return the evidence and its gradient. The cavities may be left to `left_out`."""
        raise NotImplementedError

    def left_out(self, likelihood: Likelihood, scale: float, found: Score) -> tuple[Any, Any]:
        """Return each row's log probability given the others, and its mean stability given them."""
        with float64():
            logs, m = left_out(likelihood, self.rows, found.cavity), self.instance.m
        return np.asarray(logs)[:m], found.cavity[0][:m]


class ByEp(Scorer):
    """The scores of expectation propagation, on the default device."""

    def __init__(
        self, design: DesignMatrix, prior: Prior, likelihood: Likelihood, scale: float | None
    ) -> None:
        super().__init__(design, prior, likelihood, scale)
        patterns = pad_rows(self.patterns, len(self.rows.labels))
        self._near: Any = None
        with float64():
            whole = dataclasses.replace(self.rows, patterns=patterns, scaled=self.scaled)
            self._whole = jax.device_put(whole)
            self._known = prior, finite_limits(prior), is_isotropic(prior)

    def look_for_modes(self, likelihood: Likelihood, scale: float) -> bool:
        if several := needs_search(Model(self.prior, self.rows.factor(likelihood))):
            with float64():
                ratio = np.array(scale / self.reference)
                self._near = heaviest_mode(*self._known, likelihood, self._whole, ratio)
        return several

    def score(self, likelihood: Likelihood, scale: float) -> Score:
        with float64():
            ratio = np.array(scale / self.reference)
            return jax.device_get(score(*self._known, likelihood, self._whole, ratio, self._near))


@compiled
def _likelihood_slopes(likelihood: Likelihood, rows: Rows, mean: Any, deviation: Any) -> Any:
    """Return the gradient of the mean log likelihood in its numbers, for Gaussian stabilities."""

    def mean_log(likelihood: Likelihood) -> Any:
        log_weight = over_rows(rows.factor(likelihood), len(mean)).log_weight
        both = jax.vmap(log_weight)(jnp.stack([mean - deviation, mean + deviation]))
        return jnp.sum(both.mean(axis=0), where=rows.labels != 0)

    return eqx.filter_grad(mean_log)(cast(likelihood, jnp.float64))


class AtThePeak(Scorer):
    """The scores of the Gaussian at the peak, on the host.

    Attributes:
        peak: that of the latest score.
    """

    tolerance = 0.01

    def __init__(
        self, design: DesignMatrix, prior: Prior, likelihood: Likelihood, scale: float | None
    ) -> None:
        super().__init__(design, prior, likelihood, scale)
        whole = Regression.of(self.instance, design.data.counts)
        signs = whole.signs * math.sqrt(self.instance.n / self.patterns.shape[1])
        self.regression = dataclasses.replace(whole, patterns=self.patterns, signs=signs)
        self._size, self._latest = design.data.size, (None, math.nan)
        self.peak: Peak | None = None

    def factor(self, likelihood: Likelihood) -> Factor:
        """Return the likelihood with the rows' data. Under Gaussian noise, `regression` counts."""
        gaussian = isinstance(likelihood, Channel) and likelihood.gaussian_noise is not None
        rows = dataclasses.replace(self.rows, counts=None) if gaussian else self.rows
        return at_row(rows.factor(likelihood), slice(self.instance.m))

    def peak_at(self, likelihood: Likelihood, scale: float) -> Peak:
        """Return the peak at this point, and keep it as the start for the next."""
        if self.peak is None or self._latest[0] is not likelihood or self._latest[1] != scale:
            ratios = np.where(self.scaled, scale / self.reference, 1)
            start, deviations = self.peak and self.peak.mode, self.prior.gaussian_scale * ratios
            self.peak = find_peak(self.regression, self.factor(likelihood), deviations, start)
            self._latest = likelihood, scale  # type: ignore[assignment]
        return self.peak

    def _slopes(self, likelihood: Likelihood, peak: Peak, left_to_the_prior: float) -> Any:
        if not (isinstance(likelihood, Channel) and jax.tree.leaves(likelihood)):
            return None
        if (noise := likelihood.gaussian_noise) is not None:
            squares = np.sum((self.regression.compressed @ np.append(peak.mode, -1)) ** 2)
            fitted = len(peak.mode) - left_to_the_prior
            return types.SimpleNamespace(noise=(squares / noise**2 + fitted - self._size) / noise)
        moments = self.regression.stabilities(peak.mean), np.sqrt(peak.at_the_rows[1])
        with float64_on_host():
            padded = (pad_rows(x, len(self.rows.labels), "edge") for x in moments)
            return jax.device_get(_likelihood_slopes(likelihood, self.rows, *padded))

    def score(self, likelihood: Likelihood, scale: float) -> Score:
        peak = self.peak_at(likelihood, scale)
        means, shares = peak.mean / peak.deviations, np.sum(peak.root**2, 1) / peak.deviations**2
        scale_slope = np.sum(means**2 + shares - 1, where=self.scaled)
        size = np.asarray(self.prior.gaussian_scale)
        slopes = self._slopes(likelihood, peak, shares.sum())
        found: Any = peak.log_z, scale_slope, slopes, size * means, size**2 * shares, None
        return Score(*found, peak.converged)  # type: ignore[call-arg, arg-type]

    def left_out(self, likelihood: Likelihood, scale: float, found: Score) -> tuple[Any, Any]:
        peak = self.peak_at(likelihood, scale)
        mean, variance = peak.cavities()
        if isinstance(likelihood, Channel) and (noise := likelihood.gaussian_noise) is not None:
            total, misses = variance + noise**2, self.instance.targets - mean
            return -(misses**2 / total + np.log(2 * np.pi * total)) / 2, mean
        normalized = isinstance(likelihood, Channel) or is_likelihood(likelihood)
        if normalized and self.rows.counts is None:
            return peak.log_predictive(), mean
        cavity: Any = tuple(pad_rows(x, len(self.rows.labels), "edge") for x in (mean, variance))
        return super().left_out(likelihood, scale, found._replace(cavity=cavity))


def bound(likelihood: Likelihood, instance: Instance, counts: Any) -> tuple[Likelihood, Instance]:
    """Return the likelihood and the instance with which `sample` counts each row so many times."""
    if counts is None:
        return likelihood, instance
    targets = 0 * counts if instance.targets is None else instance.targets
    parts = {"offsets": instance.offsets, "layout": instance.layout}
    return Weighted(likelihood, counts, targets), Instance(
        instance.patterns, instance.labels, **parts
    )
