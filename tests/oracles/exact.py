"""An exact sampler for a hard margin on the sphere, which shares no code with jaxsl.

It moves along great circles and reflects off each constraint. The tests run it in float64, and the
benchmarks in float32, as the compiled rival of jaxsl's HMC.
"""

import numba
import numpy as np
from scipy import stats


@numba.njit(cache=True, fastmath=True, error_model="numpy")
def _turn(position, rate, cos, sin, kick, radial, wall):
    for i in range(position.size):
        turned = cos * position[i] + sin * rate[i]
        rate[i] = cos * rate[i] - sin * position[i] - kick * (wall[i] - radial * turned)
        position[i] = turned


@numba.njit(cache=True, fastmath=True, error_model="numpy")
def _trajectory(x, gram, kappa, w, v, duration):
    """Follow w cos t + v sin t, with ‖w‖ = ‖v‖ and w ⊥ v, for the given angle."""
    real = x.dtype.type
    s, r, zero, tiny = x @ w, x @ v, real(0), real(1e-20)
    cotangents = np.empty(s.size, np.float32)  # of half the angle to each wall
    ordered = cotangents.view(np.int32)  # positive floats sort as their bits do, and faster

    def cotangent(s, r):
        gap = max(s - kappa, zero)
        square = r * r + gap * (s + kappa)
        root = np.sqrt(max(square, zero)) + abs(r)
        found = (root if r < 0 else s + kappa) / max(gap if r < 0 else root, tiny)
        return found if square > 0 else zero

    while True:
        for mu in range(s.size):
            cotangents[mu] = cotangent(s[mu], r[mu])
        most, hit = np.int32(0), 0
        for mu in range(s.size):
            most = max(most, ordered[mu])
        while hit < s.size - 1 and ordered[hit] != most:
            hit += 1
        angle = 2 * np.arctan2(1.0, cotangent(s[hit], r[hit]))
        if angle >= duration:
            return real(np.cos(duration)) * w + real(np.sin(duration)) * v
        cos, sin, duration = real(np.cos(angle)), real(np.sin(angle)), duration - angle
        here, rate = cos * s[hit] + sin * r[hit], cos * r[hit] - sin * s[hit]
        radial = real(here / w.size)
        kick = real(2 * rate / (gram[hit, hit] - radial * here))
        _turn(w, v, cos, sin, kick, radial, x[hit])
        _turn(s, r, cos, sin, kick, radial, gram[hit])


def chain(x, gram, kappa, w, draws, rng, angle=1.3):
    """The next draws of a chain, in the precision of x. A move turns through about `angle`."""
    n, kept = w.size, np.empty((draws, w.size), x.dtype)
    for k in range(draws):
        w = (w * np.sqrt(n) / np.linalg.norm(w)).astype(x.dtype)
        v = rng.standard_normal(n)
        v -= w * (v @ w) / n
        v = (v * np.sqrt(n) / np.linalg.norm(v)).astype(x.dtype)
        w = kept[k] = _trajectory(x, gram, x.dtype.type(kappa), w, v, angle * rng.uniform(0.6, 1.4))
    return kept


def signed(instance):
    patterns = np.asarray(instance.patterns, np.float64)
    return patterns * np.asarray(instance.labels)[:, None] / np.sqrt(patterns.shape[1])


def exact_samples(instance, kappa, start, draws, seed=0, burn_in=50):
    """Draws of one chain that begins at the solution `start`."""
    x = signed(instance)
    assert (x @ start >= kappa).all()
    kept = chain(x, x @ x.T, kappa, start, burn_in + draws, np.random.default_rng(seed))[burn_in:]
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
