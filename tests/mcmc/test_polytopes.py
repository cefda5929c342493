"""Bounded and Gaussian weights, and offsets, against independent exact draws."""

import numpy as np
import pytest
from jax.random import key
from scipy import special, stats

import jaxsl
from tests import own_priors, tables
from tests.cases import sphere, warned
from tests.mcmc.test_whitened import check_fair, trusted
from tests.oracles.exact import signed
from tests.oracles.fairness import LIMIT, Measure, reference, unfairness

slow = pytest.mark.slow
GAUSSIAN = jaxsl.Model(jaxsl.Gaussian(), jaxsl.Margin(0))
rng = np.random.default_rng


def polytope(rows, bounds):
    return jaxsl.Instance(np.sqrt(rows.shape[1]) * rows, offsets=bounds)


def box(lower, upper):
    return polytope(np.vstack([np.eye(len(lower)), -np.eye(len(lower))]), np.append(lower, -upper))


def in_chains(draws):
    return draws[: len(draws) // 100 * 100].reshape(100, -1, draws.shape[1])


@pytest.mark.parametrize("distance", [6, 40])
def test_a_box_far_in_the_tail(distance):
    lower = distance + np.linspace(0, 1, 10)
    result = trusted(GAUSSIAN, box(lower, lower + 0.5))
    check_fair(result, stats.truncnorm(lower, lower + 0.5).rvs((100, 50, 10), random_state=0))
    flat = lower + 0.5 * rng(0).random((100, 50, 10))
    assert unfairness(result.instance, result.weights, flat) > LIMIT


def test_ordered_weights():
    result = trusted(GAUSSIAN, polytope(np.diff(np.eye(30), axis=0), np.zeros(29)))
    check_fair(result, np.sort(rng(0).normal(size=(100, 50, 30))))


def test_an_empty_polytope_is_reported():
    lower = np.linspace(0, 1, 10)
    result = jaxsl.sample(key(0), GAUSSIAN, box(lower, lower + np.arange(10) - 0.1), 512)
    assert not result.ok.any()
    assert warned(result, "polytope of the constraints is empty")


@pytest.mark.parametrize("kappa", [0.0, pytest.param(0.1, marks=slow)])
def test_non_negative_weights(kappa):
    x = rng(1).normal(size=(30, 12))
    instance = jaxsl.Instance(x, np.sign(x @ rng(2).random(12)))
    instance = jaxsl.Instance(
        (y := signed(instance) * 12**0.5) + 0.2 * np.sign(y.sum(1))[:, None] ** 2
    )
    result = trusted(jaxsl.Model(jaxsl.NonNegative(), jaxsl.Margin(kappa)), instance)
    walled = jaxsl.Instance(np.vstack([instance.patterns, 1e7 * np.eye(12)]))
    check_fair(result, reference(walled, result.weights, Measure(kappa)))


def on_the_sphere(draws):
    return draws / np.sqrt(np.mean(draws**2, axis=1, keepdims=True))


BY_REJECTION = {
    "offsets on the sphere": (sphere(), lambda z: on_the_sphere(z), lambda s: s >= 0),
    "window": (
        jaxsl.Model(jaxsl.Gaussian(2), jaxsl.Window(1.5)),
        lambda z: 2 * z,
        lambda s: abs(s) <= 1.5,
    ),
    "probit": (jaxsl.Model(jaxsl.Gaussian(2), jaxsl.Probit()), lambda z: 2 * z, special.ndtr),
    "errors": (
        jaxsl.Model(jaxsl.NonNegative(), jaxsl.ErrorCount(1)),
        lambda z: abs(on_the_sphere(z)),
        lambda s: np.exp(-1.0 * (s < 0)),
    ),
    "interval": (
        jaxsl.Model(own_priors.Interval(np.array([-1.0, 2.0])), jaxsl.Logistic()),
        lambda z: 3 * special.ndtr(z) - 1,
        special.expit,
    ),
    "mixture": (
        jaxsl.Model(own_priors.Mixture(np.array([-1.0, 1]), np.array([0.6, 0.6])), jaxsl.Margin(0)),
        lambda z: 0.6 * z + rng(5).choice([-1, 1], z.shape),
        lambda s: s >= 0,
    ),
}


@slow
@pytest.mark.parametrize("name", BY_REJECTION)
def test_offsets_against_rejection(name):
    model, prior, psi = BY_REJECTION[name]
    instance = jaxsl.Instance(rng(0).normal(size=(5, 6)), offsets=np.linspace(-0.8, 0.3, 5))
    draws = prior(rng(1).normal(size=(500_000, 6)))
    chances = np.prod(psi(draws @ signed(instance).T - instance.offsets), axis=1)
    check_fair(trusted(model, instance), in_chains(draws[rng(2).random(len(draws)) < chances]))


@slow
def test_gaussian_weights_on_a_raw_table_point_like_the_sphere():
    result = trusted(GAUSSIAN, tables.cancer())
    directions = on_the_sphere(result.weights)
    assert unfairness(result.instance, directions, reference(result.instance, directions)) < LIMIT
    assert stats.kstest(np.sum(result.weights**2, axis=1), stats.chi2(30).cdf).pvalue > 1e-3


def test_offsets_are_a_margin_for_each_pattern():
    plain = jaxsl.random_instance(key(0), 60, 1.0)
    moved = jaxsl.Instance(plain.patterns, plain.labels, offsets=np.full(60, -0.5))
    ours, known = jaxsl.amp(sphere(), moved), jaxsl.amp(sphere(-0.5), plain)
    np.testing.assert_allclose(ours.mean, known.mean, atol=1e-4)
    assert float(ours.free_entropy) == pytest.approx(float(known.free_entropy), abs=1e-5)


@slow
@pytest.mark.parametrize("method", ["amp", "vamp", "anneal"])
def test_every_sampler_heeds_offsets(method):
    plain = jaxsl.random_instance(key(0), 60, 0.3)
    moved = jaxsl.Instance(plain.patterns, plain.labels, offsets=np.full(18, 0.25))
    prior = jaxsl.Binary() if method == "anneal" else jaxsl.Spherical()
    ours, known = (
        jaxsl.sample(key(0), jaxsl.Model(prior, jaxsl.Margin(kappa)), instance, 16, method=method)
        for kappa, instance in ((0, moved), (0.25, plain))
    )
    np.testing.assert_allclose(ours.stabilities + 0.25, known.stabilities, atol=0.05)


def test_offsets_are_checked_and_saved(tmp_path):
    for offsets, words in ((np.zeros(3), r"shape \(2,\)"), ([0, np.nan], r"offsets\[1\] is nan")):
        with pytest.raises(ValueError, match=words):
            jaxsl.Instance(np.eye(2), offsets=offsets)
    result = trusted(GAUSSIAN, box(np.zeros(10), np.ones(10)))
    result.save(tmp_path / "run.npz")
    np.testing.assert_array_equal(
        jaxsl.load_result(tmp_path / "run.npz").stabilities, result.stabilities
    )
    with pytest.raises(ValueError, match="with offsets"):
        jaxsl.sample(key(0), sphere(), result.instance, method="hmc", geometry="sphere")
