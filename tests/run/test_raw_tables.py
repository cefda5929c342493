"""Smooth likelihoods on columns that are far from centred, against a grid or Newton's method."""

import numpy as np
import pytest
from jax.random import key
from scipy import special

import jaxsl
from tests.tables import raw_and_standardized


def offset_column(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(1500, 8, 800)
    y = np.where(0.2 * (x - 1500) + rng.logistic(size=800) > 0, 1, -1)
    return jaxsl.Instance(np.c_[x, np.full(800, 5.0)], y)


def mode(rows):
    """Of logistic regression under N(0, 1), with its covariance."""
    w = np.zeros(rows.shape[1])
    for _ in range(50):
        p = special.expit(-rows @ w)
        covariance = np.linalg.inv(rows.T * (p * (1 - p)) @ rows + np.eye(len(w)))
        w += covariance @ (p @ rows - w)
    return w, covariance


@pytest.mark.parametrize("seed", range(8))
def test_a_column_with_a_large_mean(seed):
    instance = offset_column(seed)
    result = jaxsl.sample(
        key(seed), jaxsl.Model(jaxsl.Gaussian(2**0.5), jaxsl.Logistic()), instance
    )
    centre, covariance = mode(instance.patterns * instance.labels[:, None])
    assert result.converged.all()
    assert result.summary(False).hmc_moves < 100
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (result.weights / 2**0.5 - centre).T)
    assert np.abs(whitened.mean(axis=1)).max() < 0.4
    np.testing.assert_allclose(whitened.std(axis=1), 1, atol=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_raw_columns_on_the_sphere_end_at_the_right_pole(seed):
    rng = np.random.default_rng(seed)
    x = np.c_[rng.normal(52, 11, 300), rng.normal(63, 3, 300), rng.exponential(4, 300) ** 1.3]
    y = np.where(0.1 * x[:, 2] - 1.4 + rng.logistic(size=300) > 0, 1, -1)
    model = jaxsl.Model(jaxsl.Spherical(), jaxsl.CrossEntropy(1, 1))
    result = jaxsl.sample(key(0), model, jaxsl.Instance(x, y))
    assert result.converged.all()
    # The field must nearly cancel, so the mass lies close to one great circle.
    axes = np.linalg.svd(x, full_matrices=False)[2]
    height, angle = np.meshgrid(np.linspace(-0.05, 0.05, 101), np.linspace(0, 2 * np.pi, 1200))
    ring = np.sqrt(1 - height**2)
    w = np.c_[height.ravel(), (ring * np.cos(angle)).ravel(), (ring * np.sin(angle)).ravel()] @ axes
    logs = np.hstack([special.log_expit(2 * p @ (x.T * y)).sum(1) for p in np.array_split(w, 50)])
    mean = 3**0.5 * special.softmax(logs) @ w
    errors = result.weights.std(axis=0) / 128**0.5
    assert np.abs((result.weights.mean(axis=0) - mean) / errors).max() < 4.5


@pytest.mark.slow
def test_two_hundred_raw_tables_converge_in_about_the_moves_of_their_standardized_twins():
    for seed in range(200):
        model, *twins = raw_and_standardized(seed)
        raw, standardized = (jaxsl.sample(key(seed), model, x).summary(False) for x in twins)
        assert raw.converged and not raw.warnings, seed
        assert raw.hmc_moves <= 3 * standardized.hmc_moves, seed
