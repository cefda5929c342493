import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from jax.random import key

import jaxsl
from jaxsl.run import sample as engine
from tests.cases import binary, small_instance, small_run, sphere


class WithoutLogWeight(jaxsl.Prior):
    on_sphere = True

    def log_partition(self, precision, field):
        return field**2 / (2 * precision) - jnp.log(precision) / 2


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (sphere(), {"method": "vamp", "variances": "site"}, "scalar variances only"),
        (sphere(), {"method": "vamp", "precision": "bfloat16"}, "Only AMP"),
        (sphere(), {"variances": "site", "precision": "bfloat16"}, "Only AMP"),
        (sphere(), {"variances": "each"}, "variances must be one of"),
        (sphere(), {"method": "amp", "drift": "vamp"}, "cannot have the drift"),
        (sphere(), {"method": "hmc", "refine": 0, "draws": 0}, "draws must be at least 1"),
        (sphere(), {"refine": -1}, "refine must be at least 0"),
        (sphere(), {"method": "hmc", "geometry": "single"}, "has the geometries"),
        (sphere(), {"refine": 5, "geometry": "single"}, "cannot sample"),
        (sphere(), {"method": "anneal"}, "binary weights"),
        (binary(), {"method": "hmc"}, "needs a sphere"),
        (binary(), {"refine": 5, "geometry": "sphere"}, "needs a sphere"),
        (binary(), {"method": "anneal", "schedule": "uniform"}, "has no schedule"),
        (binary(), {"method": "anneal", "drift": "vamp"}, "has no drift"),
        (binary(), {"method": "anneal", "precision": "bfloat16"}, "has no precision"),
        (jaxsl.Model(WithoutLogWeight(), jaxsl.Margin(0)), {"refine": 5}, "define log_weight"),
    ],
)
def test_a_bad_combination_is_refused_before_any_work(monkeypatch, model, options, message):
    monkeypatch.setattr(engine, "execute", lambda *_: pytest.fail("the plan let it through"))
    with pytest.raises(ValueError, match=message):
        jaxsl.sample(key(0), model, small_instance(), **options)


def test_a_plan_and_its_samplers_are_frozen():
    plan = small_run()._plan
    assert plan.settings == small_run().settings
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.batch = 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.samplers[0].drift = "vamp"


@pytest.mark.parametrize(
    ("options", "extra"),
    [
        ({"method": "amp", "variances": "site"}, 4 * 64 * 60),  # the squared patterns
        ({"method": "amp", "precision": "bfloat16"}, 4 * 64 * 60),  # two rounded copies
        ({"method": "amp", "draws": 10}, 2 * 4 * 16 * 10 * 60 + 4 * 64 * (64 + 60)),  # draws, Gram
    ],
)
def test_each_sampler_adds_its_own_memory(monkeypatch, options, extra):
    """The 60 rows are padded to 64."""
    monkeypatch.setattr("jaxsl.patterns.linear_map._TRANSPOSED_ENTRIES", 0)

    def needed(**options):
        def refuse(size, _):
            raise MemoryError(size)

        monkeypatch.setattr("jaxsl.run.plan.require_memory", refuse)
        with pytest.raises(MemoryError) as refusal:
            jaxsl.sample(key(0), sphere(), small_instance(), 16, **options)
        return refusal.value.args[0]

    assert needed(**options) - needed(method="amp") == extra


def test_a_chain_that_sl_failed_on_restarts_from_another():
    weights = small_run().weights * np.where(np.arange(16) < 3, -1, 1).astype(np.float32)[:, None]
    refined = jaxsl.refine(dataclasses.replace(small_run(), weights=weights))
    assert refined.ok.all()
    assert "16 of 16 chains, 3 of them restarted" in str(refined.summary(theory=False))


def test_the_transposed_copy_changes_no_sample(monkeypatch):
    expected = small_run()
    monkeypatch.setattr("jaxsl.patterns.linear_map._TRANSPOSED_ENTRIES", 0)
    again = jaxsl.sample(expected.key, expected.model, expected.instance, **expected.settings)
    np.testing.assert_allclose(again.weights, expected.weights, atol=1e-3)
