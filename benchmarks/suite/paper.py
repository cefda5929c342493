"""Algorithms 1 and 2 of Demyanenko et al., arXiv 2502.16292, in NumPy.

As printed, AMP has a variance for each weight and starts cold at every step of a uniform grid.
Misprints are mended: the variances start at 1 and not 0, eq. 12 has κ, and eq. 27 has B. In the
paper's favour, chains share their matrix products and everything is in float32.
"""

import math

import numpy as np
from scipy import special

from benchmarks.suite.contestants import Arena, Contestant, Score
from benchmarks.timing import timed
from tests.oracles.exact import signed

STEP, STEPS, TOLERANCE, MAX_ITERATIONS, CHAINS = 0.2, 250, 1e-3, 50, 16


def _on_the_sphere(precision: np.ndarray, field: np.ndarray) -> np.ndarray:
    """Eq. 15: shift the precisions so that the mean of ⟨w²⟩ is 1, by Newton's method."""
    total = precision - precision.mean(axis=1, keepdims=True)
    total += 0.5 + np.sqrt(0.25 + np.mean(field**2, axis=1, keepdims=True))
    for _ in range(3):
        squares = (field / total) ** 2
        excess = np.mean(squares + 1 / total, axis=1, keepdims=True) - 1
        total += excess / np.mean((2 * squares + 1 / total) / total, axis=1, keepdims=True)
    return total


class Paper(Contestant):
    """One run, cut into as many pieces as there are rounds."""

    settings = f"δ = {STEP}, L = {STEPS}, ε = {TOLERANCE:g}, T = {MAX_ITERATIONS}, {CHAINS} chains"

    def __init__(self, arena: Arena, rounds: int) -> None:
        self.kappa, self.x = arena.kappa, signed(arena.instance).astype(np.float32)
        self.squares, self.rng = self.x**2, np.random.default_rng(0)
        self.field = self.mean = np.zeros((CHAINS, arena.instance.n), np.float32)
        self.pieces = iter(np.array_split(range(STEPS), rounds))

    def _amp(self, time: float) -> np.ndarray:
        mean, variance, force = 0 * self.field, 1 + 0 * self.field, 0.0
        for _ in range(MAX_ITERATIONS):
            spread = variance @ self.squares.T
            deviation = np.sqrt(spread)
            u = (mean @ self.x.T - spread * force - self.kappa) / deviation
            mills = math.sqrt(2 / math.pi) / special.erfcx(np.maximum(-u / math.sqrt(2), -6))
            force = mills / deviation
            precision = (mills * (mills + u) / spread) @ self.squares
            field = mean * precision + force @ self.x + self.field
            variance = 1 / _on_the_sphere(precision + time, field)
            mean, old = field * variance, mean
            if np.sqrt(np.mean((mean - old) ** 2)) < TOLERANCE:
                break
        return mean

    def _steps(self, steps: np.ndarray) -> None:
        for step in steps:
            self.mean = self._amp(STEP * int(step))
            noise = self.rng.standard_normal(self.field.shape, np.float32)
            self.field = self.field + STEP * self.mean + math.sqrt(STEP) * noise

    def run(self) -> float:
        steps = next(self.pieces)
        return timed(lambda: self._steps(steps))[1]

    def score(self, seconds: np.ndarray) -> Score:
        samples = self.mean / np.sqrt(np.mean(self.mean**2, axis=1, keepdims=True))
        return Score(np.full(len(seconds), seconds.sum() / CHAINS), samples)
