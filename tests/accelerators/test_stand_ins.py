"""Every job on stand-ins for a GPU and a TPU, and the counts of what an H100 would launch."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.accelerators.jobs import JOBS

slow = pytest.mark.slow
WHEELS = os.environ.get("H100_WHEELS")
needs_the_compiler = pytest.mark.skipif(
    not (WHEELS or importlib.util.find_spec("jax_cuda12_plugin")),
    reason="XLA's GPU compiler, the h100 extra, is not installed. See docs/development.md.",
)
# Between them these have every kernel, and each of the package's main functions.
USUAL = {
    "localization": ["sl", "study", "normal", "theory"],
    "exact moves": ["fit", "evidence", "walls", "single", "slab"],
}
ONLY_ON = {"gpu": ["traced_theory", "traced_threshold"], "tpu": ["float64_table", "on_the_host"]}
OTHERS = [x for x in JOBS if not any(x in some for some in (*USUAL.values(), *ONLY_ON.values()))]


def run(*arguments, devices=2, compiler=False):
    """Return the last line that Python prints, as JSON."""
    env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    if compiler and WHEELS:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [WHEELS, env.get("PYTHONPATH")]))
    line, root = [sys.executable, *map(str, arguments)], Path(__file__).parents[2]
    done = subprocess.run(line, env=env, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def checked_on(platform, cache, jobs, devices=2):
    """Return the names of the programs that the jobs ran there, none of which has a fault."""
    arguments = "-m", "tests.accelerators.jobs", platform, cache, *jobs
    found = run(*arguments, devices=devices, compiler=platform == "gpu")
    assert found["faults"] == []
    return " ".join(found["checked"])


@needs_the_compiler
@pytest.mark.parametrize(
    "jobs",
    [
        pytest.param([*USUAL["localization"], "traced_theory"], id="localization"),
        pytest.param(USUAL["exact moves"], id="exact moves", marks=slow),
        pytest.param([*OTHERS, *ONLY_ON["tpu"], "traced_threshold"], id="others", marks=slow),
    ],
)
def test_every_program_compiles_for_an_h100(tmp_path, jobs):
    assert "advance" in checked_on("gpu", tmp_path, jobs)


@pytest.mark.parametrize(
    "jobs",
    [
        pytest.param([*USUAL["localization"], *ONLY_ON["tpu"]], id="localization"),
        pytest.param(USUAL["exact moves"], id="exact moves", marks=slow),
        pytest.param(OTHERS, id="others", marks=slow),
    ],
)
def test_a_tpu_gets_no_float64_and_no_rounded_product(tmp_path, jobs):
    assert "advance" in checked_on("tpu", tmp_path, jobs)


@slow
def test_the_host_does_the_float64_of_several_tpus(tmp_path):
    assert "_call" in checked_on("tpu", tmp_path, ["slab", "refit", "evidence_with_a_slab"], 3)


COUNTS = """
import json
from benchmarks.h100 import stage_of_sl
stage = stage_of_sl(8192, "bfloat16")
print(json.dumps([[x.kind, x.launches, x.products, x.megabytes] for x in stage.walk()]))
"""


@needs_the_compiler
def test_the_counts_of_a_stage_on_an_h100():
    rest, anchor, iteration = run("-c", COUNTS, devices=1, compiler=True)
    assert (rest[2], anchor[2], iteration[2]) == (0, 1, 2)
    assert rest[3] <= 450
    assert iteration[1] <= 16
    assert 1000 < iteration[3] <= 1350  # its arrays of chains by patterns alone take 750


WITHOUT_A_CPU = """
import sys
from tests.accelerators.stand_in import pretend
pretend("gpu", host_is_hidden=True)
import jax, jaxsl
from jaxsl.cli.app import app
from jaxsl.models import random as random_instance
from jaxsl.run import checkup
random_instance.room_for_patterns = lambda _: 0
assert jaxsl.random_instance(jax.random.key(0), 8, 1.0).m == 8
checkup.accuracy = lambda n: []
checkup.speed = lambda n, sizes: [{"chains": 1, "ms_a_sample": 1.0, "pairs": 1.0}]
app(["checkup", "--json"])
"""


def test_nothing_needs_the_cpu_to_be_visible():
    assert list(run("-c", WITHOUT_A_CPU)["speed"]) == ["gpu"]
