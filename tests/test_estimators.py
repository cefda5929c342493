import dataclasses

import numpy as np
import pytest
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
    kept = slice(len(x) // 3 * 3)  # folds of one size share their programs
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
    with pytest.warns(UserWarning, match="Contradictory"):
        BayesClassifier(chains=32).fit(x, y)
    with pytest.raises(ValueError, match="No chain is ok"):
        BayesClassifier(sphere(), chains=32).fit(x, y)


def test_the_predictive_probability():
    run, x = small_run(), np.random.default_rng(0).normal(size=(7, 60))
    vote = run.predict(x)
    np.testing.assert_allclose(vote.predictive, (16 * vote.probability + 0.5) / 17)
    soft = dataclasses.replace(run, model=jaxsl.Model(jaxsl.Spherical(), jaxsl.Logistic(2)))
    expected = special.expit(2 * x @ run.weights.T / 60**0.5).mean(axis=1)
    np.testing.assert_allclose(soft.predict(x).predictive, expected, rtol=1e-6)
