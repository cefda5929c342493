"""Running a peer, in its own environment, at several settings."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxsl
from jaxsl.models.instance import offsets_of
from tests.oracles.exact import signed


def peer_runs(
    python: Path,
    peer: str,
    trials: list[dict[str, Any]],
    instance: jaxsl.Instance,
    start: np.ndarray,
) -> Iterator[tuple[float, np.ndarray, dict[str, Any]]]:
    """For each trial that runs: its seconds, its draws, and its settings."""
    with tempfile.TemporaryDirectory() as folder:
        problem = {"x": signed(instance), "bounds": offsets_of(instance), "start": start}
        np.savez(f"{folder}/problem.npz", **problem)
        for trial in trials:
            line = python, Path(__file__).with_name("peer_worker.py"), folder, peer
            done = subprocess.run([*line, json.dumps(trial)], capture_output=True, text=True)
            if done.returncode:
                print(f"  {trial} failed: {done.stderr.strip().rpartition(chr(10))[2]}")
                continue
            yield float(done.stdout.split()[-1]), np.load(f"{folder}/draws.npy"), trial
