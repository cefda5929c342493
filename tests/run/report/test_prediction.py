import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.random import key

import jaxsl
from jaxsl.models.parameters import computed_once
from jaxsl.run.report import expectation as prediction
from jaxsl.run.report.expectation import brief_saddle
from tests.cases import binary, digits, small_instance, small_run, sphere, warned


def test_the_summary_predicts_the_overlap_only_when_asked():
    assert small_run().summary().predicted_overlap == pytest.approx(0.585311852)
    assert "predicted  overlap 0.5853" in str(small_run().summary())
    assert math.isnan(small_run().summary(theory=False).predicted_overlap)


def test_the_threshold_is_solved_once_and_only_when_it_is_read(monkeypatch):
    result, asked = jaxsl.sample(key(0), sphere(-1.0), small_instance(), 16, refine=0), []
    threshold = jaxsl.theory.threshold
    monkeypatch.setattr(
        jaxsl.theory, "threshold", lambda *x, **k: asked.append(x) or threshold(*x, **k)
    )
    forgetful = computed_once(prediction._sl_threshold.__wrapped__)  # of what other tests solved
    monkeypatch.setattr(prediction, "_sl_threshold", forgetful)
    summary = result.summary()
    assert "SL is safe at this α" in str(summary)
    assert not asked
    assert summary.sl_threshold == summary.as_dict()["sl_threshold"] == pytest.approx(7.874, 1e-4)
    assert result.summary().sl_threshold == summary.sl_threshold
    assert len(asked) == 1
    assert prediction.sl_threshold(prediction.Ensemble(sphere(-2.5), None, False, 1.0)) > 100


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [sphere(-2.5), sphere(-0.3), jaxsl.Model(jaxsl.Binary(), jaxsl.designed_potential())],
    ids=repr,
)
def test_sl_is_called_safe_only_well_below_its_threshold(model):
    threshold = float(jaxsl.theory.threshold(model, "sl").alpha)
    shares = 0.2, 0.99, 1.001, 1.1, 2
    safe = [brief_saddle(model, share * threshold, None, True).safe for share in shares]
    assert safe == [True, False, False, False, False]


@pytest.mark.slow
def test_a_warning_beyond_the_threshold():
    result = jaxsl.sample(key(0), sphere(-1.0), jaxsl.random_instance(key(0), 60, 9.0), 4)
    assert warned(result, "beyond the SL threshold of this model, 7.874", theory=True)


@settings(max_examples=3)
@given(st.floats(-3, 3), st.booleans())
def test_the_flat_binary_measure_points_to_the_barrier_in_any_units(decades, taught):
    instance = small_instance(teacher=jaxsl.Teacher() if taught else None)
    instance = jaxsl.Instance(10**decades * np.asarray(instance.patterns), instance.labels)
    assert warned(jaxsl.sample(key(0), binary(), instance, 16, refine=0), "LogBarrier")


@settings(max_examples=5)
@given(st.floats(-6, 6))
def test_rescaling_at_margin_zero_changes_no_result_and_no_warning(decades):
    instance = small_instance()
    scaled = jaxsl.Instance(10**decades * np.asarray(instance.patterns), instance.labels)
    result = jaxsl.sample(key(1), sphere(), scaled, 16, refine=0)
    np.testing.assert_allclose(result.weights, small_run().weights, atol=2e-3)
    found, expected = result.summary(), small_run().summary()
    assert found.predicted_overlap == expected.predicted_overlap
    assert found.warnings == expected.warnings


@pytest.mark.slow
def test_the_warning_follows_the_measure_into_other_units():
    instance = jaxsl.random_instance(key(0), 60, 9.0)
    scaled = jaxsl.Instance(3 * instance.patterns, instance.labels)
    result = jaxsl.sample(key(0), sphere(-3.0), scaled, 4, refine=0)
    assert warned(result, "beyond the SL threshold of this model, 7.")


@pytest.mark.slow
def test_by_default_flat_binary_samples_are_as_loose_as_after_metropolis_flips():
    rng = np.random.default_rng(0)
    x = 2 * rng.standard_normal((30, 200))
    result = jaxsl.sample(key(0), binary(), jaxsl.Instance(x), 256)
    assert result.converged.all()

    def free(w):
        return np.all((w @ x.T)[:, None] - 2 * w[..., None] * x.T >= 0, axis=2).sum(axis=1)

    w = result.weights.astype(float)
    for site in rng.integers(0, 200, 40_000):
        w[:, site] *= np.where(
            np.all(w @ x.T - 2 * np.outer(w[:, site], x[:, site]) >= 0, 1), -1, 1
        )
    ours, theirs = free(result.weights), free(w)
    assert abs(ours.mean() - theirs.mean()) < 4 * theirs.std() * (2 / 256) ** 0.5


def test_the_error_on_fresh_labels_is_for_isotropic_patterns_only():
    instance = small_instance(teacher=jaxsl.Teacher())
    truth = np.asarray(instance.teacher_weights)
    x = np.asarray(instance.patterns) * np.arange(1, 61, dtype="f") ** -0.75
    skewed = jaxsl.Instance(x, np.sign(x @ truth), teacher_weights=truth, teacher=instance.teacher)
    plain, other = (jaxsl.sample(key(0), sphere(), x, 16, refine=0) for x in (instance, skewed))
    assert 0.2 < plain.summary(False).generalization_error < 0.45
    assert math.isnan(other.summary(False).generalization_error)


@pytest.mark.slow
def test_no_prediction_for_data_outside_the_ensemble():
    taught = jaxsl.random_instance(key(0), 60, 9.0, jaxsl.Teacher())
    unknown_teacher = jaxsl.Instance(taught.patterns, taught.labels)
    for instance in (digits(), unknown_teacher):
        assert math.isnan(jaxsl.sample(key(0), sphere(), instance, 4).summary().predicted_overlap)
    known = jaxsl.sample(key(0), sphere(), taught, 4).summary()
    assert known.predicted_overlap == pytest.approx(known.overlap, abs=0.02)


@pytest.mark.slow
def test_samples_that_equal_the_teacher_are_the_measure():
    instance = jaxsl.random_instance(key(0), 501, 1.7, jaxsl.Teacher(binary=True))
    result = jaxsl.sample(key(1), binary(), instance, 16)
    assert (result.weights == instance.teacher_weights[None]).all()
    summary = result.summary()
    assert (summary.predicted_overlap, summary.converged, summary.warnings) == (1, True, ())
