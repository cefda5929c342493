"""An exact sampler for a hard margin on the sphere, which shares no code with jaxsl.

It moves along great circles and reflects off each constraint, in float64.
"""

import numba
import numpy as np
from scipy import stats


@numba.njit(cache=True)
def _trajectory(x, gram, kappa, w, v, duration):
    """Follow w cos t + v sin t, with ‖w‖ = ‖v‖ and w ⊥ v, for the given angle."""
    s, r = x @ w, x @ v
    while True:
        first, hit = duration, -1
        for mu in range(s.size):
            # Within the angle `first`, a stability falls by at most this much.
            if s[mu] + min(r[mu], 0.0) * first - max(s[mu], 0.0) * first**2 / 2 > kappa:
                continue
            amplitude = np.hypot(s[mu], r[mu])
            if amplitude > abs(kappa):
                t = np.arctan2(r[mu], s[mu]) + np.arccos(kappa / amplitude)
                if t < first:
                    first, hit = max(t, 0.0), mu
        c, d = np.cos(first), np.sin(first)
        w, v = c * w + d * v, c * v - d * w
        if hit < 0:
            return w
        s, r = c * s + d * r, c * r - d * s
        duration -= first
        radial = s[hit] / w.size
        kick = 2 * r[hit] / (gram[hit, hit] - radial * s[hit])
        v -= kick * (x[hit] - radial * w)
        r -= kick * (gram[hit] - radial * s)


def signed(instance):
    patterns = np.asarray(instance.patterns, np.float64)
    return patterns * np.asarray(instance.labels)[:, None] / np.sqrt(patterns.shape[1])


def exact_samples(instance, kappa, start, draws, seed=0, burn_in=50):
    """Draws of one chain that begins at the solution `start`."""
    x = signed(instance)
    gram, n = x @ x.T, x.shape[1]
    rng = np.random.default_rng(seed)
    w, kept = np.asarray(start, np.float64), []
    assert (x @ w >= kappa).all()
    for _ in range(burn_in + draws):
        w *= np.sqrt(n) / np.linalg.norm(w)
        v = rng.standard_normal(n)
        v -= w * (v @ w) / n
        v *= np.sqrt(n) / np.linalg.norm(v)
        w = _trajectory(x, gram, kappa, w, v, rng.uniform(0.8, 1.8))
        kept.append(w.copy())
    kept = np.array(kept[burn_in:])
    assert (kept @ x.T >= kappa - 1e-8).all()
    return kept


def overlap(weights):
    """The mean overlap of two different independent samples."""
    weights = np.asarray(weights, np.float64)
    count, n = weights.shape
    return (np.sum(weights.sum(0) ** 2) - np.sum(weights**2)) / (count * (count - 1) * n)


def chain_overlap(draws):
    """The overlap between the two halves of a chain, which its autocorrelation does not bias."""
    first, second = np.array_split(draws, 2)
    return first.mean(0) @ second.mean(0) / draws.shape[1]


def distances(instance, weights, draws):
    """The error of the overlap, and the KS distance of the stabilities, against exact draws."""
    x = signed(instance)
    ours, exact = (np.asarray(weights, np.float64) @ x.T).ravel(), (draws @ x.T).ravel()
    return overlap(weights) - chain_overlap(draws), stats.ks_2samp(ours, exact, method="asymp")[0]
