import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate as scipy_integrate

import jaxsl
from jaxsl.models.likelihood import integrate
from jaxsl.models.parameters import cast

# Each factor beside ψ as the manual defines it.
FACTORS = [
    (jaxsl.Margin(-0.5), lambda s: s >= -0.5),
    (jaxsl.Window(0.7), lambda s: abs(s) <= 0.7),
    (jaxsl.Outside(0.7), lambda s: abs(s) >= 0.7),
    (jaxsl.ErrorCount(3, 0.3), lambda s: math.exp(-3 * (s < 0.3))),
    (jaxsl.CrossEntropy(10, 2), lambda s: (1 + math.exp(-4 * s)) ** -5),
    (jaxsl.CrossEntropy(10, 2, hard=True), lambda s: (s >= 0) * (1 + math.exp(-4 * s)) ** -5),
    (jaxsl.Hinge(2, 0.3), lambda s: math.exp(-2 * max(0.3 - s, 0))),
    (jaxsl.LogBarrier(1.5, 0.3), lambda s: max(s - 0.3, 0) ** 1.5),
    (jaxsl.Potential(lambda s: s**4 / 4 - s), lambda s: math.exp(s - s**4 / 4)),
    (jaxsl.Potential(jnp.sqrt, kappa=0), lambda s: math.exp(-math.sqrt(s)) if s >= 0 else 0),
]
OMEGA = np.array([-2.0, -0.5, 0.0, 0.31, 1.5])


def by_scipy(psi, omega, variance):
    def moment(k):
        def f(s):
            return (s - omega) ** k * psi(s) * math.exp(-((s - omega) ** 2) / (2 * variance))

        points = [-0.7, -0.5, 0, 0.3, 0.7]
        return scipy_integrate.quad(f, -12, 12, points=points, epsabs=0, limit=200, full_output=1)[
            0
        ]

    z, first, second = map(moment, range(3))
    spread = second / z - (first / z) ** 2
    return (
        math.log(z / math.sqrt(2 * math.pi * variance)),
        first / z / variance,
        spread / variance**2 - 1 / variance,
    )


@eqx.filter_jit
def evaluate(factor, omega, variance):
    return jnp.stack([factor.log_partition(omega, variance), *factor.response(omega, variance)])


@pytest.mark.parametrize(("factor", "psi"), FACTORS, ids=lambda x: type(x).__name__)
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float64, 1e-7), (jnp.float32, 3e-4)])
def test_convolution_and_response_match_scipy(x64, factor, psi, dtype, tolerance):
    for variance in (0.05, 1.0):
        found = evaluate(cast(factor, dtype), jnp.array(OMEGA, dtype), jnp.array(variance, dtype))
        expected = np.transpose([by_scipy(psi, omega, variance) for omega in OMEGA])
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "factor", [jaxsl.Margin(-2), jaxsl.Window(1), jaxsl.ErrorCount(3, 1), jaxsl.Hinge(300)]
)
def test_quadrature_matches_closed_forms_far_in_the_tails(x64, factor):
    omega, variance = jnp.array([-50.0, -2.001, -1.0, 0.9999, 1.2, 50.0]), jnp.array(1e-6)
    np.testing.assert_allclose(
        integrate(factor, omega, variance), factor.log_partition(omega, variance), 1e-12, 1e-10
    )


@pytest.mark.parametrize("factor", [jaxsl.Margin(1), jaxsl.Window(1), jaxsl.LogBarrier(2, 1)])
def test_far_outside_a_hard_edge_float32_gives_a_spring(factor):
    omega, variance = jnp.array([-30.0, -3.0]), jnp.float32(1e-5)
    _, force, curvature = evaluate(cast(factor, jnp.float32), omega, variance)
    edge = float(factor.support[0])
    np.testing.assert_allclose(force * variance, edge - omega, rtol=1e-4)
    np.testing.assert_allclose(curvature * variance, -1, rtol=1e-4)


@pytest.mark.parametrize("kappa", [0, 0.0, np.float32(0), np.zeros(()), jnp.zeros(())])
def test_any_kind_of_number_is_a_float64_leaf_with_a_gradient(kappa):
    factor = jaxsl.Margin(kappa)
    assert factor.kappa.dtype == np.float64
    gradient = eqx.filter_grad(lambda f: f.log_partition(0.0, 1.0))(factor)
    assert gradient.kappa == pytest.approx(-math.sqrt(2 / math.pi))


def test_a_stability_on_the_margin_is_no_error():
    s = np.array([0.4, 0.5, np.nan])
    for factor in (jaxsl.Margin(0.5), jaxsl.ErrorCount(1, 0.5), jaxsl.LogBarrier(2, 0.5)):
        assert factor.is_error(s).tolist() == [True, False, True]
    assert jaxsl.Window(0.4).is_error(-s).tolist() == [False, True, True]
    assert jaxsl.CrossEntropy(1, 1).is_error(s - 0.5).tolist() == [True, False, True]


def test_a_potential_has_only_array_leaves():
    assert len(jax.tree.leaves(jaxsl.Potential(jnp.square, kappa=0))) == 1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jaxsl.Margin(math.nan), "kappa must be a finite number"),
        (lambda: jaxsl.Margin([0, 1]), "one number"),
        (lambda: jaxsl.Margin("0"), "kappa must be"),
        (lambda: jaxsl.Window(0), "positive"),
        (lambda: jaxsl.CrossEntropy(1, 0), "gamma must be positive"),
        (lambda: jaxsl.LogBarrier(-1), "beta must be"),
        (lambda: jaxsl.Potential(3), "function"),
        (lambda: jaxsl.Model(jaxsl.Margin(0), jaxsl.Spherical()), "a prior and then a factor"),
    ],
)
def test_bad_parameters_are_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
