"""The test of SL's samples against the model's own log density, and the verdict that follows."""

import itertools

import jax
import numpy as np
import pytest
from jax.random import key

import jaxsl
from jaxsl import Gaussian, Linear, Logistic, Model, Spherical, Teacher
from jaxsl.devices import place
from jaxsl.inference.fixed_point import DRIFT_KINDS
from jaxsl.models.model import checked_problem
from jaxsl.sl.validity import Balance, imbalance
from jaxsl.stage import source_of
from tests import hard_problems, tables
from tests.cases import binary, warned
from tests.sl.test_accuracy import WithoutCorrector, WithoutOnsager

slow = pytest.mark.slow
SOFT = Model(Spherical(), Logistic(3.0))


def imbalance_of(model, instance, weights):
    model = checked_problem(model, instance)
    source, keys = (
        source_of(model, instance, place(instance, None, None)),
        jax.random.split(key(0), len(weights)),
    )
    return imbalance(Balance.of(model, source.rounded_model), source.patterns, keys, weights)


def is_unbalanced(model, instance, seed=0, chains=128, **options):
    result = jaxsl.sample(key(seed), model, instance, chains, refine=0, **options)
    return result._log.figures["unbalanced"] > 0


@pytest.mark.parametrize(
    ("chains", "variance", "fails"),
    [(1, 1, False), (1, 100, True), (128, 1, False), (128, 1.1, True), (128, 0.9, True)],
)
def test_exact_samples_pass_and_wider_or_narrower_ones_fail(chains, variance, fails):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(300, 200)), rng.normal(size=300)
    mean, root, _ = hard_problems._gaussian(x, y, 0.1, np.zeros(200), np.ones(200))
    weights = np.float32(mean + variance**0.5 * rng.normal(size=(chains, 200)) @ root.T)
    found = imbalance_of(Model(Gaussian(), Linear(0.1)), jaxsl.Instance(x, targets=y), weights)
    assert found.fails == fails


@pytest.mark.parametrize(
    "model", [SOFT, pytest.param(Model(Gaussian(), Logistic(3.0)), marks=slow)]
)
def test_it_fires_without_the_onsager_term_or_the_corrector(monkeypatch, model):
    instance = jaxsl.random_instance(key(0), 400, 1.0)
    assert not is_unbalanced(model, instance, chains=256)
    assert is_unbalanced(model, instance, chains=256, schedule=WithoutCorrector())
    monkeypatch.setitem(DRIFT_KINDS, ("amp", "scalar", "float32"), WithoutOnsager)
    assert is_unbalanced(model, instance, chains=256, precision="float32")


WITHIN_SLS_REGIME = [
    (SOFT, 1.0),
    (Model(Spherical(), jaxsl.ErrorCount(1.0)), 1.0),
    (Model(Spherical(), jaxsl.LogBarrier(1.0, -1.0)), 2.0),
    (Model(jaxsl.NonNegative(), Logistic()), 1.0),
    (Model(Gaussian(2.0), jaxsl.Probit(0.5)), 2.0),
    (Model(Gaussian(), Linear(0.05)), 0.5),
    (Model(Gaussian(), jaxsl.StudentT(0.3, 4)), 2.0),
    (Model(Gaussian(), jaxsl.Poisson()), 1.0),
    (Model(jaxsl.Sparse(0.8), Linear(0.3)), 1.0),
    (Model(jaxsl.Binary(), jaxsl.LogBarrier(2.0)), 0.3),
]


@slow
@pytest.mark.parametrize(("model", "alpha"), WITHIN_SLS_REGIME, ids=repr)
def test_twenty_runs_of_each_valid_model_raise_no_alarm(model, alpha):
    teacher = None if model.channel is None else Teacher(channel=model.channel)
    for (n, chains), seed in itertools.product([(200, 1024), (600, 128)], range(10)):
        instance = jaxsl.random_instance(key(seed), n, alpha, teacher=teacher)
        assert not is_unbalanced(model, instance, seed, chains), (n, seed)


@slow
def test_the_recipe_keeps_no_sample_that_the_summary_calls_biased(tmp_path):
    flat = jaxsl.sample(key(0), binary(), jaxsl.random_instance(key(0), 60, 0.2), 16, refine=0)
    correlated = jaxsl.sample(key(0), SOFT, tables.noisy(), 16, method="amp")
    for result, words in (flat, "SL fails on it at every α"), (correlated, "are biased"):
        assert result.ok.any()
        assert warned(result, words)
        assert not (result.ok & result.converged).any()
        assert not result.summary(theory=False).converged
        result.save(tmp_path / "run.npz")
        loaded = jaxsl.load_result(tmp_path / "run.npz")
        assert not loaded.converged.any()
        assert loaded.summary(False).warnings == result.summary(False).warnings


@slow
def test_past_the_sl_threshold_no_sample_is_converged_and_the_command_succeeds():
    from typer.testing import CliRunner

    from jaxsl.cli.app import app

    model = Model(jaxsl.Binary(), jaxsl.LogBarrier(2))
    result = jaxsl.sample(key(0), model, jaxsl.random_instance(key(0), 501, 0.67), 32)
    assert result.solved.any()
    assert not result.converged.any()
    line = "sample --prior binary --factor log-barrier --beta 2 --n 501 --alpha 0.66 --chains 32"
    done = CliRunner().invoke(app, line.split())
    assert done.exit_code == 0
    assert "converged  no" in done.output
    assert "converged  yes" not in done.output
