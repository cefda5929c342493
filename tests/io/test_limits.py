import gzip
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

import jaxsl
from jaxsl.backend import hardware
from jaxsl.io import files as limits
from jaxsl.io.archive import replacing, reserved
from tests.cases import small_instance, sphere


def command(*arguments, before=""):
    code = f"import resource, signal\n{before}\nfrom jaxsl.cli.app import main; main()"
    line = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1 100000000:1\n-1 1:1\n", "100,000,000 columns, and the limit"),
        (b"1," * 1_000_001, "columns, and the limit"),
        (gzip.compress(b"1\n" * 2_000_000) * 11, "22,000,000 rows, and the limit"),
        (gzip.compress(b"1" * 2_000_000) * 30, "unpacks to more than the limit"),
    ],
    ids=["index", "width", "rows", "unpacked"],
)
def test_data_past_a_limit_are_refused(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(limits, "MOST_UNPACKED_BYTES", 50_000_000)
    (tmp_path / "data").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        jaxsl.load_instance(tmp_path / "data")


@pytest.mark.parametrize("effort", [1e9, 1e-9])
def test_effort_has_limits(effort):
    with pytest.raises(ValueError, match=r"limits of 0\.001 and 1000"):
        jaxsl.sample(jax.random.key(0), sphere(), small_instance(), effort=effort)


def test_too_few_steps_have_not_converged():
    result = jaxsl.sample(jax.random.key(0), sphere(), small_instance(), 16, effort=0.01, refine=0)
    assert not result.converged.any()


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/job/step", "job/memory.max"),
        ("4:memory:/job/step", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_an_enclosing_control_group_is_seen(tmp_path, line, file):
    for name, text in {"proc/self/cgroup": line, f"sys/fs/cgroup/{file}": "12345\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert hardware.total_memory(tmp_path) == 12345


@pytest.mark.skipif(sys.platform != "linux", reason="ulimit -v")
@pytest.mark.slow
def test_an_address_limit_is_seen(tmp_path):
    (tmp_path / "wide").write_text("1 900000:1\n-1 1:1\n" * 400)
    cap = "resource.setrlimit(resource.RLIMIT_AS, (5 * 10**9,) * 2)"
    done = command("sample", tmp_path / "wide", before=cap)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "needs about 5.8 GB" in done.stderr


def test_a_second_writer_is_refused_before_it_samples(tmp_path):
    with reserved(tmp_path / "run.npz"):
        done = command("sample", "--out", tmp_path / "run.npz")
    assert done.returncode == 2
    assert "another run is writing it" in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_has_one_writer(tmp_path):
    def second():
        with pytest.raises(OSError, match="another run"):
            jaxsl.sample(jax.random.key(0), sphere(), small_instance(), checkpoint=tmp_path / "c")
        refused.set()

    refused, thread = threading.Event(), threading.Thread(target=second)
    with reserved(tmp_path / "c"):
        thread.start()
        thread.join()
    assert refused.is_set()


def test_a_write_clears_what_a_killed_one_left_and_a_failed_one_names_its_file(tmp_path):
    (tmp_path / ".run[1].npz.0123abcd.part").touch()
    (tmp_path / "run[1].npz").write_text("old")
    with pytest.raises(OSError, match=r"too large.*run\[1\]"), replacing(tmp_path / "run[1].npz"):
        raise OSError(27, "File too large")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_patterns_that_changed_since_the_run_are_not_saved(tmp_path):
    instance = jaxsl.Instance(np.array(small_instance().patterns))
    result = jaxsl.sample(jax.random.key(0), sphere(), instance, 16, refine=0)
    instance.patterns[3] *= -1
    with pytest.raises(ValueError, match="changed in place"):
        result.save(tmp_path / "run.npz")
    instance.patterns[3] *= -1
    result.save(tmp_path / "run.npz")


@pytest.mark.parametrize("unit", [1e-22, 1e-60, 1e12])
def test_units_do_not_matter_without_a_margin(unit):
    patterns = np.asarray(small_instance().patterns, float)
    plain, scaled = (
        jaxsl.sample(jax.random.key(0), sphere(), jaxsl.Instance(x), 16, refine=0)
        for x in (patterns, unit * patterns)
    )
    assert scaled.ok.all()
    np.testing.assert_allclose(scaled.weights, plain.weights, atol=1e-3)
