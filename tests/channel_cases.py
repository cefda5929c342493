"""Each channel beside its law in SciPy, and exact posteriors that share no code with jaxsl."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import jaxsl

CUTS = np.array([-0.8, 0.1, 1.0])
_EDGES = np.r_[-np.inf, CUTS, np.inf]


class Laplace(jaxsl.Channel):
    """A user's own, with a kink that it does not list."""

    def log_weight(self, z, y):
        return -jnp.abs(y - z) / 0.5

    def draw(self, key, z):
        return z + 0.5 * jax.random.laplace(key, z.shape, z.dtype)


class Case(NamedTuple):
    channel: Any
    log_density: Any  # of (z, y)
    targets: Any  # from (rng, z)


def _between(low, high, z, noise):
    with np.errstate(divide="ignore", invalid="ignore"):
        if noise == 0:
            return np.log(1.0 * ((low <= z) & (z <= high)))
        a, b = (low - z) / noise, (high - z) / noise
        mass = np.where(
            a > 0, special.ndtr(-a) - special.ndtr(-b), special.ndtr(b) - special.ndtr(a)
        )
        return np.where(low == high, stats.norm.logpdf(low, z, noise), np.log(mass))


def _censored(rng, z):
    y = z + 0.5 * rng.standard_normal(z.shape)
    low, high = np.where(y < -0.5, -np.inf, np.minimum(y, 0.9)), np.where(y > 0.9, np.inf, y)
    low[::4], high[::4] = y[::4] - 0.3, y[::4] + 0.1
    return np.c_[low, np.maximum(high, np.where(np.isinf(low), -0.5, -np.inf))]


def _walls(rng, z):
    low, high = z - rng.uniform(0.5, 1.5, z.shape), z + rng.uniform(0.5, 1.5, z.shape)
    low[::3], high[1::4] = -np.inf, np.inf
    return np.c_[low, high]


def _ordinal(noise):
    return Case(
        jaxsl.Ordinal(CUTS, noise),
        lambda z, y: _between(_EDGES[np.int64(y)], _EDGES[np.int64(y) + 1], z, noise),
        lambda rng, z: 1.0 * np.searchsorted(CUTS, z + noise * rng.standard_normal(z.shape)),
    )


CASES = {
    "linear": Case(
        jaxsl.Linear(0.5),
        lambda z, y: stats.norm.logpdf(y, z, 0.5),
        lambda rng, z: rng.normal(z, 0.5),
    ),
    "student": Case(
        jaxsl.StudentT(0.4, 3),
        lambda z, y: stats.t.logpdf(y, 3, z, 0.4),
        lambda rng, z: z + 0.4 * rng.standard_t(3, z.shape),
    ),
    "magnitude": Case(
        jaxsl.Magnitude(0.4),
        lambda z, y: stats.norm.logpdf(y, np.abs(z), 0.4),
        lambda rng, z: rng.normal(np.abs(z), 0.4),
    ),
    "poisson": Case(
        jaxsl.Poisson(),
        lambda z, y: y * z - np.exp(z) - special.gammaln(y + 1),
        lambda rng, z: 1.0 * rng.poisson(np.exp(z)),
    ),
    "ordinal": _ordinal(0.6),
    "sharp ordinal": _ordinal(0.0),
    "censored": Case(
        jaxsl.Between(0.5), lambda z, y: _between(y[..., 0], y[..., 1], z, 0.5), _censored
    ),
    "walls": Case(jaxsl.Between(), lambda z, y: _between(y[..., 0], y[..., 1], z, 0), _walls),
    "own": Case(
        Laplace(), lambda z, y: stats.laplace.logpdf(y, z, 0.5), lambda rng, z: rng.laplace(z, 0.5)
    ),
}
PRIORS = {
    "gaussian": (jaxsl.Gaussian(), lambda rng, shape: rng.standard_normal(shape)),
    "sparse": (
        jaxsl.Sparse(0.4),
        lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape) < 0.4) / 0.4**0.5,
    ),
    "sphere": (
        jaxsl.Spherical(),
        lambda rng, shape: (
            (w := rng.standard_normal(shape)) / np.sqrt((w**2).mean(-1, keepdims=True))
        ),
    ),
    "binary": (jaxsl.Binary(), lambda rng, shape: rng.choice([-1.0, 1.0], shape)),
}


def small_instance(name, prior, m=8, n=4, seed=0):
    """With offsets, unless they would break a mirror symmetry."""
    rng = np.random.default_rng(seed)
    x, offsets = rng.standard_normal((m, n)), None if name == "magnitude" else rng.normal(0, 0.3, m)
    z = x @ PRIORS[prior][1](rng, n) / n**0.5 - (0 if offsets is None else offsets)
    return jaxsl.Instance(x, targets=CASES[name].targets(rng, z), offsets=offsets)


def fields(instance, weights):
    shift = 0 if instance.offsets is None else instance.offsets
    return np.asarray(weights, float) @ np.asarray(instance.patterns).T / instance.n**0.5 - shift


def by_importance(name, prior, instance, draws=1_000_000):
    """Draws of the prior, their shares of the posterior, and the log evidence with its error."""
    w = PRIORS[prior][1](np.random.default_rng(1), (draws, instance.n))
    logs = CASES[name].log_density(fields(instance, w), instance.targets).sum(axis=1)
    shares = special.softmax(logs)
    keep = shares > 1e-12
    return w[keep], shares[keep], special.logsumexp(logs) - np.log(draws), np.sum(shares**2) ** 0.5


def worst_gap(instance, weights, others, shares):
    """In standard errors, over each weight and each field, its size, and whether it is 0."""

    def features(w):
        both = np.c_[w, fields(instance, w)]
        return np.c_[both, np.abs(both), np.asarray(w) == 0]

    ours, theirs = features(weights), features(others)
    mean = shares @ theirs
    variance = np.maximum(shares @ (theirs - mean) ** 2, ours.var(axis=0)) + 1e-10
    return np.max(
        np.abs(ours.mean(axis=0) - mean) / np.sqrt(variance * (1 / len(ours) + shares @ shares))
    )


def ridge(x, y, scale, noise):
    """The posterior's mean and covariance, and the log evidence, in the weights of z = x·w/√N."""
    a, (m, n) = x / x.shape[1] ** 0.5 / noise, x.shape
    root = np.linalg.qr(np.vstack([a, np.eye(n) / scale]), mode="r")
    inverse = np.linalg.inv(root)
    mean = inverse @ (inverse.T @ (a.T @ y / noise))
    square = np.sum((y / noise - a @ mean) ** 2) + np.sum((mean / scale) ** 2)
    volume = np.log(np.abs(np.diag(root)) * scale).sum() + m * np.log(noise * (2 * np.pi) ** 0.5)
    return mean, inverse @ inverse.T, -square / 2 - volume


def over_supports(x, y, density, scale, noise, draws=20_000):
    """Exact samples of a sparse linear model and its log evidence, from all 2ᴺ supports."""
    n, rng, fits = x.shape[1], np.random.default_rng(0), []
    supports = np.array(list(itertools.product([False, True], repeat=n)))
    for on in supports[1:]:
        fits.append(ridge(x[:, on] * (on.sum() / n) ** 0.5, y, scale / density**0.5, noise))
    logs = np.r_[stats.norm.logpdf(y, 0, noise).sum(), [fit[2] for fit in fits]]
    logs += special.xlogy(supports.sum(1), density) + special.xlogy(
        n - supports.sum(1), 1 - density
    )
    blocks = []
    for on, fit, count in zip(
        supports, [None, *fits], rng.multinomial(draws, special.softmax(logs)), strict=True
    ):
        blocks.append(np.zeros((count, n)))
        if fit and count:
            blocks[-1][:, on] = (
                fit[0] + rng.standard_normal((count, on.sum())) @ np.linalg.cholesky(fit[1]).T
            )
    return np.vstack(blocks), special.logsumexp(logs)
