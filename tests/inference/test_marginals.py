import itertools

import jax
import numpy as np
import pytest
from jax.random import key
from scipy.special import logsumexp

import jaxsl
from tests.cases import small_instance, sphere
from tests.oracles.exact import signed


@pytest.mark.parametrize("variances", ["scalar", "site"])
def test_amp_matches_the_replica_prediction(variances):
    instance = jaxsl.random_instance(key(0), 400, 20.0)
    fixed = jaxsl.amp(sphere(-2.1), instance, variances=variances)
    assert fixed.converged
    assert fixed.reason == "converged"
    assert np.mean(fixed.mean**2) == pytest.approx(0.04518, abs=0.01)
    assert np.mean(fixed.mean**2 + fixed.variance) == pytest.approx(1, abs=1e-5)
    assert fixed.free_entropy == pytest.approx(-0.360985, abs=0.008)


@pytest.mark.parametrize("variances", ["scalar", pytest.param("site", marks=pytest.mark.slow)])
def test_amp_matches_enumeration_under_a_tilt(variances):
    n, time = 16, 0.7
    instance = jaxsl.random_instance(key(2), n, 0.5)
    field = np.random.default_rng(0).normal(size=n) / 2
    w = np.array(list(itertools.product((-1.0, 1.0), repeat=n)))
    log_weight = -np.logaddexp(0, -2 * w @ signed(instance).T).sum(1) + w @ field - time * n / 2
    model = jaxsl.Model(jaxsl.Binary(), jaxsl.CrossEntropy(1, 1))
    fixed = jaxsl.amp(model, instance, tilt=(field, time), variances=variances)
    assert fixed.free_entropy == pytest.approx(logsumexp(log_weight) / n, abs=0.01)
    np.testing.assert_allclose(fixed.mean, np.exp(log_weight - logsumexp(log_weight)) @ w, atol=0.1)


def test_scalar_variances_are_exact_for_binary_patterns():
    instance = small_instance(entries="binary")
    scalar, site = (jaxsl.amp(sphere(), instance, variances=v) for v in ("scalar", "site"))
    np.testing.assert_allclose(scalar.mean, site.mean, atol=1e-3)


def test_damping_and_a_warm_start_reach_the_same_point():
    cold = jaxsl.amp(sphere(), small_instance())
    damped = jaxsl.amp(sphere(), small_instance(), damping=0.7)
    warm = jaxsl.amp(sphere(), small_instance(), start=cold)
    assert warm.iterations <= 3 < cold.iterations < damped.iterations
    np.testing.assert_allclose([damped.mean, warm.mean], [cold.mean] * 2, atol=1e-3)


def test_failures_are_flagged_and_explained():
    short = jaxsl.amp(sphere(), small_instance(), max_iterations=3)
    assert not short.converged
    assert "max_iterations" in short.reason
    assert np.isnan(short.free_entropy)
    crowded = jaxsl.amp(sphere(2.0), small_instance())
    assert not crowded.converged
    assert "capacity" in crowded.reason
    assert np.isnan(crowded.mean).all()


def test_amp_under_jit_and_vmap():
    batch = jax.jit(jax.vmap(lambda kappa: jaxsl.amp(sphere(kappa), small_instance())))
    fixed = batch(np.array([-1.0, 0.0, 2.0]))
    assert fixed.converged.tolist() == [True, True, False]
    np.testing.assert_allclose(fixed.mean[1], jaxsl.amp(sphere(), small_instance()).mean, atol=1e-3)
