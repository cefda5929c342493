"""Test `jaxsl fit`, from an untidy file to its predictions."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special
from typer.testing import CliRunner

from jaxsl.cli.app import app

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"age": RNG.integers(20, 70, 500), "town": RNG.choice(3, 500)})
FRAME["fare"] = RNG.exponential(300, 500).round(2)
FIELD = 0.05 * FRAME.age - 2 + (FRAME.town == 1) - FRAME.fare / 600
FRAME["town"] = np.take(["$a_b^{$", "=1+1", "Zürich"], FRAME.town)
FRAME["class"] = np.where(FIELD + RNG.logistic(size=500) > 0, "yes", "no")


def run(line):
    return CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)


def test_one_refusal_leads_to_coefficients_a_plot_and_predictions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dirty = FRAME.assign(day=pd.date_range("2020-01-01", periods=500))
    pd.concat([dirty, dirty[:3].assign(age="?")]).to_csv("data.csv", index=False)
    refused = run("fit data.csv")
    assert refused.exit_code == 2 and "'day'" in refused.stderr and "'age'" in refused.stderr
    flags = refused.stderr[refused.stderr.rindex(": --") + 1 :].strip()
    done = run(f"fit data.csv {flags} --scale 100 --json --out fit.npz --plot fit.svg")
    fields = json.loads(done.stdout)
    assert done.exit_code == 0 and fields["converged"] and fields["rows_dropped"] == 3
    assert fields["kind"] == "logistic regression" and (tmp_path / "fit.svg").stat().st_size

    columns = pd.get_dummies(FRAME[["age", "town", "fare"]], prefix_sep="=", drop_first=True)
    theirs = sm.Logit(FRAME["class"] == "yes", columns.assign(intercept=1).astype(float)).fit()
    ours = pd.DataFrame(fields["coefficients"]).set_index("name").loc[theirs.params.index]
    np.testing.assert_array_less(abs(ours["mean"] - theirs.params), theirs.bse / 4)
    FRAME[["fare", "town", "age"]].to_csv("new.csv", index=False)
    assert run("predict fit.npz new.csv --out votes.csv").exit_code == 0
    field, (nodes, weights) = theirs.get_prediction(which="linear"), special.roots_hermitenorm(20)
    averaged = special.expit(field.predicted + np.outer(nodes, field.se)).T @ weights / sum(weights)
    misses = abs(pd.read_csv("votes.csv").predictive - averaged)
    np.testing.assert_array_less(misses, theirs.get_prediction().se / 4)
    FRAME.assign(town="Bern").to_csv("new.csv", index=False)
    assert "'Bern'" in run("predict fit.npz new.csv").stderr


def test_numbers_get_linear_regression_and_it_says_so(tmp_path):
    frame = FRAME.assign(price=FIELD + RNG.normal(0, 0.5, 500)).drop(columns="class")
    frame.to_csv(tmp_path / "data.csv", index=False)
    lines = run(f"fit {tmp_path}/data.csv --label-column price").stdout.splitlines()
    rows = {line.split()[0]: line.split()[1:] for line in lines if line}
    assert rows["model"][:2] == ["linear", "regression"] and rows["converged"][0] == "yes"
    assert float(rows["noise"][0].strip(",")) == pytest.approx(0.5, rel=0.1)
    assert float(rows["town==1+1"][0]) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--factor probit --channel linear", "only one of them"),
        ("--level 95", "level"),
        ("--out data.csv", "data.csv"),
        ("--out a.png --plot a.png", "the same file"),
        ("--noise 1", "--noise"),
    ],
)
def test_refusals(flags, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("data.csv", index=False)
    done = run(f"fit data.csv {flags}")
    assert done.exit_code == 2 and words in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["data.csv"]


@pytest.mark.slow
def test_sample_points_to_fit_where_nothing_separates_the_classes(tmp_path):
    FRAME.to_csv(tmp_path / "data.csv", index=False)
    assert "jaxsl fit" in " ".join(run(f"sample {tmp_path}/data.csv --chains 16").stdout.split())
