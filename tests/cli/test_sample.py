import errno
import json
import os
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxsl
from jaxsl.cli.app import app
from jaxsl.io.records import from_record, to_record
from tests.cases import digits, small_instance

SMALL = "sample --n 60 --alpha 1 --chains 16"


def run(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_json_and_the_saved_file(tmp_path):
    done = run(f"{SMALL} --kappa -0.2 --seed 3 --json --out {tmp_path}/run.npz")
    fields = json.loads(done.stdout)
    assert done.exit_code == 0
    assert [fields[name] for name in ("n", "m", "chains", "solved")] == [60, 60, 16, 16]
    saved = jaxsl.load_result(tmp_path / "run.npz")
    assert saved.summary().overlap == fields["overlap"]
    assert saved.model.factor.kappa == -0.2
    assert (
        json.loads(run(f"{SMALL} --kappa -0.2 --seed 3 --json").stdout)["overlap"]
        == fields["overlap"]
    )


def test_predictions_stay_text_in_a_spreadsheet(tmp_path):
    patterns = np.asarray(small_instance().patterns)
    rows = [",".join([*map(str, x), "note", "=1+1" if x[0] > 0 else "-2"]) for x in patterns]
    (tmp_path / "data.csv").write_text("\n".join(rows))
    flags = f"--drop 60 --label-column -1 --chains 16 --refine 0 --out {tmp_path}/run.npz"
    run(f"sample {tmp_path}/data.csv {flags} --no-theory")
    line = f"predict {tmp_path}/run.npz {tmp_path}/data.csv --out {tmp_path}"
    assert run(f"{line}/vote.csv").exit_code == 0
    classes = [row.split(",")[0] for row in (tmp_path / "vote.csv").read_text().splitlines()]
    assert classes == ["class", *("'=1+1" if x[0] > 0 else "-2" for x in patterns)]
    assert "is the input file" in run(f"{line}/data.csv").stderr


@pytest.mark.slow
def test_raw_digits_from_a_csv_file(tmp_path):
    instance = digits(scaled=False)
    table = np.column_stack([instance.patterns, np.where(instance.labels > 0, 8, 3)])
    header = ",".join([*(f"pixel_{k}" for k in range(64)), "label"])
    np.savetxt(tmp_path / "digits.csv", table, "%d", ",", header=header, comments="")
    done = run(
        f"sample {tmp_path}/digits.csv --label-column label --kappa 0 --out {tmp_path}/run.npz"
    )
    assert done.exit_code == 0
    assert "128 of 128" in done.stdout
    assert "hmc (the patterns are correlated" in done.stdout
    weights = np.load(tmp_path / "run.npz")["weights"]
    assert (weights @ instance.patterns.T * instance.labels >= 0).all()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["digits.csv", "run.npz"]
    vote = json.loads(run(f"predict {tmp_path}/run.npz {tmp_path}/digits.csv --json").stdout)
    assert vote["accuracy"] == 1
    assert vote["classes"][:2] == ["3", "8"]


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_samples(tmp_path):
    line = "sample --n 200 --chains 1024 --batch 16 --no-theory --out"
    checkpoint = tmp_path / "killed.npz.checkpoint"
    with subprocess.Popen(
        [sys.executable, "-m", "jaxsl", *line.split(), tmp_path / "killed.npz"]
    ) as child:
        while not checkpoint.exists() and child.poll() is None:
            time.sleep(0.01)
        child.kill()
    assert 0 < len(np.load(checkpoint)["weights"]) < 1024
    assert run(f"{line} {tmp_path}/killed.npz --resume").exit_code == 0
    run(f"{line} {tmp_path}/whole.npz")
    killed, whole = (np.load(tmp_path / name)["weights"] for name in ("killed.npz", "whole.npz"))
    np.testing.assert_array_equal(killed, whole)


@pytest.mark.slow
def test_binary_weights_with_a_saved_potential(tmp_path):
    jaxsl.save_potential(tmp_path / "potential.npz", jaxsl.designed_potential(200))
    line = "sample --prior binary --n 200 --alpha 0.3 --chains 16 --no-theory --json"
    named, saved = (
        run(f"{line} {how}")
        for how in ("--factor designed --designed-for 200", f"--potential {tmp_path}/potential.npz")
    )
    assert named.exit_code == 0
    assert json.loads(named.stdout)["overlap"] == json.loads(saved.stdout)["overlap"]
    assert run(f"{line} --designed-for 200").exit_code == 2


def test_a_run_that_solves_nothing_exits_with_one():
    done = run(f"{SMALL} --kappa 3 --json")
    assert done.exit_code == 1
    assert json.loads(done.stdout)["overlap"] is None
    assert "capacity" in done.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--chains 0", "chains must be at least 1"),
        ("--alpha nan", "alpha must be positive"),
        ("--factor log-barrier", "needs --beta"),
        ("--beta 2", "--beta has no meaning"),
        ("--label-column y", "none was given"),
        ("{0}/empty.csv", "empty"),
        ("{0}/empty.csv --n 5", "cannot go with a file"),
        ("{0}/empty.csv --out {0}/empty.csv", "is the input file"),
        ("{0}/missing.csv", "No such file"),
        ("--out {0}/missing/run.npz", "Cannot write"),
        ("--out {0}", "folder"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, line, message):
    (tmp_path / "empty.csv").touch()
    done = run("sample " + line.format(tmp_path))
    assert done.exit_code == 2
    assert message in done.stderr
    assert done.stderr.count("\n") == 1


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jaxsl", "sample", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--kappa" in done.stdout
    assert "jaxlib" not in done.stderr


def test_the_sampler_loads_the_parts_of_scipy_only_when_it_needs_them():
    """A repeated command spends much of its time on imports."""
    code = "import sys, jaxsl.run.sample; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"scipy.optimize", "scipy.signal", "scipy.stats"} & set(done.stdout.split())


@pytest.mark.parametrize(
    ("flags", "model"),
    [
        ("--prior gaussian --scale 2", "Gaussian(scale=2), Margin(kappa=0)"),
        ("--factor logistic --scale 2", "Spherical(), Logistic(scale=2)"),
        ("--prior non-negative --factor probit --noise 0.5", "NonNegative(), Probit(noise=0.5)"),
        ("--prior sparse --density 0.25", "Sparse(density=0.25), Margin(kappa=0)"),
        ("--prior discrete --values=-1,0,2", "Discrete(values=[-1, 0, 2]), Margin(kappa=0)"),
        (
            "--prior gaussian --factor logistic --prior-scale 3 --factor-scale 2",
            "Gaussian(scale=3), Logistic(scale=2)",
        ),
    ],
)
def test_each_prior_and_factor_has_its_flags_and_is_saved(flags, model, monkeypatch):
    def stop(key, built, *_, **__):
        raise ValueError(repr(from_record(json.loads(json.dumps(to_record(built))))))

    monkeypatch.setattr(jaxsl, "sample", stop)
    assert model in run(f"{SMALL} {flags}").stderr


def test_a_scale_that_two_parts_take_is_ambiguous():
    assert "ambiguous" in run(f"{SMALL} --prior gaussian --factor logistic --scale 2").stderr


def test_offsets_from_a_file(tmp_path):
    np.savetxt(tmp_path / "rows.txt", np.sqrt(10) * np.vstack([np.eye(10), -np.eye(10)]))
    np.savetxt(tmp_path / "offsets.txt", np.repeat([2.0, -3.0], 10))
    files = f"{tmp_path}/rows.txt --offsets {tmp_path}/offsets.txt --out {tmp_path}/run.npz"
    assert run(f"sample {files} --no-labels --prior gaussian --chains 512").exit_code == 0
    weights = jaxsl.load_result(tmp_path / "run.npz").weights
    assert 2 <= weights.min() < weights.max() <= 3


def test_classes_reach_a_pipe_whose_code_page_lacks_their_letters(tmp_path):
    x = np.asarray(small_instance().patterns)
    np.save(tmp_path / "new.npy", x)
    instance = jaxsl.load_instance(x, labels=np.where(x[:, 0] > 0, "ναι", "όχι"))
    model = jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(0))
    jaxsl.sample(jax.random.key(0), model, instance, 16, refine=0).save(tmp_path / "run.npz")
    line = [sys.executable, "-m", "jaxsl", "predict", tmp_path / "run.npz", tmp_path / "new.npy"]
    text = subprocess.check_output(line, env=os.environ | {"PYTHONIOENCODING": "cp1252"}).decode()
    assert {row.split(",")[0] for row in text.splitlines()[1:]} == {"ναι", "όχι"}


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("failing", ["run", "run checkpoint"])
def test_a_full_disk_leaves_the_summary_and_a_way_back(tmp_path, monkeypatch, failing):
    def savez(file, **arrays):
        if json.loads(str(arrays["header"]))["kind"] in failing.split():
            raise OSError(errno.ENOSPC, "No space left on device")
        original(file, **arrays)

    line, original = f"{SMALL} --refine 0 --no-theory --out {tmp_path}/run.npz", np.savez
    with monkeypatch.context() as full:
        full.setattr(np, "savez", savez)
        done = run(line)
    assert done.exit_code == 2
    assert "16 of 16 chains" in done.stdout
    assert "No space left on device" in done.stderr
    assert "--resume" in done.stderr
    assert run(f"{line} --resume").exit_code == 0
    assert f"{jaxsl.load_result(tmp_path / 'run.npz').summary(False).overlap:.4f}" in done.stdout
