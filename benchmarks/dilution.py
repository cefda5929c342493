"""AMP with the diluted prior beside the theory."""

import argparse

import jax
import numpy as np

import jaxsl
from jaxsl import theory

SPARSE = jaxsl.Teacher(density=0.05)
POINTS = (
    (1.0, 0.5, None),
    (1.0, 1.0, None),
    (1.0, 0.5, SPARSE),
    (1.0, 1.0, SPARSE),
    (0.1, 0.5, SPARSE),
)
MAX_ITERATIONS = 500


def model(h: float, p: float) -> jaxsl.Model:
    return jaxsl.Model(jaxsl.Diluted(h, p), jaxsl.Margin(0))


def converged_runs(
    h: float, p: float, alpha: float, teacher: jaxsl.Teacher | None, n: int, instances: int
) -> np.ndarray:
    """The overlap and the generalization error of each run that converged."""
    rows = []
    for seed in range(instances):
        instance = jaxsl.random_instance(jax.random.key(seed), n, alpha, teacher)
        fixed = jaxsl.amp(model(h, p), instance, max_iterations=MAX_ITERATIONS)
        if fixed.converged:
            overlap = 0 if teacher is None else np.mean(fixed.mean * instance.teacher_weights)
            rows.append((np.mean(fixed.mean**2), np.arccos(min(float(overlap), 1)) / np.pi))
    return np.array(rows).reshape(-1, 2)


def accuracy(n: int, instances: int) -> None:
    print("| p | α | labels | h/h_c | converged | q: AMP | q: theory | ε: AMP | ε: theory |")
    print("|---" * 9 + "|")
    for p, alpha, teacher in POINTS:
        for share in (0.25, 0.5):
            h = share * float(theory.critical_dilution(p, alpha, teacher).h)
            runs, point = (
                converged_runs(h, p, alpha, teacher, n, instances),
                theory.solve(model(h, p), alpha, teacher),
            )
            overlap, error = runs.mean(axis=0)
            errors = f"{error:.3f} | {point.generalization_error:.3f}" if teacher else " | "
            labels = "teacher" if teacher else "random"
            print(
                f"| {p:g} | {alpha:g} | {labels} | {share} | {len(runs)} of {instances} | "
                f"{overlap:.3f} | {point.overlap:.3f} | {errors} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=1000)
    parser.add_argument("--instances", type=int, default=20)
    args = parser.parse_args()
    accuracy(args.n, args.instances)


if __name__ == "__main__":
    main()
