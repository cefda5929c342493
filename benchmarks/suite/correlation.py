"""How many draws of a Markov chain are worth one independent sample."""

import math

import numpy as np

# A chain has mixed once its autocorrelation falls to this.
_FORGOTTEN = 0.05


def correlation_time(draws: np.ndarray, overlap: float) -> tuple[float, bool]:
    """1 + 2Σρ(k), at least 1, for draws of shape (chains, draws, N); and whether ρ died out.

    ρ(k) = (w_t·w_{t+k}/N − q)/(1 − q), with the exact overlap q. It is an average over all N
    directions, so even a short chain gives it well. Beyond the last lag that is used, ρ is
    continued as one exponential. A reversible chain's is a mixture of them, and decays more
    slowly, so for a chain that has not mixed the answer is a lower bound.
    """
    draws = np.asarray(draws, np.float64)
    products = np.mean(draws @ draws.transpose(0, 2, 1), axis=0)
    squares = np.diag(products)
    distances = (squares[:, None] + squares - 2 * products) / (2 * draws.shape[2] * (1 - overlap))
    total = 0.0
    for lag in range(1, len(squares)):
        rho = 1 - np.diag(distances, lag).mean()
        total += rho
        if rho < _FORGOTTEN:
            break
    rate = -math.log(np.clip(rho, 1e-9, 1 - 1e-12)) / lag
    return max(1.0, 1 + 2 * (total + max(rho, 0) / math.expm1(rate))), bool(rho < _FORGOTTEN)
