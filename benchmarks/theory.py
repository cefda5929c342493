"""The time of the theory, beside a SciPy solver of the same accuracy.

The SciPy solver has hand-derived equations for one model, adaptive `quad` for its integrals, and
`brentq` for its roots. It is given brackets that hold the answer; jaxsl is given nothing.
"""

import argparse
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import integrate, optimize, special

import jaxsl
from benchmarks.timing import alternate, machine, spread
from jaxsl import theory

TOLERANCE = 1e-9
# SciPy solves one point of the boundary in this many, and its time is scaled up to match.
SPARSE = 12


def sphere(kappa: Any) -> jaxsl.Model:
    return jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(kappa))


def average(f: Callable[[float], float]) -> float:
    total = integrate.quad(
        lambda x: f(x) * math.exp(-x * x / 2), -9, 9, epsabs=1e-13, epsrel=TOLERANCE
    )
    return total[0] / math.sqrt(2 * math.pi)


def mills(u: float) -> float:
    return math.sqrt(2 / math.pi) / special.erfcx(-u / math.sqrt(2))


def load(kappa: float, r: float) -> float:
    """The α at which the overlap is r."""
    return r / (1 - r) / average(lambda x: mills((r**0.5 * x - kappa) / (1 - r) ** 0.5) ** 2)


def ratio(kappa: float, r: float, q: float) -> float:
    """α (1 − q)² ⟨(∂g/∂ω)²⟩, which is 1 where t′(q) = 0."""

    def inner(x: float) -> float:
        def integrand(z: float) -> float:
            u = (r**0.5 * x + (q - r) ** 0.5 * z - kappa) / (1 - q) ** 0.5
            h = mills(u)
            return math.exp(special.log_ndtr(u) - before) * (h * (h + u)) ** 2

        before = special.log_ndtr((r**0.5 * x - kappa) / (1 - r) ** 0.5)
        return integrand(0) if q == r else average(integrand)

    return load(kappa, r) * average(inner)


def scipy_overlap(kappa: float, alpha: float) -> float:
    return optimize.brentq(lambda r: load(kappa, r) - alpha, 1e-9, 0.999, rtol=TOLERANCE)


def scipy_sl(kappa: float, bracket: tuple[float, float]) -> float:
    """The overlap at the SL threshold, within the bracket."""

    def excess(r: float) -> float:
        if kappa > -2.0431:  # the transition is continuous
            return ratio(kappa, r, r) - 1
        peak = optimize.minimize_scalar(
            lambda q: -ratio(kappa, r, q), bounds=(r, 0.95), options={"xatol": 1e-4}
        )
        return -peak.fun - 1

    return optimize.brentq(excess, *bracket, rtol=TOLERANCE)


def row(
    name: str,
    ours: Callable[[], Any],
    theirs: Callable[[], Any] | None,
    rounds: int,
    scale: int = 1,
) -> None:
    answers: dict[str, Any] = {}
    contestants = {"jaxsl": lambda: answers.update(ours=ours())}
    if theirs is not None:
        contestants["scipy"] = lambda: answers.update(theirs=theirs())
    seconds = alternate(contestants, rounds)
    cells = [name, f"{seconds['jaxsl'][0]:.3g}", spread(1e3 * seconds["jaxsl"][1:])]
    if theirs is not None:
        gap = np.max(np.abs(answers["ours"] / answers["theirs"] - 1))
        cells += [spread(scale * seconds["scipy"][1:] / seconds["jaxsl"][1:]), f"{gap:.0e}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print(machine())
    print("| task | first call, s | later calls, ms | SciPy's time over ours | difference |")
    print("|---|---|---|---|---|")
    model = sphere(-2.5)
    row(
        "saddle point",
        lambda: theory.solve(model, 278).overlap,
        lambda: scipy_overlap(-2.5, 278),
        rounds,
    )
    row(
        "SL threshold",
        lambda: theory.threshold(model, "sl").alpha,
        lambda: load(-2.5, scipy_sl(-2.5, (0.1, 0.2))),
        rounds,
    )

    lines = []

    def boundary() -> np.ndarray:
        lines.append(theory.phase_boundary(sphere, "sl", -3, -0.05))
        return lines[0].alpha[::SPARSE]

    def scipy_boundary() -> np.ndarray:
        # Each bracket is 5% either way of the answer, in r/(1 − r).
        points = list(zip(lines[0].parameter, lines[0].alpha, strict=True))[::SPARSE]
        odds = [1 / (1 / scipy_overlap(*point) - 1) for point in points]
        brackets = [(1 / (1 + 1.05 / x), 1 / (1 + 0.95 / x)) for x in odds]
        return np.array(
            [load(k, scipy_sl(k, b)) for (k, _), b in zip(points, brackets, strict=True)]
        )

    row("SL boundary", boundary, scipy_boundary, 1, SPARSE)
    diluted, teacher = jaxsl.Model(jaxsl.Diluted(3, 1), jaxsl.Margin(0)), jaxsl.Teacher(0.05)
    row("diluted saddle point", lambda: theory.solve(diluted, 0.5), None, rounds)
    row("the same with a teacher", lambda: theory.solve(diluted, 0.5, teacher), None, rounds)
    row("h_c curve", lambda: theory.dilution_boundary(1, 0.1, 1.9), None, rounds)


if __name__ == "__main__":
    main()
