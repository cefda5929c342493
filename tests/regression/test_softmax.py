"""Several classes: samples and log Z against importance sampling, and fits against statsmodels."""

import functools
import json

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import log_softmax, logsumexp, softmax
from sklearn.datasets import load_digits, load_iris
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from typer.testing import CliRunner

import jaxsl
from jaxsl import Gaussian, Instance, Logistic, Model, Softmax
from jaxsl.cli.app import app
from jaxsl.estimators import BayesClassifier
from jaxsl.mcmc.multinomial import multinomial_posterior, multinomial_target
from jaxsl.run.prediction import class_forecast, with_class_names

KEY, slow = jax.random.key(0), pytest.mark.slow
NAMES = np.array(["bus", "car", "foot", "train"])


@functools.cache
def small(m=6, n=2, classes=3, scale=2.0):
    """Return a model, an instance, and a million draws from the prior with their log weights."""
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((m, n)) + 0.5, np.arange(m) % classes
    x[:, 0] += y
    points = scale * rng.standard_normal((1_000_000, classes, n))
    logs = log_softmax(points @ x.T / n**0.5, axis=1)[:, y, np.arange(m)].sum(axis=1)
    return Model(Gaussian(scale), Softmax(classes)), Instance(x, targets=y), points, logs


def misfit(weights, points, logs):
    """Return the worst miss of a first or second moment of the weights, in standard errors."""
    chances, points = softmax(logs), points.reshape(len(points), -1)
    mean = chances @ points
    covariance = (points - mean).T * chances @ (points - mean)
    misses = weights - mean
    pairs = (misses[:, :, None] * misses[:, None] - covariance).reshape(len(misses), -1)
    terms = np.c_[misses, pairs]
    return np.max(abs(terms.mean(axis=0)) / terms.std(axis=0)) * len(terms) ** 0.5


@pytest.mark.parametrize(
    "shape", [(6, 2, 3), pytest.param((3, 4, 3), marks=slow), pytest.param((5, 2, 2), marks=slow)]
)
def test_samples_and_log_z_agree_with_importance_sampling(shape):
    model, instance, points, logs = small(*shape)
    result = jaxsl.sample(KEY, model, instance, 8192)
    assert result.summary().converged
    assert misfit(result.weights, points, logs) < 4
    assert misfit(result.weights, points, 1.5 * logs) > 6
    found, exact = jaxsl.evidence(KEY, model, instance), logsumexp(logs) - np.log(len(logs))
    assert found.converged
    assert abs(found.log_evidence - exact) < 4 * found.error + 0.01
    assert exact - 0.5 < found.estimate < exact + 0.02


@pytest.mark.slow
def test_rows_with_a_rare_feature_take_short_steps_and_stay_exact():
    x, y = np.array([[1, 0], [-1, 0], [2, 0], [50, 3e3], [-99, 2e3]]) / 99, [0, 1, 2, 0, 0]
    copies, model = [100, 100, 100, 1, 1], Model(Gaussian(), Softmax(3))
    instance = Instance(np.repeat(x, copies, axis=0), targets=np.repeat(y, copies))
    target = multinomial_target(model, multinomial_posterior(model, instance).peak)
    assert sorted(target.stiff[:2].tolist()) == [300, 301]
    points = np.random.default_rng(0).standard_normal((1_000_000, 3, 2))
    logs = log_softmax(points @ x.T / 2**0.5, axis=1)[:, y, np.arange(5)] * copies
    assert np.sum(softmax(logs.sum(axis=1)) ** 2) < 0.2 / 4096  # The reference is the more precise.
    result = jaxsl.sample(KEY, model, instance, 4096)
    assert result.summary().converged
    assert misfit(result.weights, points, logs.sum(axis=1)) < 4
    assert misfit(result.weights, points, logs[:, :3].sum(axis=1)) > 6


def test_predictions_average_the_softmax_and_survive_a_file(tmp_path):
    model, instance, points, logs = small()
    result, new = (
        jaxsl.sample(KEY, model, instance, 2048, checkpoint=tmp_path / "c.npz"),
        np.array([[3.0, 0], [-1, 2], [0, 0]]),
    )
    exact = np.einsum("s,skm->mk", softmax(logs), softmax(points @ new.T / 2**0.5, axis=1))
    result.save(tmp_path / "run.npz")
    found = jaxsl.load_result(tmp_path / "run.npz").predict(new)
    np.testing.assert_allclose(found.probabilities, exact, atol=0.025)
    assert found.likeliest[:2].tolist() == exact.argmax(axis=1)[:2].tolist()
    assert np.isnan(found.mean).all()
    fields = np.einsum("ckn,mn->cmk", result.weights.reshape(-1, 3, 2), instance.patterns) / 2**0.5
    np.testing.assert_allclose(result.stabilities, fields, atol=1e-6)


def travel(m=1500, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"age": rng.integers(18, 80, m), "income": rng.lognormal(10, 0.5, m)})
    table["town"] = rng.choice(["large", "small"], m)
    x = np.c_[(table.age - 50) / 20, table.income / 2e4 - 1, table.town == "small"]
    chances = x @ rng.standard_normal((3, 4)) * 0.7 + rng.gumbel(size=(m, 4))
    return table.assign(way=NAMES[chances.argmax(axis=1)])


def compare_with_statsmodels(found, x, y):
    classical = sm.MNLogit(y, x.astype(float).assign(intercept=1.0)).fit(disp=0)
    ours, classes = found.coefficients(), sorted(set(y))[1:]
    assert [*ours.index] == [f"{k}:{name}" for k in classes for name in (*x, "intercept")]
    centre, error = (np.ravel(np.asarray(v).T) for v in (classical.params, classical.bse))
    assert found.summary().converged
    assert np.max(abs(ours["mean"] - centre) / error) < 0.3
    np.testing.assert_allclose(ours.high - ours.low, 2 * 1.96 * error, rtol=0.15)


def test_an_outcome_of_several_words_gives_the_multinomial_logit():
    table = travel()
    found = jaxsl.fit(KEY, table, label_column="way")
    x = table[["age", "income"]].assign(**{"town=small": table.town == "small"})
    compare_with_statsmodels(found, x, table.way)
    assert "car, foot, train against bus" in str(found)
    predicted = found.predict(table)
    assert predicted.classes.tolist() == NAMES.tolist()
    assert predicted.accuracy == np.mean(predicted.likeliest == table.way) > 0.35


@pytest.mark.parametrize(
    ("order", "names"), [(("-1", "0", "7"), [-1, 0, 7]), (("007", "07", "7"), ["007", "07", "7"])]
)
def test_classes_become_numbers_only_if_that_keeps_their_names(order, names):
    found = with_class_names(class_forecast(np.eye(3).reshape(1, 9), np.eye(3), None), order)
    assert found.classes.tolist() == found.likeliest.tolist() == names


@slow
def test_the_election_study_agrees_with_statsmodels():
    data = sm.datasets.anes96.load_pandas()
    x, y = data.exog, data.endog.astype(int)
    compare_with_statsmodels(jaxsl.fit(KEY, x, Softmax(7), labels=y), x, y)


@slow
def test_weights_count_as_copies_of_their_rows():
    table = travel(400)
    counts = np.random.default_rng(1).integers(1, 5, 400)
    weighted = jaxsl.fit(KEY, table, label_column="way", weights=counts)
    copied = jaxsl.fit(KEY, table.loc[table.index.repeat(counts)], label_column="way")
    assert weighted.log_evidence == pytest.approx(copied.log_evidence, abs=0.1)
    counted = jaxsl.evidence(KEY, copied.model, copied.instance)
    assert abs(copied.log_evidence - counted.log_evidence) < 4 * counted.error + 0.05
    np.testing.assert_allclose(weighted.coefficients().sd, copied.coefficients().sd, rtol=0.1)


@slow
def test_separable_classes_get_no_log_evidence_and_the_score_of_refitting():
    x, y = (part[::5] for part in load_iris(return_X_y=True))
    found = jaxsl.fit(KEY, x, Softmax(3), labels=y)
    assert found.chosen == ("scale",)
    assert found.summary().converged
    assert np.isnan(found.log_evidence)
    rows, losses = found.instance.patterns, []
    for k in range(len(y)):
        rest = Instance(np.delete(rows, k, 0), targets=np.delete(y, k))
        predicted = jaxsl.sample(KEY, found.model, rest, 1024).predict(rows[k : k + 1])
        losses.append(-np.log(predicted.probabilities[0, y[k]]))
    assert found.leave_one_out == pytest.approx(np.mean(losses), rel=0.1)


@slow
def test_on_the_digits_it_predicts_no_worse_than_one_against_the_rest():
    x, new, y, truth = train_test_split(
        *load_digits(return_X_y=True), test_size=0.3, random_state=0
    )
    ours, against = (
        log_loss(truth, BayesClassifier(model, random_state=0).fit(x, y).predict_proba(new))
        for model in (None, Model(Gaussian(), Logistic()))
    )
    assert ours <= against


def test_the_commands_fit_and_predict_classes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = travel()
    table.assign(way=table.way.replace("foot", "=foot")).to_csv("ways.csv", index=False)
    fitted = CliRunner().invoke(app, "fit ways.csv --label-column way --out fit.npz --json")
    assert json.loads(fitted.stdout)["kind"] == "multinomial logistic regression"
    lines = CliRunner().invoke(app, "predict fit.npz ways.csv").stdout.splitlines()
    assert lines[0] == "class,probability_=foot,probability_bus,probability_car,probability_train"
    assert {line.split(",")[0] for line in lines[1:]} <= {"'=foot", *NAMES}


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model, data: Softmax(1), "at least 2"),
        (lambda model, data: jaxsl.sample(KEY, Model(Gaussian(), Softmax(2)), data), "0 to 1"),
        (
            lambda model, data: jaxsl.sample(KEY, Model(jaxsl.Binary(), Softmax(3)), data),
            "Gaussian",
        ),
        (lambda model, data: jaxsl.sample(KEY, model, data, method="amp"), "only by HMC"),
        (lambda model, data: jaxsl.sample(KEY, model, data, geometry="slab"), "only by HMC"),
        (lambda model, data: jaxsl.evidence(KEY, model, data, geometry="slab"), "only by HMC"),
        (lambda model, data: jaxsl.sample(KEY, model, data, tilt=(np.ones(2), 0)), "no tilt"),
        (lambda model, data: jaxsl.amp(model, data), "sample, evidence"),
        (lambda model, data: jaxsl.localize(KEY, model, data), "sample, evidence"),
        (lambda model, data: jaxsl.hmc(KEY, model, data), "sample, evidence"),
        (lambda model, data: jaxsl.mode(model, data), "sample, evidence"),
        (lambda model, data: jaxsl.theory.solve(model, 1.0), "sample, evidence"),
        (
            lambda model, data: jaxsl.fit(KEY, travel(), Softmax(3), label_column="way"),
            r"Softmax\(4\)",
        ),
        (
            lambda model, data: jaxsl.fit(KEY, travel(), label_column="way", offset="age"),
            "no offset",
        ),
    ],
)
def test_what_cannot_work_is_refused(call, words):
    with pytest.raises(ValueError, match=words):
        call(*small()[:2])
