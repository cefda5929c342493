"""What many sizes and many instances cost: compilation, memory maps, padding, and `vmap`."""

import argparse
import functools
import multiprocessing
import resource
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_breast_cancer

import jaxsl
from benchmarks.suite.cost import pairs
from benchmarks.timing import alternate, spread
from jaxsl.backend.hardware import memory_maps
from jaxsl.backend.padding import padded_rows

SPHERE = jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(0))
BARRIER = jaxsl.Model(jaxsl.Binary(), jaxsl.LogBarrier(2))
LOGISTIC = jaxsl.Model(jaxsl.Gaussian(), jaxsl.Logistic())
CALLS: dict[str, Callable[[Any, jaxsl.Instance], Any]] = {
    "sample": lambda key, x: jaxsl.sample(key, SPHERE, x).predict(x),
    "VAMP": lambda key, x: jaxsl.sample(key, SPHERE, x, 16, method="vamp"),
    "HMC on the sphere": lambda key, x: jaxsl.sample(key, SPHERE, x, 16, method="hmc", draws=4),
    "whitened HMC": lambda key, x: jaxsl.sample(
        key, LOGISTIC, x, 32, method="hmc", geometry="whitened"
    ),
    "annealing": lambda key, x: jaxsl.sample(key, BARRIER, x, 4, method="anneal", effort=0.05),
    "amp": lambda key, x: jaxsl.amp(SPHERE, x),
    "evidence": lambda key, x: jaxsl.evidence(key, LOGISTIC, x),
}


def _compiling(calls: Iterable[Callable[[], Any]]) -> np.ndarray:
    """The seconds of tracing, lowering and compiling, up to the end of each call."""
    jax.config.update("jax_enable_compilation_cache", False)
    spans, totals = [], []

    def listen(event: str, start: float, end: float, **_: Any) -> None:
        if "/compile/" in event:
            spans.append((start, end))

    jax.monitoring.register_event_time_span_listener(listen)
    for call in calls:
        call()
        total, reached = 0.0, 0.0
        for start, end in sorted(spans):  # traces nest
            total, reached = total + max(end - max(start, reached), 0), max(reached, end)
        totals.append(total)
    return np.array(totals)


def _over_loads(name: str) -> np.ndarray:
    def run(alpha: float) -> None:
        key = jax.random.key(0)
        CALLS[name](key, jaxsl.random_instance(key, 200, alpha))

    return _compiling(functools.partial(run, alpha) for alpha in np.linspace(0.6, 1.2, 12))


def _over_folds(model: jaxsl.Model) -> np.ndarray:
    x, y = load_breast_cancer(return_X_y=True)
    x, y = (x - x.mean(0)) / x.std(0), 2 * y - 1

    def run(held_out: np.ndarray) -> None:
        kept = np.setdiff1d(np.arange(len(y)), held_out)
        result = jaxsl.sample(jax.random.key(0), model, jaxsl.Instance(x[kept], y[kept]))
        result.predict(x[held_out])

    folds = np.array_split(np.arange(len(y)), 5)
    return _compiling(functools.partial(run, fold) for fold in folds)


def _afresh(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def loads() -> None:
    """Twelve from α = 0.6 to 1.2 at N = 200, with their instances, and five folds of a table."""
    cases = [(f"loads, {name}", _over_loads, name) for name in CALLS]
    cases += [(f"folds, {model.factor!r}", _over_folds, model) for model in (LOGISTIC, SPHERE)]
    for name, *task in cases:
        first, *_, every = _afresh(*task)
        print(f"{name}: the first compiles for {first:.1f} s, all for {every / first:.2f} times it")


def maps() -> None:
    """A loop over 150 values of N."""
    most = 0
    for n in range(150, 300):
        key = jax.random.key(n)
        assert jaxsl.sample(key, SPHERE, jaxsl.random_instance(key, n, 0.5), 16).solved.any()
        most = max(most, memory_maps())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(f"150 sizes: at most {most:,} memory maps, and {peak:,.0f} MB")


def padding() -> None:
    """A product with the most padding that there is, over one without."""
    m = max(range(2049, 4097), key=lambda m: padded_rows(m, 1001) / m)
    sizes = m, padded_rows(m, 1001)
    calls = {str(k): pairs(jaxsl.Instance(np.ones((k, 1001), "f4")), 128) for k in sizes}
    plain, padded = (seconds[1:] for seconds in alternate(calls, 21).values())
    print(f"{sizes[1]} rows over {m}: {spread(padded / plain)}")


def _mapped(model: jaxsl.Model, n: int, alpha: float, chains: int) -> np.ndarray:
    keys = list(jax.random.split(jax.random.key(0), 8))
    instances = [jaxsl.random_instance(key, n, alpha) for key in keys]
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *zip(keys, instances, strict=True))

    def one(key: Any, instance: jaxsl.Instance) -> Any:
        return jaxsl.localize(key, model, instance, chains)

    calls = {
        "alone": lambda: list(map(one, keys, instances)),
        "together": lambda: jax.vmap(one)(*stacked),
    }
    alone, together = (seconds[1:] for seconds in alternate(calls, 7).values())
    return together / alone


def mapped() -> None:
    """Eight instances under `vmap`, over the same one by one."""
    for case in ((SPHERE, 200, 1.0, 16), (SPHERE, 1001, 1.0, 128), (BARRIER, 501, 0.5, 16)):
        print("{!r}, N = {}, α = {}, {} chains:".format(*case), spread(_mapped(*case)), flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (loads, maps, padding, mapped)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().parts:
        parts[name]()


if __name__ == "__main__":
    main()
