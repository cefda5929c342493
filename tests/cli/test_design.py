import json

import numpy as np
import pytest

import jaxsl
from jaxsl.theory.design import Design
from tests.cli.test_sample import run


@pytest.fixture
def asked(monkeypatch):
    """Replace the training, which takes minutes to compile, and return the list of its calls."""
    calls = []

    def design_potential(prior, kappa, *, n, steps, report):
        calls.append((repr(prior), kappa, n, steps))
        return Design(jaxsl.designed_potential(1001), 0.64, 0.6, np.empty(0), steps > 1, "why")

    monkeypatch.setattr(jaxsl.theory, "design_potential", design_potential)
    return calls


def test_the_flags_reach_the_training_and_its_potential_is_saved(asked, tmp_path):
    done = run(f"design --n 500 --kappa -0.5 --steps 7 --json --out {tmp_path}/potential.npz")
    assert (done.exit_code, asked) == (0, [("Binary()", -0.5, 500, 7)])
    fields, saved = json.loads(done.stdout), jaxsl.load_potential(tmp_path / "potential.npz")
    assert (fields["threshold"], fields["initial_threshold"]) == (0.64, 0.6)
    expected = jaxsl.designed_potential(1001).fn.coefficients.tolist()
    assert saved.fn.coefficients.tolist() == fields["potential"]["coefficients"] == expected


def test_a_failed_design_exits_with_one_and_saves_nothing(asked, tmp_path):
    assert run(f"design --steps 1 --out {tmp_path}/potential.npz").exit_code == 1
    assert not list(tmp_path.iterdir())


def test_a_path_that_cannot_be_written_is_refused_before_the_training(asked, tmp_path):
    assert run(f"design --out {tmp_path}/missing/potential.npz").exit_code == 2
    assert not asked


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--prior spherical --n 100", "binary weights"), ("--steps 0", "at least 1")],
)
def test_bad_flags_are_named(flags, message):
    done = run(f"design {flags}")
    assert done.exit_code == 2
    assert message in done.stderr


@pytest.mark.slow
def test_a_short_design_raises_the_threshold_of_the_potential_that_it_saves(tmp_path):
    """It starts from the barrier with β = 1.5, whose threshold is 0.66628."""
    fields = json.loads(run(f"design --steps 8 --json --out {tmp_path}/potential.npz").stdout)
    assert fields["initial_threshold"] == pytest.approx(0.66628, abs=1e-5)
    assert fields["threshold"] > 0.675
    again = run(f"threshold --prior binary --potential {tmp_path}/potential.npz --json")
    assert json.loads(again.stdout)["alpha"] == pytest.approx(fields["threshold"], rel=1e-7)
