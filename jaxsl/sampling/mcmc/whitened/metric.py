"""The Gaussian whose coordinates the chains move in: from EP at first, then from the chains.

The sphere is lifted to all of space. A point v stands for the weights √N·v/‖v‖, and has their
weight times exp(−‖v‖²/2). So its direction follows the measure exactly, whatever the model. Off
the sphere, v is the weights themselves.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsl.inference.ep import Approximation
from jaxsl.inference.table import Table

# A metric is replaced once the chains' variance along some axis is off by this factor.
_MISFIT = 2.0


class Metric(NamedTuple):
    """The mean and the principal axes of v, in a table's coordinates, with its deviations."""

    mean: Float[np.ndarray, " r"]
    axes: Float[np.ndarray, "r r"]
    scales: Float[np.ndarray, " r"]
    free_scale: float  # along the complement


def _from_root(mean: np.ndarray, root: np.ndarray, free_variance: float) -> Metric:
    axes, scales, _ = np.linalg.svd(root, full_matrices=False)
    return Metric(mean, axes, np.maximum(scales, 1e-18), float(np.sqrt(free_variance)))


def unlifted(found: Approximation) -> Metric:
    """EP's Gaussian as it is."""
    return Metric(found.mean, found.axes, np.sqrt(found.variances), np.sqrt(found.free_variance))


def lifted(found: Approximation, n: int) -> Metric:
    """EP's Gaussian, conditioned on its norm to first order, and then given the lift's radius."""
    root = found.axes * np.sqrt(found.variances)
    radial = found.mean @ root
    spread = np.sum(found.variances**2) + (n - len(root)) * found.free_variance**2
    total = radial @ radial + spread / 2
    root = root - np.outer(root @ radial, radial) / (total + np.sqrt(total * spread / 2))
    return _from_root(found.mean, np.c_[root, found.mean / np.sqrt(2 * n)], found.free_variance)


def corrected(metric: Metric, table: Table, draws: np.ndarray) -> Metric | None:
    """The metric that these draws, of shape (chains, draws, N), ask for; None if this one fits.

    The axes come from half of the chains, and the variances along them from the other half.
    Eigenvalues from one sample would spread by chance, and spoil a metric that was right.
    """
    n, r = draws.shape[2], len(metric.mean)
    weights = draws.reshape(-1, n).astype(np.float64)
    if table.shape.prior.on_sphere:
        weights *= np.sqrt(np.random.default_rng(0).chisquare(n, (len(weights), 1)) / n)
    points = table.from_weights(weights)
    outside = np.vdot(weights, weights) - np.vdot(points, points)
    free = outside / (len(weights) * (n - r)) if n > r else 1.0
    mean = points.mean(axis=0)
    first, second = np.array_split((points - mean) @ (metric.axes / metric.scales), 2)
    turned = np.linalg.eigh(first.T @ first)[1]
    variances = np.maximum(np.mean((second @ turned) ** 2, axis=0), 1e-2)
    ratios = np.append(variances, free / metric.free_scale**2 if n > r else 1.0)
    if np.abs(np.log(ratios)).max() < np.log(_MISFIT):
        return None
    return _from_root(mean, metric.axes * metric.scales @ turned * np.sqrt(variances), free)
