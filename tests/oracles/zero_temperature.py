"""The mode at large N as a physicist's own script would find it, in NumPy and SciPy."""

import numpy as np
from scipy import optimize, special, stats

NODES, WEIGHTS = special.roots_hermitenorm(200)
WEIGHTS = WEIGHTS / WEIGHTS.sum()


def ridge(alpha, penalty, noise, spectrum=(1.0,)):
    """m, Q and the error on a fresh field, from the Marchenko–Pastur law.

    The risk is Σ (y − z)²/2 + penalty·‖w‖²/2 (Dobriban and Wager, arXiv 1507.03003).
    """
    values = np.asarray(spectrum, float)

    def excess(log_shift):
        shift = np.exp(log_shift)
        return alpha - penalty / shift - np.mean(values / (values + shift))

    shift = np.exp(optimize.brentq(excess, -80, 80, xtol=1e-15))
    kept = values / (values + shift)
    bias, freedom = np.mean(values * (1 - kept) ** 2), np.mean(kept**2) / alpha
    scatter = (bias + noise**2) / (1 - freedom)
    square = np.mean(kept**2 + scatter * kept**2 / (alpha * values))
    return np.mean(kept), square, bias + freedom * scatter


def logistic(alpha, scale, noise, start=(0.0, 0.0, 0.5)):
    """m and Q of logistic regression for a teacher with noisy labels, and the root."""

    def overlaps(x):
        square, variance = np.exp(x[:2])
        m, omega = np.tanh(x[2]) * np.sqrt(square), np.sqrt(square) * NODES
        s = optimize.newton(
            lambda s: s - omega - variance * special.expit(-s),
            np.clip(0, omega, omega + variance),
            lambda s: 1 + variance * special.expit(s) * special.expit(-s),
            tol=1e-12,
        )
        g, left = special.expit(-s), np.sqrt(1 + noise**2 - m**2 / square)
        u = m * omega / (square * left)
        label = 2 * alpha * WEIGHTS * special.ndtr(u)
        variance = 1 / (scale**-2 + label @ (g * (1 - g) / (1 + variance * g * (1 - g))))
        signal = 2 * alpha * WEIGHTS @ (stats.norm.pdf(u) * g) / left
        return signal * variance, (signal**2 + label @ g**2) * variance**2, variance

    def equations(x):
        m, square, variance = overlaps(x)
        return np.array([np.log(square), np.log(variance), np.arctanh(m / np.sqrt(square))]) - x

    root = optimize.fsolve(equations, start, xtol=1e-9)
    return *overlaps(root)[:2], root


def hard_margin(alpha):
    """Q of the hard support vector machine for random labels, from Gardner's capacity."""

    def capacity(kappa):
        return 1 / ((1 + kappa**2) * special.ndtr(kappa) + kappa * stats.norm.pdf(kappa))

    return optimize.brentq(lambda kappa: capacity(kappa) - alpha, 0, 1e3, xtol=1e-15) ** -2
