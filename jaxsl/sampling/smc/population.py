"""The weights of a population, its resampling, and the variance of the log Z that they give.

This is sequential Monte Carlo (Del Moral, Doucet and Jasra, J. R. Stat. Soc. B 68, 411). The
variance follows each member's descendants over some steps, so it sees weights that stay correlated
because the moves mix slowly.
"""

import numpy as np

# A step is as long as leaves its weights this variance, over their mean squared.
STEP_VARIANCE = 0.4
_LAG = 12


class ExtinctError(Exception):
    """No member has any weight, or the path would not end. log Z is at `most` about this."""

    def __init__(self, most: float = np.inf) -> None:
        self.most = most


class Population:
    """Its members themselves are the caller's."""

    def __init__(self, size: int, seed: np.ndarray, most_steps: int) -> None:
        self.size, self.most_steps, self.log_z = size, most_steps, 0.0
        self.acceptances: list[float] = []
        self._rng = np.random.default_rng(seed)
        self._steps: list[tuple[np.ndarray, np.ndarray]] = []

    @property
    def steps(self) -> int:
        return len(self._steps)

    def reweigh(self, log_weights: np.ndarray) -> np.ndarray:
        """Take these weights into log Z. Returns the parent of each new member."""
        log_weights = np.nan_to_num(np.asarray(log_weights, float), nan=-np.inf, neginf=-np.inf)
        peak = log_weights.max()
        if not np.isfinite(peak) or self.steps >= self.most_steps:
            raise ExtinctError
        weights = np.exp(log_weights - peak)
        self.log_z += peak + np.log(weights.mean())
        totals = np.cumsum(weights)
        levels = (np.arange(self.size) + self._rng.random()) / self.size
        parents = np.searchsorted(totals / totals[-1], levels, side="right")
        self._steps.append((weights / totals[-1] - 1 / self.size, parents))
        return parents

    def _between(self, first: int, stop: int) -> float:
        """The variance from these steps, with each weight credited to its ancestor at the first."""
        credit = np.zeros(self.size)
        for excess, parents in reversed(self._steps[first:stop]):
            credit = excess + np.bincount(parents, credit, self.size)
        return float(credit @ credit)

    def variance(self, lag: int = _LAG) -> float:
        """Of log Z. With a lag of 1, it is what perfect moves would leave."""
        windows = [(k, k + lag) for k in range(self.steps)]
        total = sum(self._between(k, stop) - self._between(k + 1, stop) for k, stop in windows)
        return total if lag == 1 else max(total, self.variance(1))


def longest_step(costs: np.ndarray, most: float) -> float:
    """The step, up to `most`, at which the weights exp(−step·costs) have the `STEP_VARIANCE`.

    The members have to move before they are weighed, or log Z would be biased by this choice.
    """
    costs = np.asarray(costs[np.isfinite(costs)], float)

    def too_long(step: float) -> bool:
        weights = np.exp(step * (costs.min(initial=np.inf) - costs))
        return bool(weights.size and weights.var() > STEP_VARIANCE * weights.mean() ** 2)

    if not too_long(most):
        return most
    low, high = np.log(most) - 25, np.log(most)
    for _ in range(16):
        middle = (low + high) / 2
        low, high = (low, middle) if too_long(np.exp(middle)) else (middle, high)
    return float(np.exp(low))
