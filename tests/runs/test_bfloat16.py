from types import SimpleNamespace

import jax
import pytest

from jaxsl.runs import bfloat16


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
    monkeypatch.setattr(bfloat16, "measured_gain", lambda device: gain)
    placement = SimpleNamespace(devices=[device], several_hosts=False)
    assert bfloat16.choose_precision(placement, work) == chosen


@pytest.mark.parametrize(("ticks", "gain"), [((3, 1), 3.0), ((1, 4), 0.25)])
def test_the_probe_compares_the_fastest_call_of_each_product(monkeypatch, ticks, gain):
    """On a clock that the test drives. The first call of each compiles, and takes far longer."""
    durations = [seconds + 100 * (call == 0) for seconds in ticks for call in range(8)]
    readings = iter([reading for seconds in durations for reading in (0, seconds)])
    monkeypatch.setattr(bfloat16, "time", SimpleNamespace(perf_counter=lambda: next(readings)))
    assert bfloat16.measured_gain.__wrapped__(jax.devices()[0]) == gain
