"""The host's share of a warm call: the part of it that no accelerator would shorten.

With BLAS held to one thread, that is the processor time of the calling thread over that of the
whole process. It is measured on the CPU, in a process of its own.
"""

import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from sklearn.datasets import load_breast_cancer

import jaxsl
from benchmarks.timing import quartiles


def _calls(n: int, chains: int) -> Iterator[tuple[str, Callable[[], Any]]]:
    key = jax.random.key(0)
    model = jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(-2.1))
    instance = jaxsl.random_instance(key, n, 5.0)
    sample = functools.partial(jaxsl.sample, key, chains=chains)
    in_numpy = jaxsl.Instance(np.array(instance.patterns, float), np.array(instance.labels))
    yield "SL", lambda: sample(model, instance)
    yield "SL, from NumPy's float64", lambda: sample(model, in_numpy)
    yield "localize", lambda: jax.block_until_ready(jaxsl.localize(key, model, instance, chains))
    yield "SL with VAMP", lambda: sample(model, instance, method="vamp")
    yield "HMC on the sphere", lambda: sample(model, instance, method="hmc", geometry="sphere")
    table = jaxsl.Model(jaxsl.Gaussian(), jaxsl.Logistic())
    x, y = load_breast_cancer(return_X_y=True)
    tumours = jaxsl.Instance((x - x.mean(0)) / x.std(0), 2 * y - 1)
    yield "whitened HMC", lambda: sample(table, tumours)
    yield "whitened HMC, 4,096 chains", lambda: sample(table, tumours, chains=4096)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((20_000, 200)) + 0.3 * rng.standard_normal((20_000, 1))
    large = jaxsl.Instance(x, np.sign(x @ rng.normal(0, 0.1, 200) + rng.logistic(size=len(x))))
    yield "whitened HMC, 20,000 × 200", lambda: sample(table, large)
    yield "evidence", lambda: jaxsl.evidence(key, table, tumours)
    spins = jaxsl.Model(jaxsl.Binary(), jaxsl.LogBarrier(2))
    small = jaxsl.random_instance(key, 100, 0.4)
    yield "single weights", lambda: sample(spins, small)
    yield "annealing", lambda: sample(spins, small, method="anneal")
    with tempfile.TemporaryDirectory() as folder:
        jaxsl.use_cache(folder)
        yield "SL, with use_cache()", lambda: sample(model, instance)


def _times(call: Callable[[], Any]) -> tuple[float, float]:
    thread, process = time.thread_time(), time.process_time()
    call()
    return time.thread_time() - thread, time.process_time() - process


def measure(n: int, chains: int, rounds: int) -> list[dict[str, Any]]:
    """For each sampler, the host's milliseconds and its share in percent."""
    threads = {f"{name}_NUM_THREADS": "1" for name in ("OPENBLAS", "MKL", "OMP")}
    line = [sys.executable, "-m", __name__, *map(str, (n, chains, rounds))]
    environment = os.environ | threads | {"JAX_PLATFORMS": "cpu"}
    return json.loads(subprocess.check_output(line, env=environment))


if __name__ == "__main__":
    n, chains, rounds = map(int, sys.argv[1:])
    rows = []
    for name, call in _calls(n, chains):
        host, whole = np.transpose([_times(call) for _ in range(1 + rounds)][1:])
        shares = quartiles(100 * host / whole)
        rows.append({"call": name, "ms": quartiles(1e3 * host), "percent": shares})
    print(json.dumps(rows))
