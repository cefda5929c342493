"""Hard random problems whose answers are had without jaxsl: in closed form, by enumeration, on a
grid, or by a Gibbs sampler in NumPy.

Each generator takes a seed alone. None was changed to suit what jaxsl gets right.
"""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import jaxsl
from tests.own_priors import Mixture


class Hard(NamedTuple):
    """`statistics` maps weights to columns, whose true `mean` and `deviation` are known.

    Those come from `draws` effective samples. `log_evidence` is None where it is not known.
    """

    model: jaxsl.Model
    instance: jaxsl.Instance
    statistics: object
    mean: np.ndarray
    deviation: np.ndarray
    log_evidence: float | None
    draws: float = np.inf


class Contaminated(jaxsl.Channel):
    """Gaussian noise, which is 30 times as wide in a tenth of the rows."""

    noise: np.ndarray

    def log_weight(self, z, y):
        narrow, wide = (jax.scipy.stats.norm.logpdf(y, z, k * self.noise) for k in (1, 30))
        return jnp.logaddexp(narrow + float(np.log(0.9)), wide + float(np.log(0.1)))


class ByHand(jaxsl.Channel):
    """`Linear`, as a user would write it."""

    noise: np.ndarray

    def log_weight(self, z, y):
        return jax.scipy.stats.norm.logpdf(y, z, self.noise)


class TwoPeaks(Mixture):
    @property
    def breaks(self):
        return self.means[0], self.means.mean(), self.means[1]


def _noise(rng):
    return 10 ** rng.uniform(-6, 3)


def _patterns(rng, m, n, repeats):
    x = rng.standard_normal((m, n))
    if repeats:
        x[:, 1] = x[:, 0]
    return x


def _from_draws(model, instance, w, log_evidence, shares=None, draws=None, on=False):
    """The statistics are each weight, its square about its mean, and whether it is on."""
    centre = np.average(w, axis=0, weights=shares)

    def statistics(w):
        return np.c_[w, (w - centre) ** 2, (w != 0)[:, : w.shape[1] * on]]

    values = statistics(w)
    mean = np.average(values, axis=0, weights=shares)
    deviation = np.sqrt(np.average((values - mean) ** 2, axis=0, weights=shares))
    return Hard(model, instance, statistics, mean, deviation, log_evidence, draws or len(w))


def _on_a_grid(log_density, reach, finest):
    """Points in the plane with their log masses, from cells that are split where the mass lies."""
    width = 2 * reach / 256
    points = np.array(
        list(itertools.product(np.arange(-reach + width / 2, reach, width), repeat=2))
    )
    done, corners = [], np.array(list(itertools.product((-0.25, 0.25), repeat=2)))
    while True:
        logs = log_density(points) + 2 * np.log(width)
        # A coarse cell may hide a peak, so far more cells are split than seem to matter.
        split = np.argsort(-logs)[: 20_000 * (width > finest)]
        rest = np.delete(np.arange(len(points)), split)
        done.append((points[rest], logs[rest]))
        if not len(split):
            return tuple(map(np.concatenate, zip(*done, strict=True)))
        points, width = (points[split, None] + width * corners).reshape(-1, 2), width / 2


def in_the_plane(x, y, scale, channel, log_likelihood, reach, finest):
    """Two Gaussian weights under any channel."""

    def log_density(w):
        prior = stats.norm.logpdf(w, 0, scale).sum(axis=1)
        return prior + log_likelihood(w @ x.T / 2**0.5, y).sum(axis=1)

    w, logs = _on_a_grid(log_density, reach, finest)
    model, instance = jaxsl.Model(jaxsl.Gaussian(scale), channel), jaxsl.Instance(x, targets=y)
    return _from_draws(model, instance, w, special.logsumexp(logs), special.softmax(logs), np.inf)


def student(noise, df):
    top = stats.t.logpdf(0, df, scale=noise)
    return lambda z, y: top - (df + 1) / 2 * np.log1p(((y - z) / noise) ** 2 / df)


def two_lines(seed):
    """Rows from two regressions in about equal numbers, under a channel with heavy tails."""
    rng = np.random.default_rng(seed)
    noise, first = _noise(rng), rng.integers(16, 25)
    size, x = noise * 10 ** rng.uniform(0.7, 2), rng.standard_normal((40, 2))
    x[first:] *= rng.choice([1, 1, 3])
    a, b = size * rng.standard_normal((2, 2))
    y = np.r_[x[:first] @ a, x[first:] @ b] / 2**0.5 + noise * rng.standard_normal(40)
    df = rng.choice([1.0, 3.0])
    channel, terms = jaxsl.StudentT(noise, df), student(noise, df)
    if seed % 3 == 0:
        channel = Contaminated(np.array(noise))

        def terms(z, y):
            narrow, wide = (stats.norm.logpdf(y, z, k * noise) for k in (1, 30))
            return np.logaddexp(narrow + np.log(0.9), wide + np.log(0.1))

    return in_the_plane(x, y, size * rng.choice([1, 100]), channel, terms, 8 * size, noise / 50)


def magnitudes(seed):
    """Phase retrieval from so few rows that several patterns of signs fit."""
    rng = np.random.default_rng(seed)
    noise = _noise(rng)
    size, x = noise * 10 ** rng.uniform(0.3, 1.7), rng.standard_normal((rng.integers(2, 6), 2))
    y = np.abs(x @ rng.normal(0, size, 2)) / 2**0.5 + noise * rng.standard_normal(len(x))

    def terms(z, y):
        return stats.norm.logpdf(y, np.abs(z), noise)

    return in_the_plane(x, y, size, jaxsl.Magnitude(noise), terms, 7 * size, noise / 20)


def _gaussian(x, y, noise, means, deviations):
    """The mean, a root of the covariance and the log evidence, for independent Gaussian weights."""
    u, s, vt = np.linalg.svd(x * deviations / (x.shape[1] ** 0.5 * noise))
    misses, k = u.T @ (y - x @ means / x.shape[1] ** 0.5) / noise, len(s)
    rows, columns = (np.pad(s, (0, size - k)) for size in x.shape)
    mean = means + deviations * (vt[:k].T @ (s * misses[:k] / (1 + s**2)))
    root = deviations[:, None] * vt.T / np.sqrt(1 + columns**2)
    return (
        mean,
        root,
        stats.norm.logpdf(misses, 0, np.sqrt(1 + rows**2)).sum() - len(y) * np.log(noise),
    )


def enumerated(model, x, y, noise, components, rng, on=False):
    """Each weight is from one of `components`: a log mass, a mean, and a deviation or 0."""
    parts = np.array(list(itertools.product(components, repeat=x.shape[1])))
    found = [_gaussian(x, y, noise, part[:, 1], part[:, 2]) for part in parts]
    logs = parts[..., 0].sum(axis=1) + [one[2] for one in found]
    counts = rng.multinomial(200_000, special.softmax(logs))
    w = np.concatenate(
        [
            mean + rng.standard_normal((count, len(mean))) @ root.T
            for (mean, root, _), count in zip(found, counts, strict=True)
        ]
    )
    return _from_draws(model, jaxsl.Instance(x, targets=y), w, special.logsumexp(logs), on=on)


def spike_and_slab(density):
    return [(np.log1p(-density), 0, 0), (np.log(density), 0, density**-0.5)]


def few_supports(seed):
    """Sparse regression on ten columns, of which two are equal in every other problem."""
    rng = np.random.default_rng(seed)
    noise, density, x = _noise(rng), rng.uniform(0.1, 0.5), _patterns(rng, 40, 10, seed % 2)
    w = (rng.random(10) < density) * rng.standard_normal(10) / density**0.5
    y = x @ w / 10**0.5 + noise * rng.standard_normal(40)
    model = jaxsl.Model(jaxsl.Sparse(density), jaxsl.Linear(noise))
    return enumerated(model, x, y, noise, spike_and_slab(density), rng, on=True)


def own_peaks(seed):
    """A user's prior with two peaks, on four weights."""
    rng = np.random.default_rng(seed)
    noise, x = _noise(rng), _patterns(rng, 16, 4, seed % 2)
    means, deviations = np.array([0, 10 ** rng.uniform(0.5, 2)]), rng.uniform(0.5, 2, 2)
    peak = rng.integers(2, size=4)
    y = x @ rng.normal(means[peak], deviations[peak]) / 2 + noise * rng.standard_normal(16)
    model = jaxsl.Model(TwoPeaks(means, deviations), jaxsl.Linear(noise))
    return enumerated(
        model, x, y, noise, [*zip(np.log([0.5, 0.5]), means, deviations, strict=True)], rng
    )


def ridge(x, y, noise, channel, log_evidence=True):
    """Standard Gaussian weights. The statistics are in the coordinates that whiten the measure."""
    n = x.shape[1]
    centre, root, log_z = _gaussian(x, y, noise, np.zeros(n), np.ones(n))
    some = np.linspace(0, n - 1, min(n, 8)).astype(int)

    def statistics(w):
        u = np.linalg.solve(root, (w - centre).T).T
        return np.c_[u[:, some], u[:, some] ** 2, np.mean(u**2, axis=1)]

    mean = np.r_[0 * some, 0 * some + 1, 1]
    deviation = np.r_[0 * some + 1, 0 * some + 2**0.5, (2 / n) ** 0.5]
    model, instance = jaxsl.Model(jaxsl.Gaussian(), channel), jaxsl.Instance(x, targets=y)
    return Hard(model, instance, statistics, mean, deviation, log_z if log_evidence else None)


def _random_ridge(rng, m, n, repeats, by_hand, **options):
    noise, x = _noise(rng), _patterns(rng, m, n, repeats)
    y = x @ rng.standard_normal(n) / n**0.5 + noise * rng.standard_normal(m)
    channel = ByHand(np.array(noise)) if by_hand else jaxsl.Linear(noise)
    return ridge(x, y, noise, channel, **options)


def small_ridge(seed):
    """Linear regression on ten columns, of which two are equal, with many rows or too few."""
    return _random_ridge(np.random.default_rng(seed), (6, 40)[seed % 2], 10, True, seed % 3 == 0)


def _size(rng):
    return [(80, 160), (320, 160), (200, 200), (600, 300), (200, 400)][rng.integers(5)]


def large_ridge(seed):
    """Linear regression on independent patterns, where SL runs alone unless it is found wrong."""
    rng = np.random.default_rng(seed)
    return _random_ridge(rng, *_size(rng), False, seed % 5 == 0, log_evidence=seed % 4 == 0)


def gibbs(x, y, noise, redraw, start, rng, sweeps=(60, 100)):
    """States of many chains, which have warmed up for the first number of sweeps."""
    gram, field = x.T @ x / (len(x.T) * noise**2), y @ x / (len(x.T) ** 0.5 * noise**2)
    w, kept = np.tile(start, (256, 1)).T.copy(), []
    for sweep in range(sum(sweeps)):
        for i in range(len(w)):
            w[i] = redraw(gram[i, i], field[i] - gram[i] @ w + gram[i, i] * w[i], rng)
        if sweep >= sweeps[0] and sweep % (sweeps[1] // 10) == 0:
            kept.append(w.T.copy())
    return np.concatenate(kept)


def sparse_redraw(density):
    def redraw(a, b, rng):
        variance = 1 / (a + density)
        odds = special.logit(density) + (np.log(density * variance) + b**2 * variance) / 2
        slab = b * variance + variance**0.5 * rng.standard_normal(len(b))
        return np.where(rng.logistic(size=len(b)) < odds, slab, 0)

    return redraw


def few_on(seed):
    """Compressed sensing with 2 to 20 weights on. The Gibbs sampler starts from the teacher."""
    rng = np.random.default_rng(seed)
    (m, n), noise = _size(rng), _noise(rng)
    density, x = rng.uniform(2, 20) / n, rng.standard_normal((m, n))
    truth = (rng.random(n) < density) * rng.standard_normal(n) / density**0.5
    y = x @ truth / n**0.5 + noise * rng.standard_normal(m)
    w = gibbs(x, y, noise, sparse_redraw(density), truth, rng)
    watched = np.argsort(-np.mean(w != 0, axis=0))[:16]
    found = _from_draws(None, None, w[:, watched], None, on=True)
    return found._replace(
        model=jaxsl.Model(jaxsl.Sparse(density), jaxsl.Linear(noise)),
        instance=jaxsl.Instance(x, targets=y),
        statistics=lambda w: found.statistics(w[:, watched]),
    )


# Each generator, with the number of its problems.
GENERATORS = {
    two_lines: 60,
    magnitudes: 30,
    few_supports: 50,
    own_peaks: 30,
    small_ridge: 30,
    large_ridge: 50,
    few_on: 50,
}


def errors_off(problem, weights):
    """By how many standard errors the worst statistic of these samples is off."""
    values = problem.statistics(np.asarray(weights, float))
    count = 1 / (1 / len(values) + 1 / problem.draws)
    # A value that is too rare to be expected moves a mean by one sample's worth if it does occur.
    one_sample = np.abs(values - problem.mean).max(axis=0) / len(values)
    errors = np.hypot(problem.deviation / count**0.5, one_sample) + 1e-300
    return np.max(np.abs(values.mean(axis=0) - problem.mean) / errors)
