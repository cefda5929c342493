"""The spherical perceptron with a margin, from hand-derived equations, in SciPy alone."""

import math

import numpy as np
from scipy import integrate, optimize, special

X, W = special.roots_hermitenorm(200)
W = W / W.sum()


def mills(u):
    return np.exp(-(u**2) / 2 - special.log_ndtr(u)) / math.sqrt(2 * math.pi)


def average(f):
    """E f(x) for a standard normal x, by adaptive quadrature."""
    total = integrate.quad(lambda x: f(x) * math.exp(-x * x / 2), -10, 10, epsabs=0, epsrel=1e-9)
    return total[0] / math.sqrt(2 * math.pi)


def load(kappa, r):
    """The α at which the overlap is r: r/(1 − r)² = α E g²."""
    return (
        r / (1 - r) / average(lambda x: mills((math.sqrt(r) * x - kappa) / math.sqrt(1 - r)) ** 2)
    )


def overlap(kappa, alpha):
    return optimize.brentq(lambda r: load(kappa, r) - alpha, 1e-9, 0.9999, xtol=1e-11)


def time(kappa, alpha, r, q):
    """t(q) = r̂ + λ − α⟨g²⟩, by Gauss–Hermite, which holds while 1 − q is above about 0.1."""
    u = (math.sqrt(r) * X[:, None] + math.sqrt(q - r) * X - kappa) / math.sqrt(1 - q)
    before = special.log_ndtr((math.sqrt(r) * X - kappa) / math.sqrt(1 - r))
    pull = W @ (np.exp(special.log_ndtr(u) - before[:, None]) * mills(u) ** 2) @ W / (1 - q)
    return r / (1 - r) ** 2 + 1 / (1 - q) - 1 / (1 - r) - alpha * pull


def kauzmann(kappa, loads, overlaps):
    """The α at which the area under t(q), up to its last zero in `overlaps`, vanishes."""

    def area(alpha):
        r = overlap(kappa, alpha)
        end = optimize.brentq(lambda q: time(kappa, alpha, r, q), *overlaps)
        return integrate.quad(lambda q: time(kappa, alpha, r, q), r, end, epsabs=1e-12)[0]

    return optimize.brentq(area, *loads, xtol=1e-7)
