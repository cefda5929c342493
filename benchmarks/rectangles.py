"""Batches of normal rectangles: the time beside SciPy's at equal error, and the gradient's.

The covariances have one factor, so each truth is an integral in one dimension.
"""

import argparse

import jax
import numpy as np
from scipy import stats

from benchmarks.timing import alternate, machine, timed
from jaxsl.normal import log_probability
from tests.oracles.one_factor import Case

# SciPy's absolute tolerances. Its default is 1e-5.
_TOLERANCES = (1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8)


def rectangles(n: int, count: int) -> list[Case]:
    """Each coordinate has an upper limit, and half of them a lower one too."""
    rng = np.random.default_rng(n)
    upper, width = rng.normal(0.5, 1, (count, n)), rng.uniform(1, 3, (count, n))
    lower = np.where(rng.random((count, n)) < 0.5, upper - width, -np.inf)
    return list(map(Case, rng.uniform(-0.9, 0.9, (count, n)), lower, upper))


def scipys(cases: list[Case], tolerance: float) -> np.ndarray:
    laws = [stats.multivariate_normal(cov=x.cov, abseps=tolerance, seed=0) for x in cases]
    return np.log(
        [law.cdf(x.upper, lower_limit=x.lower) for law, x in zip(laws, cases, strict=True)]
    )


def measure(n: int, count: int, rounds: int) -> str:
    cases = rectangles(n, count)
    truth = np.array([case.log_p() for case in cases])
    given = [np.array([getattr(x, name) for x in cases]) for name in ("lower", "upper", "cov")]

    def ours(lower: np.ndarray, upper: np.ndarray, cov: np.ndarray) -> jax.Array:
        return log_probability(jax.random.key(0), lower, upper, cov=cov).value

    def error(values: np.ndarray) -> float:
        return float(np.sqrt(np.mean((values - truth) ** 2)))

    value, gradient = jax.jit(ours), jax.jit(jax.grad(lambda *x: ours(*x).sum(), (0, 1, 2)))
    turns = alternate({"value": lambda: value(*given), "slopes": lambda: gradient(*given)}, rounds)
    seconds, slopes = (np.median(x[1:]) for x in turns.values())
    own, ladder = error(np.asarray(value(*given))), []
    for tolerance in _TOLERANCES:
        values, taken = timed(lambda tolerance=tolerance: scipys(cases, tolerance))
        ladder.append((error(values), taken))
        if tolerance <= 1e-5 and (ladder[-1][0] < own or taken > 100 * seconds):
            break
    errors, times = np.log(sorted(ladder)).T
    equal = np.exp(np.interp(np.log(own), errors, times))
    bound = "over " * bool(np.log(own) < errors[0])
    cells = f"{own:.1e}", f"{seconds:.2g}", f"{ladder[2][0]:.1e}", f"{ladder[2][1]:.2g}"
    return f"| {n} | {' | '.join(cells)} | {bound}{equal / seconds:.2g} | {slopes / seconds:.2g} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dimensions", type=int, nargs="+", default=[3, 8])
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print(machine())
    print("| dimensions | error | s | SciPy's | s | its time at our error, over ours | gradient |")
    for n in args.dimensions:
        print(measure(n, args.count, args.rounds), flush=True)


if __name__ == "__main__":
    main()
