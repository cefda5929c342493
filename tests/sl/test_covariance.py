"""SL on patterns with a known covariance, against an exact sampler and the theory."""

import numpy as np
import pytest
from jax.random import key

import jaxsl
from tests.cases import binary, sphere
from tests.oracles.exact import distances, exact_samples

slow, N = pytest.mark.slow, 400
AXES = np.linalg.qr(np.random.default_rng(0).normal(size=(N, N)))[0]
TWO, POWER = np.array([0.1, 1.9]), 20 * np.arange(1, N + 1.0) ** -0.6
STEEP = np.arange(1, 801.0) ** -0.7 / np.mean(np.arange(1, 801.0) ** -0.7)


def test_patterns_have_the_covariance_and_the_teacher_sees_them():
    covariance = np.array([[2.0, -1, 0], [-1, 1, 0.2], [0, 0.2, 0.5]])
    instance = jaxsl.random_instance(key(0), 3, 10_000, jaxsl.Teacher(), covariance=covariance)
    patterns = np.asarray(instance.patterns)
    np.testing.assert_allclose(np.cov(patterns.T), covariance, atol=0.05)
    assert np.mean(np.sign(patterns @ np.asarray(instance.teacher_weights)) == instance.labels) == 1
    for wrong in (np.ones(4), 1 + np.eye(2)):
        with pytest.raises(ValueError, match="does not fit N = 3"):
            jaxsl.random_instance(key(0), 3, 1.0, covariance=wrong)


@pytest.mark.parametrize(
    ("covariance", "options"),
    [
        (AXES * POWER @ AXES.T, {}),
        pytest.param(TWO, {"precision": "float32"}, marks=slow),
        pytest.param(TWO, {"precision": "bfloat16"}, marks=slow),
        pytest.param(AXES * POWER @ AXES.T, {"variances": "site"}, marks=slow),
    ],
)
def test_samples_are_those_of_an_exact_sampler(covariance, options, tmp_path):
    instance = jaxsl.random_instance(key(0), N, 1.0, covariance=covariance)
    result = jaxsl.sample(key(1), sphere(), instance, 512, method="amp", **options)
    draws = exact_samples(instance, 0.0, result.weights[0], 3000)
    bias, ks = distances(instance, result.weights, draws)
    assert result.ok.all() and result.converged.all() and abs(bias) < 0.006 and ks < 0.01
    basis = AXES if covariance.ndim == 2 else np.eye(N)
    ours, exact = result.weights @ basis, draws @ basis
    assert np.max(abs(ours.mean(axis=0) - exact.mean(axis=0)) / exact.std(axis=0)) < 0.25
    ratios = (ours.var(axis=0) / exact.var(axis=0)).reshape(10, -1).mean(axis=1)
    np.testing.assert_allclose(ratios, 1, atol=0.04)
    result.save(tmp_path / "run.npz")
    stored = jaxsl.load_result(tmp_path / "run.npz").instance.covariance
    np.testing.assert_array_equal(stored, instance.covariance)


@slow
def test_the_stiffest_modes_of_a_power_law_have_their_variance():
    """Both runs have the same noise, and in the second each step is iterated to its fixed point."""
    instance = jaxsl.random_instance(key(0), 800, 2.0, jaxsl.Teacher(), covariance=STEEP)

    def variances(**settings):
        schedule = jaxsl.TunedSchedule(**settings)
        found = jaxsl.sample(key(1), sphere(), instance, 512, method="amp", schedule=schedule)
        return found.weights[:, :4].var(axis=0).mean()

    settled = variances(min_iterations=8)
    assert variances() == pytest.approx(settled, rel=0.01)
    assert variances(min_iterations=1) < 0.96 * settled


@slow
def test_weak_modes_do_not_hide_that_the_strong_ones_are_near_capacity():
    """The overlap is 0.43, but 0.83 in the strong modes, where SL leaves 8% too much variance."""
    instance = jaxsl.random_instance(key(0), N, 0.75, covariance=[0.002, 1.998])
    assert jaxsl.sample(key(1), sphere(), instance, 32).method == "hmc"
    summary = jaxsl.sample(key(1), sphere(), instance, 32, method="amp").summary(theory=False)
    assert "leave little room" in " ".join(summary.warnings)


@slow
@pytest.mark.parametrize(
    ("model", "alpha", "teacher"),
    [
        (sphere(-0.5), 2.0, jaxsl.Teacher(noise=0.5)),
        (jaxsl.Model(jaxsl.NonNegative(), jaxsl.Margin(-0.3)), 0.7, None),
        (jaxsl.Model(jaxsl.Binary(), jaxsl.LogBarrier(2)), 0.25, None),
        (
            jaxsl.Model(jaxsl.Sparse(0.5), jaxsl.Linear(0.5)),
            0.8,
            jaxsl.Teacher(0.5, channel=jaxsl.Linear(0.5)),
        ),
    ],
)
def test_the_run_follows_the_theory(model, alpha, teacher):
    spectrum, found = np.array([0.1, 0.5, 3.0]), []
    for k in range(6):
        instance = jaxsl.random_instance(key(k), 1200, alpha, teacher, covariance=spectrum)
        result = jaxsl.sample(key(k), model, instance, 32, method="amp")
        summary, path = result.summary(), result.trajectory
        middle = np.searchsorted(path.times, 1.0)
        tilted = jaxsl.theory.sl_overlap(
            model, alpha, path.times[middle], teacher, covariance=spectrum
        )
        error = jaxsl.theory.solve(model, alpha, teacher, covariance=spectrum).generalization_error
        found += [
            [
                summary.overlap - summary.predicted_overlap,
                path.overlap[middle] - tilted.overlap,
                0 if teacher is None else summary.generalization_error - error,
            ]
        ]
        # A binary sample that the last flips changed is not a fair one.
        assert result.converged.sum() == 32 - result._log.figures["repaired"] > 28
        assert all("last flips" in x for x in summary.warnings)
    print(np.mean(found, axis=0), np.std(found, axis=0))
    assert (abs(np.mean(found, axis=0)) <= 2 * np.std(found, axis=0, ddof=1)).all()
    assert np.abs(found).max() < 0.1


@slow
def test_a_covariance_that_is_false_or_cannot_be_used_counts_as_none():
    rotated = jaxsl.random_instance(key(0), N, 0.2, covariance=AXES * POWER @ AXES.T)
    claimed = jaxsl.Instance(rotated.patterns, rotated.labels, covariance=POWER)
    for model, instance in ((sphere(), claimed), (binary(), rotated)):
        summary = jaxsl.sample(key(0), model, instance, 8, refine=0).summary()
        assert "are correlated" in summary.method_reason and np.isnan(summary.predicted_overlap)


@slow
def test_few_modes_get_exact_moves():
    instance = jaxsl.random_instance(key(0), N, 1.0, covariance=1 / np.arange(1.0, N + 1))
    summary = jaxsl.sample(key(0), sphere(), instance, 32).summary()
    assert summary.stages == ("whitened",) and summary.converged and summary.predicted_overlap > 0
