"""The programs that a process holds."""

import gc
import sys

import jax
import numpy as np
import pytest

from jaxsl.backend import compiling
from jaxsl.backend.hardware import memory_maps


@pytest.fixture
def double(monkeypatch):
    monkeypatch.setattr(compiling, "_programs", compiling.Programs())
    twice = compiling.compiled(lambda x: 2 * x)
    return lambda n: np.testing.assert_array_equal(twice(np.ones(n, "f4")), 2)


def test_the_least_recently_used_is_dropped_and_never_the_users(double, compilations, monkeypatch):
    monkeypatch.setattr(compiling, "_MOST_PROGRAMS", 3)
    own = jax.jit(lambda x: x + 1)
    own(1.0)
    for n in (1, 2, 3, 1, 4):
        double(n)
    compilations.clear()
    for n in (1, 3, 4):
        double(n)
    own(1.0)
    assert not compilations
    double(2)
    assert len(compilations) == 1


@pytest.mark.skipif(sys.platform != "linux" or jax.default_backend() != "cpu", reason="maps")
def test_dropped_programs_give_back_their_memory_maps(double, monkeypatch):
    double(100)
    gc.collect()
    monkeypatch.setattr(compiling, "_FEWEST_PROGRAMS", 2)
    monkeypatch.setattr(compiling, "_MOST_MAPS", limit := memory_maps() + 30)
    for n in range(101, 161):  # each holds at least three
        double(n)
    assert memory_maps() < limit + 60


def test_equal_arguments_of_other_types_do_not_share_a_program():
    name = compiling.compiled(lambda x: type(x).__name__)
    assert [name(x) for x in (1, 1.0, True)] == ["int", "float", "bool"]


def test_only_the_donated_argument_is_used_up():
    def add(before, pair, after):
        return [x + before["x"] + after for x in pair]

    before, *pair, after = (jax.numpy.full(3, x) for x in (1.0, 2.0, 3.0, 4.0))
    found = compiling.compiled(add, donated=1)({"x": before, "name": "static"}, pair, after)
    np.testing.assert_array_equal(found, [[7] * 3, [8] * 3])
    assert [x.is_deleted() for x in (before, *pair, after)] == [False, True, True, False]
