"""Normal vectors z = loadings·t + noise, whose probabilities are integrals over t."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)


def integral(f, low, high, panels=256):
    """Gauss's rule, on panels that are halved until that changes nothing."""

    def rule(starts, width):
        t = starts[:, None] + width * (_NODES + 1) / 2
        return f(t.ravel()).reshape(t.shape) @ _WEIGHTS * width / 2

    starts, width = np.linspace(low, high, panels, endpoint=False, retstep=True)
    whole, total = rule(starts, width), 0.0
    for _ in range(8):
        width /= 2
        starts = np.c_[starts, starts + width]
        halves = rule(starts.ravel(), width).reshape(-1, 2)
        done = abs(halves.sum(axis=1) - whole) <= 1e-13 * (total + halves.sum())
        total, starts, whole = (
            total + halves[done].sum(),
            starts[~done].ravel(),
            halves[~done].ravel(),
        )
        if done.all():
            break
    return total + whole.sum()


def log_between(low, high):
    large, small = (
        special.log_ndtr(np.minimum(high, -low)),
        special.log_ndtr(np.minimum(low, -high)),
    )
    gap = np.minimum(small - large, -1e-300)
    return large + np.where(gap < -1, np.log1p(-np.exp(gap.clip(None, -1))), np.log(-np.expm1(gap)))


class Case(NamedTuple):
    """Every variance is 1."""

    loadings: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @property
    def noise(self):
        return np.sqrt((1 - self.loadings) * (1 + self.loadings))

    @property
    def cov(self):
        return np.outer(self.loadings, self.loadings) + np.diag(self.noise**2)

    def limits(self, t):
        return [(x - np.outer(t, self.loadings)) / self.noise for x in (self.lower, self.upper)]

    def log_density(self, t):
        return log_between(*self.limits(t)).sum(axis=1) + stats.norm.logpdf(t)

    def peak(self):
        found = optimize.minimize_scalar(lambda t: -self.log_density(t)[0], tol=1e-13)
        return found.x, -found.fun

    def average(self, f):
        """The log of the peak, and the integral of f(t) times the density over its peak."""
        mode, top = self.peak()
        ends = [
            optimize.brentq(lambda t: self.log_density(t)[0] - top + 40, mode, mode + reach)
            for reach in (-10, 10)
        ]
        return top, integral(lambda t: f(t) * np.exp(self.log_density(t) - top), *ends)

    def log_p(self):
        def outside(t):
            return -np.expm1(log_between(*self.limits(t)).sum(axis=1)) * stats.norm.pdf(t)

        if np.sum(special.ndtr(self.lower) + special.ndtr(-self.upper)) < 0.5:
            return np.log1p(-integral(outside, -14, 14, panels=1024))
        top, mass = self.average(np.ones_like)
        return top + np.log(mass)

    def slopes(self, field, step=1e-5):
        """Of log P in each entry of a field, by central differences."""
        x = getattr(self, field)
        moves = step * np.eye(len(x))
        ends = [[self._replace(**{field: x + s * dx}).log_p() for dx in moves] for s in (1, -1)]
        return np.subtract(*ends) / (2 * step)


def equal(n, correlation, lower, upper=np.inf):
    return Case(*(np.full(n, float(x)) for x in (correlation**0.5, lower, upper)))


def _loadings(rng, n):
    kind, signs = rng.integers(4), rng.choice([-1, 1], n) if rng.random() < 0.5 else 1
    if kind == 0:
        return rng.uniform(-0.95, 0.95, n)
    gaps = 10 ** rng.uniform(-6 if kind > 1 else -1.3, 0, n if kind == 3 else 1)
    return signs * np.sqrt(1 - gaps) * np.ones(n)


def random_case(rng, n):
    """Orthants, boxes and mixtures of them, with log P between −10⁻⁹ and −10⁵."""
    while True:
        loadings, alike = _loadings(rng, n), rng.random() < 0.4
        size = 1 if alike else n
        if rng.random() < 0.25:  # nearly all the mass
            depth = rng.uniform(1.5, 7)
            lower, upper = (side * (depth + rng.exponential(0.4, size)) for side in (-1, 1))
        else:
            depth = rng.choice([0, 10 ** rng.uniform(-0.5, 2.7)], p=[0.3, 0.7])
            lower = depth * rng.choice([loadings, np.ones(n)]) + rng.normal(-0.5, 1, size)
            upper = lower + 10 ** rng.uniform(-2, 1, size)
        open_side = rng.integers(3, size=n) if rng.random() < 0.3 else np.full(n, rng.integers(2))
        upper = np.where(open_side == 1, np.inf, upper)
        case = Case(loadings, np.where(open_side == 2, -np.inf, lower), upper)
        if case.peak()[1] > -1e5 and -1e5 < (truth := case.log_p()) < -1e-9:
            return case, truth
