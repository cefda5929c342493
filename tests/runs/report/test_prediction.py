import math

import pytest
from jax.random import key

import jaxsl
from jaxsl.theory.outlook import outlook
from tests.cases import binary, digits, small_instance, small_run, sphere, warned


def test_the_summary_predicts_the_overlap_only_when_asked():
    assert small_run().summary().predicted_overlap == pytest.approx(0.585311852)
    assert "predicted  overlap 0.5853" in str(small_run().summary())
    assert math.isnan(small_run().summary(theory=False).predicted_overlap)


def test_the_threshold_is_solved_only_when_it_is_read(monkeypatch):
    result, asked = jaxsl.sample(key(0), sphere(-1.0), small_instance(), 16, refine=0), []
    threshold = jaxsl.theory.threshold
    monkeypatch.setattr(jaxsl.theory, "threshold", lambda *x: asked.append(x) or threshold(*x))
    summary = result.summary()
    assert "SL is safe at this α" in str(summary)
    assert not asked
    assert summary.sl_threshold == summary.as_dict()["sl_threshold"] == pytest.approx(7.874, 1e-4)
    assert len(asked) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [sphere(-2.5), sphere(-0.3), jaxsl.Model(jaxsl.Binary(), jaxsl.designed_potential())],
    ids=repr,
)
def test_sl_is_called_safe_only_well_below_its_threshold(model):
    threshold = float(jaxsl.theory.threshold(model, "sl").alpha)
    shares = 0.2, 0.99, 1.001, 1.1, 2
    safe = [outlook(model, share * threshold, None, True).safe for share in shares]
    assert safe == [True, False, False, False, False]


@pytest.mark.slow
def test_a_warning_beyond_the_threshold():
    result = jaxsl.sample(key(0), sphere(-1.0), jaxsl.random_instance(key(0), 60, 9.0), 4)
    assert warned(result, "beyond the SL threshold of this model, 7.874", theory=True)


@pytest.mark.slow
def test_the_flat_binary_measure_points_to_the_barrier():
    assert warned(jaxsl.sample(key(0), binary(-1), small_instance(), 4), "LogBarrier", theory=True)


@pytest.mark.slow
def test_no_prediction_for_data_outside_the_ensemble():
    taught = jaxsl.random_instance(key(0), 60, 9.0, jaxsl.Teacher())
    unknown_teacher = jaxsl.Instance(taught.patterns, taught.labels)
    for instance in (digits(), jaxsl.Instance(3 * small_instance().patterns), unknown_teacher):
        assert math.isnan(jaxsl.sample(key(0), sphere(), instance, 4).summary().predicted_overlap)
    known = jaxsl.sample(key(0), sphere(), taught, 4).summary()
    assert known.predicted_overlap == pytest.approx(known.overlap, abs=0.02)
