"""Broken symmetry on the sphere with `Margin`, by nested sums in SciPy, from closed forms."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_ndtr, logsumexp


def _rule(nodes):
    z = np.linspace(-9, 9, nodes)
    return z, -(z**2) / 2 - logsumexp(-(z**2) / 2)


def one_step(kappa, alpha, start):
    """The least φ, and its q₀, q₁ and m."""
    z, logs = _rule(181)

    def phi(x):
        first, last, m = x
        outer = 1 - last + m * (last - first)
        fields = np.sqrt(first) * z[:, None] + np.sqrt(last - first) * z
        f = log_ndtr((fields - kappa) / np.sqrt(1 - last))
        energy = np.exp(logs) @ logsumexp(logs + m * f, axis=1) / m
        return (
            np.log(1 - last) + np.log(outer / (1 - last)) / m + first / outer
        ) / 2 + alpha * energy

    found = minimize(phi, start, method="Nelder-Mead", options={"xatol": 1e-6, "fatol": 1e-13})
    return found.fun, found.x


def capacity(kappa, steps, nodes=61):
    """The last step is in closed form, and the others cost nodes to the power `steps`."""
    z, logs = _rule(nodes)

    def log_alpha(x):
        q, sizes = np.append(1 - np.cumprod(expit(-x[:steps])), 1), np.exp(x[steps:])
        gaps = np.diff(q, prepend=0)
        responses = 1 + np.append(np.cumsum((sizes * gaps[1:])[::-1])[::-1], 0)
        fields = sum(np.ix_(*(np.sqrt(gap) * z for gap in gaps[:-1]))) - kappa
        gap, m, wide = gaps[-1], sizes[-1], responses[-2]
        beyond = log_ndtr(-fields / np.sqrt(gap * wide)) - (m * fields**2 / wide + np.log(wide)) / 2
        f = np.logaddexp(log_ndtr(fields / np.sqrt(gap)), beyond) / m
        for m in sizes[-2::-1]:
            f = logsumexp(logs + m * f, axis=-1) / m
        entropy = q[0] / responses[0] - np.sum(np.diff(np.log(responses)) / sizes)
        return np.log(entropy / (-2 * np.exp(logs) @ f))

    start = np.r_[0.3, np.full(steps - 1, 2.0), np.log(20) + np.arange(steps)]
    return np.exp(minimize(log_alpha, start, method="BFGS", options={"gtol": 1e-7}).fun)
