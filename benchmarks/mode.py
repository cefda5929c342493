"""The mode, in the theory against a plain SciPy solver, and on instances against scikit-learn.

python -m benchmarks.mode
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import integrate, optimize
from sklearn import linear_model, svm
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

import jaxsl
from benchmarks.timing import alternate, machine, spread
from jaxsl import Gaussian, Hinge, Laplace, Linear, Logistic, Model, Teacher
from tests.oracles.zero_temperature import logistic

LOGISTIC, NOISY = Model(Gaussian(3.0), Logistic()), Teacher(noise=0.3)
# Each estimator has its model, teacher and load, and scikit-learn's solver at a given tolerance.
ESTIMATORS: dict[str, tuple[Model, Teacher, float, Callable[[float, int], Any]]] = {
    "logistic regression": (
        LOGISTIC,
        NOISY,
        2.0,
        lambda tol, _: linear_model.LogisticRegression(
            C=9.0, fit_intercept=False, tol=tol, max_iter=10**4
        ),
    ),
    "support vector machine": (
        Model(Gaussian(2.0), Hinge()),
        NOISY,
        2.0,
        lambda tol, _: svm.LinearSVC(
            C=4.0, loss="hinge", fit_intercept=False, tol=tol, max_iter=10**6, random_state=0
        ),
    ),
    "LASSO": (
        Model(Laplace(0.2), Linear(0.2)),
        Teacher(0.1, channel=Linear(0.2)),
        0.5,
        lambda tol, m: linear_model.Lasso(0.2 / m, fit_intercept=False, tol=tol, max_iter=10**6),
    ),
}
# scikit-learn gets the loosest tolerance at which its weights are this close to ours.
ACCURACY = 1e-6


def scipy_curve(loads: np.ndarray) -> np.ndarray:
    """The overlap of logistic regression with its teacher. Each load starts from the last root."""
    found, root = [], (0.0, 2.0, 0.3)
    for alpha in loads:
        overlap, _, root = logistic(alpha, 3.0, 0.3, root)
        found.append(overlap)
    return np.array(found)


def by_quad(alpha: float, start: np.ndarray, scale: float = 3.0, noise: float = 0.3) -> np.ndarray:
    """m, Q and V from `quad`, `brentq` and `fsolve`, with no vectorized code."""

    def equations(x: np.ndarray) -> np.ndarray:
        m, square, variance = x
        left = math.sqrt(1 + noise**2 - m**2 / square)

        def terms(z: float, k: int) -> float:
            omega = math.sqrt(square) * z
            s = optimize.brentq(
                lambda s: s - omega - variance / (1 + math.exp(s)), omega, omega + variance
            )
            g, u = 1 / (1 + math.exp(s)), m * omega / (square * left)
            label, slope = (
                math.erfc(-u / 2**0.5),
                (2 / math.pi) ** 0.5 * math.exp(-u * u / 2) / left,
            )
            values = slope * g, label * g * g, label * g * (1 - g) / (1 + variance * g * (1 - g))
            return alpha * values[k] * math.exp(-z * z / 2) / (2 * math.pi) ** 0.5

        signal, force, precision = (integrate.quad(terms, -9, 9, (k,))[0] for k in range(3))
        new = 1 / (scale**-2 + precision)
        return np.array([signal * new, (signal**2 + force) * new**2, new]) - x

    return optimize.fsolve(equations, start)


def quad_curve(loads: np.ndarray) -> np.ndarray:
    found = [np.array([0.17, 0.55, 8.0])]
    for alpha in loads:
        found.append(by_quad(alpha, found[-1]))
    return np.array(found)[1:, 0]


def learning_curve() -> None:
    loads = np.linspace(0.1, 10, 100)
    calls = {
        "jaxsl": lambda: jaxsl.theory.mode(LOGISTIC, loads, NOISY).teacher_overlap,
        "SciPy with quad and brentq": lambda: quad_curve(loads),
        "SciPy, vectorized on Gauss–Hermite nodes": lambda: scipy_curve(loads),
    }
    seconds = alternate(calls, 3)
    ours = seconds.pop("jaxsl")
    print(f"100 loads: first call {ours[0]:.2f} s, then {spread(ours[1:])} s")
    for name, peer in seconds.items():
        gap = np.abs(calls["jaxsl"]() / calls[name]() - 1).max()
        print(f"{name}: {spread(peer[1:])} s, ratio {spread(ours[1:] / peer[1:])}, {gap:.1g} off")


def instances(name: str, count: int = 64, n: int = 500) -> None:
    model, teacher, alpha, peer_at = ESTIMATORS[name]
    keys = jax.random.split(jax.random.key(0), count)
    batch = jax.vmap(lambda key: jaxsl.random_instance(key, n, alpha, teacher))(keys)
    tables = np.asarray(batch.patterns, float) / n**0.5
    outcomes = np.asarray(batch.labels if batch.targets is None else batch.targets, float)

    def ours() -> np.ndarray:
        return np.asarray(jax.vmap(lambda instance: jaxsl.mode(model, instance))(batch).weights)

    def peer(tol: float, some: int = count) -> np.ndarray:
        fits = (peer_at(tol, batch.m).fit(tables[k], outcomes[k]) for k in range(some))
        with threadpool_limits(1):  # At this size, more threads make it slower.
            return np.array([fit.coef_.ravel() for fit in fits])

    exact = ours()
    for tol in 10.0 ** -np.arange(3, 14):
        gap = np.linalg.norm(peer(tol, 4) - exact[:4]) / np.linalg.norm(exact[:4])
        if gap < ACCURACY:
            break
    first, second = alternate({"jaxsl": ours, "peer": lambda: peer(tol)}, 2).values()
    print(
        f"{name}, {count} instances: {spread(first[1:])} s; scikit-learn {spread(second[1:])} s at "
        f"tol = {tol:g}, {gap:.1g} off; ratio {spread(first[1:] / second[1:])}; "
        f"{np.isfinite(exact).all(axis=1).sum()} converged"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", ConvergenceWarning)
    print(machine())
    learning_curve()
    for estimator in ESTIMATORS:
        instances(estimator)
