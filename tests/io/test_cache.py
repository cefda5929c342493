"""Nothing stale comes from the cache, and nothing damaged."""

import zlib

import jax
import numpy as np
import pytest

import jaxsl
from jaxsl.io.cache import folder, keys, store
from jaxsl.numerics import compiling
from tests.cases import small_instance, small_run, sphere


class Own(jaxsl.Margin):
    pass


def test_a_key_changes_with_all_that_could_change_the_answer(monkeypatch):
    def key(model, numbers=True):
        return keys.key_of(jaxsl.sample, (model,), numbers)

    first = key(sphere(-1))
    assert first == key(sphere(-1)) != key(sphere(-1 + 1e-12))
    assert key(sphere(-1), False) == key(sphere(-2), False)
    assert key(jaxsl.CrossEntropy(1, 1), False) != key(jaxsl.CrossEntropy(1, 1, True), False)
    with jax.enable_x64(True):
        assert key(sphere(-1)) != first
    for own in (Own(0), jaxsl.Potential(lambda s: s), jaxsl.Potential(jax.numpy.square)):
        with pytest.raises(keys.ForeignError):
            key(own)
    monkeypatch.setattr(keys, "code_version", lambda: "edited")
    assert key(sphere(-1)) != first


def test_stored_programs_give_the_same_samples_even_when_damaged(tmp_path, monkeypatch):
    def run():
        monkeypatch.setattr(compiling, "store", store.Files(tmp_path))
        result = jaxsl.sample(jax.random.key(1), sphere(), small_instance(), 16, refine=0)
        np.testing.assert_allclose(result.weights, expected, atol=1e-4)

    expected = small_run().weights
    run()
    smallest = min(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    smallest.write_bytes(smallest.read_bytes()[:-1])
    run()
    monkeypatch.setattr(store, "_exported", lambda *_: pytest.fail("it was traced again"))
    run()


def test_damaged_and_surplus_entries_are_dropped(tmp_path, monkeypatch):
    whole = zlib.compress(bytes(100))
    (tmp_path / "a-cache").write_bytes(whole)
    (tmp_path / "b-cache").write_bytes(whole[:-3])
    (tmp_path / "notes.txt").touch()
    folder._tidy(tmp_path, own=True)
    assert [path.name for path in tmp_path.glob("*-cache")] == ["a-cache"]
    monkeypatch.setattr(folder, "_MOST_BYTES", 1)
    folder._tidy(tmp_path, own=False)
    assert (tmp_path / "a-cache").exists()
    folder._tidy(tmp_path, own=True)
    assert {path.name for path in tmp_path.iterdir()} == {"notes.txt", "checked.stamp"}
