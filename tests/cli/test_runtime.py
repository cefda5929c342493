import os
import subprocess
import sys

import pytest

# This runs the command, and counts the programs that XLA compiled because the cache lacked them.
COUNTING = """
import atexit, sys, jax
from jaxsl.cli.app import main
asked, found = [], []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: asked.append(1) if event.endswith("backend_compile_duration") else None)
jax.monitoring.register_event_listener(
    lambda event, **_: found.append(1) if event.endswith("cache_hits") else None)
atexit.register(lambda: print(len(asked) - len(found), file=sys.stderr))
main()
"""


def compiled(flags, cache):
    env = {k: v for k, v in os.environ.items() if "_CACHE_" not in k}
    env |= {"XDG_CACHE_HOME": str(cache), "HOME": str(cache)}
    line = [sys.executable, "-c", COUNTING, "sample", "--n", "60", "--chains", "8", *flags.split()]
    done = subprocess.run(line, env=env, capture_output=True, text=True, check=True)
    return int(done.stderr.split()[-1])


@pytest.mark.parametrize(
    ("flags", "kappa"),
    # Below κ = 0 the warnings ask the theory, even with --no-theory.
    [("--method amp --no-theory", 0.1), pytest.param("", -0.3, marks=pytest.mark.slow)],
)
def test_a_repeated_command_compiles_nothing(tmp_path, flags, kappa):
    assert compiled(flags, tmp_path) > 0
    assert compiled(f"{flags} --seed 1 --kappa {kappa}", tmp_path) == 0


@pytest.mark.slow
def test_a_cache_that_cannot_be_made_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    assert compiled("--method amp --no-theory", tmp_path / "file") > 0
