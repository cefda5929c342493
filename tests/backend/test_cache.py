"""Nothing stale comes from the cache, and nothing damaged."""

import functools
import os
import zlib

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import jaxsl
from jaxsl.backend import cache, compiling
from jaxsl.keys import chain_keys
from tests.cases import small_instance, small_run, sphere


class Own(jaxsl.Margin):
    pass


def test_a_key_changes_with_all_that_could_change_the_answer(monkeypatch):
    def key(model, numbers=True):
        return cache.key_of(jaxsl.sample, (model,), numbers)

    first = key(sphere(-1))
    assert first == key(sphere(-1)) != key(sphere(-1 + 1e-12))
    assert key(sphere(-1), False) == key(sphere(-2), False)
    assert key(jaxsl.CrossEntropy(1, 1), False) != key(jaxsl.CrossEntropy(1, 1, True), False)
    with jax.enable_x64(True):
        assert key(sphere(-1)) != first
    for own in (Own(0), jaxsl.Potential(lambda s: s), jaxsl.Potential(jax.numpy.square)):
        with pytest.raises(cache.ForeignError):
            key(own)
    monkeypatch.setattr(cache, "code_version", lambda: "edited")
    assert key(sphere(-1)) != first


def test_stored_programs_give_the_same_samples_even_when_damaged(tmp_path, monkeypatch):
    def run():
        monkeypatch.setattr(cache.store, "folder", tmp_path)
        monkeypatch.setattr(compiling, "_programs", compiling.Programs())  # as in a new process
        result = jaxsl.sample(jax.random.key(1), sphere(), small_instance(), 16, refine=0)
        np.testing.assert_allclose(result.weights, expected, atol=1e-4)

    expected = small_run().weights
    run()
    smallest = min(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    smallest.write_bytes(smallest.read_bytes()[:-1])
    run()
    monkeypatch.setattr(cache, "_exported", lambda *_: pytest.fail("it was traced again"))
    run()


def test_a_key_of_any_generator_works_with_the_store(tmp_path, monkeypatch):
    monkeypatch.setattr(cache.store, "folder", tmp_path)
    for generator in ("threefry2x32", "philox4x32", "rbg"):
        key = jax.random.key(0, impl=generator)
        assert chain_keys(key, np.arange(3, dtype=np.uint32))[2] == jax.random.fold_in(key, 2)


def test_damaged_and_surplus_entries_are_dropped(tmp_path, monkeypatch):
    whole = zlib.compress(bytes(100))
    sound, damaged = (tmp_path / f"jit_f-{64 * x}-cache" for x in "ab")
    sound.write_bytes(whole)
    damaged.write_bytes(whole[:-3])
    (tmp_path / "notes.txt").touch()
    cache._tidy(tmp_path)
    assert list(tmp_path.glob("*-cache")) == [sound]
    monkeypatch.setattr(cache, "_MOST_BYTES", 1)
    cache._tidy(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"notes.txt", "checked.stamp"}


@pytest.fixture
def settings(monkeypatch):
    """JAX's settings of its cache, put back afterwards."""
    names = "jax_compilation_cache_dir", *cache._THRESHOLDS
    before = {name: getattr(jax.config, name) for name in names}
    monkeypatch.setattr(cache.store, "folder", None)
    yield jax.config
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


@pytest.mark.parametrize("by_jax", [False, True])
def test_the_files_of_others_are_left_alone(tmp_path, settings, monkeypatch, by_jax):
    theirs = [tmp_path / name for name in ("results-cache", f"jit_f-{64 * 'a'}-cache", "a.jaxsl")]
    for path in theirs:
        path.write_bytes(b"theirs")
    monkeypatch.setattr(cache, "_MOST_BYTES", 1)
    settings.update("jax_compilation_cache_dir", str(tmp_path) if by_jax else None)
    settings.update("jax_persistent_cache_min_compile_time_secs", 30)
    assert cache.use_cache(None if by_jax else tmp_path) == tmp_path
    assert {*tmp_path.iterdir()} == {*theirs, cache.store.folder}
    assert settings.jax_persistent_cache_min_compile_time_secs == 30


@pytest.mark.skipif(os.name != "posix", reason="modes")
@pytest.mark.parametrize("mode", [0o777, 0o770, 0o1777])
def test_a_folder_that_others_can_write_is_not_used(tmp_path, settings, mode):
    tmp_path.chmod(mode)
    assert cache.use_cache(tmp_path) is None
    assert cache.store.folder is None
    assert not list(tmp_path.iterdir())


def test_one_of_several_processes_uses_no_cache(tmp_path, settings, monkeypatch):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    assert cache.use_cache(tmp_path) is None
    assert cache.store.folder is None


def test_nothing_is_stored_once_the_source_has_changed(tmp_path, monkeypatch):
    def kept(answer):
        return cache.Files(tmp_path).value(functools.wraps(jaxsl.sample)(lambda: answer), (), {})

    with monkeypatch.context() as upgraded:
        upgraded.setattr(jaxsl, "_source_files", dict)
        assert kept("old") == "old"
    assert kept("new") == "new"
    assert kept("again") == "new"
