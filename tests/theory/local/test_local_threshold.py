"""The load at which the entropy around a reference stops rising with the distance."""

import json

import jax
import numpy as np
import pytest
from scipy import optimize

import jaxsl
from jaxsl import theory
from tests.cases import binary, sphere
from tests.cli.test_sample import run

slow = pytest.mark.slow


@slow
def test_around_the_largest_margin_it_is_that_of_baldassi_et_al():
    found = theory.threshold(binary(), "local", reference="largest margin")
    assert 0.725 < found.alpha < 0.735
    assert found.overlap == pytest.approx(0.99, abs=1e-3)
    assert found.reason.startswith("converged. ")
    # The margin is found here by other means. The entropy is flat at the threshold, and only there.
    for factor, sign in ((0.999, -1), (1.001, 1)):
        alpha = factor * found.alpha
        kappa = optimize.brentq(lambda k, a=alpha: theory.solve(binary(k), a).entropy, 0, 0.2)
        p = 1 - (1 - found.overlap) * np.array([0.7, 1, 1.4, 10])
        slopes = theory.franz_parisi(binary(), alpha, p, reference=binary(kappa)).slope
        assert np.sign(slopes).tolist() == [-1, sign, -1, -1]


def test_typical_binary_solutions_are_isolated_at_every_load():
    for reference in (None, binary()):
        found = theory.threshold(binary(), "local", reference=reference)
        assert found.converged and found.alpha == 0


@slow
def test_around_its_own_samples_it_is_the_dynamical_transition(x64):
    def load(kappa, kind):
        return theory.threshold(sphere(kappa), kind).alpha

    value, slope = jax.value_and_grad(load)(-2.5, "local")
    assert value == pytest.approx(280.808, rel=1e-5)
    assert slope == pytest.approx(float(jax.grad(load)(-2.5, "dynamical")), rel=1e-4)
    assert "dAT" in theory.threshold(sphere(-1), "local").reason
    assert not theory.threshold(sphere(0.5), "local").converged


@slow
def test_a_reference_that_follows_the_load_has_gradients_and_a_boundary(x64):
    def reference_of(size):
        return lambda alpha: binary(size * (1 - alpha))

    def found(size):
        point = theory.threshold(binary(), "local", reference=reference_of(size))
        return point.alpha, point.overlap

    before, after = np.array(found(0.299)), np.array(found(0.301))
    slopes = jax.jacfwd(found)(0.3)
    np.testing.assert_allclose(slopes, (after - before) / 0.002, rtol=5e-3)
    line = theory.phase_boundary(
        lambda _: binary(), "local", 0.299, 0.301, points=3, reference=reference_of
    )
    np.testing.assert_allclose(line.alpha[[0, 2]], [before[0], after[0]], rtol=1e-5)
    assert line.converged and line.slope[1] == pytest.approx(float(slopes[0]), rel=1e-3)
    with pytest.raises(TypeError, match="first derivatives only"):
        jax.jacfwd(jax.jacfwd(found))(0.3)
    with pytest.raises(TypeError, match="search of its own"):
        jax.vmap(lambda k: theory.threshold(binary(k), "local").alpha)(np.zeros(2))


@pytest.mark.parametrize(
    ("model", "kind", "options", "words"),
    [
        (
            binary(),
            "sl",
            {"reference": binary(0.1)},
            'Only the "local" threshold takes a reference',
        ),
        (binary(), "local", {"reference": "largest"}, "must be a Model, a function of α or"),
        (sphere(), "local", {"reference": "largest margin"}, "a single solution"),
        (sphere(), "local", {"covariance": [0.5, 1.5]}, "takes no covariance"),
        (sphere(), "local", {"rsb": 1}, "takes no rsb"),
        (jaxsl.Model(jaxsl.Binary(), jaxsl.Margin(0), jaxsl.Tree(3)), "local", {}, "Tree"),
    ],
)
def test_bad_input_gets_one_message(model, kind, options, words):
    with pytest.raises(ValueError, match=words):
        theory.threshold(model, kind, **options)


def test_the_command_takes_the_references_margin():
    found = run("threshold --prior binary --kind local --reference-margin 0 --json")
    assert json.loads(found.stdout)["alpha"] == 0
    assert "a single solution" in run("threshold --kind local --reference-margin largest").output
