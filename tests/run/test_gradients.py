"""Derivatives through message passing and through the sampler, against central differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.random import key

import jaxsl
from jaxsl.numerics.derivatives import iterated, settled
from tests.cases import binary, digits, diluted, sphere

slow = pytest.mark.slow
INSTANCE = jaxsl.random_instance(key(0), 200, 1.5)


def soft(beta):
    return jaxsl.Model(jaxsl.Spherical(), jaxsl.CrossEntropy(beta, 1.0))


def scaled(factor):
    return jaxsl.Instance(factor * INSTANCE.patterns, INSTANCE.labels)


def correlated():
    return jaxsl.random_instance(key(0), 200, 1.5, covariance=np.geomspace(0.2, 3, 200))


def entropy(model, instance=INSTANCE, **options):
    return jaxsl.amp(model, instance, **options).free_entropy


def overlap(model, instance=INSTANCE, **options):
    weights = jaxsl.localize(key(1), model, instance, 32, **options).weights
    return jnp.mean(weights[::2] * weights[1::2])


CASES = {
    "amp, kappa": (lambda x: entropy(sphere(-0.3 * x)), 0.01),
    "sl, kappa": (lambda x: overlap(sphere(-0.3 * x)), 0.1),
    "amp, potential": (lambda x: entropy(soft(x)), 0.01),
    "amp, patterns": (lambda x: entropy(sphere(-0.3), scaled(x)), 0.01),
    "amp, h": (lambda x: entropy(diluted(x)), 0.01),
    "amp, binary": (lambda x: entropy(binary(-0.9 * x)), 0.01),
    "amp, mean": (lambda x: jnp.mean(jaxsl.amp(sphere(-0.3 * x), INSTANCE).mean ** 2), 0.01),
    "vamp, kappa": (lambda x: entropy(sphere(-0.3 * x), method="vamp"), 0.01),
    "sl, potential": (lambda x: overlap(soft(x)), 0.1),
    "sl, patterns": (lambda x: overlap(sphere(-0.3), scaled(x)), 0.1),
    "sl, h": (lambda x: overlap(diluted(5 * x)), 0.1),
    "sl with vamp": (lambda x: overlap(sphere(-0.3 * x), method="vamp"), 0.1),
    "amp, site variances": (lambda x: entropy(sphere(-0.3 * x), variances="site"), 0.01),
    "sl, site variances": (lambda x: overlap(sphere(-0.3 * x), variances="site"), 0.1),
    "vamp, a covariance": (lambda x: entropy(sphere(-0.3 * x), correlated(), method="vamp"), 0.01),
    "sl, a covariance": (lambda x: overlap(sphere(-0.3 * x), correlated()), 0.1),
}


@pytest.mark.parametrize(
    "name", [name if k < 2 else pytest.param(name, marks=slow) for k, name in enumerate(CASES)]
)
def test_reverse_derivatives(name):
    value, tolerance = CASES[name]
    difference = float(value(1.05) - value(0.95)) / 0.1
    assert jax.grad(value)(1.0) == pytest.approx(difference, rel=tolerance)


@slow
@pytest.mark.parametrize("name", ["amp, kappa", "sl, patterns"])
def test_forward_derivatives_equal_them(name):
    value = CASES[name][0]
    assert jax.jacfwd(value)(1.0) == pytest.approx(float(jax.grad(value)(1.0)), rel=2e-3)


@slow
def test_two_parameters_alone_get_what_they_get_beside_the_patterns():
    alone = jax.jit(jax.grad(overlap))(soft(1.0))
    beside, _ = jax.grad(overlap, (0, 1))(soft(1.0), scaled(1.0))
    np.testing.assert_allclose(jax.tree.leaves(alone), jax.tree.leaves(beside), rtol=2e-3)


@slow
def test_every_field_has_a_finite_derivative():
    def fields(kappa):
        found = jaxsl.localize(key(1), sphere(kappa), INSTANCE, 32)
        return found.weights, found.stabilities, *found.trajectory[:3]

    assert all(np.isfinite(x).all() for x in jax.jacfwd(fields)(-0.3))


def test_a_free_entropy_that_was_not_reached_has_no_derivative_of_zero():
    value, slope = jax.value_and_grad(lambda x: entropy(sphere(-0.3 * x), max_iterations=2))(1.0)
    assert np.isnan(value)
    assert np.isnan(slope)


@slow
@pytest.mark.parametrize("method", ["amp", "vamp"])
def test_past_capacity_the_derivatives_are_nan(method):
    def values(kappa):
        found = jaxsl.amp(sphere(kappa), INSTANCE, method=method)
        return jnp.stack([found.free_entropy, found.mean[0], found.variance[0]])

    assert np.isnan(jax.jacrev(values)(2.0)).all()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda x: overlap(binary(-x)), "Binary weights jump"),
        (lambda x: jaxsl.anneal(key(0), binary(-x), INSTANCE).weights.sum(), "binary weights"),
        (lambda x: entropy(sphere(), scaled(x), method="vamp"), 'use method="amp"'),
    ],
)
def test_a_derivative_without_meaning_is_refused(value, message):
    with pytest.raises(TypeError, match=message):
        jax.grad(value)(1.0)


@slow
def test_the_three_methods_agree_on_random_patterns_and_amp_objects_to_real_ones():
    found = [jaxsl.amp(sphere(-0.3), INSTANCE, method=name) for name in ("amp", "vamp", "ep")]
    for other in found[1:]:
        assert other.free_entropy == pytest.approx(float(found[0].free_entropy), abs=0.003)
        np.testing.assert_allclose(other.mean, found[0].mean, atol=0.2)
    with pytest.warns(UserWarning, match="patterns are correlated"):
        outside = jaxsl.amp(soft(0.02), digits())
    inside = jax.jit(jaxsl.amp)(soft(0.02), digits())
    assert not outside.converged
    assert not inside.converged
    assert inside.reason == outside.reason


def test_a_derivative_that_did_not_converge_is_nan():
    def fixed_point(rate, x):
        return settled(lambda given, y: given[0] * y + given[1], (rate, x), x / (1 - rate))

    for differentiate in (jax.jacfwd, jax.grad):
        assert differentiate(fixed_point, 1)(0.9, 1.0) == pytest.approx(10, rel=1e-3)
        assert np.isnan(differentiate(fixed_point, 1)(0.9999, 1.0))
        assert np.isnan(differentiate(fixed_point, 1)(1.5, 1.0))
    assert jax.grad(lambda x: 1e-25 * fixed_point(0.9, x))(1.0) * 1e24 == pytest.approx(1, rel=1e-3)
    stopped = jax.grad(lambda x: jaxsl.amp(sphere(-0.3 * x), INSTANCE, max_iterations=2).mean[0])
    assert np.isnan(stopped(1.0))


@pytest.mark.parametrize("count", [0, 1, 7, 30, 200])
def test_every_iteration_of_a_long_loop_is_retraced(count):
    def step(rate, x):
        return x + rate * jnp.sin(x)

    def plain(rate):
        return jax.lax.fori_loop(0, count, lambda _, x: step(rate, x), jnp.float32(0.1))

    def retraced(rate):
        end = plain(jax.lax.stop_gradient(rate))
        return iterated(step, rate, jnp.float32(0.1), jnp.int32(count), end)

    for differentiate in (jax.jacfwd, jax.grad):
        assert differentiate(retraced)(0.02) == pytest.approx(
            float(jax.grad(plain)(0.02)), rel=1e-4
        )


@slow
def test_the_derivative_through_the_long_stages_of_a_channel():
    teacher = jaxsl.Teacher(channel=jaxsl.Linear(0.1))
    instance = jaxsl.random_instance(key(0), 200, 1.0, teacher=teacher)

    def spread(noise):
        model = jaxsl.Model(jaxsl.Gaussian(), jaxsl.StudentT(0.1 * noise, 4))
        return jnp.mean(jnp.var(jaxsl.localize(key(1), model, instance, 32).weights, axis=0))

    difference = float(spread(1.05) - spread(0.95)) / 0.1
    assert jax.grad(spread)(1.0) == pytest.approx(difference, rel=0.1)
