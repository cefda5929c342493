"""The Brownian increments are standard normal, and independent along every axis."""

import jax
import numpy as np
import pytest
from scipy import stats

from jaxsl.sl import algorithm as noise


def worst_scores():
    """Return the p-value of the law, and the largest correlation in standard errors."""
    keys, n = jax.random.split(jax.random.key(0), 256), 1001
    drawn = np.array([noise.step_noise(keys, np.int32(step), n) for step in range(8)], float)
    shifts = [(1, 0), (1, 1), *((lag, 2) for lag in (1, 2, 3, 4, 8, 64, 256, 500, 501))]
    scores = [
        np.mean(x * np.roll(x, lag, axis)) * x.size**0.5
        for x in (drawn, (drawn**2 - 1) / 2**0.5)
        for lag, axis in shifts
    ]
    # A sum over the weights, as a stability is, has to be as wide as that of independent terms.
    waves = np.abs(np.fft.rfft(drawn)[..., 1:]) ** 2 / n
    scores += list((waves.mean(axis=(0, 1)) - 1) * (8 * 256) ** 0.5)
    return stats.kstest(drawn.ravel(), "norm").pvalue, np.abs(scores).max()


def test_the_increments_are_independent_standard_normals():
    fit, score = worst_scores()
    assert fit > 1e-3
    assert score < 4.5


@pytest.mark.parametrize("weak", [lambda x: x, lambda x: x * np.uint32(0x85EBCA6B)])
def test_a_weaker_hash_fails(monkeypatch, weak):
    monkeypatch.setattr(noise, "scrambled", weak)
    assert worst_scores()[1] > 4.5
