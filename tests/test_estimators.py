import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxsl
from jaxsl.estimators import BayesClassifier
from tests.cases import small_run, sphere


def threes_and_eights():
    x, y = load_digits(return_X_y=True)
    return x[np.isin(y, (3, 8))], y[np.isin(y, (3, 8))]


def cancer():
    return load_breast_cancer(return_X_y=True)


@pytest.mark.parametrize(
    ("data", "shuffled", "most"),
    [
        (cancer, False, 1.05),
        pytest.param(cancer, True, 1.05, marks=pytest.mark.slow),
        pytest.param(threes_and_eights, False, 1.25, marks=pytest.mark.slow),
        pytest.param(threes_and_eights, True, 1.65, marks=pytest.mark.slow),
    ],
)
def test_the_log_loss_beside_that_of_logistic_regression(data, shuffled, most):
    x, y = data()
    kept = slice(len(x) // 3 * 3)
    folds = StratifiedKFold(3, shuffle=shuffled, random_state=0 if shuffled else None)
    options = {"X": x[kept], "y": y[kept], "cv": folds, "scoring": "neg_log_loss"}
    ours, theirs = (
        -cross_val_score(make_pipeline(StandardScaler(), last), **options).mean()
        for last in (BayesClassifier(random_state=0), LogisticRegression())
    )
    print(ours, theirs)
    assert ours < most * theirs


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_checks():
    check_estimator(BayesClassifier(chains=32))


@pytest.mark.slow
def test_a_runs_warnings_are_pythons():
    x, y = np.random.default_rng(0).normal(size=(3, 3))[[0, 1, 2, 0]], [0, 1, 1, 1]
    with pytest.raises(ValueError, match=r"Contradictory.*No chain is ok"):
        BayesClassifier(sphere(), chains=32).fit(x, y)
    with pytest.warns(UserWarning, match="All-zero"):
        BayesClassifier(sphere(), 32, fit_intercept=False).fit(np.r_[x[:3], [[0] * 3]], y)


def test_a_column_far_from_zero_keeps_its_slope():
    rng = np.random.default_rng(0)
    x = rng.uniform(2000, 2020, (1000, 1))
    y = 0.3 * (x[:, 0] - 2010) + rng.logistic(size=1000) > 0
    ours, theirs = BayesClassifier(chains=128, random_state=0), LogisticRegression()
    ours.fit(x, y), theirs.fit(x - 2010, y)
    assert ours.coef_ == pytest.approx(theirs.coef_, abs=0.006)
    assert ours.intercept_ + 2010 * ours.coef_[0] == pytest.approx(theirs.intercept_, abs=0.03)
    np.testing.assert_allclose(ours.predict_proba(x), theirs.predict_proba(x - 2010), atol=0.01)


@settings(max_examples=4)
@given(st.floats(-1e4, 1e4), st.booleans())
def test_shifting_a_column_changes_nothing_and_overlap_is_no_warning(shift, intercept):
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 2, (60, 1)), rng.integers(0, 2, 60)
    plain, shifted = (
        BayesClassifier(chains=128, random_state=0, fit_intercept=intercept).fit(x + k, y)
        for k in (0, shift * intercept)
    )
    expected = plain.predict_proba(x)
    np.testing.assert_allclose(shifted.predict_proba(x + shift * intercept), expected, atol=1e-3)


def test_predictions_take_the_offsets_that_the_run_had():
    run, x = small_run(), np.random.default_rng(0).normal(size=(60, 60))
    y = np.where(x[:, 0] > 0, 1, -1)
    instance = jaxsl.Instance(x, y, offsets=-1.5 * y)
    model = jaxsl.Model(jaxsl.Spherical(), jaxsl.Logistic())
    run = dataclasses.replace(run, model=model, instance=instance)
    expected = special.expit(x @ run.weights.T / 60**0.5 + 1.5).mean(axis=1)
    for vote in (run.predict(instance), run.predict(x, offsets=-1.5)):
        np.testing.assert_allclose(vote.predictive, expected, rtol=1e-6)
    with pytest.raises(ValueError, match="give offsets"):
        run.predict(x)
    with pytest.raises(ValueError, match=r"shape \(60,\)"):
        run.predict(x, offsets=np.zeros(3))


def test_the_predictive_probability():
    run, x = small_run(), np.random.default_rng(0).normal(size=(7, 60))
    vote = run.predict(x)
    np.testing.assert_allclose(vote.predictive, (16 * vote.probability + 0.5) / 17)
    soft = dataclasses.replace(run, model=jaxsl.Model(jaxsl.Spherical(), jaxsl.Logistic(2)))
    expected = special.expit(2 * x @ run.weights.T / 60**0.5).mean(axis=1)
    np.testing.assert_allclose(soft.predict(x).predictive, expected, rtol=1e-6)
