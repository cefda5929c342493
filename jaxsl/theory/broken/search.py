"""The search for the minimum of φ over the order parameters of k steps of breaking.

Steps are added to the solution with fewer, in each place where one may lower φ. Minima can be
local, so a descent runs from every such start, and the lowest end is kept. The search runs on the
host.
"""

import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from jaxsl.models.parameters import count
from jaxsl.numerics.optimization import Descent, descend, last_curvature
from jaxsl.status import Status
from jaxsl.theory.broken.ansatz import Profile, Steps

Breaking = int | Literal["full"]
MOST_STEPS = 32
# Up to this k, one step is added at a time. Beyond it, their number is doubled.
_ONE_BY_ONE = 4
# The "full" solution stops when the error that is left in φ, or in log α at capacity, is within
# this fraction, or at 16 steps. The key says whether the ansatz is jammed.
_SETTLED, _FULLEST = {False: 3e-7, True: 5e-6}, 16
# The error falls about as k⁻⁴. To be safe it is taken to fall as this power.
_ORDER = 3
# A step must lower the value by this fraction, which is above the error of the quadrature.
GAIN = 1e-9
# Two levels have merged if their gaps 1 − q_l/Q, or their sizes, agree to within this fraction.
_MERGED = 1e-3
# The variance has collapsed if V/Q is below this.
_COLLAPSED = 1e-6
# A discontinuous step is looked for with its size held here.
_NEARLY_ONE = 0.999
# The searches that thaw a frozen step start with Q − q₁ at these fractions of Q − q₀.
_THAWED = 0.3, 0.05, 0.005


class Solution(NamedTuple):
    """The best solution so far.

    Attributes:
        profile: its order parameters.
        value: φ, or log α at capacity.
        ansatz: the ansatz that it minimizes, or None for a symmetric or a frozen solution.
        point: its coordinates in that ansatz.
        error: an estimate of what more steps would gain, going by the latest one.
        maximum_in_q: the result of `is_maximum_in_q` for the symmetric solution.
        frozen: the size of the one step with q₁ = Q, if that is the solution.
    """

    profile: Profile
    value: float
    ansatz: Steps | None = None
    point: np.ndarray = np.empty(0)
    status: Status = Status.CONVERGED
    error: float = 0.0
    maximum_in_q: bool = False
    frozen: float | None = None


def checked_rsb(rsb: Breaking) -> Breaking:
    """Return the argument `rsb` as an int or "full", or refuse it."""
    if isinstance(rsb, str) and rsb != "full":
        raise ValueError(f'rsb must be a number of steps, or "full", not {rsb!r}.')
    if rsb != "full" and count("rsb", rsb, least=0) > MOST_STEPS:
        raise ValueError(f'rsb must be at most {MOST_STEPS}, or "full", not {rsb}.')
    return rsb if rsb == "full" else int(rsb)


def _with_step(old: Profile, place: int, gap: float, size: float) -> Profile:
    """Return the profile with a new level at the index `place`, and a new size among the others."""
    like = old.conjugates[min(place, len(old.sizes))]
    gaps, conjugates = np.insert(old.gaps, place, gap), np.insert(old.conjugates, place, like)
    return Profile(gaps, np.sort(np.append(old.sizes, size)), conjugates, old.others)


def _thawed(old: Profile, fraction: float, size: float) -> Profile:
    """Return a symmetric profile with one step, which leaves this fraction of the gap Q − q₀.

    The step's conjugate grows only as the log of the fraction. The sphere's conjugate would be far
    larger, out where the quadrature has false roots.
    """
    new = _with_step(old, 1, fraction * old.gaps[0], size)
    new.conjugates[1] += np.log(fraction * (1 - 2 * np.log(fraction)))
    return new


def _split(old: Profile, level: int, jammed: bool) -> Profile:
    """Return the profile with the step that leads up to this level split in two."""
    sizes, m = old.sizes.copy(), old.sizes[level - 1]
    below = sizes[level - 2] if level > 1 else m / 4
    above = sizes[level] if level < len(sizes) else 40 * m if jammed else min(1, 8 * m)
    sizes[level - 1] = m * (below / m) ** 0.25
    gap = np.mean(old.gaps[level - 1 : level + 1] ** 0.25) ** 4
    return _with_step(old._replace(sizes=sizes), level, gap, m * (above / m) ** 0.3)


def _starts(old: Profile, jammed: bool, stable: bool) -> Iterator[tuple[Profile, int]]:
    """Yield profiles with one more step, each with the number of coordinates to hold at first."""
    k, first, last = len(old.sizes), old.gaps[0], old.gaps[-1]
    if k == 0 and jammed:
        for gap, size in ((0.3, 5.0), (0.8, 50.0)):
            yield _with_step(old, 0, gap * (1 - np.tanh(old.others[1:2].sum()) ** 2), size), 0
    elif k == 0:
        if not stable:
            lower = old._replace(gaps=old.gaps + min(0.2 * first, 0.2 * (1 - first)))
            yield _with_step(lower, 1, 0.7 * first, 0.4 * np.sqrt(first)), 0
        for fraction in (0.2, 0.03):
            yield _with_step(old, 1, fraction * first, _NEARLY_ONE), 1
    else:
        yield from ((_split(old, level, jammed), 0) for level in range(1, k + 1))
        yield _with_step(old, 0, first + min(0.3 * (1 - first), 0.5 * first), old.sizes[0] / 2), 0
        if not jammed:
            yield _with_step(old, k + 1, last / 3, np.sqrt(old.sizes[-1])), 0


def _refined(old: Profile, k: int, jammed: bool) -> Profile:
    """Return the profile with k steps, by splitting the longest step again and again.

    In a continuous solution the best levels are about evenly spaced in (1 − q)^¼. A step that is
    far longer than the rest is a true discontinuity, and is left whole.
    """
    lengths = -np.diff(old.gaps**0.25)
    longest = 2.5 * np.median(lengths)
    while len(old.sizes) < k:
        lengths = -np.diff(old.gaps**0.25)
        old = _split(old, 1 + int(np.argmax(lengths * (lengths < longest))), jammed)
    return old


def _collapsed(ansatz: Steps, x: np.ndarray) -> bool:
    """Return whether the last overlap has run into Q."""
    return not ansatz.jammed and bool(ansatz.profile(x).gaps[-1] < _COLLAPSED)


def _merged(ansatz: Steps, x: np.ndarray) -> bool:
    """Return whether two levels have become one. Beyond a few steps, merging is not looked for."""
    if ansatz.k > _ONE_BY_ONE:
        return False
    gaps, sizes = ansatz.profile(x)[:2]
    idle = sizes[0] < 1e-3 * _MERGED or (not ansatz.jammed and sizes[-1] > 1 - 1e-3 * _MERGED)
    ratios = np.append(gaps[1:] / gaps[:-1], sizes[:-1] / sizes[1:])
    return bool(idle or ratios.max() > 1 - _MERGED)


def _degenerate(ansatz: Steps, x: np.ndarray) -> bool:
    """Return whether these coordinates no longer have k distinct steps below Q."""
    return _collapsed(ansatz, x) or _merged(ansatz, x)


def is_maximum_in_q(ansatz: Steps, symmetric: Profile) -> bool:
    """Return whether φ is a maximum in the symmetric overlap, once the conjugates have followed it.

    This can happen where the prior is far from Gaussian, and says nothing about stability. So φ is
    then only made stationary in the scale of all the gaps, and minimized in their ratios and in the
    sizes.
    """
    idle, inner = _with_step(symmetric, 1, 0.999 * symmetric.gaps[0], 0.01), len(ansatz.logs) + 1
    rows = ansatz.derivatives()(ansatz.coordinates(idle), inner)[2][:, :inner]
    return bool(last_curvature(rows) < 0)


def _descend(
    ansatz: Steps, start: np.ndarray, maximum_in_q: bool, held: int = 0, rough: bool = False
) -> Descent:
    """Descend from these coordinates, at first with the last `held` of them fixed.

    A `rough` descent only has to rank its start among others.
    """
    give_up = functools.partial(_degenerate, ansatz)
    f, logs = ansatz.derivatives(), np.append(ansatz.logs, np.zeros(int(maximum_in_q), bool))
    if held:
        found = descend(f, start, logs, held, 1e-10, give_up)
        if give_up(start := found.point):
            return found._replace(converged=False)
    tolerance = 1e-8 if rough else 1e-14 if ansatz.k <= _ONE_BY_ONE else 3e-10
    return descend(f, start, logs, 0, tolerance, give_up)


def _higher(family: Steps, old: Solution, k: int, stable: bool) -> Solution:
    """Return the best solution with up to k steps, starting from the solution `old` with fewer."""
    ansatz, scale = family.with_steps(k), 1 + abs(old.value)
    starts = list(_starts(old.profile, family.jammed, stable))
    if k > _ONE_BY_ONE:
        starts = [(_refined(old.profile, k, family.jammed), 0)]
    if old.frozen:
        starts = [(_thawed(old.profile, fraction, old.frozen), 0) for fraction in _THAWED]
    rough, ends = 1 < k <= _ONE_BY_ONE, []
    for profile, held in starts:
        ends.append(_descend(ansatz, ansatz.coordinates(profile), old.maximum_in_q, held, rough))
        if held and ends[-1].converged:
            break  # The second held start is only for a step that the first is too far from.
    if k == 1 and old.maximum_in_q:  # From m = 1 the stationary coordinates can run into a fold.
        ends = [end for end in ends if end.converged] or ends
    ends.sort(key=lambda end: end.value)
    if _collapsed(ansatz, ends[0].point) and ends[0].value < old.value - 1e-3 * scale:
        if not family.problem.prior.discrete:
            return old._replace(status=Status.NO_BROKEN_ROOM)
        return old._replace(status=Status.UNSURE, error=old.value - ends[0].value)
    if not np.isfinite(ends[0].value):
        return old._replace(status=Status.UNSURE if old.frozen else Status.FAILED)
    ends = [end for end in ends if not _degenerate(ansatz, end.point)]
    if rough and ends:
        ends[0] = _descend(ansatz, ends[0].point, old.maximum_in_q)
    best = next((end for end in ends if end.converged), None)
    # Just past a discontinuous transition, the gain is too small to see, but the step is not.
    nascent = best is not None and k == 1 and 0.99 < ansatz.profile(best.point).sizes[0] < 1
    if best is None or best.value > old.value + (10 * nascent - 1) * GAIN * scale:
        new = old._replace(error=0.0)
    else:
        gain = (k / max(len(old.profile.sizes), 1)) ** _ORDER - 1
        error = abs(old.value - best.value) / max(gain, 1)
        new = Solution(ansatz.profile(best.point), best.value, ansatz, best.point, error=error)
        new = new._replace(maximum_in_q=old.maximum_in_q)
    missed = new.value - ends[0].value if ends else 0.0
    if missed < 100 * GAIN * scale:
        return new
    return new._replace(status=Status.UNSURE, error=max(old.error, missed))


def add_steps(family: Steps, symmetric: Solution, rsb: Breaking, stable: bool = False) -> Solution:
    """Return the best solution with up to `rsb` steps, starting from the symmetric one.

    `family` is the ansatz with any k, and `stable` says whether the symmetric replicon is positive.
    """
    solution, most = symmetric, _FULLEST if rsb == "full" else int(rsb)
    while (k := len(solution.profile.sizes)) < most:
        solution = _higher(family, solution, k + 1 if k < _ONE_BY_ONE else min(2 * k, most), stable)
        settled = solution.error < _SETTLED[family.jammed] * (1 + abs(solution.value))
        if len(solution.profile.sizes) == k or solution.status != Status.CONVERGED:
            return solution
        if rsb == "full" and k >= (_ONE_BY_ONE if family.jammed else 1) and settled:
            return solution
    return solution._replace(status=Status.UNSURE) if rsb == "full" else solution


def resumed(family: Steps, near: Solution) -> Solution | None:
    """Descend from the solution of a problem nearby. Return None if that fails or loses a level."""
    if near.ansatz is None:
        return None
    ansatz = family.with_steps(near.ansatz.k)
    end = _descend(ansatz, near.point, near.maximum_in_q)
    if _degenerate(ansatz, end.point) or not end.converged:
        return None
    profile = ansatz.profile(end.point)
    return near._replace(ansatz=ansatz, point=end.point, profile=profile, value=end.value)
