"""Gardner's transition, at which the states of one step of breaking become unstable."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array

from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.implicit import implicit
from jaxsl.numerics.newton import Vector
from jaxsl.status import Status, gave_up, or_nan, succeeded
from jaxsl.theory.broken.ansatz import Steps, gradient
from jaxsl.theory.broken.free_entropy import gammas
from jaxsl.theory.broken.saddle import QUADRATURE_TOLERANCE, search
from jaxsl.theory.broken.search import Solution, resumed
from jaxsl.theory.problem import Problem
from jaxsl.theory.thresholds.along_branch import Dat
from jaxsl.theory.thresholds.kind import BrokenKind, Located, Threshold, searched

# A stable range is missed if it is narrower than this share of α.
_NARROWEST = 5e-3
# While a step is under this share of 1 − q₀, its replicon is too small to have a sign.
_YOUNG = 0.05


def _replicon(ansatz: Steps, x: Vector) -> Array:
    first, second = gammas(ansatz.problem, ansatz.alpha, ansatz.levels(x))
    return 1 - first * second


@compiled
def _checks(ansatz: Steps, x: Vector) -> tuple[Array, Array]:
    return _replicon(ansatz, x), ansatz.finer_value(x)


def _equations(problem: Problem, root: Vector) -> Vector:
    ansatz = Steps(problem, jnp.exp(root[-1]), 1)
    return jnp.append(gradient(ansatz, root[:-1]), _replicon(ansatz, root[:-1]))


@compiled
def _measured(problem: Problem, root: Vector) -> dict[str, Array]:
    root = implicit(_equations, problem, root)
    levels = Steps(problem, jnp.exp(root[-1]), 1).levels(root[:-1])
    overlaps = jnp.cumsum(levels.steps)
    mean = overlaps[-1] - levels.sizes @ levels.steps[1:]
    steps = {"overlaps": overlaps, "sizes": levels.sizes}
    return {"alpha": jnp.exp(root[-1]), "overlap": mean, **steps}


class _Loads:
    """The one-step solutions that were tried. As α grows they are symmetric, stable, unstable
    and gone, though either of the middle two may be missing."""

    def __init__(self, problem: Problem, hint: Solution | None) -> None:
        self.problem, self.latest, self.trouble = problem, hint, Status.NO_STABLE_STEP

    def replicon(self, alpha: float) -> float:
        """+∞ where symmetry holds, and −∞ where there is no solution."""
        load = jnp.asarray(alpha, jnp.float64)
        solution = self.latest and resumed(Steps(self.problem, load, 1), self.latest)
        solution = solution or search(self.problem, load, 1)
        if solution.ansatz is None or not succeeded(solution.status):
            self.trouble = solution.status if gave_up(solution.status) else self.trouble
            return np.inf if succeeded(solution.status) and solution.profile else -np.inf
        if solution.profile.gaps[1] > (1 - _YOUNG) * solution.profile.gaps[0]:
            return np.inf
        self.latest = solution
        replicon, finer = _checks(solution.ansatz, jnp.asarray(solution.point))
        self.sound = abs(finer - solution.value) < QUADRATURE_TOLERANCE * (1 + abs(solution.value))
        return float(replicon)


class Gardner(BrokenKind):
    """The replicon of one step falls to 0, after it has been positive."""

    def __check_init__(self) -> None:
        if self.rsb not in (0, 1):
            raise ValueError('The "gardner" threshold is that of one step. Give rsb=1, or no rsb.')

    def relocate(self, problem: Problem, near: Located | None) -> Located:
        if near is None:
            first = Dat().locate(problem)
            if not succeeded(first.status):
                return searched(Status(int(first.status)))
        alpha = near.value if near else 1.1 * first.value
        loads = _Loads(problem, near.solution if near else None)
        low, high = (0.0, np.inf), (np.inf, -np.inf)  # each a load, and its replicon
        for _ in range(40):
            value = loads.replicon(alpha)
            low, high = ((alpha, value), high) if value > 0 else (low, (alpha, value))
            if np.isfinite(low[1] + high[1]) or high[0] < low[0] * (1 + _NARROWEST):
                break
            bracketed = low[0] > 0 and high[0] < np.inf
            alpha = np.sqrt(low[0] * high[0]) if bracketed else alpha * 1.2 ** np.sign(value)
        if not np.isfinite(low[1] + high[1]):
            return searched(loads.trouble)
        ends = low[0], high[0]
        alpha = scipy.optimize.brentq(lambda x: np.clip(loads.replicon(x), -9, 9), *ends, rtol=1e-9)
        if not abs(loads.replicon(alpha)) < 1e-5:
            return searched(Status.FAILED)
        return searched(Status.CONVERGED if loads.sound else Status.QUADRATURE, alpha, loads.latest)

    def with_derivatives(self, problem: Problem, found: Located) -> Threshold:
        code = jnp.asarray(found.status, jnp.int32)
        if found.solution is None:
            nothing = sum(jnp.sum(x) for x in jax.tree.leaves(problem)) * jnp.nan
            return Threshold(code, nothing, nothing)
        root = jnp.append(found.solution.point, np.log(found.value))
        return Threshold(code, **or_nan(code, _measured(problem, root)))
