"""The theory for patterns with a covariance, against closed forms and changes of units."""

import jax
import numpy as np
import pytest
from scipy import optimize, stats

import jaxsl
from jaxsl import Gaussian, Linear, Margin, Model, Teacher, theory
from jaxsl.theory.landscape import phases
from tests.cases import binary, sphere

slow, TWO = pytest.mark.slow, np.array([0.2, 2.6])


@pytest.mark.slow
def test_linear_regression_has_its_closed_form():
    """The posterior is Gaussian, and V solves one equation (Marchenko and Pastur)."""
    alpha, noise, t = 0.7, 0.4, np.array([0.0, 0.5, 20.0])
    model, teacher = Model(Gaussian(), Linear(noise)), Teacher(channel=Linear(noise))

    def variances(time):
        def of_modes(v):
            return 1 / (1 + time + TWO * alpha / (noise**2 + v))

        return of_modes(optimize.brentq(lambda v: np.mean(TWO * of_modes(v)) - v, 0, 10))

    point = theory.solve(model, alpha, teacher, covariance=TWO)
    left = variances(0)
    found = point.overlap, point.teacher_overlap, point.self_overlap, point.mean_squared_error
    np.testing.assert_allclose(found, [1 - left.mean()] * 2 + [1, left.mean()], rtol=1e-6)
    assert point.generalization_error == pytest.approx(2 * np.mean(TWO * left), rel=1e-6)
    tilted = theory.sl_overlap(model, alpha, t, teacher, covariance=TWO).overlap
    np.testing.assert_allclose(tilted, [1 - variances(x).mean() for x in t], rtol=1e-6)


@slow
@pytest.mark.parametrize(
    ("model_of", "alpha", "teacher_of"),
    [
        (lambda s: sphere(-0.5 * s), 2.0, lambda s: None),
        (lambda s: sphere(0.1 * s), 1.0, lambda s: Teacher(noise=0.3 * s)),
        (lambda s: binary(0.1 * s), 0.4, lambda s: Teacher(binary=True)),
        (lambda s: Model(jaxsl.Sparse(0.4), Margin(0.3 * s)), 0.5, lambda s: None),
        (lambda s: Model(jaxsl.Diluted(1.0), Margin(0.1 * s)), 0.8, lambda s: None),
    ],
)
def test_a_flat_spectrum_is_a_change_of_units(model_of, alpha, teacher_of):
    plain = theory.solve(model_of(1), alpha, teacher_of(1))
    names = "overlap", "self_overlap", "free_entropy", "replicon", "entropy", "teacher_overlap"
    for size in (1.0, 3.0):
        flat = theory.solve(model_of(size), alpha, teacher_of(size), covariance=[size**2] * 5)
        for name in (*names, "generalization_error", "longitudinal"):
            if (value := getattr(plain, name)) is not None:
                np.testing.assert_allclose(getattr(flat, name), value, rtol=1e-9, err_msg=name)


@slow
@pytest.mark.parametrize(
    ("model", "kind", "teacher"),
    [
        (sphere(-2.5), "sl", None),
        (sphere(0.5), "capacity", None),
        (sphere(0.2), "capacity", Teacher(noise=0.5)),
        (binary(), "capacity", None),
    ],
)
def test_a_flat_spectrum_leaves_the_thresholds(model, kind, teacher):
    plain, flat = (theory.threshold(model, kind, teacher, covariance=x) for x in (None, [1, 1]))
    assert (flat.alpha, flat.overlap) == pytest.approx((plain.alpha, plain.overlap), rel=1e-8)


@slow
def test_the_capacity_at_no_margin_is_covers():
    for prior in (jaxsl.Spherical(), Gaussian()):
        found = theory.threshold(Model(prior, Margin(0)), "capacity", covariance=TWO)
        assert found.alpha == pytest.approx(2, rel=1e-8)


@slow
def test_the_capacity_with_a_margin_is_the_best_over_the_modes():
    """With a share x of the norm in the first mode, by Gordon's bound."""

    def load(x):
        squares = TWO * [x, 1 - x]
        k = 0.7 / squares.sum() ** 0.5
        distance = (1 + k**2) * stats.norm.cdf(k) + k * stats.norm.pdf(k)
        return np.sqrt(squares / 2).sum() ** 2 / squares.sum() / distance

    best = optimize.minimize_scalar(lambda x: -load(x), bounds=(0, 1), options={"xatol": 1e-10})
    found = theory.threshold(sphere(0.7), "capacity", covariance=TWO)
    assert found.alpha == pytest.approx(-best.fun, rel=1e-8)
    near = theory.solve(sphere(0.7), 0.999 * found.alpha, covariance=TWO)
    assert near.converged and near.overlap > 0.99


@slow
def test_the_sl_threshold_is_where_a_second_maximum_appears():
    model, spectrum = sphere(-2.5), np.array([0.8, 1.2])
    found = theory.threshold(model, "sl", covariance=spectrum)
    times = np.geomspace(0.05, 100, 5000)
    below, above = (phases(model, found.alpha * x, times, None, spectrum) for x in (0.99, 1.01))
    assert found.converged and not below.any() and above.any()


@slow
def test_the_landscape_peaks_at_the_overlap_that_sl_follows():
    given = sphere(-0.5), 2.0, 1.5
    peak = theory.sl_landscape(*given, covariance=TWO)
    q = peak.overlaps[0] + np.array([-1e-3, 0, 1e-3])
    heights = theory.sl_free_entropy(*given, q, covariance=TWO)
    assert heights[1] == pytest.approx(peak.free_entropies[0], rel=1e-7)
    assert abs(heights[2] - heights[0]) < 0.05 * (heights[1] - heights[0])
    point = theory.solve(*given[:2], covariance=TWO)
    assert theory.free_entropy(*given[:2], point.order, covariance=TWO) == pytest.approx(
        point.free_entropy
    )


@slow
def test_gradients_in_the_spectrum_and_a_boundary_along_it(x64):
    def values(spectrum):
        given = {"covariance": spectrum}
        tilted = theory.sl_overlap(sphere(-1), 3.0, 0.5, **given).overlap
        return jax.numpy.stack([tilted, theory.threshold(sphere(-1), "dat", **given).alpha])

    steps = [(values(TWO + x) - values(TWO - x)) / 2e-4 for x in 1e-4 * np.eye(2)]
    np.testing.assert_allclose(jax.jacfwd(values)(TWO).T, steps, rtol=1e-4)
    line = theory.phase_boundary(
        lambda _: sphere(-1),
        "dat",
        0,
        0.6,
        covariance=lambda x: 1 + x * np.array([-1, 1.0]),
        points=5,
    )
    ends = [theory.threshold(sphere(-1), "dat", covariance=x).alpha for x in (None, [0.4, 1.6])]
    assert line.converged and line.alpha[[0, -1]] == pytest.approx(ends, rel=1e-6)


@slow
def test_many_modes_are_as_good_as_all_of_them():
    variances = np.geomspace(0.05, 5, 30)
    few, every = (theory.solve(binary(), 0.4, covariance=variances, resolution=x) for x in (1, 1.3))
    assert (few.overlap, few.entropy) == pytest.approx((every.overlap, every.entropy), rel=1e-7)


@pytest.mark.parametrize(
    ("model", "given", "words"),
    [
        (sphere(), {"covariance": [1, 0]}, "positive definite"),
        (sphere(), {"covariance": [[1, 2], [2, 1]]}, "positive definite"),
        (sphere(), {"covariance": [[1, 0], [0.5, 1]]}, "not symmetric"),
        (sphere(), {"covariance": [1, np.nan]}, "NaN"),
        (sphere(), {"covariance": np.ones((2, 3))}, "square matrix or a vector"),
        (sphere(), {"covariance": TWO, "rsb": 1}, r"rsb\) takes no covariance"),
        (binary(), {"covariance": [[2, 1], [1, 2]]}, "only for a diagonal covariance"),
        (Model(jaxsl.Diluted(np.inf), Margin(0)), {"covariance": TWO}, "takes no covariance"),
    ],
)
def test_refusals(model, given, words):
    with pytest.raises(ValueError, match=words):
        theory.solve(model, 0.5, **given)
