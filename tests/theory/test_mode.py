"""The theory at zero temperature, against closed forms, a plain solver and finite differences."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import jaxsl
from jaxsl import Gaussian, Hinge, Laplace, Linear, Logistic, Margin, Model, Teacher, theory
from tests.oracles import zero_temperature as oracle

LOADS = np.array([0.01, 0.5, 0.999, 1.0, 1.3, 30.0, 1e4])


class Flat(jaxsl.Prior):
    def log_weight(self, w):
        return 0 * w


class OwnHinge(jaxsl.Factor):
    kappa: jax.Array

    def log_weight(self, s):
        return jnp.minimum(s - self.kappa, 0)

    @property
    def breaks(self):
        return (self.kappa,)


class UnlistedHinge(jaxsl.Factor):
    def log_weight(self, s):
        return jnp.minimum(s - 1, 0)


@pytest.mark.parametrize("spectrum", [None, pytest.param((0.01, 1, 1, 30), marks=pytest.mark.slow)])
@pytest.mark.parametrize(("scale", "width"), [(1.0, 1.0), (100.0, 0.5), (1e-3, 2.0), (1e3, 1e-2)])
def test_ridge_regression_is_its_closed_form(scale, width, spectrum):
    model, teacher = Model(Gaussian(scale), Linear(width)), Teacher(channel=Linear(0.5))
    found = theory.mode(model, LOADS, teacher, covariance=spectrum)
    exact = [oracle.ridge(x, (width / scale) ** 2, 0.5, spectrum or (1,)) for x in LOADS]
    ours = found.teacher_overlap, found.self_overlap, found.generalization_error
    np.testing.assert_allclose(ours, np.transpose(exact), rtol=1e-8)


def test_logistic_regression_is_that_of_a_plain_solver():
    loads = np.array([[4.0, 0.5], [2.0, 1.0]])
    found = theory.mode(Model(Gaussian(2.0), Logistic()), loads, Teacher(noise=0.5))
    exact = np.vectorize(lambda alpha: oracle.logistic(alpha, 2.0, 0.5)[:2])(loads)
    np.testing.assert_allclose([found.teacher_overlap, found.self_overlap], exact, rtol=1e-7)


def test_the_hard_margin_has_gardners_norm_and_no_minimizer_beyond_capacity():
    loads = np.array([0.1, 1.0, 1.9, 1.999, 2.01, 5.0, 1.5])
    found, exists = theory.mode(Model(Gaussian(), Margin(1.0)), loads), loads < 2
    exact = [oracle.hard_margin(alpha) for alpha in loads[exists]]
    np.testing.assert_allclose(found.self_overlap[exists], exact, rtol=1e-7)
    np.testing.assert_array_equal(found.converged, exists)
    assert np.isnan(found.self_overlap[~exists]).all()
    assert all(found.reason[k].startswith("no minimizer exists") for k in (4, 5))
    assert not found.training_error[exists].any()


@pytest.mark.slow
def test_separable_data_with_no_penalty_have_no_minimizer():
    """Random labels are separable up to α = 2 (Cover)."""
    found = theory.mode(Model(Flat(), Logistic()), [1.0, 1.9, 2.1, 4.0])
    assert found.converged.tolist() == [False, False, True, True]
    assert all(reason.startswith("no minimizer exists") for reason in found.reason[:2])
    wide = theory.mode(Model(Gaussian(1e5), Logistic()), [2.1, 4.0])
    np.testing.assert_allclose(found.self_overlap[2:], wide.self_overlap, rtol=1e-5)


@pytest.mark.parametrize(("alpha", "scale"), [(0.5, 0.2), (0.05, 1.0), (3.0, 50.0), (0.3, 1e-3)])
def test_the_lasso_is_soft_thresholding(alpha, scale):
    """The equations are those of Bayati and Montanari, arXiv 1008.2581."""
    model, teacher = Model(Laplace(scale), Linear(0.2)), Teacher(0.1, channel=Linear(0.3))
    found = theory.mode(model, alpha, teacher)
    spread = (found.generalization_error + 0.09) / alpha
    threshold = (0.04 + found.susceptibility) / (alpha * scale)
    deviations, fractions = np.sqrt([spread, spread + 10]), np.array([0.9, 0.1])
    t = threshold / deviations
    on = 2 * stats.norm.sf(t)
    square = fractions @ (deviations**2 * ((1 + t**2) * on - 2 * t * stats.norm.pdf(t)))
    ours = found.self_overlap, found.teacher_overlap, found.nonzero_fraction
    np.testing.assert_allclose(ours, [square, on[1], fractions @ on], rtol=1e-7, atol=1e-14)
    assert found.susceptibility == pytest.approx(threshold * scale * (fractions @ on), 1e-7, 1e-14)


@pytest.mark.slow
def test_gradients_see_the_kinks_move(x64):
    def values(x):
        model = Model(Laplace(x[0]), Hinge(x[1], x[2]))
        found = theory.mode(model, x[3], Teacher(0.3, noise=x[4]))
        names = "generalization_error", "training_error", "training_loss", "nonzero_fraction"
        return jnp.array([getattr(found, name) for name in (*names, "replicon")])

    point = np.array([1.0, 1.5, 0.8, 2.0, 0.3])
    differences = [(values(point + h) - values(point - h)) / 2e-4 for h in 1e-4 * np.eye(5)]
    np.testing.assert_allclose(jax.jacfwd(values)(point).T, differences, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    "factor", [Hinge(kappa=0.0), pytest.param(Margin(-1.0), marks=pytest.mark.slow)], ids=repr
)
def test_without_a_positive_margin_the_mode_is_zero(factor):
    found = theory.mode(Model(Gaussian(), factor), 3.0, Teacher(noise=0.3))
    assert (found.self_overlap, found.generalization_error, found.training_loss) == (0, 0.5, 0)
    assert "w = 0" in found.reason


@pytest.mark.slow
def test_a_noiseless_teacher_is_never_said_to_leave_no_room():
    """The error of the largest margin tends to 0.5005/α (Opper et al., J. Phys. A 23, L581)."""
    loads = np.array([30.0, 200.0, 3000.0])
    found = theory.mode(Model(Gaussian(), Margin(1.0)), loads, Teacher())
    assert found.generalization_error[1] * loads[1] == pytest.approx(0.5005, rel=0.01)
    assert not any("no minimizer" in reason for reason in found.reason)


@pytest.mark.slow
def test_reverse_and_second_derivatives_of_a_users_factor(x64):
    def error(kappa):
        model = Model(Gaussian(2.0), OwnHinge(kappa))
        return theory.mode(model, 3.0, Teacher(noise=0.3)).generalization_error

    values = [error(np.array(1.0 + h)) for h in (-3e-3, 0, 3e-3)]
    built_in = theory.mode(Model(Gaussian(2.0), Hinge()), 3.0, Teacher(noise=0.3))
    assert values[1] == pytest.approx(built_in.generalization_error, rel=1e-10)
    assert jax.grad(error)(1.0) == pytest.approx((values[2] - values[0]) / 6e-3, rel=1e-4)
    second = jax.grad(jax.grad(error))(1.0)
    assert second == pytest.approx(np.diff(values, 2)[0] / 9e-6, rel=1e-3)


@pytest.mark.slow
def test_a_kink_that_is_not_listed_gives_no_number():
    found = theory.mode(Model(Gaussian(2.0), UnlistedHinge()), 3.0, Teacher(noise=0.3))
    assert not found.converged
    assert "list it in `breaks`" in found.reason


@pytest.mark.slow
def test_solve_approaches_the_mode_as_the_temperature_falls():
    teacher = Teacher(0.3, noise=0.3)
    exact = theory.mode(Model(Laplace(1.0), Hinge()), 2.0, teacher)
    gaps = []
    for beta in (1e2, 1e3, 1e4):  # Between β = 10 and 100 the gap changes sign.
        warm = theory.solve(Model(Laplace(1 / beta), Hinge(beta)), 2.0, teacher)
        gaps.append(abs(warm.self_overlap / exact.self_overlap - 1))
    assert gaps[2] < gaps[1] / 3 < gaps[0] / 9
    assert gaps[2] < 5e-4


@pytest.mark.slow
def test_sur_and_candes():
    """Their example has α = 5 and a signal of √5 (arXiv 1803.06964)."""
    teacher = Teacher(factor=Logistic(math.sqrt(5)))
    found = theory.mode(Model(Flat(), Logistic()), 5.0, teacher)
    spread = math.sqrt(found.self_overlap - found.teacher_overlap**2)
    ours = found.teacher_overlap / math.sqrt(5), found.susceptibility, spread * math.sqrt(5)
    np.testing.assert_allclose(ours, [1.499, 3.027, 4.744], atol=1e-3)


@pytest.mark.slow
def test_the_gradient_finds_the_best_ridge_penalty(x64):
    """With Gaussian noise, the best estimator is the posterior mean of the matched model."""
    teacher = Teacher(channel=Linear(0.5))
    slope = jax.grad(
        lambda x: theory.mode(Model(Gaussian(x), Linear(0.5)), 2.0, teacher).generalization_error
    )
    assert optimize.brentq(slope, 0.3, 3.0) == pytest.approx(1, abs=1e-7)


@pytest.mark.parametrize(
    ("prior", "factor", "message"),
    [
        (jaxsl.Spherical(), Logistic(), "Spherical.* lies on the sphere"),
        (jaxsl.Binary(), Logistic(), "Binary.* has atoms"),
        (jaxsl.Sparse(0.2), Logistic(), "Sparse.* has atoms"),
        (Gaussian(), jaxsl.ErrorCount(1.0), "ErrorCount.* is not log-concave"),
        (Gaussian(), jaxsl.Outside(1.0), "Outside.* is not log-concave"),
        (Gaussian(), jaxsl.StudentT(1e3, 4), "StudentT.* is not log-concave"),
    ],
)
def test_a_model_that_is_not_convex_is_refused(prior, factor, message):
    teacher = Teacher(channel=Linear(0.1) if isinstance(factor, jaxsl.Channel) else None)
    with pytest.raises(ValueError, match=message):
        theory.mode(Model(prior, factor), 1.0, teacher)
    with pytest.raises(ValueError, match=message):
        jaxsl.mode(Model(prior, factor), jaxsl.random_instance(jax.random.key(0), 8, 1.0, teacher))
