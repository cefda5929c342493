"""The mode of one instance, against scikit-learn, closed forms and the theory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import datasets, linear_model, svm

import jaxsl
from jaxsl import Gaussian, Hinge, Instance, Laplace, Linear, Logistic, Margin, Model, Teacher
from tests.theory.test_mode import Flat, UnlistedHinge

CANCER, SICK = datasets.load_breast_cancer(return_X_y=True)
DIABETES, PROGRESS = datasets.load_diabetes(return_X_y=True, scaled=False)
LABELS = 2.0 * SICK - 1


def raw(table, **outcome):
    """The instance whose fields are table @ w, so that its weights are scikit-learn's."""
    return Instance(table * np.sqrt(table.shape[1]), **outcome)


def assert_close(found, exact, rtol=1e-4):
    assert found.converged
    np.testing.assert_allclose(
        found.weights, np.ravel(exact), rtol, rtol * 1e-3 * np.abs(exact).max()
    )


@pytest.mark.parametrize("strength", [1e-3, 1.0, 1e4])
def test_logistic_regression_on_a_raw_table(strength):
    peer = linear_model.LogisticRegression(
        C=strength, fit_intercept=False, solver="newton-cholesky", tol=1e-13
    )
    found = jaxsl.mode(Model(Gaussian(strength**0.5), Logistic()), raw(CANCER, labels=LABELS))
    assert_close(found, peer.fit(CANCER, LABELS).coef_)
    losses = np.logaddexp(0, -LABELS * (CANCER @ peer.coef_[0]))
    assert found.training_loss == pytest.approx(losses.mean(), rel=1e-5)


@pytest.mark.parametrize("strength", [0.01, 1.0])
def test_a_support_vector_machine(strength):
    table = (CANCER - CANCER.mean(axis=0)) / CANCER.std(axis=0)
    peer = svm.LinearSVC(
        C=strength, loss="hinge", fit_intercept=False, tol=1e-10, max_iter=10**7, random_state=0
    )
    found = jaxsl.mode(Model(Gaussian(strength**0.5), Hinge()), raw(table, labels=LABELS))
    assert_close(found, peer.fit(table, LABELS).coef_)


def test_a_support_vector_machine_in_raw_units_has_no_duality_gap():
    """scikit-learn does not converge here. The multipliers follow from the rows on the margin."""
    with jax.enable_x64(True):
        found = jaxsl.mode(Model(Gaussian(), Hinge()), raw(CANCER, labels=LABELS))
    w, rows = np.asarray(found.weights), LABELS[:, None] * CANCER
    on, inside = np.abs(rows @ w - 1) < 1e-6, rows @ w < 1 - 1e-6
    dual = inside.astype(float)
    dual[on] = np.linalg.lstsq(rows[on].T, w - dual @ rows)[0].clip(0, 1)
    primal = w @ w / 2 + np.maximum(1 - rows @ w, 0).sum()
    assert primal == pytest.approx(dual.sum() - np.sum((dual @ rows) ** 2) / 2, rel=1e-8)


@pytest.mark.parametrize("penalty", [0.1, 10.0, 300.0, 1e6])
def test_the_lasso_has_the_same_zeros(penalty):
    peer = linear_model.Lasso(penalty, fit_intercept=False, tol=1e-14, max_iter=10**6)
    model = Model(Laplace(50.0**2 / (penalty * len(DIABETES))), Linear(50.0))
    found = jaxsl.mode(model, raw(DIABETES, targets=PROGRESS))
    assert_close(found, peer.fit(DIABETES, PROGRESS).coef_)
    np.testing.assert_array_equal(found.weights == 0, peer.coef_ == 0)


@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_units_do_not_matter(unit):
    def weights(unit):
        model = Model(Laplace(0.01 * unit), Linear(50.0 * unit))
        return jaxsl.mode(model, raw(DIABETES, targets=PROGRESS * unit))

    assert_close(weights(unit), unit * np.asarray(weights(1.0).weights), 1e-6)


def test_repeated_columns_share_their_weight():
    table = np.c_[DIABETES[:, :9], DIABETES[:, 2]]
    peer = linear_model.Lasso(10.0, fit_intercept=False, tol=1e-14, max_iter=10**6)
    model = Model(Laplace(1 / (10.0 * len(table))), Linear(1.0))
    w = np.array(jaxsl.mode(model, raw(table, targets=PROGRESS)).weights)
    w[2] += w[9]
    np.testing.assert_allclose(w[:9], peer.fit(table[:, :9], PROGRESS).coef_, rtol=1e-4)


@pytest.mark.parametrize(
    ("model", "alpha"),
    [
        (Model(Gaussian(), Margin(1.0)), 4.0),
        pytest.param(Model(Flat(), Logistic()), 1.0, marks=pytest.mark.slow),
        pytest.param(Model(Gaussian(), UnlistedHinge()), 1.0, marks=pytest.mark.slow),
    ],
)
def test_without_a_minimum_there_are_no_weights(model, alpha):
    found = jaxsl.mode(model, jaxsl.random_instance(jax.random.key(0), 30, alpha))
    assert not found.converged
    assert np.isnan(found.weights).all()
    assert found.reason.startswith("no minimizer was found")


@pytest.mark.parametrize("wide", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_derivatives_keep_the_kinks(wide):
    instance = jaxsl.random_instance(jax.random.key(1), 20, 2.0, Teacher(0.3, noise=0.3))
    table, labels = np.asarray(instance.patterns, float), np.asarray(instance.labels)

    def value(x):
        stretched = Instance(table + x[2] * table[::-1], labels)
        found = jaxsl.mode(Model(Laplace(x[0]), Hinge(1.0, x[1])), stretched)
        return jnp.sum(jnp.sin(found.weights)) + found.training_loss

    point = np.array([2.0, 0.8, 0.0])
    with jax.enable_x64(True):
        differences = [(value(point + h) - value(point - h)) / 2e-5 for h in 1e-5 * np.eye(3)]
    with jax.enable_x64(wide):
        slopes = jax.jit(jax.grad(value))(jnp.asarray(point))
    np.testing.assert_allclose(slopes, differences, rtol=1e-4 if wide else 1e-2, atol=1e-4)


@pytest.mark.parametrize("n", [200, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("model", "teacher"),
    [
        (Model(Gaussian(2.0), Hinge()), Teacher(noise=0.3)),
        pytest.param(Model(Gaussian(3.0), Logistic()), Teacher(), marks=pytest.mark.slow),
        pytest.param(Model(Gaussian(), Margin(1.0)), Teacher(), marks=pytest.mark.slow),
        pytest.param(
            Model(Laplace(0.2), Linear(0.2)),
            Teacher(0.1, channel=Linear(0.2)),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            Model(Laplace(), jaxsl.Poisson()),
            Teacher(0.3, channel=jaxsl.Poisson()),
            marks=pytest.mark.slow,
        ),
    ],
    ids=repr,
)
def test_a_batch_follows_the_theory(model, teacher, n):
    keys = jax.random.split(jax.random.key(0), 12)
    instances = jax.vmap(lambda key: jaxsl.random_instance(key, n, 1.5, teacher))(keys)
    found = jax.vmap(lambda instance: jaxsl.mode(model, instance))(instances)
    w, expected = np.asarray(found.weights), jaxsl.theory.mode(model, 1.5, teacher)
    measured = {
        "teacher_overlap": np.mean(w * np.asarray(instances.teacher_weights), axis=1),
        "self_overlap": np.mean(w**2, axis=1),
        "training_loss": np.asarray(found.training_loss),
        "nonzero_fraction": np.mean(w != 0, axis=1),
    }
    for name, values in measured.items():
        error = 4 * float(values.std(ddof=1)) / len(keys) ** 0.5 + 1e-9
        assert values.mean() == pytest.approx(getattr(expected, name), abs=error), name
