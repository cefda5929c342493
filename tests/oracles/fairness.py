"""The test of fairness, against an exact sampler that shares no code and no method with jaxsl.

That is slice sampling (Neal, arXiv physics/0009028) along the axes of a fixed basis, in float64,
for a point of all space whose direction follows the measure. Any basis leaves it exact, so the
samples under test may suggest one. It runs until its own draws are nearly independent.
"""

from typing import NamedTuple

import numba
import numpy as np

from tests.oracles.exact import signed

LIMIT = 5.0  # standard errors
_CHAINS, _DRAWS = 100, 30


class Measure(NamedTuple):
    """Θ(lower ≤ s ≤ upper)·exp(−errors·Θ(−s))·(1 + exp(−s))^−logistic, and exp(−dilution·|w|)."""

    lower: float = 0.0
    upper: float = np.inf
    errors: float = 0.0
    logistic: float = 0.0
    dilution: float = 0.0


@numba.njit(cache=True, fastmath={"reassoc", "contract"})
def _log_density(measure, v, heights, axis, column, t):
    square = size = 0.0
    for i in range(v.size):
        square += (v[i] + t * axis[i]) ** 2
        size += abs(v[i] + t * axis[i])
    inverse, wrong, broken = np.sqrt(v.size / square), 0, 0
    for mu in range(heights.size):
        s = (heights[mu] + t * column[mu]) * inverse
        wrong += s < 0
        broken += (s < measure.lower) | (s > measure.upper)
    total = -square / 2 - measure.dilution * size * inverse - measure.errors * wrong
    if measure.logistic:
        for mu in range(heights.size):
            s = (heights[mu] + t * column[mu]) * inverse
            total -= measure.logistic * (max(-s, 0) + np.log1p(np.exp(-abs(s))))
    return -np.inf if broken else total


@numba.njit(cache=True)
def _sweeps(measure, x, axes, columns, points, sweeps, rng):
    for chain in range(len(points)):
        v = points[chain]
        heights = x @ v
        now = _log_density(measure, v, heights, axes[0], columns[0], 0.0)
        for k in range(sweeps * len(axes)):
            axis, column = axes[k % len(axes)], columns[k % len(axes)]
            level, left = now - rng.exponential(), -5 * rng.random()
            right = left + 5
            while right - left > 1e-12:
                t = rng.uniform(left, right)
                found = _log_density(measure, v, heights, axis, column, t)
                if found > level:
                    v += t * axis
                    heights += t * column
                    now = found
                    break
                left, right = (t, right) if t < 0 else (left, t)


def _whitening(points):
    """The principal axes, as rows, each as long as its deviation."""
    _, sizes, axes = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)
    return sizes[:, None] * axes / np.sqrt(len(points))


def reference(instance, hint, measure=None, seed=0, most_sweeps=4096):
    """(chains, draws, N) exact samples, or None if they would not mix. `hint` holds solutions."""
    measure = Measure(*map(float, measure or Measure()))
    x, rng, n = signed(instance), np.random.default_rng(seed), instance.n
    hint = np.asarray(hint, float) * np.sqrt(rng.chisquare(n, (len(hint), 1)) / n)
    points, axes, sweeps = hint[:_CHAINS].copy(), _whitening(hint), 2
    while sweeps <= most_sweeps:
        columns, draws = axes @ x.T, []
        for _ in range(_DRAWS):
            _sweeps(measure, x, axes, columns, points, sweeps, rng)
            draws.append(points.copy())
        draws = np.stack(draws, axis=1)
        axes = _whitening(draws.reshape(-1, n))
        white = (draws - draws.mean(axis=(0, 1))) @ (axes.T / np.sum(axes**2, axis=1))
        memory = np.mean(white[:, 1:] * white[:, :-1], axis=(0, 1)).max()
        if memory < 0.4:
            return draws / np.sqrt(np.mean(draws**2, axis=2, keepdims=True))
        sweeps = int(sweeps * np.clip(np.log(0.3) / np.log(min(memory, 0.99)), 2, 8))
    return None


def _errors(ours, exact):
    """The gap of two means in standard errors. Those of `exact` come from its chains' means."""
    least = exact.var(axis=(0, 1)) / (exact.shape[0] * exact.shape[1])
    theirs = np.maximum(exact.mean(axis=1).var(axis=0, ddof=1) / len(exact), least)
    spread = theirs + np.maximum(ours.var(axis=0), exact.var(axis=(0, 1))) / len(ours)
    return np.abs(ours.mean(axis=0) - exact.mean(axis=(0, 1))) / np.sqrt(spread + 1e-300)


def unfairness(instance, weights, exact):
    """The worst gap in standard errors: of the weights' and the stabilities' means, of the mean
    absolute deviation along each principal axis, and of its average over them."""
    weights, x = np.asarray(weights, float), signed(instance)
    apart, exact = exact[: len(exact) // 4].reshape(-1, instance.n), exact[len(exact) // 4 :]
    axes = _whitening(apart)
    ours, theirs = (
        np.abs((w - apart.mean(axis=0)) @ (axes.T / np.sum(axes**2, axis=1)))
        for w in (weights, exact)
    )
    pairs = (weights, exact), (weights @ x.T, exact @ x.T), (ours, theirs)
    pairs += ((ours.mean(axis=-1), theirs.mean(axis=-1)),)
    return max(float(np.max(_errors(*pair))) for pair in pairs)
