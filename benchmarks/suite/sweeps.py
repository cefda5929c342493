"""The time of SL against N, α and the number of chains."""

from functools import partial
from typing import Any

import jax

import jaxsl
from benchmarks.timing import alternate, quartiles


def sweep(points: list[dict[str, Any]], rounds: int) -> list[dict[str, Any]]:
    """Each point has kappa, alpha, n and chains. They take turns."""
    runs: dict[str, jaxsl.Result] = {}

    def draw(name: str, *arguments: Any) -> None:
        runs[name] = jaxsl.sample(jax.random.key(1), *arguments, method="amp")

    calls = {}
    for point in points:
        model = jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(point["kappa"]))
        instance = jaxsl.random_instance(jax.random.key(0), point["n"], point["alpha"])
        calls[str(point)] = partial(draw, str(point), model, instance, point["chains"])
    seconds, rows = alternate(calls, rounds), []
    for point in points:
        summary, ms = runs[str(point)].summary(theory=False), 1e3 * seconds[str(point)][1:]
        figures = {
            "ms": quartiles(ms / point["chains"]),
            "ms_an_iteration": quartiles(ms / summary.iterations),
            "solved": summary.solved / summary.chains,
            "precision": runs[str(point)].settings["precision"],
        }
        rows.append(point | figures)
    return rows
