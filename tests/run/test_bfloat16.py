from types import SimpleNamespace

import pytest
from jax.random import key

import jaxsl
from jaxsl.run import planning
from jaxsl.run import planning as bfloat16
from jaxsl.run import sample as engine
from tests.cases import binary, small_instance, sphere


@pytest.mark.parametrize(
    ("platform", "feature", "work", "chosen"),
    [
        ("gpu", "9.0", 1e9, "bfloat16"),
        ("gpu", "9.0", 1e5, "float32"),
        ("gpu", "7.5", 1e9, "float32"),
        ("gpu", "gfx90a", 1e9, "float32"),
        ("tpu", None, 1e9, "bfloat16"),
        ("cpu", "avx512f avx512_bf16", 1e9, "bfloat16"),
        ("cpu", "amx_bf16", 1e9, "bfloat16"),
        ("cpu", "avx512f", 1e9, "float32"),
    ],
)
def test_bfloat16_is_chosen_from_the_hardware_and_the_shapes(
    monkeypatch, platform, feature, work, chosen
):
    device = SimpleNamespace(platform=platform, compute_capability=feature)
    monkeypatch.setattr(bfloat16, "cpu_features", lambda: feature.split())
    placement = SimpleNamespace(devices=[device], several_hosts=False)
    assert bfloat16.choose_precision(placement, work) == chosen


@pytest.fixture
def fast_in_bfloat16(monkeypatch):
    monkeypatch.setattr(planning, "choose_precision", lambda *_: "bfloat16")


class Planned(Exception):
    pass


@pytest.mark.parametrize(
    ("model", "options", "chosen"),
    [
        (sphere(), {}, "bfloat16"),
        (sphere(), {"effort": 16}, "bfloat16"),
        (sphere(), {"effort": 0.25}, "float32"),
        (sphere(), {"schedule": "uniform"}, "bfloat16"),
        (binary(), {}, "bfloat16"),
        (sphere(), {"schedule": jaxsl.TunedSchedule(tolerance=1e-4)}, "float32"),
        (sphere(), {"schedule": jaxsl.UniformSchedule(tolerance=1e-5)}, "float32"),
        (sphere(), {"variances": "site"}, "float32"),
    ],
)
def test_a_tight_tolerance_keeps_float32(monkeypatch, fast_in_bfloat16, model, options, chosen):
    def stop(samplers, *_):
        raise Planned(samplers[0].precision)

    monkeypatch.setattr(engine, "execute", stop)
    with pytest.raises(Planned, match=f"^{chosen}$"):
        jaxsl.sample(key(0), model, small_instance(), method="amp", refine=0, **options)


@pytest.mark.slow
def test_sparse_regression_converges_on_hardware_that_prefers_bfloat16(fast_in_bfloat16):
    channel = jaxsl.Linear(0.02)
    model = jaxsl.Model(jaxsl.Sparse(0.2), channel)
    instance = jaxsl.random_instance(key(0), 1500, 0.25, jaxsl.Teacher(0.2, channel=channel))
    with pytest.raises(ValueError, match="does not settle in bfloat16"):
        jaxsl.sample(key(100), model, instance, 8, precision="bfloat16")
    result = jaxsl.sample(key(100), model, instance, 8, method="amp", refine=0)
    assert result.settings["precision"] == "float32"
    assert result.converged.all()
