"""Test reading targets from files, and the commands with a channel."""

import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxsl
from jaxsl.cli.app import app
from tests.channel_cases import ridge

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.standard_normal((40, 3)).round(4), columns=["a", "b", "c"])
FRAME["price"] = (FRAME.a - 2 * FRAME.c + RNG.normal(0, 0.5, 40)).round(4)


def run(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_a_regression_from_its_file_to_its_predictions(tmp_path):
    FRAME.to_csv(path := tmp_path / "data.csv", index=False, sep=";", decimal=",")
    model = f"{path} --label-column price --prior gaussian --scale 5 --channel linear --noise 0.5"
    done = run(f"sample {model} --out {tmp_path}/run.npz --json")
    assert done.exit_code == 0
    assert json.loads(done.stdout)["residual"] == pytest.approx(0.5, rel=0.3)
    x = FRAME.to_numpy()[:, :3]
    mean, _, log_z = ridge(x, FRAME.price.to_numpy(), 5, 0.5)
    found = json.loads(run(f"evidence {model} --json").stdout)
    assert found["log_evidence"] == pytest.approx(log_z, abs=0.02)
    done = run(f"predict {tmp_path}/run.npz {path} --out {tmp_path}/new.csv")
    table = pd.read_csv(tmp_path / "new.csv")
    assert [*table] == ["mean", "sd", "low", "high", "error"]
    assert (np.abs(table["mean"] - x @ mean / 3**0.5) < 5 * table.error).all()
    assert "residual" in done.stderr


def test_targets_are_read_alike_from_any_source(tmp_path):
    x, y = FRAME.to_numpy()[:, :3], FRAME.price.to_numpy()
    FRAME.rename(columns={"price": "y"}).to_csv(tmp_path / "data.csv", index=False)
    np.savez(tmp_path / "data.npz", X=x, y=y)
    lines = (f"{t} 1:{a} 2:{b} 3:{c}" for a, b, c, t in FRAME.to_numpy())
    (tmp_path / "data.svm").write_text("\n".join(lines))
    found = [
        jaxsl.load_instance(tmp_path / f"data.{x}", targets=True) for x in ("csv", "npz", "svm")
    ]
    for instance in (*found, jaxsl.load_instance(FRAME, "price"), jaxsl.load_instance(x, labels=y)):
        np.testing.assert_allclose(instance.targets, y, rtol=1e-14)
        np.testing.assert_allclose(instance.patterns, x, rtol=1e-14)
    counts = FRAME.assign(price=np.arange(40) % 3)
    assert jaxsl.load_instance(counts, "price", targets=True).targets[:4].tolist() == [0, 1, 2, 0]
    with pytest.raises(ValueError, match="targets=True"):
        jaxsl.load_instance(counts, "price")


def test_lows_and_highs(tmp_path):
    (path := tmp_path / "data.csv").write_text("a,low,high\n1,-inf,0.5\n2,1,inf\n3,1.5,1.5\n")
    instance = jaxsl.load_instance(path, "low", high_column="high")
    assert instance.targets.tolist() == [[-np.inf, 0.5], [1, np.inf], [1.5, 1.5]]
    assert instance.layout.columns == ("a",)
    done = run(f"sample {path} --label-column low --high-column high --channel between")
    assert done.exit_code == 2
    assert "targets[2]" in done.stderr


@pytest.mark.parametrize(
    ("cell", "flags", "words"),
    [
        ("NA", "--channel linear --noise 1", "row 3, column 'y' has no target"),
        ("", "--channel linear --noise 1", "row 3, column 'y' has no target"),
        ("-1", "--channel poisson", "targets[1] is -1"),
        ("7", "--channel ordinal --cuts=0,1", "targets[1] is 7"),
        ("1", "--channel linear", "needs --noise"),
        ("1", "--channel linear --noise 0", "no density"),
        ("1", "--channel poisson --factor logistic", "only one"),
    ],
)
def test_bad_input_is_named(tmp_path, cell, flags, words):
    (path := tmp_path / "data.csv").write_text(f"a,b,y\n1,5,0\n2,3,{cell}\n4,1,2\n")
    done = run(f"sample {path} --prior gaussian {flags}")
    assert done.exit_code == 2
    assert words in " ".join(done.stderr.split())


def test_the_theory_takes_the_models_channel_for_its_teacher():
    done = run("solve --prior gaussian --channel linear --noise 0.5 --alpha 1.5 --json")
    assert json.loads(done.stdout)["overlap"] == pytest.approx(
        0.75
    )  # the root of s = α/(σ² + 1 − q)


def test_a_comma_in_a_target_is_not_guessed_at():
    x, y = np.eye(3), ["1,500", "2,250", "3"]
    with pytest.raises(ValueError, match=r"targets\[0\]"):
        jaxsl.load_instance(x, labels=y, targets=True)
    found = jaxsl.load_instance(x, labels=y, targets=True, decimal=",")
    assert found.targets.tolist() == [1.5, 2.25, 3]
