"""The theory of targets, against closed forms and the scalar recursion of a matched student."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

import jaxsl
from jaxsl import Gaussian, Linear, Magnitude, Model, Sparse, Teacher, theory
from tests.channel_cases import CASES, Laplace

slow = pytest.mark.slow


def matched(density, channel):
    return Model(Sparse(density) if density < 1 else Gaussian(), channel), Teacher(
        density, channel=channel
    )


def ridge(alpha, scale, noise, teacher_noise):
    """Q, q, m and φ, as averages over the law of Marchenko and Pastur."""
    low, high, ratio = (1 - alpha**0.5) ** 2, (1 + alpha**0.5) ** 2, noise**2 / scale**2

    def average(f):
        bulk = integrate.quad(
            lambda x: f(x) / (2 * np.pi * x), low, high, weight="alg", wvar=(0.5, 0.5)
        )
        return bulk[0] + max(1 - alpha, 0) * f(0)

    q = average(lambda x: x * (x + teacher_noise**2) / (x + ratio) ** 2)
    square = alpha * (1 + teacher_noise**2) - average(
        lambda x: x * (x + teacher_noise**2) / (x + ratio)
    )
    phi = (
        -square / noise**2
        - alpha * np.log(2 * np.pi * noise**2)
        - average(lambda x: np.log1p(x / ratio))
    )
    return (
        q + average(lambda x: noise**2 / (x + ratio)),
        q,
        average(lambda x: x / (x + ratio)),
        phi / 2,
    )


@pytest.mark.parametrize(
    "given",
    [
        (0.5, 2.0, 0.3, 0.7),
        (3.0, 0.5, 1.5, 0.1),
        (0.9, 10.0, 0.05, 0.5),
        (2.0, 1.0, 0.01, 0.02),
        (2.0, 2.0, 1e-3, 3e-3),
    ],
)
def test_mismatched_ridge_regression(given):
    alpha, scale, noise, teacher_noise = given
    point = theory.solve(
        Model(Gaussian(scale), Linear(noise)), alpha, Teacher(0.3, channel=Linear(teacher_noise))
    )
    found = point.self_overlap, point.overlap, point.teacher_overlap, point.free_entropy
    np.testing.assert_allclose(found, expected := ridge(*given), rtol=1e-6)
    assert point.mean_squared_error == pytest.approx(expected[1] - 2 * expected[2] + 1, rel=1e-5)


def on_the_curve(density, noise, s):
    """Of a matched sparse student at this signal-to-noise ratio: q, and the α that gives it."""
    b, slab = (
        np.linspace(-40, 40, 40_001) * (s * (1 + s / density)) ** 0.5 / 4,
        s * (1 + s / density),
    )
    b = np.unique(np.r_[b, np.linspace(-12, 12, 4001) * s**0.5])
    on, off = (
        density * stats.norm.pdf(b, 0, slab**0.5),
        (1 - density) * stats.norm.pdf(b, 0, s**0.5),
    )
    q = integrate.simpson(on**2 / (on + off) * (b / (s + density)) ** 2, x=b)
    return q, s * (noise**2 + 1 - q)


def maxwell_area(density, alpha):
    """∫ t dq from one branch to the other, which is 0 where they have the same weight."""
    s = np.geomspace(0.02, 400, 400)
    q, loads = np.transpose([on_the_curve(density, 0.02, x) for x in s])
    areas = integrate.cumulative_simpson(s * (1 - alpha / loads), x=q, initial=0)
    return areas[q < 0.75].min() - areas[q > 0.99].min()


@slow
def test_compressed_sensing_on_both_sides_of_its_window():
    model, teacher = matched(0.2, Linear(0.02))
    for s, words in ((0.3, "converged"), (1.1, "metastable"), (800, "converged")):
        q, alpha = on_the_curve(0.2, 0.02, s)
        point = theory.solve(model, alpha, teacher)
        assert point.reason == words if words == "converged" else words in point.reason
        np.testing.assert_allclose(
            [point.overlap, point.teacher_overlap, point.self_overlap], [q, q, 1], rtol=1e-6
        )
    q, load = on_the_curve(0.2, 0.02, 1.5)
    time = 1.5 - 0.25 / load * 1.5
    assert theory.sl_overlap(model, 0.25, time, teacher).overlap == pytest.approx(q, rel=1e-6)
    assert theory.sl_landscape(model, 0.33, 0.01, teacher).count == 2


@slow
def test_the_thresholds_of_compressed_sensing():
    def alpha(log_s):
        return on_the_curve(0.2, 0.02, np.exp(log_s))[1]

    def flat(log_s):  # the α at which t = s − αF stops increasing there
        s = np.exp(log_s + np.array([-1e-4, 1e-4]))
        return np.diff(s)[0] / np.diff(s / [alpha(x) for x in np.log(s)])[0]

    model, teacher = matched(0.2, Linear(0.02))
    top = optimize.minimize_scalar(lambda x: -alpha(x), bounds=(-1, 3))
    first = optimize.minimize_scalar(flat, bounds=(0, 5))
    found = {
        kind: theory.threshold(model, kind, teacher).alpha
        for kind in ("sl", "spinodal", "dat", "recovery")
    }
    np.testing.assert_allclose(
        [found["sl"], found["spinodal"], found["dat"]], [first.fun, -top.fun, -top.fun], rtol=1e-5
    )
    assert abs(maxwell_area(0.2, found["recovery"])) < 1e-4
    # Krzakala et al., arXiv 1109.4424, as the noise vanishes.
    model, teacher = matched(0.4, Linear(1e-3))
    assert theory.threshold(model, "spinodal", teacher).alpha == pytest.approx(0.589, abs=1.5e-3)


@slow
def test_a_boundary_along_which_the_teacher_changes_too():
    line = theory.phase_boundary(
        lambda x: Model(Sparse(x), Linear(0.02)),
        "recovery",
        0.05,
        0.3,
        lambda x: Teacher(x, channel=Linear(0.02)),
        points=4,
    )
    assert line.converged
    assert abs(maxwell_area(0.05, line.alpha[0])) < 1e-4

    def load(density):
        return theory.threshold(
            Model(Sparse(density), Linear(0.02)), "recovery", Teacher(density, channel=Linear(0.02))
        ).alpha

    place = float(line.parameter[1])
    assert line.alpha[1] == pytest.approx(load(place), rel=1e-6)
    step = (load(place + 1e-4) - load(place - 1e-4)) / 2e-4
    with jax.enable_x64(True):
        np.testing.assert_allclose([line.slope[1], jax.grad(load)(place)], step, rtol=1e-4)


@slow
def test_phase_retrieval_has_the_published_thresholds():
    """Barbier et al., arXiv 1708.03395: 0.5 and 1.128 without noise."""
    model, teacher = matched(1, Magnitude(0.005))
    below, above = theory.solve(model, np.array([0.49, 0.52]), teacher).overlap
    assert below < 1e-4
    assert above > 5e-3
    assert theory.threshold(model, "spinodal", teacher).alpha == pytest.approx(1.128, abs=2e-3)


def recursion(name, alpha):
    """q of a matched Gaussian student, on plain grids: s = αF(q), and q = s/(1 + s)."""
    y = {"poisson": np.arange(400.0), "ordinal": np.arange(4.0)}.get(name)
    u = np.linspace(-7, 7, 401)
    y, dy = (y, np.ones(len(y))) if y is not None else (np.sinh(u), np.cosh(u) * (u[1] - u[0]))
    z, (xi, w) = np.linspace(-9, 9, 3601), special.roots_hermitenorm(60)
    likelihood, q = np.exp(CASES[name].log_density(z[:, None], y[None])), 0.5
    for _ in range(200):
        shift = z[None] - q**0.5 * xi[:, None]
        kernel = stats.norm.pdf(shift, 0, (1 - q) ** 0.5) * (z[1] - z[0])
        mass, pull = kernel @ likelihood, (kernel * shift / (1 - q)) @ likelihood
        s = alpha * w @ (pull**2 / (mass + 1e-300)) @ dy / w.sum()
        q, change = s / (1 + s), abs(s / (1 + s) - q)
        if change < 1e-8:
            return q
    raise AssertionError


@slow
@pytest.mark.parametrize("name", ["student", "magnitude", "poisson", "ordinal", "own"])
def test_each_matched_channel_against_its_recursion(name):
    model, teacher = matched(1, CASES[name].channel)
    point = theory.solve(model, 1.5, teacher)
    assert point.converged
    np.testing.assert_allclose(
        [point.overlap, point.teacher_overlap], recursion(name, 1.5), rtol=2e-4
    )
    assert point.self_overlap == pytest.approx(1, abs=2e-5)


class Signs(jaxsl.Channel):
    def log_weight(self, z, y):
        return jax.scipy.special.log_ndtr(y * z / 0.5)

    def draw(self, key, z):
        return jnp.sign(z + 0.5 * jax.random.normal(key, z.shape, z.dtype))


@pytest.mark.parametrize(
    ("factor", "student", "teacher"),
    [
        pytest.param(
            jaxsl.Probit(0.8), jaxsl.Ordinal([0], 0.8), jaxsl.Ordinal([0], 0.5), marks=slow
        ),
        pytest.param(jaxsl.Margin(0), jaxsl.Ordinal([0], 0), jaxsl.Ordinal([0], 0.5), marks=slow),
        pytest.param(jaxsl.Probit(0.5), Signs(), Signs(), marks=slow),
    ],
)
def test_signs_as_a_channel_give_the_values_of_labels(factor, student, teacher):
    pairs = (factor, Teacher(noise=0.5)), (student, Teacher(channel=teacher))
    old, new = (theory.solve(Model(jaxsl.Spherical(), part), 1.5, source) for part, source in pairs)
    for name in ("overlap", "teacher_overlap", "free_entropy", "replicon"):
        assert getattr(new, name) == pytest.approx(getattr(old, name), rel=1e-6)
    old, new = (
        theory.sl_overlap(Model(jaxsl.Spherical(), part), 1.5, 2.0, source)
        for part, source in pairs
    )
    assert new.overlap == pytest.approx(old.overlap, rel=1e-6)


class Unnormalized(Laplace):
    def log_weight(self, z, y):
        return -jnp.abs(y - z) / 0.5 - y**2

    def draw(self, key, z):
        return Laplace().draw(key, z)


MODEL, TEACHER = matched(1, Linear(0.5))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: theory.solve(MODEL, 1.0), "needs a teacher that gives targets"),
        (lambda: theory.solve(Model(Gaussian(), jaxsl.Margin(0)), 1.0, TEACHER), "takes labels"),
        (
            lambda: theory.solve(Model(Gaussian(), jaxsl.Poisson()), 1.0, TEACHER),
            "cannot learn.*counts",
        ),
        (lambda: theory.solve(Model(Gaussian(), jaxsl.Between(1)), 1.0, TEACHER), "takes pairs"),
        (lambda: theory.solve(MODEL, 1.0, Teacher(channel=Unnormalized())), "does not follow"),
        (lambda: theory.solve(MODEL, 1.0, TEACHER, rsb=1), r"rsb.*Linear"),
        (lambda: theory.threshold(MODEL, "capacity", TEACHER), r"capacity.*Linear"),
        (lambda: theory.stability_density(MODEL, 1.0, 0.0, TEACHER), "stability_density"),
    ],
)
def test_what_the_theory_lacks_is_refused_by_name(call, words):
    with pytest.raises(ValueError, match=words):
        call()


@slow
def test_least_squares_on_noise_with_no_variance_has_no_answer():
    assert not theory.solve(MODEL, 1.5, Teacher(channel=jaxsl.StudentT(0.5, 1.5))).converged
    point = theory.solve(MODEL, 1.5, Teacher(channel=jaxsl.StudentT(0.5, 4)))
    assert point.overlap == pytest.approx(ridge(1.5, 1, 0.5, 0.5 * 2**0.5)[1], rel=1e-5)


@slow
def test_binary_weights_are_recovered_from_noisy_targets_beside_a_closed_curve():
    model, teacher = Model(jaxsl.Binary(), Linear(0.1)), Teacher(binary=True, channel=Linear(0.1))
    points = theory.solve(model, np.array([0.1, 0.45, 1.0]), teacher)
    assert points.stability == ["dominant", "metastable", "dominant"]
    assert points.overlap[2] == 1
    assert points.free_entropy[2] == pytest.approx(-np.log(2 * np.pi * np.e * 0.01) / 2, abs=1e-6)
