"""Cached quadrature tables, in float64. The sampler and the theory read the same ones."""

from functools import cache
from typing import NamedTuple

import numpy as np
import scipy


class Nodes(NamedTuple):
    """Nodes and weights of a rule: Σ weights·f(nodes) approximates an integral of f."""

    nodes: np.ndarray
    weights: np.ndarray


def _frozen(nodes: np.ndarray, weights: np.ndarray) -> Nodes:
    nodes.flags.writeable = weights.flags.writeable = False
    return Nodes(nodes, weights)


@cache
def gauss_hermite(count: int) -> Nodes:
    """The rule for E f(z), z standard normal. Exact below degree 2·count."""
    nodes, weights = scipy.special.roots_hermitenorm(count)
    return _frozen(nodes, weights / weights.sum())


@cache
def gauss_legendre(count: int) -> Nodes:
    """The rule for ∫₀¹ f(x) dx. Exact below degree 2·count."""
    nodes, weights = scipy.special.roots_legendre(count)
    return _frozen((nodes + 1) / 2, weights / 2)


@cache
def hermite_window(count: int) -> Nodes:
    """Gauss–Hermite scaled onto (0, 1), for a smooth f that has decayed at both ends."""
    nodes, weights = gauss_hermite(count)
    span = 2 * nodes[-1]
    weights = np.exp(np.log(weights) + nodes**2 / 2) * np.sqrt(2 * np.pi)
    return _frozen(nodes / span + 0.5, weights / span)


@cache
def clustered(count: int) -> Nodes:
    """Gauss–Legendre through x²(3 − 2x), for an f that may go as a power at either end."""
    x, weights = gauss_legendre(count)
    return _frozen(x**2 * (3 - 2 * x), weights * 6 * x * (1 - x))


@cache
def hermite_variance_series(count: int) -> np.ndarray:
    """Rows c_j such that Σ_j (τ − 1)^j c_j are weights on the Gauss–Hermite nodes for N(0, τ).

    The rule is exact below degree `count` for every τ, and polynomial in τ through 0.
    """
    nodes, weights = gauss_hermite(count)
    orders = np.arange(count // 2)[:, None]
    series = scipy.special.eval_hermitenorm(2 * orders, nodes) / (
        2.0**orders * scipy.special.factorial(orders)
    )
    return _frozen(nodes, series * weights).weights
