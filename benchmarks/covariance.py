"""SL on patterns with a known covariance: its cost beside independent ones, and the theory."""

import argparse

import jax
import numpy as np

import jaxsl
from benchmarks.timing import alternate, machine, spread

MODEL, TEACHER = jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(0)), jaxsl.Teacher()


def spectra(n: int) -> dict[str, np.ndarray | None]:
    """Each has the mean 1."""
    power = np.arange(1, n + 1.0) ** -0.7
    return {"flat": None, "0.1 and 1.9": np.array([0.1, 1.9]), "k^−0.7": power / power.mean()}


def run(seed: int, n: int, alpha: float, covariance: np.ndarray | None) -> jaxsl.Result:
    first, second = jax.random.split(jax.random.key(seed))
    instance = jaxsl.random_instance(first, n, alpha, TEACHER, covariance=covariance)
    return jaxsl.sample(second, MODEL, instance, method="amp", progress=False)


def misses(result: jaxsl.Result) -> np.ndarray:
    """Measured less predicted: the overlap at each time, and the generalization error."""
    instance, path = result.instance, result.trajectory
    given = {"teacher": TEACHER, "covariance": instance.covariance}
    overlaps = jaxsl.theory.sl_overlap(MODEL, instance.alpha, path.times, **given).overlap
    error = jaxsl.theory.solve(MODEL, instance.alpha, **given).generalization_error
    return np.append(path.overlap - overlaps, result.summary(False).generalization_error - error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=1000)
    parser.add_argument("--alpha", type=float, default=2.0)
    parser.add_argument("--instances", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    print(machine(), "\n| spectrum | time, over flat | worst overlap | scatter | error | scatter |")
    every = spectra(args.n)
    instances = {name: run(0, args.n, args.alpha, x).instance for name, x in every.items()}
    calls = {
        name: lambda x=x: jaxsl.sample(jax.random.key(0), MODEL, x, method="amp", progress=False)
        for name, x in instances.items()
    }
    seconds = alternate(calls, args.rounds)
    for name, covariance in every.items():
        found = np.array(
            [misses(run(k, args.n, args.alpha, covariance)) for k in range(args.instances)]
        )
        means, scatters = found.mean(axis=0), found.std(axis=0, ddof=1)
        worst = np.argmax(np.abs(means[:-1]))
        cells = " | ".join(f"{x[k]:.4f}" for k in (worst, -1) for x in (means, scatters))
        print(
            f"| {name} | {spread(seconds[name][1:] / seconds['flat'][1:])} | {cells} |", flush=True
        )


if __name__ == "__main__":
    main()
