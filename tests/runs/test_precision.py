from types import SimpleNamespace

import jax
import pytest
from jax.random import key

import jaxsl
from jaxsl.runs import precision
from tests.cases import small_instance, sphere


@pytest.mark.parametrize(
    ("platform", "capability", "gain", "work", "chosen"),
    [
        ("gpu", "9.0", 5.0, 1e9, "bfloat16"),
        ("gpu", "9.0", 1.1, 1e9, "float32"),
        ("gpu", "9.0", 5.0, 1e5, "float32"),
        ("gpu", "7.5", 5.0, 1e9, "float32"),
        ("gpu", "gfx90a", 5.0, 1e9, "float32"),
        ("tpu", None, 5.0, 1e9, "bfloat16"),
    ],
)
def test_bfloat16_is_chosen_only_where_it_wins(
    monkeypatch, platform, capability, gain, work, chosen
):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    monkeypatch.setattr(precision, "measured_gain", lambda device: gain)
    placement = SimpleNamespace(devices=[device], several_hosts=False)
    assert precision.choose_precision(placement, work) == chosen


def test_the_probe_runs():
    assert 0 < precision.measured_gain(jax.devices()[0]) < float("inf")


def test_vamp_has_no_bfloat16():
    with pytest.raises(ValueError, match="Only AMP"):
        jaxsl.sample(key(0), sphere(), small_instance(), method="vamp", precision="bfloat16")
