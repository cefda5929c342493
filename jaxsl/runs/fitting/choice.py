"""The scale of the prior, and the noise or the cuts of a channel, at the top of the evidence.

Each is searched in its log under a prior that is flat in the number itself. That keeps it off 0,
where the intervals would close (Chung et al., Psychometrika 78, 685). The spread that the scale
gives to a field also has a half-Cauchy prior, since the evidence of a separable table never falls.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from jaxsl.inference.mode_search import needs_search
from jaxsl.inference.score import Rows, Score, heaviest_mode, left_out, score
from jaxsl.inference.table import finite_limits, is_isotropic
from jaxsl.models.channel import Channel
from jaxsl.models.factor import Factor
from jaxsl.models.inferred import usual_square
from jaxsl.models.instance import offsets_of
from jaxsl.models.model import Model
from jaxsl.models.observed import Traits
from jaxsl.models.prior import Prior
from jaxsl.models.probed import traits_of
from jaxsl.numerics.ascent import Top, ascend
from jaxsl.numerics.float64 import float64
from jaxsl.numerics.padding import pad_rows, padded_rows
from jaxsl.runs.fitting.design import Design

Likelihood = Factor | Channel
# Of the spread of a field under the prior, in its unit: the start, the half-Cauchy's width, and the
# limit. Labels that are any sharper are walls to HMC. Collinear columns need more room.
_FIRST_SPREAD, _USUAL_SPREAD, MOST_SPREAD, _MOST_ADDITIVE_SPREAD = 1.0, 10.0, 50.0, 1e4
# No number is taken further from its start than this factor. Float32 weights would not resolve it.
RANGE = 1e4
# A class that no row has lies between cuts this close, or beyond a cut this far.
_CLOSE, _FAR = 1e-9, 1e3


class Free(NamedTuple):
    """A field of the likelihood, as the function fixed + exp(θ)·moves of some coordinates."""

    name: str
    fixed: np.ndarray
    moves: np.ndarray
    start: np.ndarray

    def at(self, theta: np.ndarray) -> np.ndarray:
        return np.asarray(self.fixed + np.exp(theta) @ self.moves)


def _free_cuts(cuts: np.ndarray, targets: np.ndarray) -> Free:
    """The gaps between the classes that occur. The first cut is 0, as the intercept is free."""
    present, places = np.unique(targets), np.arange(len(cuts))
    if len(present) < 2:
        raise ValueError("The targets hold only one class, so no cut can be chosen.")
    below = np.searchsorted(present, places, side="right")
    fixed = _CLOSE * places + np.select([below == 0, below == len(present)], [-_FAR, _FAR])
    moves = 1.0 * (below[None] > np.arange(1, len(present) - 1)[:, None])
    return Free("cuts", fixed, moves, np.full(len(moves), math.log(3 / len(present))))


def _free(name: str, likelihood: Likelihood, design: Design) -> Free:
    value: Any = getattr(likelihood, name, None)
    if name == "cuts" and value is not None and design.constant is not None:
        return _free_cuts(value, design.raw.targets)
    if design.raw.targets is None or not (eqx.is_array(value) and value.ndim == 0 and value > 0):
        raise ValueError(
            f"{name!r} of {likelihood!r} cannot be chosen. choose takes a positive number of a "
            'channel, such as "noise", or with an intercept the "cuts".'
        )
    start = design.unit / 2 if name == "noise" and design.additive else value
    return Free(name, np.zeros(()), np.ones(1), np.log([start]))


def _rows(design: Design, prior: Prior, likelihood: Likelihood) -> tuple[Rows, np.ndarray | None]:
    """At the scale 1. A Gaussian prior sees only the span of the rows, whose basis comes second."""
    instance, basis, (m, k) = design.instance(1.0), None, design.raw.patterns.shape
    patterns, targets = instance.patterns, instance.targets
    if prior.gaussian_scale is not None and m < k:
        basis, triangle = np.linalg.qr(patterns[:, :k].T)
        patterns, k = np.c_[triangle.T, patterns[:, k:]], m
        patterns *= math.sqrt(patterns.shape[1] / instance.n)
    size, labels = padded_rows(*patterns.shape), np.asarray(instance.labels, float)
    own: list[Any] = [pad_rows(x, size) for x in (patterns, labels, offsets_of(instance))]
    own += [None if x is None else pad_rows(x, size, "edge") for x in (targets, design.counts)]
    traits = traits_of(likelihood, targets) if isinstance(likelihood, Channel) else Traits()
    arrays = jax.device_put([*own, np.arange(patterns.shape[1]) < k])
    return Rows(*arrays, traits=traits), basis  # type: ignore[misc]


@dataclasses.dataclass(frozen=True)
class Choice:
    """What was chosen, and what EP says there.

    Attributes:
        at_limit: the names of those that stopped at an end of their range.
        intercept: the mean and the deviation of the field at the centre of the table.
        shifts: (k, N), how the mean weights follow each of k independent errors of the choice.
        left_out: (M,), the log probability of each row given the others.
        cavity: (M,), the mean of its stability given the others.
    """

    scale: float
    likelihood: Likelihood
    converged: bool
    at_limit: tuple[str, ...]
    log_z: float
    intercept: tuple[float, float]
    shifts: np.ndarray
    left_out: np.ndarray
    cavity: np.ndarray


@dataclasses.dataclass(frozen=True)
class _Search:
    """θ has the log of the spread first, and then the coordinates of each free field."""

    likelihood: Likelihood
    free: list[Free]
    per_spread: float
    rows: Rows
    of_prior: tuple[Prior, list[Any], bool]
    near: Any = None

    def parts(self, theta: np.ndarray) -> list[np.ndarray]:
        return np.split(theta, np.cumsum([1, *(len(x.start) for x in self.free)]))[1:-1]

    def at(self, theta: np.ndarray) -> tuple[Likelihood, np.ndarray]:
        values = [x.at(part) for x, part in zip(self.free, self.parts(theta), strict=True)]
        likelihood = eqx.tree_at(
            lambda tree: [getattr(tree, x.name) for x in self.free], self.likelihood, values
        )
        return likelihood, np.array(self.per_spread * math.exp(theta[0]))

    def gradient(self, theta: np.ndarray) -> tuple[np.ndarray, Score]:
        likelihood, scale = self.at(theta)
        found = jax.device_get(score(*self.of_prior, likelihood, self.rows, scale, self.near))
        slopes = [found.scale_slope - 2 / (1 + _USUAL_SPREAD**2 * math.exp(-2 * theta[0]))]
        for x, part in zip(self.free, self.parts(theta), strict=True):
            slopes += [np.exp(part) * np.dot(x.moves, getattr(found.slopes, x.name))]
        return 1 + np.hstack(slopes), found


def _shifts(top: Top, scaled: np.ndarray) -> np.ndarray:
    """How the mean follows the errors of what was chosen (Kass and Steffey, JASA 84, 717)."""
    means = np.reshape([x.mean for x in top.beside], (-1, len(scaled)))
    if top.moved[0]:  # the same weight is then a larger coefficient
        means[0, scaled] *= math.exp(top.step)
    values, axes = np.linalg.eigh(top.curvature)
    # The slope is not followed beyond a factor of e, however flat the top.
    return np.asarray((axes / np.maximum(values, 1) ** 0.5).T @ (means - top.extra.mean) / top.step)


def choose(
    design: Design, prior: Prior, likelihood: Likelihood, scale: float | None, names: Sequence[str]
) -> Choice:
    """Choose the scale unless it is given, and the fields of the likelihood with these names."""
    free = [_free(name, likelihood, design) for name in names]
    per_spread = design.unit / math.sqrt(design.raw.n * usual_square(prior))
    spread = _FIRST_SPREAD if scale is None else scale / per_spread
    start = np.hstack([math.log(spread), *(x.start for x in free)])
    lower, upper = start - math.log(RANGE), start + math.log(RANGE)
    upper[0] = math.log(_MOST_ADDITIVE_SPREAD if design.additive else MOST_SPREAD)
    if scale is not None:
        lower[0] = upper[0] = start[0]
    owners = np.array(["scale", *(x.name for x in free for _ in x.start)])
    with float64():
        rows, basis = _rows(design, prior, likelihood)
        known = prior, finite_limits(prior), is_isotropic(prior)
        several = needs_search(Model(prior, rows.factor(likelihood)))
        # The heaviest mode depends on what is chosen, so it is looked for again at the top.
        for _ in range(2 if several else 1):
            search = _Search(likelihood, free, per_spread, rows, known)
            if several:
                at_start, first_scale = search.at(start)
                near = heaviest_mode(*known, at_start, rows, first_scale)
                search = dataclasses.replace(search, near=near)
            top = ascend(search.gradient, start, lower, upper)
            start = top.point
        (likelihood, chosen), found = search.at(top.point), top.extra
        logs = np.asarray(left_out(likelihood, rows, found.cavity))

    shifts = _shifts(top, np.asarray(rows.scaled))
    if basis is not None:
        shifts = np.c_[shifts[:, : design.raw.m] @ basis.T, shifts[:, design.raw.m :]]
    constant, m = design.constant or 0.0, design.raw.m
    stopped = (lower < upper) & ((top.point <= lower) | (top.point >= upper))
    return Choice(
        scale or float(chosen),
        likelihood,
        top.converged and bool(found.converged),
        tuple(dict.fromkeys(owners[stopped].tolist())),
        float(found.log_z),
        (design.origin + constant * found.mean[-1], constant * found.variance[-1] ** 0.5),
        shifts,
        logs[:m],
        found.cavity[0][:m],
    )
