"""Teachers with a prior or a factor in the theory, against what the code did not produce."""

import jax
import numpy as np
import pytest
from scipy import integrate, special, stats

from jaxsl import (
    Binary,
    Diluted,
    Discrete,
    ErrorCount,
    Gaussian,
    Linear,
    Logistic,
    Margin,
    Model,
    NonNegative,
    Outside,
    Prior,
    Probit,
    Sparse,
    Spherical,
    Teacher,
    Window,
    theory,
)
from tests import own_priors

slow = pytest.mark.slow
SPHERE = Model(Spherical(), Margin(0.0))


def test_the_errors_of_a_matched_student_fall_as_is_known():
    point = theory.solve(SPHERE, 1e3, Teacher())
    assert 1e3 * point.generalization_error == pytest.approx(0.625, abs=1e-3)
    assert 1e3 * point.bayes_error == pytest.approx(0.442, abs=1e-3)


@slow
def test_a_probit_teacher_in_huge_units_is_a_noisy_one():
    old = theory.solve(SPHERE, 1.5, Teacher(0.25, noise=0.3))
    new = theory.solve(SPHERE, 1.5, Teacher(prior=Sparse(0.25, 1e6), factor=Probit(3e5)))
    assert new.teacher_overlap == pytest.approx(1e6 * old.teacher_overlap, rel=1e-7)
    for name in ("overlap", "free_entropy", "replicon", "generalization_error", "bayes_error"):
        assert getattr(new, name) == pytest.approx(getattr(old, name), rel=1e-7)


@slow
def test_weights_with_a_mean_obey_nishimori():
    loads = np.array([0, 1e-7, 3, 200])
    point = theory.solve(Model(NonNegative(), Margin(0.0)), loads, Teacher(prior=NonNegative()))
    np.testing.assert_allclose(point.teacher_overlap, point.overlap, rtol=1e-8)
    assert point.overlap[0] == pytest.approx(2 / np.pi, rel=1e-8)
    assert point.bayes_error[0] == pytest.approx(np.arccos((2 / np.pi) ** 0.5) / np.pi, rel=1e-7)


class StudentsThree(Prior):
    def log_weight(self, w):
        return -2 * jax.numpy.log1p(w**2 / 3)


def test_what_the_theory_cannot_cover_is_refused():
    with pytest.raises(ValueError, match="singles out a direction"):
        theory.solve(SPHERE, 1.0, Teacher(prior=NonNegative()), covariance=np.eye(3) + 0.5)
    with pytest.raises(ValueError, match="rules out nearly every pattern"):
        theory.solve(SPHERE, 1.0, Teacher(prior=Gaussian(0.01), factor=Margin(1.0)))
    with pytest.raises(ValueError, match="tails hold too much"):
        theory.solve(SPHERE, 1.0, Teacher(prior=StudentsThree()))


@slow
@pytest.mark.parametrize("noise", [0.3, 1e-3])
def test_ridge_regression_sees_only_the_teachers_mean_square(noise):
    teacher = Teacher(prior=own_priors.Laplace(2.0), channel=Linear(noise))
    point = theory.solve(Model(Gaussian(8**0.5), Linear(noise)), 3.0, teacher)
    b = 2 + noise**2 / 8  # The error E solves 1/E = 1/8 + α/(noise² + E).
    error = 2 * noise**2 / (b + np.sqrt(b**2 + noise**2 / 2))
    assert point.mean_squared_error == pytest.approx(error, rel=1e-5)
    assert point.bayes_error == pytest.approx(error, rel=1e-5)


@slow
def test_a_planted_window_has_the_annealed_entropy_until_the_teacher_takes_over():
    model, teacher = Model(Binary(), Window(1.0)), Teacher(prior=Binary(), factor=Window(1.0))
    cost = -np.log(special.erf(0.5**0.5))
    first, alone, *_ = theory.branches(model, 1.5, teacher)
    assert first.free_entropy == pytest.approx(np.log(2) - 1.5 * cost, abs=1e-9)
    assert (first.overlap, first.bayes_error) == pytest.approx((0, 0.5), abs=1e-9)
    assert (alone.teacher_overlap, alone.free_entropy) == pytest.approx((1, 0), abs=1e-8)
    assert theory.threshold(model, "recovery", teacher).alpha == pytest.approx(np.log(2) / cost)


@slow
def test_a_planted_sphere_leaves_the_symmetric_branch_at_kesten_and_stigums_load():
    model, teacher = Model(Spherical(), Outside(1.0)), Teacher(factor=Outside(1.0))
    critical = (stats.norm.sf(1) / stats.norm.pdf(1)) ** 2  # It is 1/(E z² − 1)².
    point = theory.solve(model, critical * np.array([0.98, 1.02, 2]), teacher)
    np.testing.assert_allclose(point.teacher_overlap, point.overlap, atol=1e-7)
    assert point.overlap[0] < 1e-9 and point.overlap[1] > 1e-3


@slow
def test_the_density_and_the_errors_of_flipped_labels():
    """A matched student's stabilities have the law of the teacher's."""
    model, teacher = Model(Spherical(), ErrorCount(2.0)), Teacher(factor=ErrorCount(2.0))
    s, flipped = np.array([-1.5, -0.1, 0.1, 2.0]), special.expit(-2)
    expected = 2 * stats.norm.pdf(s) * np.where(s < 0, flipped, 1 - flipped)
    np.testing.assert_allclose(theory.stability_density(model, 3.0, s, teacher), expected, 1e-7)
    point = theory.solve(model, 3.0, teacher)
    angles = np.arccos([point.overlap, point.overlap**0.5]) / np.pi
    errors = [point.generalization_error, point.bayes_error]
    np.testing.assert_allclose(errors, flipped + (1 - 2 * flipped) * angles, 1e-8)


@slow
def test_labels_whose_odds_are_not_the_factor_itself():
    """Margin(−0.5) gives a coin toss within ±0.5, so the error has a one-dimensional integral."""
    point = theory.solve(Model(Gaussian(), Probit(1.0)), 2.0, Teacher(factor=Margin(-0.5)))
    cosine = point.teacher_overlap / point.self_overlap**0.5

    def wrong(z):
        return stats.norm.pdf(z) * stats.norm.cdf(-cosine * z / np.sqrt(1 - cosine**2))

    expected = special.erf(0.5**1.5) / 2 + 2 * integrate.quad(wrong, 0.5, 9)[0]
    assert point.generalization_error == pytest.approx(expected, rel=1e-8)


@slow
def test_a_discrete_teacher_in_other_units_is_recovered_as_a_binary_one():
    model = Model(Binary(), Margin(0.0))
    old, new = Teacher(binary=True), Teacher(prior=Discrete([-3.0, 3.0]))
    assert theory.threshold(model, "recovery", new).alpha == pytest.approx(1.245, abs=1e-3)
    point = theory.solve(model, 2.0, new)
    assert (point.teacher_overlap, point.bayes_error) == pytest.approx((3, 0), abs=1e-7)
    assert theory.solve(model, 1.0, new).overlap == pytest.approx(
        theory.solve(model, 1.0, old).overlap
    )


class Bell(Prior):
    """A Gaussian that the theory cannot recognize."""

    def log_weight(self, w):
        return -((w / 5) ** 2) / 2


@slow
@pytest.mark.parametrize(
    "quantity",
    [
        lambda t: theory.threshold(Model(NonNegative(), Margin(0.2)), "capacity", t).alpha,
        lambda t: theory.solve(Model(Diluted(np.inf), Margin(0.0)), 0.7, t).nonzero_fraction,
        lambda t: theory.sl_overlap(Model(Spherical(), Margin(-0.5)), 3.0, 0.5, t).overlap,
        lambda t: theory.solve(SPHERE, 1.0, t, covariance=[0.3, 2.0]).bayes_error,
    ],
    ids=["capacity", "dilution", "tilted", "covariance"],
)
def test_every_part_agrees_with_an_equivalent_noisy_teacher(quantity):
    expected = quantity(Teacher(noise=1.5))
    assert np.isfinite(expected)
    assert quantity(Teacher(prior=Bell(), factor=Probit(7.5))) == pytest.approx(expected, rel=2e-6)


@slow
def test_broken_symmetry_agrees_with_an_equivalent_noisy_teacher():
    model, teacher = (
        Model(Spherical(), ErrorCount(6.0)),
        Teacher(prior=Gaussian(5.0), factor=Probit(7.5)),
    )
    old, new = (theory.solve(model, 5.0, x, rsb=1) for x in (Teacher(noise=1.5), teacher))
    assert old.sizes[0] < 0.9 and new.bayes_error is None
    np.testing.assert_allclose(new.overlaps, old.overlaps, rtol=1e-6)
    assert new.teacher_overlap == pytest.approx(5 * old.teacher_overlap, rel=1e-6)


@slow
@pytest.mark.usefixtures("x64")
def test_gradients_in_the_teachers_prior_and_factor():
    def error(x):
        teacher = Teacher(prior=own_priors.Laplace(x[0]), factor=ErrorCount(2.0, x[1]))
        point = theory.solve(Model(Gaussian(), Probit(1.0)), 2.0, teacher)
        return point.bayes_error + point.teacher_overlap

    x, steps = np.array([1.5, 0.4]), 1e-4 * np.eye(2)
    differences = [(error(x + step) - error(x - step)) / 2e-4 for step in steps]
    np.testing.assert_allclose(jax.grad(error)(x), differences, rtol=1e-5)


@slow
def test_a_logistic_teacher_obeys_nishimori():
    teacher = Teacher(prior=Gaussian(2.0), factor=Logistic(1.1))
    point = theory.solve(Model(teacher.prior, teacher.factor), np.array([0.5, 50]), teacher)
    np.testing.assert_allclose(point.teacher_overlap, point.overlap, rtol=1e-7)
    np.testing.assert_allclose(point.self_overlap, 4, rtol=1e-7)
