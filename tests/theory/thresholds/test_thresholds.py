import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import jaxsl
from jaxsl import theory
from tests.cases import binary, sphere

slow = pytest.mark.slow
TEACHER = jaxsl.Teacher(binary=True)


class Tilt(eqx.Module):
    slope: jax.Array

    def __call__(self, s):
        return self.slope * jnp.tanh(s)


def tilted_sphere(slope):
    return jaxsl.Model(jaxsl.Spherical(), jaxsl.Potential(Tilt(jnp.asarray(slope)), kappa=-2.5))


def barrier(beta):
    return jaxsl.Model(jaxsl.Binary(), jaxsl.LogBarrier(beta))


def case(*values, quick=False):
    return pytest.param(
        *values, marks=() if quick else slow, id=f"{values[0].__name__}-{values[1:3]}"
    )


CASES = [
    case(sphere, -2.5, "sl", None),
    case(sphere, -1.0, "sl", None),
    case(sphere, -2.5, "dat", None, quick=True),
    case(sphere, -2.5, "capacity", None, quick=True),
    case(sphere, -2.5, "dynamical", None),
    case(sphere, -2.5, "kauzmann", None),
    case(binary, 0.3, "capacity", None),
    case(binary, 0.3, "kauzmann", None),
    case(binary, -0.1, "recovery", TEACHER),
    case(binary, -0.01, "spinodal", TEACHER),
    case(barrier, 2.0, "sl", None),
    case(barrier, 2.0, "capacity", None),
    *(case(tilted_sphere, 0.01, kind, None) for kind in ("sl", "dat", "dynamical", "kauzmann")),
]


@pytest.mark.parametrize(("model_of", "value", "kind", "teacher"), CASES)
def test_gradients_match_central_differences(x64, model_of, value, kind, teacher):
    def alpha(value):
        return theory.threshold(model_of(value), kind, teacher).alpha

    near, far = ((alpha(value + h) - alpha(value - h)) / (2 * h) for h in (2.5e-5, 5e-5))
    expected = (4 * near - far) / 3
    assert float(jax.grad(alpha)(value)) == pytest.approx(expected, rel=1e-5)


@slow
def test_the_gradient_of_a_threshold_that_is_set_very_near_q_1(x64):
    def alpha(beta):
        return theory.threshold(barrier(beta), "sl").alpha

    expected = (alpha(1.0005) - alpha(1.0001)) / 4e-4
    assert float(jax.grad(alpha)(1.0003)) == pytest.approx(expected, rel=2e-3)


@slow
@pytest.mark.parametrize(("model_of", "value", "kind", "teacher"), CASES)
def test_doubling_the_quadrature_changes_nothing(x64, model_of, value, kind, teacher):
    usual, doubled = (
        theory.threshold(model_of(value), kind, teacher, resolution=r) for r in (1, 2)
    )
    assert usual.alpha == pytest.approx(doubled.alpha, rel=1e-6)


@pytest.mark.parametrize(
    "factor",
    [
        jaxsl.Margin(0),
        jaxsl.Window(1),
        jaxsl.ErrorCount(1),
        jaxsl.CrossEntropy(10, 2, hard=True),
        jaxsl.LogBarrier(0.9),
    ],
    ids=repr,
)
def test_an_abrupt_edge_cannot_be_sampled_with_binary_weights(factor):
    for kind in ("sl", "dynamical"):
        found = theory.threshold(jaxsl.Model(jaxsl.Binary(), factor), kind)
        assert found.alpha == 0
        assert found.converged


@slow
def test_a_zero_threshold_has_a_zero_gradient_under_jit(x64):
    assert jax.jit(jax.value_and_grad(lambda k: theory.threshold(binary(k), "sl").alpha))(0.0) == (
        0,
        0,
    )


@pytest.mark.parametrize(
    ("model", "kind", "teacher", "words"),
    [
        (sphere(0.0), "sl", None, "at capacity"),
        (sphere(0.5), "dat", None, "at capacity"),
        (sphere(-2.04), "dynamical", None, "continuously"),
        (sphere(-1.0), "kauzmann", None, "continuously"),
        pytest.param(sphere(0.0), "capacity", jaxsl.Teacher(), "is a solution", marks=slow),
        (jaxsl.Model(jaxsl.Spherical(), jaxsl.ErrorCount(1)), "capacity", None, "soft"),
        pytest.param(
            binary(), "recovery", jaxsl.Teacher(noise=0.1, binary=True), "first-order", marks=slow
        ),
    ],
    ids=str,
)
def test_a_threshold_that_does_not_exist_says_so(model, kind, teacher, words):
    found = theory.threshold(model, kind, teacher)
    assert not found.converged
    assert np.isnan(found.alpha)
    assert "does not exist" in found.reason
    assert words in found.reason


def test_the_gradient_of_a_missing_threshold_is_nan(x64):
    assert np.isnan(jax.grad(lambda k: theory.threshold(sphere(k), "dat").alpha)(0.5))


def error_count_replicon(beta, alpha):
    """By a fine trapezoid rule, from equations derived by hand."""
    x = np.linspace(-8, 8, 200_001)

    def averages(q):
        u = x * np.sqrt(q / (1 - q))
        g = (
            -np.expm1(-beta)
            * stats.norm.pdf(u)
            / (np.exp(-beta) - np.expm1(-beta) * stats.norm.cdf(u))
        )
        return [np.trapezoid(stats.norm.pdf(x) * f**2, x) for f in (g, g * (g + u))]

    q = optimize.brentq(lambda q: alpha * averages(q)[0] - q / (1 - q), 0.01, 0.9999)
    return 1 - alpha * averages(q)[1]


@pytest.mark.parametrize("beta", [2.0, 13.0, 17.0, 60.0])
@slow
def test_the_replicon_resolves_where_errors_become_cheaper_than_the_tail(beta):
    point = theory.solve(jaxsl.Model(jaxsl.Spherical(), jaxsl.ErrorCount(beta)), 1.7)
    assert point.replicon == pytest.approx(error_count_replicon(beta, 1.7), abs=1e-6)


class WithoutItsLayer(jaxsl.ErrorCount):
    convolution_layers = jaxsl.Factor.convolution_layers


@pytest.mark.slow
def test_a_layer_that_the_quadrature_misses_is_reported():
    def model(beta):
        return jaxsl.Model(jaxsl.Spherical(), WithoutItsLayer(beta))

    assert "quadrature" in theory.solve(model(17.0), 1.7).reason
    assert "quadrature" in theory.threshold(model(17.0), "dat").reason
    line = theory.phase_boundary(model, "dat", 3, 20)
    assert not line.converged
    assert line.parameter.max() < 10


@slow
@pytest.mark.parametrize("kind", ["dat", "sl", "dynamical"])
@pytest.mark.parametrize("prior", [jaxsl.Spherical(), jaxsl.Binary()], ids=repr)
def test_a_search_that_an_unlisted_kink_derails_names_the_cause(prior, kind):
    hinge = jaxsl.Potential(lambda s: 6 * jnp.maximum(0.5 - s, 0))
    found = theory.threshold(jaxsl.Model(prior, hinge), kind)
    assert not found.converged
    assert "breaks" in found.reason
