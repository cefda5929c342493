"""A run keeps to its device: its verdicts, its memory, and the tests that wait for the host."""

import dataclasses
import tracemalloc
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.random import key
from typer.testing import CliRunner

import jaxsl
from jaxsl.backend import cache as store
from jaxsl.backend import compiling
from jaxsl.cli.app import app
from jaxsl.devices import place
from jaxsl.judging import exact_stabilities, judge, verdicts
from jaxsl.run import sample as engine
from jaxsl.stage import source_of
from tests.cases import small_instance, small_run, sphere


@pytest.mark.parametrize(
    "factor", [jaxsl.Margin(-3.3), jaxsl.Window(3.3), jaxsl.ErrorCount(1, -3.3)]
)
def test_verdicts_within_rounding_of_a_wall_are_those_of_float64(factor):
    rng, model = np.random.default_rng(0), jaxsl.Model(jaxsl.Gaussian(), factor)
    weights, rows = rng.normal(size=(50, 400)).astype("f"), 0.2 * rng.normal(size=(52, 400))
    w = weights.astype(float)
    wanted = -3.3 + rng.choice([-1e-10, 1e-10], 50)
    rows[:50] += ((20 * wanted - np.vecdot(rows[:50], w)) / np.vecdot(w, w))[:, None] * w
    rows[50], rows[51] = 0, 1e-30 * rows[51]
    instance = jaxsl.Instance(rows)
    ok, errors = verdicts(source_of(model, instance, place(instance, None, None)), weights).values()
    expected = judge(model, w, exact_stabilities(instance, weights))
    np.testing.assert_array_equal([ok, errors], expected)
    np.testing.assert_array_equal(errors, wanted < -3.3)


def test_ties_and_near_ties_in_float32_patterns_never_reach_the_host(monkeypatch):
    rng, model = np.random.default_rng(0), jaxsl.Model(jaxsl.Binary(), jaxsl.ErrorCount(1, 0.2))
    weights, rows = (rng.choice(np.float32([-1, 1]), (k, 100)) for k in (50, 300))
    rows[::2, 0] += rng.choice(np.float32([-1, 1]), 150) * 2**-22
    instance = jaxsl.Instance(rows)
    s = exact_stabilities(instance, weights)
    assert (s == 0.2).any()
    assert ((s < 0.2) & (s > 0.2 - 1e-7)).any()
    monkeypatch.setattr("jaxsl.judging._stabilities", None)
    found = verdicts(source_of(model, instance, place(instance, None, None)), weights)
    np.testing.assert_array_equal(found["errors"], (s < 0.2).sum(axis=1))


def test_a_warm_call_is_a_few_programs_and_builds_no_key(tmp_path, monkeypatch):
    def run():
        return jaxsl.sample(key(1), sphere(), small_instance(), 16, refine=0)

    monkeypatch.setattr(compiling, "store", store.Files(tmp_path))
    run()
    calls, get = [], compiling._programs.get
    monkeypatch.setattr(store, "key_of", None)
    monkeypatch.setattr(compiling._programs, "get", lambda *x: calls.append(x[0][0]) or get(*x))
    assert run().ok.any()
    assert len(set(calls)) <= 12


@pytest.mark.slow
def test_numpy_holds_a_few_copies_of_the_weights_however_many_the_patterns():
    instance = jaxsl.random_instance(key(0), 200, 40.0)
    jaxsl.sample(key(0), sphere(-2.5), instance, 256)
    tracemalloc.start()
    result = jaxsl.sample(key(0), sphere(-2.5), instance, 2048)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * result.weights.nbytes


def test_the_host_is_not_asked_for_the_memory_of_an_accelerator(monkeypatch):
    """These patterns and chains fill 8 GB of a card, and their weights 0.4 GB of the host."""
    card = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 60e9})
    placement = SimpleNamespace(home=card, devices=[card], pattern_shards=1)
    plan = dataclasses.replace(small_run()._plan, chains=8192, batch=8192)
    instance = SimpleNamespace(m=20_000, n=4000)
    monkeypatch.setattr("jaxsl.backend.hardware.total_memory", lambda: 8e9)
    plan.check_memory(instance, placement)
    with pytest.raises(MemoryError, match="this process can have"):
        dataclasses.replace(plan, chains=10**6).check_memory(instance, placement)
    card.platform = "cpu"
    with pytest.raises(MemoryError, match="this process can have"):
        plan.check_memory(instance, placement)


def test_a_full_device_is_one_message(monkeypatch):
    def full(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 8 GB.\nBuffers")

    monkeypatch.setattr(engine, "execute", full)
    done = CliRunner().invoke(
        app, ["sample", "--n", "60", "--alpha", "1", "--chains", "16", "--no-theory"]
    )
    assert (done.exit_code, done.stderr.count("\n")) == (2, 1)
    assert "--batch" in done.stderr
    monkeypatch.setattr("jaxsl.run.plan.room_on", lambda _: 1000)
    with pytest.raises(MemoryError, match="on its device"):
        jaxsl.sample(key(0), sphere(), small_instance(), 16)


@pytest.mark.slow
def test_the_checkup_passes():
    done = CliRunner().invoke(app, ["checkup", "--n", "200", "--chains", "32"])
    assert done.exit_code == 0, done.output


@pytest.mark.parametrize("m", [16_385, 32_769])
def test_no_row_of_a_tall_thin_table_is_lost(m, monkeypatch):
    """jaxlib 0.10.2 gets the last row of some fused sums wrong at these sizes (jax issue 39103)."""
    monkeypatch.setattr("jaxsl.patterns.linear_map.padded_rows", lambda m, _: m)
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((m, 3), "f4"), rng.standard_normal((4, 3), "f4")
    instance, model = jaxsl.Instance(x), jaxsl.Model(jaxsl.Gaussian(), jaxsl.Margin(0))
    source = source_of(model, instance, place(instance, None, None))
    np.testing.assert_allclose(source.patterns.norms, np.mean(x**2, axis=1), rtol=1e-5)
    errors = verdicts(source, weights)["errors"]
    np.testing.assert_array_equal(errors, np.sum(x.astype(float) @ weights.T < 0, axis=0))
