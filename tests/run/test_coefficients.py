"""Coefficients in a table's own units, against least squares."""

import dataclasses
import functools

import jax
import numpy as np
import pandas as pd
import pytest

import jaxsl

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "year": RNG.uniform(1990, 2020, 400),
        "dose": RNG.normal(0, 1e-3, 400),
        "site": RNG.choice([*"cab"], 400),
    }
)
FRAME["y"] = 0.1 * FRAME.year - 500 * FRAME.dose + (FRAME.site == "c") - 200 + RNG.normal(size=400)
PREPARED = {"center": True, "standardize": True, "bias": True}


@functools.cache
def run():
    model = jaxsl.Model(jaxsl.Gaussian(1e3), jaxsl.Linear(1.0))
    return jaxsl.sample(jax.random.key(0), model, jaxsl.load_instance(FRAME, "y", **PREPARED), 1024)


def test_a_wide_prior_gives_least_squares():
    x = np.c_[FRAME.year, FRAME.dose, FRAME.site == "b", FRAME.site == "c", np.ones(400)]
    mean, sd = np.linalg.lstsq(x, FRAME.y)[0], np.linalg.norm(np.linalg.pinv(x), axis=1)
    table = run().coefficients(0.8)
    assert [*table.index] == ["year", "dose", "site=b", "site=c", "intercept"]
    assert [*table] == ["mean", "sd", "low", "high"]
    np.testing.assert_allclose((table["mean"] - mean) / sd, 0, atol=0.15)
    np.testing.assert_allclose(table.sd, sd, rtol=0.1)
    np.testing.assert_allclose((table.high - table.low) / 2, 1.28155 * sd, rtol=0.12)
    drawn = run().to_arviz().posterior["coefficients"]
    assert float(drawn.sel(name="dose").mean()) == pytest.approx(table.loc["dose", "mean"])


def test_columns_with_no_header_go_by_their_place_in_the_file(tmp_path):
    FRAME.assign(more=1.5)[["year", "y", "more", "dose", "site"]].to_csv(
        tmp_path / "a", header=False, index=False
    )
    instance = jaxsl.load_instance(tmp_path / "a", 1, drop=2, **PREPARED)
    table = dataclasses.replace(run(), instance=instance).coefficients()
    assert [*table.index] == ["0", "3", "4=b", "4=c", "intercept"]
    np.testing.assert_allclose(table, run().coefficients())


def test_the_probability_of_being_on():
    weights = np.where(np.arange(1024)[:, None] < 256 * np.arange(5), run().weights, 0)
    model = jaxsl.Model(jaxsl.Sparse(0.5), jaxsl.Linear(1.0))
    table = dataclasses.replace(run(), model=model, weights=weights).coefficients()
    assert table.on.tolist()[:4] == [0, 0.25, 0.5, 0.75]
