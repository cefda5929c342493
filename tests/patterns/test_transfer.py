"""The device's copy of an instance, and the fingerprint that guards the host's."""

import numpy as np
import pytest

import jaxsl
from jaxsl.patterns import linear_map as transfer


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", ">f8", "g", "i8", "i1", "?"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_the_device_and_the_host_agree_on_any_array(on_device, dtype, order, monkeypatch):
    monkeypatch.setattr("jaxsl.models.instance._BLOCK_ENTRIES", 20)
    monkeypatch.setattr(transfer, "_FEW_ENTRIES", 0 if on_device else 1000)
    x = np.array(np.random.default_rng(0).integers(-3, 4, (13, 6)), dtype, order=order)
    instance = jaxsl.Instance(x, offsets=np.arange(13.0))
    patterns, fingerprint = transfer.to_device(instance)
    assert fingerprint == transfer.fingerprint(instance)
    np.testing.assert_array_equal(patterns.matrix, np.r_[x.astype("f4"), np.zeros((3, 6))])
    np.testing.assert_array_equal(patterns.given, np.arange(16) < 13)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: -x,
        lambda x: x[::-1],
        lambda x: x[:, ::-1],
        lambda x: np.where(x == x.max(), np.nextafter(x, 9), x),
    ],
)
def test_any_change_in_place_shows(dtype, change):
    x = np.random.default_rng(0).standard_normal((8, 6)).astype(dtype)
    instance = jaxsl.Instance(x)
    before = transfer.fingerprint(instance)
    x[:] = change(x)
    assert transfer.fingerprint(instance) != before
