"""Parts of the theory from hand-derived equations, in SciPy alone."""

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


def _responses(log_psi, omega, variance):
    """Z, g and ∂g/∂ω for a factor on s > 0, from the moments of s."""
    x, w = special.roots_legendre(200)
    u = omega[:, None] / math.sqrt(variance)
    low, high = np.maximum(-u, -12), np.maximum(-u, 0) + 12
    z, dz = low + (high - low) * (x + 1) ** 2 / 4, (high - low) * w * (x + 1) / 2
    mass = dz * np.exp(log_psi(math.sqrt(variance) * (u + z)) - z * z / 2)
    total = mass.sum(1)
    mean = (mass * z).sum(1) / total
    spread = (mass * (z - mean[:, None]) ** 2).sum(1) / total
    return total / math.sqrt(2 * math.pi), mean / math.sqrt(variance), (spread - 1) / variance


def binary_sl_ratio(log_psi, alpha):
    """The greatest α⟨(∂g/∂ω)²⟩⟨(1 − m²)²⟩ along the run, for ±1 weights: 1 at the SL threshold."""

    def normal(x, variance):
        return np.exp(-x * x / (2 * variance)) / math.sqrt(2 * math.pi * variance)

    x = np.linspace(-7, 7, 561)
    dx = normal(x, 1) * (x[1] - x[0])

    def conjugate(r):
        return alpha * dx @ _responses(log_psi, math.sqrt(r) * x, 1 - r)[1] ** 2

    r = optimize.fixed_point(
        lambda r: dx @ np.tanh(math.sqrt(conjugate(r)) * x) ** 2, 0.5, method="iteration"
    )
    before, field = _responses(log_psi, math.sqrt(r) * x, 1 - r)[0], math.sqrt(conjugate(r)) * x
    b = np.linspace(-12, 12, 481)

    def ratio(time):
        # The new field is B + λw + √λ z, and w = +1 stands for both signs by symmetry.
        law = (dx * (1 + np.tanh(field))) @ normal(b - field[:, None] - time, time) * (b[1] - b[0])
        variance, response = law @ np.cosh(b) ** -2.0, law @ np.cosh(b) ** -4.0
        width = math.sqrt(variance)
        grade = np.linspace(-np.arcsinh(9), np.arcsinh(6 / width), 400)
        omega, step = width * np.sinh(grade), width * np.cosh(grade) * (grade[1] - grade[0])
        z, _, curvature = _responses(log_psi, omega, variance)
        spread = (dx / before) @ normal(omega - math.sqrt(r) * x[:, None], 1 - variance - r)
        return alpha * response * np.sum(step * z * spread * curvature**2)

    return max(map(ratio, np.geomspace(0.05, 25, 120)))
