"""Broken symmetry: its cost beside nested sums, its lines, and its overlap beside HMC's."""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxsl
from benchmarks.timing import alternate, machine, timed
from jaxsl import theory
from jaxsl.theory.broken.ansatz import Profile, Steps
from jaxsl.theory.problem import make_problem
from tests.cases import sphere
from tests.oracles import exact, nested

PARTS = "speed", "lines", "hmc"


def speed() -> None:
    """Print seconds after compilation, and the answers."""
    tasks = {
        "saddle point, 1 step": (
            lambda: theory.solve(sphere(-1), 9.5, rsb=1).free_entropy,
            lambda: nested.one_step(-1, 9.5, [0.6, 0.9, 0.3])[0],
        )
    }
    for rsb in (1, 3, "full"):
        tasks[f"capacity, rsb={rsb}"] = (
            lambda rsb=rsb: theory.threshold(sphere(-1.12), "capacity", rsb=rsb).alpha,
            functools.partial(nested.capacity, -1.12, rsb) if rsb != "full" else lambda: np.nan,
        )
    for name, (ours, theirs) in tasks.items():
        first = timed(ours)[1]
        (value, seconds), (other, its) = timed(ours), timed(theirs)
        print(f"{name}: {value:.7f} in {seconds:.3g} s ({first:.0f} s at first);", end=" ")
        print(f"SciPy {other:.7f} in {its:.3g} s", flush=True)
    with jax.enable_x64(True):
        problem, calls = make_problem(sphere(-1), None, 1.0), {}
        for k in (2, 20):
            ansatz = Steps(problem, jnp.float64(9.5), k)
            levels = np.linspace(0.37, 0.11, k + 1), np.linspace(0.23, 0.3, k), np.zeros(k + 1)
            x = ansatz.coordinates(Profile(*levels, np.zeros(1)))
            calls[str(k)] = functools.partial(jax.jit(lambda x, a=ansatz: a.value(x)), x)
        few, many = alternate(calls, 9).values()
    print(f"φ at k = 20 over k = 2: {np.median((many / few)[1:]):.1f}")


def lines() -> None:
    """Print the capacity by the number of steps, and Gardner's line."""
    for rsb in (1, 3, "full"):
        x = theory.threshold(sphere(-1.12), "capacity", rsb=rsb)
        print(f"κ = −1.12, rsb={rsb}: {x.alpha:.6f} ± {x.error}, {x.contacts:.3f} contacts")
    for kind, rsb in (("gardner", 0), ("capacity", 1), ("capacity", "full")):
        line = theory.phase_boundary(sphere, kind, -2.5, -0.3, points=12, rsb=rsb)
        print(kind, rsb, line.parameter.round(1), line.alpha.round(4), flush=True)
    print([f"{theory.threshold(sphere(k), 'capacity').alpha:.4f}" for k in line.parameter.tolist()])


def overlaps(instances: int) -> None:
    """Print the overlaps of long exact chains at κ = −1 and α = 9.5, beside the predictions.

    Each chain starts from an SL sample of its own, so chains may be in pieces that no path joins.
    """
    for point in (theory.solve(sphere(-1), 9.5, rsb=k) for k in (0, 1)):
        print(f"predicted: {point.overlap:.4f}, from {point.overlaps}")
    for n in (50, 100, 200):
        found = []
        for key in map(jax.random.key, range(instances)):
            instance = jaxsl.random_instance(key, n, 9.5)
            weights = jaxsl.sample(key, sphere(-1), instance, 16, refine=0).weights.astype(float)
            starts = weights[(weights @ exact.signed(instance).T >= -1).all(axis=1)][:4]
            if len(starts) > 1:
                runs = [
                    exact.exact_samples(instance, -1.0, w, 400, k, 100)
                    for k, w in enumerate(starts)
                ]
                within = np.mean([exact.chain_overlap(run) for run in runs])
                found.append((within, exact.overlap([run.mean(axis=0) for run in runs])))
        means, errors = np.mean(found, 0), np.std(found, 0, ddof=1) / len(found) ** 0.5
        cells = " | ".join(f"{x:.3f} ± {e:.3f}" for x, e in zip(means, errors, strict=True))
        print(f"| {n} | {len(found)} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--instances", type=int, default=6)
    args = parser.parse_args()
    print(machine())
    if "speed" in args.parts:
        speed()
    if "lines" in args.parts:
        lines()
    if "hmc" in args.parts:
        overlaps(args.instances)


if __name__ == "__main__":
    main()
