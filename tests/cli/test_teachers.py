"""A teacher's prior and factor, and the Bayes error, in commands, summaries, studies and files."""

import json

import jax
import numpy as np
import pytest
from scipy import special

import jaxsl
from jaxsl import Teacher
from jaxsl.cli.options import TeacherFlags
from tests import own_priors
from tests.cli.test_sample import run

slow = pytest.mark.slow
SPHERE = jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(0.0))


@pytest.mark.parametrize(
    ("flags", "teacher"),
    [
        ({"density": 0.5, "noise": 0.1}, Teacher(0.5, 0.1)),
        ({"factor": "probit", "noise": 0.5}, Teacher(factor=jaxsl.Probit(0.5))),
        ({"kappa": 0.5}, Teacher(factor=jaxsl.Margin(0.5))),
        (
            {"prior": "sparse", "density": 0.2, "factor": "logistic", "factor_scale": 3.0},
            Teacher(prior=jaxsl.Sparse(0.2), factor=jaxsl.Logistic(3.0)),
        ),
    ],
)
def test_the_flags_build_a_teacher(flags, teacher):
    assert repr(TeacherFlags(**{f"teacher_{k}": x for k, x in flags.items()}).build()) == repr(
        teacher
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--teacher-factor window", "--teacher-factor window needs --teacher-kappa"),
        ("--teacher-scale 2", "--teacher-scale has no meaning"),
        ("--teacher-prior binary --teacher-density 0.5", "not both"),
    ],
)
def test_a_wrong_flag_is_named(flags, message):
    done = run(f"solve --alpha 1 {flags}")
    assert done.exit_code == 2 and message in done.output


def test_solve_prints_the_bayes_error():
    found = json.loads(run("solve --alpha 2 --teacher --json").stdout)
    assert found["bayes_error"] == pytest.approx(np.arccos(found["overlap"] ** 0.5) / np.pi)


@slow
def test_a_summarys_errors_are_those_of_a_vote_on_fresh_patterns(tmp_path):
    teacher = Teacher(prior=own_priors.Laplace(2.0), factor=jaxsl.Logistic(1.5))
    model = jaxsl.Model(jaxsl.Gaussian(), jaxsl.Probit(1.0))
    instance = jaxsl.random_instance(jax.random.key(0), 200, 2.0, teacher)
    result = jaxsl.sample(jax.random.key(1), model, instance, 256)
    summary, fresh = result.summary(), np.random.default_rng(0).normal(size=(100_000, 200))
    plus = special.expit(1.5 * fresh @ np.asarray(instance.teacher_weights) / 200**0.5)
    votes = np.mean(fresh @ result.weights.T > 0, axis=1)
    for error, says in (summary.generalization_error, votes), (summary.bayes_error, votes > 0.5):
        assert error == pytest.approx(np.mean(says * (1 - 2 * plus) + plus), abs=4e-3)
    assert summary.bayes_error == pytest.approx(summary.predicted_bayes_error, abs=0.04)
    assert "by majority vote" in repr(summary)
    result.save(path := tmp_path / "run.npz")
    with pytest.raises(ValueError, match="Pass the teacher"):
        jaxsl.load_result(path)
    assert (
        jaxsl.load_result(path, teacher=teacher).summary(False).bayes_error == summary.bayes_error
    )


@slow
def test_a_study_measures_the_bayes_error_without_a_bias_from_few_chains(tmp_path):
    teacher = Teacher(prior=jaxsl.Discrete([0.0, 3.0]), factor=jaxsl.Margin(0.5))
    given = {"instances": 12, "chains": 3, "teacher": teacher, "out": tmp_path / "study.npz"}
    frame = jaxsl.study(jax.random.key(0), SPHERE, 200, 1.0, **given)
    for name in ("generalization_error", "bayes_error"):
        assert frame[name].mean() == pytest.approx(frame[f"predicted_{name}"].mean(), abs=0.015)
    assert jaxsl.load_study(given["out"]).bayes_error.tolist() == frame.bayes_error.tolist()


@slow
def test_state_evolution_is_drawn(tmp_path):
    line = f"plot state-evolution --n 500 --alpha 2 --teacher --iterations 8 --out {tmp_path}/a.png"
    assert run(line).exit_code == 0 and (tmp_path / "a.png").exists()
