"""SL against an exact sampler on the same instance."""

from functools import cache
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from jax.random import key
from scipy import stats

import jaxsl
from jaxsl.inference import amp as amp_bfloat16
from jaxsl.inference.amp import Amp, Bfloat16Amp
from jaxsl.inference.fixed_point import DRIFT_KINDS
from jaxsl.sl import algorithm as loop
from tests.cases import digits, sphere
from tests.oracles.exact import chain_overlap, distances, exact_samples, overlap, signed

slow = pytest.mark.slow
CLAIM = 0.002  # the README's bound on the error of the overlap, on random patterns


@cache
def case(kappa, alpha, seed=0):
    instance = jaxsl.random_instance(key(seed), 400, alpha)
    result = jaxsl.sample(key(1), sphere(kappa), instance, 256, refine=0, precision="float32")
    return instance, result, exact_samples(instance, kappa, result.weights[0], 1000)


def accurate(instance, weights, draws, claim=CLAIM):
    """For tests with few chains: within the claim, give or take three standard errors."""
    bias, ks = distances(instance, weights, draws)
    error = np.hypot(*(2 * np.std(x @ draws.mean(0)) / len(x) ** 0.5 for x in (weights, draws)))
    return abs(bias) < claim + 3 * error / instance.n and ks < 0.01


@cache
def full_size(kappa, alpha):
    """An instance at N = 1001, and its overlap to a standard error of about 0.0005."""
    instance = jaxsl.random_instance(key(0), 1001, alpha)
    start = jaxsl.sample(key(0), sphere(kappa), instance, 256, method="amp").weights[0]
    return instance, chain_overlap(exact_samples(instance, kappa, start, 2000))


def error_at_full_size(kappa, alpha, chains=2048, **options):
    instance, exact = full_size(kappa, alpha)
    result = jaxsl.sample(key(1), sphere(kappa), instance, chains, method="amp", **options)
    assert result.ok.all()
    return overlap(result.weights) - exact


@pytest.mark.parametrize(
    ("kappa", "alpha"),
    [(0.5, 0.5), *(pytest.param(*x, marks=slow) for x in [(0.0, 1.0), (-0.5, 2.0), (-2.1, 5.0)])],
)
def test_the_overlap_is_as_close_as_the_readme_claims(kappa, alpha):
    assert f"The overlap is within {CLAIM} " in (Path(__file__).parents[2] / "README.md").read_text(
        "utf-8"
    )
    assert abs(error_at_full_size(kappa, alpha)) < CLAIM


class WithoutLagCredit(jaxsl.TunedSchedule):
    def correction(self, dt, variance, lag, means):
        return super().correction(dt, variance, 0 * lag, means)


@slow
def test_dropping_the_lag_credit_fails():
    assert error_at_full_size(0.0, 1.0, 512, schedule=WithoutLagCredit()) > 3 * CLAIM


def test_the_exact_sampler_matches_rejection():
    instance, rng = jaxsl.random_instance(key(0), 5, 1.2), np.random.default_rng(0)
    w = rng.normal(size=(400_000, 5))
    w *= 5**0.5 / np.linalg.norm(w, axis=1, keepdims=True)
    w = w[(w @ signed(instance).T >= -0.5).all(1)]
    draws = exact_samples(instance, -0.5, w[0], 20_000)[::4]
    for axis in range(5):
        assert stats.ks_2samp(w[:, axis], draws[:, axis]).pvalue > 1e-3


@pytest.mark.parametrize(
    ("kappa", "alpha"),
    [
        (0.0, 1.0),
        (-0.5, 2.0),
        (0.5, 0.5),
        *(pytest.param(-2.1, x, marks=slow) for x in (5.0, 20.0)),
    ],
)
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=slow), pytest.param(2, marks=slow)])
def test_defaults_match_exact_samples(kappa, alpha, seed):
    instance, result, draws = case(kappa, alpha, seed) if seed else case(kappa, alpha)
    assert result.ok.all()
    assert result.summary(theory=False).warnings == ()
    assert accurate(instance, result.weights, draws)


@slow
@pytest.mark.parametrize("options", [{"method": "vamp"}, {"variances": "site"}])
def test_the_other_drifts_match_exact_samples(options):
    instance, _, draws = case(0.5, 0.5)
    result = jaxsl.sample(key(2), sphere(0.5), instance, 256, refine=0, **options)
    assert result.ok.all()
    assert accurate(instance, result.weights, draws)


@pytest.mark.parametrize(
    ("kappa", "alpha"),
    [(-0.5, 2.0), pytest.param(-0.5, 3.0, marks=slow), pytest.param(-1.0, 5.0, marks=slow)],
)
def test_vamp_at_a_negative_margin(kappa, alpha):
    """The sphere's multiplier is negative here, which a plain update of it cannot follow."""
    instance, _, draws = case(kappa, alpha)
    result = jaxsl.sample(key(2), sphere(kappa), instance, 256, method="vamp")
    assert result.ok.all()
    assert result.converged.all()
    assert result.trajectory.iterations[0] < 50
    assert accurate(instance, result.weights, draws)


@pytest.mark.slow
def test_the_uniform_schedule_is_fair_but_stops_short():
    instance, _, draws = case(0.0, 1.0)
    schedule = jaxsl.UniformSchedule(step=0.1, final_time=20.0, tolerance=1e-3)
    result = jaxsl.sample(key(2), sphere(), instance, 64, schedule=schedule)
    np.testing.assert_allclose(np.diff(result.trajectory.times[:-1]), 0.1, atol=1e-5)
    resolved = result.trajectory.overlap[-1]
    assert 0.95 < resolved < 0.99
    assert overlap(result.weights) * resolved == pytest.approx(chain_overlap(draws), abs=0.02)


@slow
def test_effort_trades_time_for_accuracy():
    instance, default, draws = case(-0.5, 2.0)
    rough = jaxsl.sample(key(1), sphere(-0.5), instance, 256, effort=0.25, refine=0)
    assert rough.summary().iterations < default.summary().iterations / 1.5
    biases = [distances(instance, run.weights, draws)[0] for run in (default, rough)]
    assert abs(biases[1]) > 2 * abs(biases[0])


class WithoutOnsager(Amp):
    def cavity_mean(self, belief, variance):
        return self.patterns.forward(belief.mean)


def test_dropping_the_onsager_term_fails(monkeypatch):
    instance, _, draws = case(0.0, 1.0)
    monkeypatch.setitem(DRIFT_KINDS, ("amp", "scalar", "float32"), WithoutOnsager)
    wrong = jaxsl.sample(key(1), sphere(), instance, 256, refine=0)
    assert not accurate(instance, wrong.weights, draws)


class WithoutCorrector(jaxsl.TunedSchedule):
    """The steps have the Brownian noise dt, but not the dt²·C that long steps need."""

    def correction(self, *_):
        return None


def test_dropping_the_corrector_fails():
    instance, _, draws = case(-0.5, 2.0)
    wrong = jaxsl.sample(key(1), sphere(-0.5), instance, 256, schedule=WithoutCorrector(), refine=0)
    assert not accurate(instance, wrong.weights, draws)


def test_dropping_the_noise_fails(monkeypatch):
    instance, _, draws = case(0.0, 1.0)
    monkeypatch.setattr(loop, "step_noise", lambda keys, _, n: jnp.zeros((len(keys), n)))
    wrong = jaxsl.sample(
        key(1), sphere(), instance, 63, refine=0
    )  # a new shape, so that it is traced anew
    assert not accurate(instance, wrong.weights, draws)


@pytest.mark.parametrize(("centred", "published"), [(False, 0.343), (True, 0.347)])
@slow
def test_digits_match_exact_samples(centred, published):
    instance = digits(centred=centred)
    result = jaxsl.sample(key(0), sphere(), instance, 1024, refine=0)
    assert result.method == "vamp"
    assert result.solved.all()
    draws = exact_samples(instance, 0.0, result.weights[0], 8000)
    assert chain_overlap(draws) == pytest.approx(published, abs=0.006)
    assert accurate(instance, result.weights, draws, claim=0.005)


@slow
def test_vamp_with_fewer_patterns_than_weights_and_unequal_rows():
    rng = np.random.default_rng(0)
    patterns = (rng.normal(size=(60, 150)) + 0.5) * rng.uniform(0.5, 3, size=(60, 1))
    instance = jaxsl.Instance(patterns, rng.choice([-1, 1], 60))
    result = jaxsl.sample(key(0), sphere(0.3), instance, 1024, refine=0)
    assert result.method == "vamp"
    assert result.solved.all()
    assert accurate(instance, result.weights, exact_samples(instance, 0.3, result.weights[0], 4000))


@slow
@pytest.mark.parametrize("entries", ["gaussian", "binary"])
@pytest.mark.parametrize(("kappa", "alpha"), [(-2.1, 5), (-2.1, 20), (0, 1), (-0.5, 2), (0.5, 0.5)])
def test_every_chain_is_ok_at_full_size(kappa, alpha, entries):
    instance = jaxsl.random_instance(key(7), 1001, alpha, entries=entries)
    result = jaxsl.sample(key(8), sphere(kappa), instance, refine=0)
    weights = result.weights.astype(np.float64)
    assert result.method == "amp"
    assert result.ok.all()
    assert (weights @ signed(instance).T >= kappa).all()
    np.testing.assert_allclose(np.mean(weights**2, axis=1), 1, atol=1e-5)


@pytest.mark.parametrize("features", [{"avx512_bf16"}, {"amx_bf16"}], ids=["AVX", "AMX"])
def test_bfloat16_products_give_the_same_samples(monkeypatch, features):
    monkeypatch.setattr(amp_bfloat16, "cpu_features", lambda: features)
    instance, exact, draws = case(-0.5, 2.0)
    result = jaxsl.sample(key(1), sphere(-0.5), instance, 256, precision="bfloat16", refine=0)
    assert result.ok.all()
    assert result.converged.all()
    assert accurate(instance, result.weights, draws)
    assert 0 < np.sqrt(np.mean((result.weights - exact.weights) ** 2)) < 0.02
    assert result.trajectory.iterations.sum() <= exact.trajectory.iterations.sum() + 2


class WithoutAnchors(Bfloat16Amp):
    def refresh(self, beliefs, due):
        return beliefs


@slow
def test_bfloat16_without_anchors_fails(monkeypatch):
    monkeypatch.setitem(DRIFT_KINDS, ("amp", "scalar", "bfloat16"), WithoutAnchors)
    result = jaxsl.sample(
        key(1), sphere(-0.5), case(-0.5, 2.0)[0], 256, precision="bfloat16", refine=0
    )
    assert not result.ok.all()
