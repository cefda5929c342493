import jax
import numpy as np
import pytest
from jax.random import key
from scipy import stats

import jaxsl
from jaxsl.mcmc import sphere as billiard
from tests.cases import binary, diluted, small_instance, small_run, sphere
from tests.oracles.exact import chain_overlap, distances, exact_samples, overlap, signed

slow = pytest.mark.slow


def on_sphere(factor):
    return jaxsl.Model(jaxsl.Spherical(), factor)


def by_rejection(instance, chance):
    """Exact samples: uniform ones, each kept with the probability chance(w, s)."""
    rng = np.random.default_rng(0)
    w = rng.normal(size=(2_000_000, instance.n))
    w *= instance.n**0.5 / np.linalg.norm(w, axis=1, keepdims=True)
    return w[rng.random(len(w)) < chance(w, w @ signed(instance).T)]


def least_pvalue(first, second):
    return min(stats.ks_2samp(a, b).pvalue for a, b in zip(first.T, second.T, strict=True))


@pytest.mark.parametrize(
    ("model", "chance"),
    [
        (sphere(-0.5), lambda w, s: (s >= -0.5).all(1)),
        (sphere(0.0), lambda w, s: (s >= 0).all(1)),
        (sphere(0.2), lambda w, s: (s >= 0.2).all(1)),
        (on_sphere(jaxsl.ErrorCount(1.5, 0.2)), lambda w, s: np.exp(-1.5 * (s < 0.2).sum(1))),
        (on_sphere(jaxsl.LogBarrier(1, -0.5)), lambda w, s: np.maximum((s + 0.5) / 2.5, 0).prod(1)),
        pytest.param(on_sphere(jaxsl.Window(0.9)), lambda w, s: (abs(s) <= 0.9).all(1), marks=slow),
        pytest.param(
            on_sphere(jaxsl.CrossEntropy(2, 1)),
            lambda w, s: ((1 + np.exp(-2 * s)) ** -2).prod(1),
            marks=slow,
        ),
        pytest.param(
            diluted(2), lambda w, s: (s >= 0).all(1) * np.exp(-2 * (abs(w).sum(1) - 2)), marks=slow
        ),
    ],
    ids=lambda x: repr(x) if isinstance(x, jaxsl.Model) else "",
)
def test_hmc_matches_rejection_from_a_single_start(model, chance):
    instance = jaxsl.Instance(np.random.default_rng(1).normal(size=(5, 4)) + 0.4)
    exact = by_rejection(instance, chance)
    found = jaxsl.hmc(key(0), model, instance, np.tile(exact[0], (3000, 1)), draws=1, warmup=30)
    assert found.acceptance.mean() > 0.5
    assert least_pvalue(np.asarray(found.draws[:, 0]), exact) > 1e-3
    wrong = by_rejection(instance, lambda w, s: chance(w, s) * np.exp(0.5 * (w[:, 0] - 2)))
    assert least_pvalue(np.asarray(found.draws[:, 0]), wrong) < 1e-4


def test_without_the_gram_matrix_and_under_jit_the_motion_is_the_same(monkeypatch):
    start = np.concatenate([small_run().weights[:3], -small_run().weights[:1]])
    usual = jaxsl.hmc(key(0), sphere(), small_instance(), start, draws=1, warmup=0).draws
    monkeypatch.setattr(billiard, "GRAM_ENTRIES", 0)
    lean = jax.jit(lambda k: jaxsl.hmc(k, sphere(), small_instance(), start, draws=1, warmup=0))(
        key(0)
    )
    np.testing.assert_allclose(lean.draws[:3], usual[:3], atol=1e-2)
    assert np.isnan(usual[3]).all()  # it did not start at a solution


def test_the_method_keeps_draws_and_reports_how_they_mix(tmp_path):
    result = jaxsl.sample(key(1), sphere(), small_instance(), 16, method="hmc")
    summary = result.summary(theory=False)
    assert result.draws.shape == (16, 40, 60)
    np.testing.assert_array_equal(result.draws[:, -1], result.weights)
    assert (result.draws @ signed(result.instance).T >= 0).all()
    assert summary.ess > 200
    assert summary.rhat < 1.1
    result.save(tmp_path / "run.npz")
    posterior = jaxsl.load_result(tmp_path / "run.npz").to_arviz().posterior
    np.testing.assert_array_equal(posterior["weights"], result.draws)
    with pytest.raises(ValueError, match="refine=20"):
        jaxsl.sample(key(0), binary(), small_instance(), method="hmc")


def test_refining_afterwards_is_refining_at_once():
    at_once = jaxsl.sample(key(1), sphere(), small_instance(), 16)
    assert at_once.summary(theory=False).hmc_moves == 20
    np.testing.assert_array_equal(jaxsl.refine(small_run()).weights, at_once.weights)


@slow
def test_refinement_removes_the_bias():
    instance = jaxsl.random_instance(key(0), 400, 2.0)
    rough = jaxsl.sample(key(1), sphere(-0.5), instance, 512, effort=0.25)
    exact = chain_overlap(exact_samples(instance, -0.5, rough.weights[rough.ok][0], 20_000))
    # One draw of each chain would leave a standard error of 0.002, so later ones are averaged.
    later = jaxsl.refine(rough, draws=40).draws
    biases = (
        overlap(rough.weights) - exact,
        np.mean([overlap(w) for w in later.swapaxes(0, 1)]) - exact,
    )
    print(biases)
    assert abs(biases[1]) < 0.003 < abs(biases[0])


@slow
@pytest.mark.parametrize(
    "model",
    [
        jaxsl.Model(jaxsl.Binary(), jaxsl.LogBarrier(2)),
        diluted(1.5),
        on_sphere(jaxsl.Window(1)),
        on_sphere(jaxsl.ErrorCount(2)),
    ],
    ids=repr,
)
def test_vamp_agrees_with_mcmc_for_other_models(model):
    rng = np.random.default_rng(0)
    instance = jaxsl.Instance(
        (rng.normal(size=(40, 120)) + 0.5) * rng.uniform(0.7, 1.4, (40, 1)), rng.choice([-1, 1], 40)
    )
    found = jaxsl.sample(key(0), model, instance, 256, method="vamp")
    exact = jaxsl.sample(
        key(1), model, instance, 256, method="anneal" if model.prior.discrete else "hmc"
    )
    assert found.ok.all()
    bias, ks = distances(instance, found.weights, exact.weights[exact.ok].astype(float))
    print(model, bias, ks)
    assert abs(bias) < 0.02
    assert ks < 0.03
