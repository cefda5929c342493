"""The benchmarks' measure of an independent sample, and their checks of fitted constants."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import typer

import jaxsl
from benchmarks.constants.__main__ import CHECKS
from benchmarks.jobs.measure import JOBS
from benchmarks.suite.correlation import correlation_time
from jaxsl.cli.app import app


def autoregressive(rho, draws, overlap=0.3, n=4000):
    rng = np.random.default_rng(0)
    chain = [rng.normal(size=(2, n))]
    for _ in range(draws - 1):
        chain.append(rho * chain[-1] + np.sqrt(1 - rho**2) * rng.normal(size=(2, n)))
    return np.sqrt(overlap) + np.sqrt(1 - overlap) * np.stack(chain, axis=1)


@pytest.mark.parametrize(
    ("rho", "draws", "mixed"), [(0.0, 4, True), (0.7, 40, True), (0.999, 10, False)]
)
def test_the_correlation_time_of_an_autoregressive_chain(rho, draws, mixed):
    time, died_out = correlation_time(autoregressive(rho, draws), 0.3)
    assert time == pytest.approx((1 + rho) / (1 - rho), rel=0.05)
    assert died_out == mixed


def test_anticorrelated_draws_count_as_no_more_than_independent():
    assert correlation_time(autoregressive(-0.6, 10), 0.3) == (1.0, True)


def test_every_public_function_and_command_is_timed():
    rooms = {"": jaxsl, "theory.": jaxsl.theory, "normal.": jaxsl.normal, "plots.": jaxsl.plots}
    public = {
        prefix + name
        for prefix, room in rooms.items()
        for name in room.__all__
        if inspect.isfunction(getattr(room, name))
    }
    public |= {f"jaxsl {name}" for name in typer.main.get_command(app).commands}
    assert public - {name.partition(",")[0] for name in JOBS} == set()


def test_every_check_that_a_fitted_constant_names_exists():
    source = "".join(path.read_text("utf-8") for path in Path(jaxsl.__file__).parent.rglob("*.py"))
    named = re.findall(r"`python -m benchmarks\.constants ([^`]+)`", source)
    assert set(" ".join(named).split()) == set(CHECKS)
