"""The SciPy solver that the theory is timed beside, and how well the two agree.

The SciPy solver has hand-derived equations for one model, adaptive `quad` for its integrals, and
`brentq` for its roots. It is given brackets that hold the answer; jaxsl is given nothing.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import integrate, optimize, special

import jaxsl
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


def scipy_boundary(line: Any) -> np.ndarray:
    """Solve one point in `SPARSE` of jaxsl's SL boundary, within 5% of its r/(1 − r)."""
    points = list(zip(line.parameter, line.alpha, strict=True))[::SPARSE]
    odds = [1 / (1 / scipy_overlap(*point) - 1) for point in points]
    brackets = [(1 / (1 + 1.05 / x), 1 / (1 + 0.95 / x)) for x in odds]
    return np.array([load(k, scipy_sl(k, b)) for (k, _), b in zip(points, brackets, strict=True)])


def main() -> None:
    model, line = sphere(-2.5), theory.phase_boundary(sphere, "sl", -3, -0.05)
    answers = {
        "saddle point": (theory.solve(model, 278).overlap, scipy_overlap(-2.5, 278)),
        "SL threshold": (
            theory.threshold(model, "sl").alpha,
            load(-2.5, scipy_sl(-2.5, (0.1, 0.2))),
        ),
        "SL boundary": (line.alpha[::SPARSE], scipy_boundary(line)),
    }
    for name, (ours, theirs) in answers.items():
        print(f"{name}: they differ by {np.max(np.abs(ours / theirs - 1)):.0e}")


if __name__ == "__main__":
    main()
