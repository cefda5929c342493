"""The jobs that read, fit, predict and save. Their files go to the working folder."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from jax.random import key

import jaxsl
from benchmarks.jobs.case import Case, Job, seconds_of, table
from benchmarks.jobs.sampling import SPHERE


def _table(large: bool) -> tuple[str, np.ndarray, np.ndarray, np.ndarray]:
    m, n = (20_000, 50) if large else (500, 10)
    return f"{m:,} × {n}", *table(m, n)


def write_table(large: bool) -> str:
    """Write table.csv, whose last column has the labels, and return its size in words."""
    size, x, _, labels = _table(large)
    pd.DataFrame(x.round(6)).add_prefix("x").assign(y=labels).to_csv("table.csv", index=False)
    return size


def load_instance(large: bool) -> Case:
    size, pandas = write_table(large), seconds_of(lambda: pd.read_csv("table.csv"))
    return Case(size, lambda: jaxsl.load_instance("table.csv"), "pandas", pandas)


def fit_linear(large: bool) -> Case:
    from sklearn.linear_model import BayesianRidge

    size, x, y, _ = _table(large)
    peer = seconds_of(lambda: BayesianRidge().fit(x, y))
    return Case(size, lambda: jaxsl.fit(key(0), x, labels=y), "`BayesianRidge`", peer)


def fit_logistic(large: bool) -> Case:
    from statsmodels.api import Logit, add_constant

    size, x, _, y = _table(large)
    peer = seconds_of(lambda: Logit(y > 0, add_constant(x)).fit(disp=False))
    return Case(size, lambda: jaxsl.fit(key(0), x, labels=y), "statsmodels' `Logit`", peer)


def _estimator(classifies: bool, method: str) -> Job:
    def job(large: bool) -> Case:
        from sklearn.linear_model import BayesianRidge, LogisticRegressionCV

        from jaxsl.estimators import BayesClassifier, BayesRegressor

        size, x, *outcomes = _table(large)
        pair = (
            (BayesClassifier(), LogisticRegressionCV())
            if classifies
            else (BayesRegressor(), BayesianRidge())
        )
        ours, theirs = (functools.partial(one.fit, x, outcomes[classifies]) for one in pair)
        if method != "fit":
            ours, theirs = (functools.partial(getattr(one(), method), x) for one in (ours, theirs))
        return Case(size, ours, f"`{type(pair[1]).__name__}`", seconds_of(theirs))

    return job


def run(large: bool) -> tuple[str, jaxsl.Result]:
    """Return a run of SL, with its size in words."""
    n = 1001 if large else 200
    instance = jaxsl.random_instance(key(0), n, 2.0)
    return f"N = {n}, α = 2", jaxsl.sample(key(1), SPHERE, instance, refine=0)


def _beside_stabilities(use: Callable[[jaxsl.Result, np.ndarray], Any]) -> Job:
    def job(large: bool) -> Case:
        size, result = run(large)
        x, w = (np.asarray(a, float) for a in (result.instance.patterns, result.weights))
        return Case(
            size, lambda: use(result, x), "the stabilities, in NumPy", seconds_of(lambda: w @ x.T)
        )

    return job


def _arrays(path: str) -> dict[str, np.ndarray]:
    with np.load(path) as file:
        return dict(file)


def _saved(size: str, save: Callable[[str], Any]) -> Case:
    def numpy(_: None) -> float:
        arrays = _arrays("saved.npz")
        return seconds_of(lambda: np.savez("bare.npz", **arrays))(None)

    return Case(size, lambda: save("saved.npz"), "`numpy.savez`", numpy)


def _loaded(size: str, save: Callable[[str], Any], load: Callable[[str], Any]) -> Case:
    save("saved.npz")
    return Case(
        size, lambda: load("saved.npz"), "`numpy.load`", seconds_of(lambda: _arrays("saved.npz"))
    )


def _run_file(large: bool) -> tuple[str, Callable[[str], Any]]:
    size, result = run(large)
    return size, result.save


def _potential_file(large: bool) -> tuple[str, Callable[[str], Any]]:
    n = 4001 if large else 1001
    return f"for N = {n}", lambda path: jaxsl.save_potential(path, jaxsl.designed_potential(n))


def _study_file(large: bool) -> tuple[str, Callable[[str], Any]]:
    rows = 400 if large else 8
    options = {"instances": rows, "chains": 8, "refine": 0, "theory": False}
    return f"{rows} rows", lambda path: jaxsl.study(key(0), SPHERE, 60, 1.0, out=path, **options)


def designed_potential(large: bool) -> Case:
    size, save = _potential_file(large)
    case = _loaded(size, save, jaxsl.load_potential)
    return case._replace(call=lambda: jaxsl.designed_potential(4001 if large else 1001))


def use_cache(large: bool) -> Case:
    from pathlib import Path

    count, folder = 2000 if large else 20, Path("cache/jaxsl.programs")
    for part in (folder.parent, folder):
        part.mkdir(0o700)
    for k in range(count):
        (folder / f"{k:064x}.jaxsl").touch()
    listing = seconds_of(lambda: [path.stat() for path in folder.iterdir()])
    return Case(f"{count:,} entries", lambda: jaxsl.use_cache("cache"), "listing them", listing)


JOBS: dict[str, Job] = {
    "load_instance": load_instance,
    "fit, linear": fit_linear,
    "fit, logistic": fit_logistic,
    "BayesRegressor.fit": _estimator(False, "fit"),
    "BayesRegressor.predict": _estimator(False, "predict"),
    "BayesClassifier.fit": _estimator(True, "fit"),
    "BayesClassifier.predict_proba": _estimator(True, "predict_proba"),
    "Result.summary": _beside_stabilities(lambda result, _: result.summary()),
    "Result.predict": _beside_stabilities(jaxsl.Result.predict),
    "Result.save": lambda large: _saved(*_run_file(large)),
    "load_result": lambda large: _loaded(*_run_file(large), jaxsl.load_result),
    "load_study": lambda large: _loaded(*_study_file(large), jaxsl.load_study),
    "save_potential": lambda large: _saved(*_potential_file(large)),
    "load_potential": lambda large: _loaded(*_potential_file(large), jaxsl.load_potential),
    "designed_potential": designed_potential,
    "use_cache": use_cache,
}
