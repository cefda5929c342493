"""The scale of the prior, and the noise or the cuts of a channel, at the top of the evidence.

Each is searched in its log under a prior that is flat in the number itself. That keeps it off 0,
where the intervals would close (Chung et al., Psychometrika 78, 685). The spread that the scale
gives to a field also has a half-Cauchy prior, since the evidence of a separable table never falls.
Only a noise that the rows determine has a prior that is flat in its log, which gives Student's
intervals.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from jaxsl.models.inferred import usual_square
from jaxsl.numerics.optimization import Top, ascend
from jaxsl.regression.design import DesignMatrix
from jaxsl.regression.evidence import Likelihood, Score, Scorer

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


def _free(name: str, likelihood: Likelihood, design: DesignMatrix) -> Free:
    value: Any = getattr(likelihood, name, None)
    if name == "cuts" and value is not None and design.constant is not None:
        return _free_cuts(value, design.data.outcomes.targets)
    if design.data.outcomes.targets is None or not (
        eqx.is_array(value) and value.ndim == 0 and value > 0
    ):
        raise ValueError(
            f"{name!r} of {likelihood!r} cannot be chosen. choose takes a positive number of a "
            'channel, such as "noise", or with an intercept the "cuts".'
        )
    start = design.unit / 2 if name == "noise" and design.additive else value
    return Free(name, np.zeros(()), np.ones(1), np.log([start]))


@dataclasses.dataclass(frozen=True)
class Choice:
    """What was chosen, and what the scorer says there.

    Attributes:
        scale: in the units of the field.
        degrees: the degrees of freedom of a noise that was chosen at a given scale; else None.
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
    degrees: float | None


@dataclasses.dataclass(frozen=True)
class _Search:
    """θ has the log of the spread first, and then the coordinates of each free field."""

    likelihood: Likelihood
    free: list[Free]
    per_spread: float
    scorer: Scorer
    scale: float | None
    flat_in_log: np.ndarray

    def parts(self, theta: np.ndarray) -> list[np.ndarray]:
        return np.split(theta, np.cumsum([1, *(len(x.start) for x in self.free)]))[1:-1]

    def at(self, theta: np.ndarray) -> tuple[Likelihood, float]:
        values = [x.at(part) for x, part in zip(self.free, self.parts(theta), strict=True)]
        likelihood = self.likelihood
        if values:
            likelihood = eqx.tree_at(
                lambda tree: [getattr(tree, x.name) for x in self.free], likelihood, values
            )
        return likelihood, self.scale or self.per_spread * math.exp(theta[0])

    def gradient(self, theta: np.ndarray) -> tuple[np.ndarray, Score]:
        found = self.scorer.score(*self.at(theta))
        slopes = [found.scale_slope - 2 / (1 + _USUAL_SPREAD**2 * math.exp(-2 * theta[0]))]
        for x, part in zip(self.free, self.parts(theta), strict=True):
            slopes += [np.exp(part) * np.dot(x.moves, getattr(found.slopes, x.name))]
        return ~self.flat_in_log + np.hstack(slopes), found


def _shifts(top: Top, scaled: np.ndarray) -> np.ndarray:
    """How the mean follows the errors of what was chosen (Kass and Steffey, JASA 84, 717)."""
    means = np.reshape([x.mean for x in top.beside], (-1, len(scaled)))
    if top.moved[0]:  # the same weight is then a larger coefficient
        means[0, scaled] *= math.exp(top.step)
    values, axes = np.linalg.eigh(top.curvature)
    # The slope is not followed beyond a factor of e, however flat the top.
    return np.asarray((axes / np.maximum(values, 1) ** 0.5).T @ (means - top.extra.mean) / top.step)


def choose(
    design: DesignMatrix,
    scorer: Scorer,
    likelihood: Likelihood,
    scale: float | None,
    names: Sequence[str],
) -> Choice:
    """Choose the scale unless it is given, and the fields of the likelihood with these names."""
    free = [_free(name, likelihood, design) for name in names]
    per_spread = design.unit / math.sqrt(max(design.columns, 1) * usual_square(scorer.prior))
    spread = _FIRST_SPREAD if scale is None else scale / per_spread
    start = np.hstack([math.log(spread), *(x.start for x in free)])
    lower, upper = start - math.log(RANGE), start + math.log(RANGE)
    upper[0] = math.log(_MOST_ADDITIVE_SPREAD if design.additive else MOST_SPREAD)
    if scale is not None:
        lower[0] = upper[0] = start[0]
    owners = np.array(["scale", *(x.name for x in free for _ in x.start)])
    determined = scale is not None and design.additive and design.data.size > design.used
    classical = (owners == "noise") & determined
    search = _Search(likelihood, free, per_spread, scorer, scale, classical)
    # The heaviest mode depends on what is chosen, so it is looked for again at the top.
    for _ in range(2):
        several = scorer.look_for_modes(*search.at(start))
        top = ascend(search.gradient, start, lower, upper, scorer.tolerance)
        start = top.point
        if not several:
            break
    (likelihood, chosen), found = search.at(top.point), top.extra

    shifts = _shifts(top, scorer.scaled)
    if (basis := scorer.basis) is not None:
        shifts = np.c_[shifts[:, : basis.shape[1]] @ basis.T, shifts[:, basis.shape[1] :]]
    # The log of a noise with ν degrees of freedom has the curvature 2ν.
    curvatures = np.diag(top.curvature)[classical[top.moved]]
    constant = design.constant or 0.0
    stopped = (lower < upper) & ((top.point <= lower) | (top.point >= upper))
    return Choice(
        chosen,
        likelihood,
        top.converged and bool(found.converged),
        tuple(dict.fromkeys(owners[stopped].tolist())),
        float(found.log_z),
        (design.origin + constant * found.mean[-1], constant * found.variance[-1] ** 0.5),
        shifts,
        *scorer.left_out(likelihood, chosen, found),
        max(float(curvatures[0]) / 2, 1.0) if curvatures.size else None,
    )
