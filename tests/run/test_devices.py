"""Four virtual devices, and two processes. JAX fixes its devices at start, so each is a program."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from jax.random import key
from typer.testing import CliRunner

import jaxsl
from jaxsl import devices
from jaxsl.cli.app import app
from tests.cases import small_instance, sphere

COMMAND = "sample --n 62 --kappa 0.2 --chains 7 --method amp --no-theory"


def on_cpus(count):
    return os.environ | {"JAX_NUM_CPU_DEVICES": str(count), "JAX_PLATFORMS": "cpu"}


def spread(*names):
    line = [sys.executable, Path(__file__).with_name("spread.py"), *names]
    done = subprocess.run(line, env=on_cpus(4), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def on_four_devices(*names):
    found = spread(*names)
    for case in found.values():
        assert case["ok"] == case["ok on one"]
        assert any(case["ok"])
    return found


@pytest.mark.slow
def test_four_devices_give_the_samples_of_one():
    found = on_four_devices("chains", "uneven")
    assert max(found["chains"]["gaps"] + found["uneven"]["gaps"]) < 1e-3
    assert (found["chains"]["chains"], found["chains"]["patterns"]) == (2, 32)
    assert found["uneven"]["patterns"] == 16


@pytest.mark.slow
def test_every_method_on_four_devices():
    found = on_four_devices("patterns", "few", "hmc", "whitened", "binary", "anneal")
    assert found["patterns"]["patterns"] == 8  # one device has room for only a third
    assert max(found["patterns"]["gaps"] + found["few"]["gaps"]) < 1e-3
    for name in ("hmc", "binary", "anneal"):  # a bounce or a flip can magnify rounding
        assert np.median(found[name]["gaps"]) < 1e-2


@pytest.mark.slow
def test_devices_that_each_factor_many_matrices_do_not_wait_for_each_other():
    assert np.median(on_four_devices("slab")["slab"]["gaps"]) < 1e-2


@pytest.mark.slow
def test_four_devices_give_the_evidence_of_one():
    (one, its_error), (many, error) = spread("evidence")["evidence"]
    assert abs(many - one) < 0.1 * error  # they share a key, and differ only by rounding
    assert error == pytest.approx(its_error, rel=0.01)


def on_two_processes(*flags):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    line = [sys.executable, "-m", "jaxsl", *COMMAND.split(), "--coordinator", address]
    children = [
        subprocess.Popen(
            [*line, "--processes", "2", "--process-id", str(k), *own.split()],
            env=on_cpus(2), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True,
        )
        for k, own in enumerate(flags)
    ]  # fmt: skip
    try:
        return [(*child.communicate(timeout=600), child.returncode) for child in children]
    finally:
        for child in children:
            child.kill()


@pytest.mark.slow
def test_two_processes_give_the_samples_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    flags = f"--pattern-shards 2 --json --out {tmp_path}/two.npz"
    first, second = on_two_processes(flags, flags)
    assert (first[2], second[2]) == (0, 0), first[1]
    assert json.loads(first[0])["solved"] == 7
    assert second[0] == ""
    assert not list(tmp_path.glob("cache/**/*-cache"))  # which only process 0 would have
    CliRunner().invoke(app, f"{COMMAND} --out {tmp_path}/one.npz".split())
    one, two = (np.load(tmp_path / name)["weights"] for name in ("one.npz", "two.npz"))
    np.testing.assert_allclose(two, one, atol=1e-3)


@pytest.mark.slow
def test_processes_with_different_seeds_are_refused():
    for _, errors, status in on_two_processes("--seed 0", "--seed 1"):
        assert status == 2
        assert "must be the same in all" in errors


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": 10_000}, "JAX finds"),
        ({"devices": 0}, "at least 1"),
        ({"devices": "gpu"}, "a list from jax.devices"),
        ({"devices": 1, "pattern_shards": 2}, "must divide"),
    ],
)
def test_impossible_placements_are_explained(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxsl.sample(key(0), sphere(), small_instance(), **options)


def test_patterns_that_no_device_can_hold_are_refused(monkeypatch):
    monkeypatch.setattr(devices, "room_for_patterns", lambda device: 10)
    with pytest.raises(MemoryError, match="have room for"):
        jaxsl.sample(key(0), sphere(), small_instance())
