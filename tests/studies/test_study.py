"""`study`, against `sample` alone and the theory."""

import json
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from typer.testing import CliRunner

import jaxsl
from jaxsl.cli.app import app
from jaxsl.run import sample as engine
from jaxsl.studies import execution
from jaxsl.studies.grid import Point
from tests.cases import binary, sphere

KEY, slow = jax.random.key(0), pytest.mark.slow
SMALL = {"n": [200], "alpha": [0.5, 1.0], "instances": 3, "chains": 32, "theory": False}


def alone(row, model, teacher=None, covariance=None, **options):
    first, second = jax.random.split(jax.random.key(row.seed))
    instance = jaxsl.random_instance(first, row.n, row.alpha, teacher, covariance=covariance)
    return jaxsl.sample(second, model, instance, row.chains, **options)


def same_as_alone(frame, model, theory=False, **given):
    for row in frame.itertuples():
        summary = alone(row, model, **given).summary(theory)
        assert (row.solved, row.converged, row.method) == (
            summary.solved,
            summary.converged,
            summary.method,
        )
        assert row.overlap == pytest.approx(summary.overlap, abs=5e-3, nan_ok=True)
        assert bool(row.warnings) == bool(summary.warnings) and not row.error


def test_an_interrupted_study_resumes_and_grows_with_the_same_rows(tmp_path):
    calls, out = [], tmp_path / "study.npz"

    def largest(result):
        calls.append(result)
        if len(calls) == 11:
            raise KeyboardInterrupt
        return {"largest": result.weights.max()}

    whole = jaxsl.study(KEY, sphere(), **SMALL, measure=largest)
    same_as_alone(whole[::2], sphere())
    with pytest.raises(KeyboardInterrupt):
        jaxsl.study(KEY, sphere(), **SMALL, measure=largest, out=out)
    saved = jaxsl.load_study(out)
    assert len(saved) == 3
    pd.testing.assert_frame_equal(saved, whole.merge(saved), check_exact=True)
    more = SMALL | {"alpha": [1.0, 0.7, 0.5], "instances": 5}
    grown = jaxsl.study(KEY, sphere(), **more, measure=largest, out=out)
    assert len(calls) == 11 + 15 - 3 and grown.seed.is_unique
    pd.testing.assert_frame_equal(whole.merge(grown), whole, check_exact=True)

    before = out.read_bytes()
    for model, given, words in [(sphere(0.1), {}, "model"), (sphere(), {"chains": 8}, "chains")]:
        with pytest.raises(ValueError, match=f"another study.*differs: {words}"):
            jaxsl.study(KEY, model, **SMALL | given, measure=largest, out=out)
    assert out.read_bytes() == before


def test_a_failure_is_a_row_that_is_tried_again(monkeypatch, tmp_path):
    run_job, calls = execution.run_job, []

    def failing(job, *given, **named):
        calls.append(job)
        if len(calls) <= 6 and job.key == doomed:
            raise MemoryError("no room")
        return run_job(job, *given, **named)

    seed = jaxsl.study(KEY, sphere(), **SMALL).seed[1]
    doomed = jax.random.split(jax.random.key(seed))[1]
    monkeypatch.setattr(execution, "run_job", failing)
    frame = jaxsl.study(KEY, sphere(), **SMALL, out=tmp_path / "a")
    assert frame.error.tolist() == ["", "no room", "", "", "", ""] and not frame.converged[1]
    assert (
        jaxsl.study(KEY, sphere(), **SMALL, out=tmp_path / "a").converged.all() and len(calls) == 7
    )


@pytest.mark.parametrize(
    ("model", "given", "words"),
    [
        (sphere(), {"alpha": []}, "alpha must be a number or a list of at least one"),
        (sphere(), {"n": [100.5]}, "n must be a whole number"),
        (sphere(), {"n": [200, 10**7]}, "memory|GB"),
        (sphere(), {"covariance": [1, -1]}, "positive definite"),
        (sphere(), {"covariance": 1 + np.eye(3)}, "does not fit N = 200"),
        (binary(), {"covariance": 1 + np.eye(200), "theory": True}, "only for a diagonal"),
        (sphere(), {"kappa": [0, 1]}, "give sweep="),
        (sphere(), {"sweep": {"beta": [1]}}, "must be a parameter"),
        (sphere(), {"method": "anneal"}, "nneal"),
    ],
)
def test_refusals_leave_no_file(model, given, words, tmp_path):
    with pytest.raises((ValueError, TypeError, MemoryError), match=words):
        jaxsl.study(KEY, model, **SMALL | given, out=tmp_path / "study.npz")
    assert not [*tmp_path.iterdir()]


@slow
def test_an_instance_that_looks_taught_by_chance_leaves_the_others_their_prediction(monkeypatch):
    draw, drawn = Point.draw, []

    def first_is_odd(point, seed):
        instance, key = draw(point, seed)
        drawn.append(seed)
        if seed == drawn[0]:
            instance = jaxsl.Instance(instance.patterns, np.sign(instance.patterns[:, 0]))
        return instance, key

    monkeypatch.setattr(Point, "draw", first_is_odd)
    frame = jaxsl.study(KEY, sphere(), 200, 1.2, instances=3, method="amp")
    assert frame.predicted_overlap.isna().tolist() == [True, False, False]


@slow
def test_a_study_that_is_killed_resumes_with_the_rows_of_an_unbroken_one(tmp_path):
    line = "-m jaxsl study --n 100,200 --alpha 0.5,1 --instances 40 --no-theory --out"
    line, out = [sys.executable, *line.split()], tmp_path / "killed.npz"
    with subprocess.Popen([*line, out]) as process:
        while process.poll() is None and not out.exists():
            time.sleep(0.01)
        process.kill()
    assert 0 < len(jaxsl.load_study(out)) < 160
    for path in (out, tmp_path / "whole.npz"):
        subprocess.run([*line, path], check=True, capture_output=True)
    pd.testing.assert_frame_equal(jaxsl.load_study(out), jaxsl.load_study(path), check_exact=True)


@slow
def test_a_learning_curve_with_a_covariance_follows_the_theory():
    given = {"teacher": jaxsl.Teacher(), "covariance": [0.1, 1.9]}
    frame = jaxsl.study(KEY, sphere(), 400, [1.0, 2.0], instances=8, **given)
    same_as_alone(frame[::5], sphere(), theory=True, **given)
    for name in ("overlap", "generalization_error"):
        gaps = (frame[name] - frame[f"predicted_{name}"]).groupby(frame.alpha)
        assert (gaps.mean().abs() < 4 * gaps.sem()).all()
    ax = jaxsl.plots.study(frame, "generalization_error", ax=Figure().subplots(), thresholds=())
    curve = next(x for x in ax.lines if x.get_label() == "theory")
    assert curve.get_ydata()[-1] == pytest.approx(frame.predicted_generalization_error.iloc[-1])


@slow
def test_exact_moves_and_instances_with_no_solution_are_judged_as_alone():
    frame = jaxsl.study(KEY, sphere(), 100, [1.0, 2.5], instances=2, theory=False)
    same_as_alone(frame, sphere())
    assert frame.solved.tolist() == [32, 32, 0, 0] and frame.warnings[2:].all()


@slow
def test_exact_moves_never_run_side_by_side_on_a_cpu(monkeypatch):
    """Two batches of factorizations at once can hang jaxlib."""
    execute, inside, company = engine.execute, set(), []

    def watched(stages, source, *given):
        inside.add(id(source))
        outcome = jax.block_until_ready(execute(stages, source, *given))
        company.append(len(inside))
        inside.remove(id(source))
        return outcome

    monkeypatch.setattr(engine, "execute", watched)
    jaxsl.study(KEY, sphere(), 100, [0.5, 1.0], theory=False, devices=jax.devices("cpu"))
    assert company == [1] * 16


@slow
def test_the_command_sweeps_and_draws(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = "study --n 200 --alpha 0.5,1 --instances 2 --parameter kappa --at -0.5,0"
    line += " --out a.npz"
    done = CliRunner().invoke(
        app, f"{line} --csv a.csv --plot a.png".split(), catch_exceptions=False
    )
    assert done.exit_code == 0 and "predicted_overlap" in done.stdout
    again = CliRunner().invoke(app, f"{line} --json".split(), catch_exceptions=False)
    frame = jaxsl.study(KEY, sphere(), 200, [0.5, 1], instances=2, sweep={"kappa": [-0.5, 0]})
    for rows in (pd.read_csv("a.csv"), pd.DataFrame(json.loads(again.stdout)["rows"])):
        np.testing.assert_allclose(rows[["kappa", "overlap"]], frame[["kappa", "overlap"]])
    ax = jaxsl.plots.study(frame[frame.kappa == 0], x="1/n", ax=Figure().subplots())
    assert len(ax.containers) == 2


@slow
def test_two_processes_with_two_devices_each_give_the_rows_of_one(tmp_path, monkeypatch):
    line = [
        sys.executable,
        *["-m", "jaxsl", "study", "--n", "200", "--alpha", "0.5,1", "--no-theory", "--out"],
    ]
    subprocess.run([*line, tmp_path / "one"], check=True, capture_output=True)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        flags = (
            f"--coordinator 127.0.0.1:{free.getsockname()[1]} --processes 2 --process-id".split()
        )
    both = [subprocess.Popen([*line, tmp_path / "two", *flags, str(k)]) for k in range(2)]
    assert [process.wait(600) for process in both] == [0, 0]
    one, two = (jaxsl.load_study(tmp_path / name) for name in ("one", "two"))
    pd.testing.assert_frame_equal(one, two, atol=1e-3)


@pytest.mark.slow
def test_the_figure_marks_what_cannot_be_trusted():
    frame = jaxsl.study(KEY, sphere(-1.0), 200, [1.0, 10.0], instances=1, refine=0)
    assert frame.converged.tolist() == [True, False]
    lines = {x.get_label(): x for x in jaxsl.plots.study(frame, ax=Figure().subplots()).lines}
    assert list(lines["not every run converged"].get_xdata()) == [10.0]
    assert "upper bound on the capacity" in lines and "capacity" not in lines
    alpha, overlap = lines["theory"].get_data()
    assert alpha[np.isfinite(overlap)].max() == pytest.approx(7.87, abs=0.16)  # the dAT point
    assert np.isfinite(lines["theory where it is only an estimate"].get_ydata()[-1])


@pytest.mark.slow
def test_a_study_of_the_mode_has_its_prediction_beside_it(tmp_path):
    model, teacher = jaxsl.Model(jaxsl.Gaussian(2.0), jaxsl.Hinge()), jaxsl.Teacher(noise=0.3)
    given = jax.random.key(0), model, 200, [1.5, 1.55]
    options = {"instances": 10, "teacher": teacher, "out": tmp_path / "modes.npz"}
    frame = jaxsl.study(*given, method="mode", measure=lambda x: {"first": x.weights[0]}, **options)
    assert frame.converged.all()
    for name in ("generalization_error", "teacher_overlap", "self_overlap", "training_loss"):
        gaps = frame[name] - frame[f"predicted_{name}"]
        assert abs(gaps.mean()) < 4 * gaps.sem()
    instance_key = jax.random.split(jax.random.key(frame.seed[0]))[0]
    alone = jaxsl.mode(model, jaxsl.random_instance(instance_key, 200, 1.5, teacher))
    assert frame["first"][0] == pytest.approx(float(alone.weights[0]), rel=1e-6)
    drawn = jaxsl.plots.study(jaxsl.load_study(options["out"]), "generalization_error").lines[-1]
    assert drawn.get_ydata()[0] == pytest.approx(frame.predicted_generalization_error[0])
    with pytest.raises(ValueError, match="another study"):
        jaxsl.study(*given, **options)
    with pytest.raises(ValueError, match="takes no effort"):
        jaxsl.study(*given, method="mode", effort=2)
