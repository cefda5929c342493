"""Real-valued targets: the cost of AMP and of exact moves, and what SL does near its window."""

import argparse
import multiprocessing
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.random import key

import jaxsl
from benchmarks.suite.cost import iterations, pairs
from benchmarks.timing import alternate, machine, spread, timed
from jaxsl import Gaussian, Linear, Magnitude, Model, Sparse, Teacher
from jaxsl.mcmc.diagnostics import mixing
from tests.regressions import nuts, regression

_CHAINS, _DRAWS = 64, 200
_NOISE = 0.02
# It prints the seconds of a first and a second call, and the share of chains that converged.
_SPARSE = """
import time, jax, jaxsl
from sklearn.datasets import load_breast_cancer
x, y = load_breast_cancer(return_X_y=True)
model = jaxsl.Model(jaxsl.Sparse(0.3), jaxsl.Logistic())
instance = jaxsl.Instance((x - x.mean(0)) / x.std(0), 2 * y - 1)
for seed in range({calls}):
    began = time.perf_counter()
    result = jaxsl.sample(jax.random.key(seed), model, instance, 256, budget=100_000)
    took = time.perf_counter() - began
    print(f"{{took:.1f}} s, {{result.converged.mean():.0%}} converged;", end=" ")
"""


def cost(_: argparse.Namespace) -> None:
    """An AMP iteration at N = 1001 with 128 chains, in pairs of bare products."""
    for alpha in (0.5, 2.0):
        calls = {}
        for channel in (Linear(0.2), Magnitude(0.2), jaxsl.Poisson(), jaxsl.StudentT(0.2, 4)):
            instance = jaxsl.random_instance(key(0), 1001, alpha, Teacher(channel=channel))
            calls[repr(channel)] = iterations(Model(Gaussian(), channel), instance, 128)
        seconds = alternate({"pairs": pairs(instance, 128)} | calls, 9)
        for name in calls:
            print(f"α = {alpha:g}, {name}: {spread((seconds[name] / seconds['pairs'])[1:])} pairs")


def _by_nuts(step: int, warmup: int) -> float:
    """Seconds for an effective sample, with a chain on each of two cores."""
    jax.config.update("jax_num_cpu_devices", 2)
    _, instance, terms = regression("poisson", step)
    chains = jax.pmap(nuts(instance, terms, warmup, _CHAINS * _DRAWS // 2))
    draws, took = [timed(lambda k=k: chains(jax.random.split(key(k)))) for k in (0, 1)][1]
    return took / float(mixing(np.asarray(draws)).ess)


def poisson(_: argparse.Namespace) -> None:
    """An effective sample of Poisson regression, with warm-up and without compilation."""
    for step in (10, 1):
        model, instance, _terms = regression("poisson", step)
        runs = [jaxsl.sample(key(k), model, instance, _CHAINS, draws=_DRAWS) for k in range(4)][1:]
        ours = np.median([x.summary(False).seconds / float(mixing(x.draws).ess) for x in runs])
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
            theirs = min(fresh.apply(_by_nuts, [step, warmup]) for warmup in (300, 1000))
        print(f"M = {instance.m}: {1e3 * ours:.3f} ms, {ours / theirs:.2f} of NUTS's")


def sparse(args: argparse.Namespace) -> None:
    """256 chains of sparse logistic regression on the standardized tumours."""
    for folder, calls in ((Path.cwd(), 2), (args.other, 1))[: 1 + bool(args.other)]:
        line = [sys.executable, "-c", _SPARSE.format(calls=calls)]
        print(folder.name, subprocess.check_output(line, cwd=folder, text=True), flush=True)


def _peak() -> int:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def _with_rows(m: int, sparse: bool) -> tuple[float, float]:
    """The seconds of a second call, and what both add to the peak of memory."""
    jax.numpy.zeros(1)
    before, rng = _peak(), np.random.default_rng(0)
    x = rng.standard_normal((m, 30)) + 0.5 * rng.standard_normal((m, 1))
    z = x[:, :8] @ np.linspace(-1, 1, 8) / 30**0.5
    model = Model(Sparse(0.3), Linear(1.0)) if sparse else Model(Gaussian(), jaxsl.Poisson())
    instance = jaxsl.Instance(x, targets=rng.normal(z) if sparse else rng.poisson(np.exp(z)))
    runs = [jaxsl.sample(key(k), model, instance) for k in (0, 1)]
    assert runs[1].converged.all()
    return runs[1].summary(False).seconds, _peak() - before


def rows(_: argparse.Namespace) -> None:
    """50,000 rows of 30 columns over 5,000."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
        for is_sparse, name in enumerate(("Poisson", "sparse linear")):
            small, large = (fresh.apply(_with_rows, [m, is_sparse]) for m in (5000, 50_000))
            print(f"{name}: {large[0]:.1f} s; time and memory {np.divide(large, small).round(1)}")


def _figures(result: jaxsl.Result) -> dict[str, float]:
    instance, w = result.instance, result.weights[result.ok].astype(float)
    residuals = result.stabilities[result.ok] - instance.targets
    return {
        "with_the_teacher": np.mean(w @ np.asarray(instance.teacher_weights)) / instance.n,
        "on": np.mean(w != 0),
        "residual_over_noise": np.std(residuals) / _NOISE,
    }


def _sensing(n: int, alphas: list[float], **options: Any) -> str:
    channel = Linear(_NOISE)
    model, teacher = Model(Sparse(0.2), channel), Teacher(0.2, channel=channel)
    frame = jaxsl.study(key(0), model, n, alphas, teacher=teacher, measure=_figures, **options)
    assert (frame.error == "").all(), frame.error.max()
    point = jaxsl.theory.solve(model, frame.alpha.to_numpy(), teacher)
    outweighed = point.rival.free_entropy > point.free_entropy
    frame["of_the_measure"] = np.where(outweighed, point.rival.overlap, point.overlap)
    overlaps = ["overlap", "with_the_teacher", "of_the_measure"]
    shown = frame[["alpha", "converged", *overlaps, "on", "residual_over_noise"]]
    return shown.round(3).to_string(index=False)


def schedule(_: argparse.Namespace) -> None:
    """Compressed sensing below its window. A fifth of the weights should be on."""
    for tolerance, damping in ((1.0, 0.0), (1.0, 0.3), (0.1, 0.15), (0.002, 0.15), (0.0002, 0.15)):
        given = jaxsl.TunedSchedule(tolerance=tolerance, damping=damping)
        print(given, _sensing(2000, [0.25], instances=1, schedule=given), sep="\n", flush=True)


def window(args: argparse.Namespace) -> None:
    """The same across its window."""
    print(_sensing(args.n, args.alphas, instances=args.instances, chains=8))


def main() -> None:
    parts = {part.__name__: part for part in (cost, poisson, sparse, rows, schedule, window)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--other", type=Path, help="the folder of another version, for sparse")
    parser.add_argument("--n", type=int, default=8000, help="for window, as are the next two")
    parser.add_argument("--alphas", nargs="+", type=float, default=(0.25, 0.31, 0.34, 0.38))
    parser.add_argument("--instances", type=int, default=1)
    args = parser.parse_args()
    print(machine())
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
