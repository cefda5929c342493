"""Every contestant on one instance, in turns: the time of an independent sample, and its errors."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.suite.contestants import (
    Arena,
    CompiledHmc,
    Contestant,
    Hmc,
    Localization,
    Score,
    Unavailable,
)
from benchmarks.suite.paper import Paper
from benchmarks.suite.peers import Peer, peers_for
from benchmarks.timing import cores, in_turns, quartiles, timed
from jaxsl.run.planning import has_bfloat16
from tests.oracles import exact

# Fewer independent samples say too little about a sampler's accuracy.
_LEAST_SAMPLES = 8
# The float32 rivals are judged to this rounding.
_ROUNDING = 1e-5


def _accuracy(arena: Arena, score: Score) -> dict[str, float]:
    samples = score.samples
    if samples is None or len(samples) < _LEAST_SAMPLES:
        return {}
    finite = samples[np.isfinite(samples).all(axis=1)]
    bias, distance = exact.distances(arena.instance, finite[:512], arena.reference[::2])
    solved = np.mean((samples @ arena.x.T).min(axis=1) >= arena.kappa - _ROUNDING)
    return {"samples": len(samples), "solved": solved, "bias": bias, "ks": distance}


def race(
    arena: Arena, rounds: int, peers: Path, seconds: float, entered: Callable[[str], bool]
) -> dict[str, dict[str, Any]]:
    """Each contestant's figures, or why it did not run."""
    other = "float32" if has_bfloat16(jax.devices()[0]) else "bfloat16"
    entries: dict[str, Callable[[], Contestant]] = {
        "SL": partial(Localization, arena),
        "SL, VAMP": partial(Localization, arena, method="vamp"),
        f"SL, {other}": partial(Localization, arena, precision=other),
        "HMC": partial(Hmc, arena),
        "Numba HMC": partial(CompiledHmc, arena),
        "paper": partial(Paper, arena, rounds),
        **{name: partial(Peer, name, arena, peers, seconds) for name in peers_for(arena.kappa)},
    }
    entries = {name: make for name, make in entries.items() if name == "SL" or entered(name)}
    rows: dict[str, dict[str, Any]] = {name: {} for name in entries}
    ready: dict[str, Contestant] = {}
    for name, make in entries.items():
        try:
            ready[name], rows[name]["setup_seconds"] = timed(make)
        except Unavailable as reason:
            rows[name]["unavailable"] = str(reason)

    def turn(name: str) -> float:
        try:
            return np.nan if "unavailable" in rows[name] else ready[name].run()
        except Unavailable as reason:
            rows[name]["unavailable"] = str(reason)
            return np.nan

    taken = in_turns({name: partial(turn, name) for name in ready}, rounds)
    for name, contestant in ready.items():
        contestant.close()
        if "unavailable" not in rows[name]:
            score = contestant.score(taken[name])
            rows[name] |= {
                "ms": quartiles(1e3 * score.seconds),
                "lower_bound": score.lower_bound,
                "cores": contestant.cores or cores(),
                "settings": contestant.settings,
                **_accuracy(arena, score),
            }
    return rows
