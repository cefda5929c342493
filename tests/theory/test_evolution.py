"""State evolution against AMP on instances, a closed form, and the branches."""

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxsl
from jaxsl import Binary, Gaussian, Linear, Margin, Model, Spherical, Teacher, theory

slow = pytest.mark.slow
SPHERE, NAMES = Model(Spherical(), Margin(0.0)), ("overlap", "teacher_overlap")
SKEWED = jaxsl.Discrete([0.0, 2.0], [0.7, 0.3])


def assert_amp_follows(model, alpha, teacher, n, instances, iterations=8):
    """Each iteration is within four standard errors, and a shift by one iteration is not."""
    found = theory.state_evolution(model, alpha, teacher, iterations)
    histories = []
    for seed in range(instances):
        instance = jaxsl.random_instance(jax.random.key(seed), n, alpha, teacher)
        run = jaxsl.amp(model, instance, damping=0, max_iterations=iterations, history=True)
        np.testing.assert_allclose(run.history.overlap[-1], np.mean(run.mean**2), rtol=1e-4)
        histories.append(run.history)
    for name in NAMES if teacher else NAMES[:1]:
        measured, expected = np.array([getattr(x, name) for x in histories]), getattr(found, name)
        mean, error = measured.mean(axis=0), measured.std(axis=0, ddof=1) / instances**0.5
        np.testing.assert_array_less(abs(mean - expected), 4 * error + 1e-3)
        assert abs(mean[0] - expected[1]) > 4 * error[0] + 1e-3


def test_amp_follows_it_on_the_sphere():
    assert_amp_follows(SPHERE, 2.0, Teacher(), 500, 12)


@slow
@pytest.mark.parametrize(
    ("model", "alpha", "teacher"),
    [
        (Model(Binary(), Margin(0.0)), 1.2, Teacher(binary=True)),
        (Model(jaxsl.Sparse(0.2), Linear(0.1)), 0.5, Teacher(0.2, channel=Linear(0.1))),
        (Model(Gaussian(), jaxsl.Logistic()), 2.0, Teacher(prior=SKEWED, factor=Margin(0.5))),
        (Model(SKEWED, jaxsl.Probit(1.0)), 1.0, Teacher(prior=SKEWED, factor=jaxsl.Logistic(3.0))),
        (Model(Spherical(), Margin(0.5)), 0.7, None),
    ],
)
def test_amp_follows_it_at_five_thousand_weights(model, alpha, teacher):
    assert_amp_follows(model, alpha, teacher, 5000, 8)


@pytest.mark.usefixtures("x64")
def test_ridge_regression_and_its_gradient_have_a_closed_form():
    def closed_form(scale):
        error = scale**2
        for _ in range(4):
            error = 1 / (scale**-2 + 1.5 / (0.25 + error))
        return error

    def evolved(scale):
        teacher = Teacher(prior=Gaussian(scale), channel=Linear(0.5))
        model = Model(Gaussian(scale), Linear(0.5))
        return theory.state_evolution(model, 1.5, teacher, 4).mean_squared_error[-1]

    expected = jax.jvp(closed_form, (3.0,), (1.0,))
    np.testing.assert_allclose(jax.jvp(evolved, (3.0,), (1.0,)), expected, rtol=1e-6)


@slow
@pytest.mark.parametrize(
    ("model", "alpha", "teacher"),
    [
        (Model(Binary(), Margin(0.0)), 1.4, Teacher(binary=True)),
        (Model(jaxsl.Sparse(0.3), Linear(0.01)), 0.45, Teacher(0.3, channel=Linear(0.01))),
    ],
)
def test_the_two_starts_end_on_the_two_stable_branches(model, alpha, teacher):
    points = [x for x in theory.branches(model, alpha, teacher) if x.stability != "unstable"]
    points.sort(key=lambda point: point.overlap)
    for point, informed in zip(points, (False, True), strict=True):
        found = theory.state_evolution(model, alpha, teacher, 300, informed)
        for name in NAMES:
            assert getattr(found, name)[-1] == pytest.approx(getattr(point, name), abs=1e-7)


@slow
def test_it_leaves_a_mirror_symmetry_only_where_that_is_unstable():
    model, teacher = Model(Spherical(), jaxsl.Outside(1.0)), Teacher(factor=jaxsl.Outside(1.0))
    loads = np.array([0.3, 0.86])
    found, point = (
        theory.state_evolution(model, loads, teacher, 150),
        theory.solve(model, loads, teacher),
    )
    np.testing.assert_allclose(found.teacher_overlap[:, -1], point.teacher_overlap, atol=1e-6)
    assert point.teacher_overlap[1] > 0.1


def test_the_plot_sets_the_two_together():
    instances = [jaxsl.random_instance(jax.random.key(k), 500, 2.0, Teacher()) for k in range(2)]
    curve, first, *_ = jaxsl.plots.state_evolution(SPHERE, instances, 8, Figure().subplots()).lines
    assert curve.get_ydata()[0] < 0.6 < curve.get_ydata()[-1]
    np.testing.assert_allclose(first.get_ydata(), curve.get_ydata(), atol=0.05)


def test_an_informed_start_needs_a_teacher():
    with pytest.raises(ValueError, match="needs a teacher"):
        theory.state_evolution(SPHERE, 1.0, informed=True)
