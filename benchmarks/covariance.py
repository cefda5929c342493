"""SL on patterns with a known covariance: its cost beside independent ones, and the theory."""

import argparse

import jax
import numpy as np

import jaxsl
from benchmarks.timing import alternate, machine, spread

MODEL, TEACHER = jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(0)), jaxsl.Teacher()
KEY = jax.random.key(0)


def spectra(n: int) -> dict[str, np.ndarray | None]:
    """Each has the mean 1."""
    power = np.arange(1, n + 1.0) ** -0.7
    return {"flat": None, "0.1 and 1.9": np.array([0.1, 1.9]), "k^−0.7": power / power.mean()}


def overlap_gaps(result: jaxsl.Result) -> dict[str, float]:
    """A column for each time of the run, with the overlap less its prediction."""
    instance, path = result.instance, result.trajectory
    given = {"teacher": TEACHER, "covariance": instance.covariance}
    predicted = jaxsl.theory.sl_overlap(MODEL, instance.alpha, path.times, **given).overlap
    return {f"gap:{k}": gap for k, gap in enumerate(path.overlap - predicted)}


def accuracy(args: argparse.Namespace, covariance: np.ndarray | None) -> str:
    """The mean and the scatter of the overlap's widest gap, and of the generalization error's."""
    frame = jaxsl.study(
        KEY,
        MODEL,
        args.n,
        args.alpha,
        instances=args.instances,
        chains=128,
        teacher=TEACHER,
        covariance=covariance,
        measure=overlap_gaps,
        method="amp",
    )
    assert (frame.error == "").all(), frame.error.max()
    widest = frame[frame.filter(like="gap:").mean().abs().idxmax()]
    error = frame.generalization_error - frame.predicted_generalization_error
    return " | ".join(f"{gap.mean():.4f} | {gap.std():.4f}" for gap in (widest, error))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=1000)
    parser.add_argument("--alpha", type=float, default=2.0)
    parser.add_argument("--instances", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    print(machine(), "\n| spectrum | time, over flat | worst overlap | scatter | error | scatter |")
    every = spectra(args.n)
    instances = {
        name: jaxsl.random_instance(KEY, args.n, args.alpha, TEACHER, covariance=covariance)
        for name, covariance in every.items()
    }
    calls = {
        name: lambda x=x: jaxsl.sample(KEY, MODEL, x, method="amp", progress=False)
        for name, x in instances.items()
    }
    seconds = alternate(calls, args.rounds)
    for name, covariance in every.items():
        cost = spread(seconds[name][1:] / seconds["flat"][1:])
        print(f"| {name} | {cost} | {accuracy(args, covariance)} |", flush=True)


if __name__ == "__main__":
    main()
