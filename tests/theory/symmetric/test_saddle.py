import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate

import jaxsl
from jaxsl import theory
from tests.cases import binary, sphere
from tests.oracles import by_hand


@given(kappa=st.floats(-3, 2), overlap=st.floats(1e-4, 0.999))
def test_the_saddle_point_solves_the_hand_derived_equation(kappa, overlap):
    point = theory.solve(sphere(kappa), by_hand.load(kappa, overlap))
    assert point.overlap == pytest.approx(overlap, rel=1e-6)


@pytest.mark.slow
def test_no_patterns():
    assert theory.solve(sphere(), 0).free_entropy == pytest.approx(0, abs=1e-12)
    assert theory.solve(binary(), 0).free_entropy == pytest.approx(math.log(2))
    assert theory.solve(sphere(), 0, jaxsl.Teacher()).generalization_error == pytest.approx(0.5)


@pytest.mark.slow
@pytest.mark.parametrize(("width", "scale"), [(1.0, 2.0), (1e3, 2.0), (1.0, 2e3)])
def test_a_load_that_squeezes_the_norm_into_rounding_is_refused(width, scale):
    """Near w = 0 the log of the factor is a parabola, which gives q = 4/(α·scale²)."""
    model = jaxsl.Model(jaxsl.Gaussian(width), jaxsl.Logistic(scale))
    points = theory.solve(model, np.array([1e7, 1e10]))
    assert points.overlap[0] == pytest.approx(4e-7 / scale**2, rel=1e-5)
    assert points.converged.tolist() == [True, False]
    assert "float64" in points.reason[1]


def test_the_order_parameters_are_a_saddle_of_the_free_entropy(x64):
    teacher = jaxsl.Teacher(noise=0.3)
    point = theory.solve(sphere(), 1.5, teacher)
    value, slope = jax.value_and_grad(lambda o: theory.free_entropy(sphere(), 1.5, o, teacher))(
        point.order
    )
    assert value == pytest.approx(point.free_entropy)
    np.testing.assert_allclose(slope, 0, atol=1e-10)


def test_a_very_noisy_teacher_gives_random_labels():
    noisy = theory.solve(sphere(), 1.0, jaxsl.Teacher(noise=1e5))
    assert noisy.overlap == pytest.approx(theory.solve(sphere(), 1.0).overlap, rel=1e-8)


@pytest.mark.slow
def test_the_capacity_with_a_noisy_teacher_is_where_the_overlap_reaches_one():
    teacher = jaxsl.Teacher(noise=0.5)
    capacity = theory.threshold(sphere(), "capacity", teacher).alpha
    assert theory.solve(sphere(), 0.9999 * capacity, teacher).overlap > 0.9999
    assert not theory.solve(sphere(), 1.0001 * capacity, teacher).converged


@pytest.mark.slow
def test_two_branches_with_a_binary_teacher():
    teacher = jaxsl.Teacher(binary=True)
    low, high = (
        theory.solve(binary(), 1.3, teacher),
        theory.solve(binary(), 1.3, teacher, start=0.95),
    )
    assert low.overlap < 0.8 < high.overlap
    assert low.longitudinal[-1] < 1 < high.longitudinal[-1]
    assert "teacher alone" in theory.solve(binary(), 1.5, teacher).reason


@pytest.mark.slow
def test_beyond_capacity_everything_is_nan_and_says_why():
    point = theory.solve(sphere(), [1.0, 2.001, 50.0])
    assert point.converged.tolist() == [True, False, False]
    assert np.isnan([point.overlap[1:], point.free_entropy[1:], point.replicon[1:]]).all()
    assert all("capacity" in reason for reason in point.reason[1:])
    assert np.isnan(theory.stability_density(sphere(), 3.0, [-1.0, 1.0])).all()
    assert np.isnan(theory.sl_free_entropy(sphere(), 3.0, 1.0, [0.9, 0.95])).all()
    assert not theory.sl_overlap(sphere(), 3.0, 1.0).converged


@pytest.mark.parametrize(("alpha", "teacher"), [(1.99, None), (3.0, jaxsl.Teacher())])
def test_the_stability_density_is_normalised(alpha, teacher):
    s = np.linspace(0, 2, 2001) ** 3
    density = theory.stability_density(sphere(), alpha, s, teacher)
    assert integrate.simpson(density, x=s) == pytest.approx(1, abs=1e-6)
    assert theory.stability_density(sphere(), alpha, s - 9, teacher).max() == 0


@pytest.mark.slow
def test_an_unlisted_kink_is_noticed():
    def hinge(s):
        return 6 * jnp.maximum(0.5 - s, 0)

    unlisted = theory.solve(jaxsl.Model(jaxsl.Spherical(), jaxsl.Potential(hinge)), 1.0)
    assert "breaks" in unlisted.reason
    assert theory.solve(
        jaxsl.Model(jaxsl.Spherical(), jaxsl.Potential(hinge, breaks=[0.5])), 1.0
    ).converged


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.solve(sphere(), -1), "alpha must be"),
        (lambda: theory.solve(sphere(), 1, resolution=1e6), "resolution must be"),
        (lambda: theory.solve(sphere(), np.broadcast_to(1.0, 10**8)), "the limit is"),
        (lambda: theory.solve(jaxsl.Margin(0), 1), "jaxsl.Model"),
        (lambda: theory.threshold(sphere(), "glass"), "kind must be one of"),
        (lambda: theory.threshold(binary(), "recovery"), "needs a teacher"),
        (lambda: theory.sl_overlap(sphere(), 1, -1), "t must be"),
        (lambda: theory.free_entropy(sphere(), 1, theory.Order(0.5, 1.0)), "precision"),
        (lambda: theory.phase_boundary(sphere, "dat", -1, -1), "must differ"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
