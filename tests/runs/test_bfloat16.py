from types import SimpleNamespace

import pytest

from jaxsl.runs import bfloat16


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
