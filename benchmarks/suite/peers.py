"""The installable peers, each driven as a program in an environment of their own."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.suite.contestants import Arena, Chain, Unavailable
from tests.oracles.exact import signed

HOW_TO_INSTALL = "python3.11 -m venv .peers && .peers/bin/pip install -r benchmarks/suite/peers.txt"


class Peer(Chain):
    """A peer's chain. Only the time that the peer itself measures is counted."""

    def __init__(self, name: str, arena: Arena, python: Path, seconds: float) -> None:
        super().__init__(arena)
        if not python.exists():
            raise Unavailable(f"not installed; run `{HOW_TO_INSTALL}`")
        self.seconds, self.cores = seconds, None if name in ("botorch", "geosss") else 1
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name)
        problem = {"x": signed(arena.instance), "starts": arena.starts.astype(np.float64)}
        np.savez(self.folder / "problem.npz", kappa=arena.kappa, **problem)
        line = [python, Path(__file__).with_name("peer_worker.py"), name, self.folder]
        with (self.folder / "errors").open("w") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            self.worker = subprocess.Popen(line, text=True, bufsize=1, **pipes)
        self.settings = f"version {self._answer()}"

    def _answer(self) -> str:
        answer = self.worker.stdout.readline().strip()
        if not answer:
            last = (self.folder / "errors").read_text().strip().rpartition("\n")[2]
            raise Unavailable(last or f"it exited with status {self.worker.wait()}")
        return answer

    def run(self) -> float:
        print(self.seconds, file=self.worker.stdin)
        seconds, draws = float(self._answer()), np.load(self.folder / "draws.npy")
        self.parts.append(draws / np.sqrt(np.mean(draws**2, axis=-1, keepdims=True)))
        return seconds

    def close(self) -> None:
        self.worker.communicate()
        self._scratch.cleanup()


def peers_for(kappa: float) -> tuple[str, ...]:
    """At κ = 0 the solutions are a cone, which samplers of truncated Gaussians can take."""
    return ("hopsy", "botorch", "tmg-hmc") if kappa == 0 else ("geosss",)
