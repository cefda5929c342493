"""The closed form and the independent proposals, against NumPy and quadrature."""

import numpy as np
import pytest
from jax.random import key
from scipy import special, stats

import jaxsl
from tests import hard_problems as hard


@pytest.mark.parametrize(("m", "n", "noise"), [(40, 10, 0.3), (6, 10, 0.3), (40, 10, 1e-5)])
def test_gaussian_noise_has_a_closed_form(m, n, noise):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(m, n))
    x[:, 1] = x[:, 0]
    problem = hard.ridge(
        x, x @ rng.normal(size=n) + noise * rng.normal(size=m), noise, jaxsl.Linear(noise)
    )
    result = jaxsl.sample(key(0), problem.model, problem.instance, 4096)
    assert result.summary(theory=False).stages == ("independent",)
    assert result.converged.all()
    assert hard.errors_off(problem, result.weights) < 4
    again = jaxsl.sample(result.key, result.model, result.instance, **result.settings)
    np.testing.assert_array_equal(again.weights, result.weights)
    found = jaxsl.evidence(key(0), problem.model, problem.instance)
    assert found.log_evidence == pytest.approx(problem.log_evidence, abs=3 * found.error)


def test_a_measure_that_float32_cannot_hold_has_not_converged():
    x = np.random.default_rng(0).normal(size=(40, 10))
    model = jaxsl.Model(jaxsl.Gaussian(), jaxsl.Linear(1e-9))
    result = jaxsl.sample(key(0), model, jaxsl.Instance(x, targets=x.sum(axis=1)))
    assert not result.converged.any()
    assert "float32" in result.summary(theory=False).warnings[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["five rows", "separable", "rare category", "usual"])
def test_small_and_skewed_tables_are_exact(kind):
    rng = np.random.default_rng(0)
    x = rng.normal(size=5 if kind == "five rows" else 60)
    y = x + (kind != "separable") * rng.logistic(size=len(x)) > 0
    if kind == "five rows":
        y = np.array([0, 1, 0, 1, 1])
    if kind == "rare category":
        x = 1.0 * (np.arange(60) < 3)
        y = y | (x > 0)
    found = jaxsl.fit(key(0), x[:, None], labels=y, draws=128)
    rows = found.instance.patterns * np.asarray(found.instance.labels)[:, None] / 2**0.5
    w, logs = hard._on_a_grid(
        lambda w: stats.norm.logpdf(w).sum(axis=1) + special.log_expit(w @ rows.T).sum(axis=1),
        6,
        0.01,
    )
    exact = hard._from_draws(None, None, w, None, special.softmax(logs), found.summary().ess)
    assert found.summary().converged
    assert hard.errors_off(exact, found.draws.reshape(-1, 2)) < 4
    if kind == "usual":
        assert found.summary().stages == ("independent",)
        assert found.log_evidence == pytest.approx(special.logsumexp(logs), abs=0.02)


def test_proposals_that_seldom_pass_have_not_converged():
    x = np.random.default_rng(0).normal(size=(60, 30))
    model = jaxsl.Model(jaxsl.Gaussian(100.0), jaxsl.Logistic())
    result = jaxsl.sample(
        key(0), model, jaxsl.Instance(x, np.sign(x[:, 0])), geometry="independent", refine=1
    )
    assert not result.converged.any()
    assert result.summary(theory=False).warnings[0].endswith("(--geometry whitened).")
