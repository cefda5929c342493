"""Random problems small enough for Z and the moments to be had without jaxsl: by enumeration, or
by millions of draws from the prior."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy import special

import jaxsl

_DRAWS = 400_000


def _on_sphere(rng, n):
    w = rng.standard_normal((_DRAWS, n))
    return w / np.sqrt(np.mean(w**2, axis=1, keepdims=True))


def _listed(values, masses, n):
    index = np.array(list(itertools.product(range(len(values)), repeat=n)))
    return np.array(values, float)[index], np.log(masses)[index].sum(axis=1)


def _drawn(w, log_weights=0.0):
    return w, np.full(len(w), -math.log(len(w))) + log_weights


def _sparse(rng, n):
    w = rng.standard_normal((_DRAWS, n)) / 0.4**0.5
    return _drawn(np.where(rng.random(w.shape) < 0.4, w, 0))


def _diluted(rng, n):
    w = _on_sphere(rng, n)
    return _drawn(w, -0.8 * np.abs(w).sum(axis=1))


# Each prior, its N, and points with the logs of their masses.
PRIORS = {
    "sphere": (jaxsl.Spherical(), 4, lambda rng, n: _drawn(_on_sphere(rng, n))),
    "circle": (jaxsl.Spherical(), 2, lambda rng, n: _drawn(_on_sphere(rng, n))),
    "gaussian": (jaxsl.Gaussian(1.5), 3, lambda rng, n: _drawn(rng.normal(0, 1.5, (_DRAWS, n)))),
    "signs": (
        jaxsl.NonNegative(),
        3,
        lambda rng, n: _drawn(np.abs(_on_sphere(rng, n)), -n * math.log(2)),
    ),
    "diluted": (jaxsl.Diluted(0.8), 3, _diluted),
    "sparse": (jaxsl.Sparse(0.4), 4, _sparse),
    "binary": (jaxsl.Binary(), 11, lambda _, n: _listed([-1, 1], [1, 1], n)),
    "ternary": (
        jaxsl.Discrete([-1, 0, 2], [0.3, 0.5, 0.2]),
        7,
        lambda _, n: _listed([-1, 0, 2], [0.3, 0.5, 0.2], n),
    ),
}


def _walled(s, edge, inside=0.0):
    return np.where(s >= edge, inside, -np.inf)


# From a number in (0, 1): each factor, and its log ψ in NumPy.
FACTORS = {
    "margin": lambda u: (
        jaxsl.Margin(k := 0.0 if u < 0.4 else 0.9 - 2 * u),
        lambda s: _walled(s, k),
    ),
    "window": lambda u: (jaxsl.Window(1 + u), lambda s: _walled(-np.abs(s), -1 - u)),
    "errors": lambda u: (jaxsl.ErrorCount(1 + 2 * u), lambda s: -(1 + 2 * u) * (s < 0)),
    "logistic": lambda u: (jaxsl.Logistic(1 + 3 * u), lambda s: special.log_expit((1 + 3 * u) * s)),
    "probit": lambda u: (jaxsl.Probit(0.3 + u), lambda s: special.log_ndtr(s / (0.3 + u))),
    "entropy": lambda u: (
        jaxsl.CrossEntropy(1 + u, 2),
        lambda s: (1 + u) / 2 * special.log_expit(4 * s),
    ),
    "barrier": lambda u: (
        jaxsl.LogBarrier(1 + u, -1.0),
        lambda s: _walled(s, -1, (1 + u) * np.log(np.maximum(s + 1, 1e-300))),
    ),
}
WITH_HOLES = {
    "outside": lambda u: (jaxsl.Outside(k := 0.1 + u / 4), lambda s: _walled(np.abs(s), k)),
}


class Known(NamedTuple):
    """The moments are of each weight and then of each stability, from `draws` effective ones."""

    model: jaxsl.Model
    instance: jaxsl.Instance
    log_z: float
    error: float
    log_mass: float
    mean: np.ndarray
    deviation: np.ndarray
    draws: float


def known_problem(prior_name, factor_name, seed):
    """One with solutions, and with enough draws among them."""
    rng, (prior, n, points) = np.random.default_rng(seed), PRIORS[prior_name]
    w, log_masses = points(rng, n)
    while True:
        factor, log_psi = (FACTORS | WITH_HOLES)[factor_name](rng.random())
        hard = factor_name in ("margin", "window", "outside", "barrier")
        x = rng.standard_normal((rng.integers(3, 9) if hard else rng.integers(17, 33), n))
        s = w @ x.T / n**0.5
        logs = log_masses + log_psi(s).sum(axis=1)
        if logs.max() == -np.inf:
            continue
        shares = special.softmax(logs)
        draws = math.inf if prior.discrete else 1 / (shares @ shares)
        if draws > 1000:
            values = np.c_[w, s]
            mean = shares @ values
            return Known(
                jaxsl.Model(prior, factor), jaxsl.Instance(x), special.logsumexp(logs), draws**-0.5,
                special.logsumexp(log_masses), mean, np.sqrt(shares @ (values - mean) ** 2), draws,
            )  # fmt: skip
