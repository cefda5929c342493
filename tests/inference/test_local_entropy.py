"""The local entropy of an instance, against closed forms and the Franz–Parisi theory."""

import jax
import numpy as np
import pytest
from jax.random import key
from scipy import special

import jaxsl
from jaxsl import Binary, Margin, Model, Teacher, theory
from tests.cases import binary, sphere
from tests.cli.test_plot import drawn  # noqa: F401

slow = pytest.mark.slow
BARRIER = Model(Binary(), jaxsl.LogBarrier(2))
OVERLAPS = np.array([0.5, 0.8, 0.95, 0.99])


def test_with_gaussian_weights_and_noise_it_is_the_density_of_the_overlap():
    n, noise, model = 600, 0.5, Model(jaxsl.Gaussian(), jaxsl.Linear(0.5))
    instance = jaxsl.random_instance(key(0), n, 1.5, Teacher(channel=model.channel))
    x, y = np.asarray(instance.patterns, float) / n**0.5, np.asarray(instance.targets, float)
    covariance = np.linalg.inv(np.eye(n) + x.T @ x / noise**2)
    center, p = np.asarray(instance.teacher_weights), np.array([-0.3, 0.5, 0.9, 1.5])
    mean, variance = center @ covariance @ x.T @ y / noise**2 / n, center @ covariance @ center / n
    found = jaxsl.local_entropy(model, instance, center, p)
    # c·w/N is Gaussian. The mass of the whole measure is left to `amp`, which has its own tests.
    whole = jaxsl.amp(model, instance).free_entropy
    np.testing.assert_allclose(found.entropy, whole - (p - mean) ** 2 / (2 * variance), atol=2e-4)
    np.testing.assert_allclose(found.slope, (mean - p) / variance, atol=2e-3)


def measured(model, alpha, instances, explorers=None, teacher=None, n=2000, overlaps=OVERLAPS):
    """The entropy and its slope around samples of SL, averaged within each instance."""
    rows = []
    for k in range(instances):
        instance = jaxsl.random_instance(key(k), n, alpha, teacher)
        centers = jaxsl.localize(key(100 + k), model, instance, chains=2).weights
        found = jaxsl.local_entropy(explorers or model, instance, centers, overlaps)
        assert found.converged.all() and found.entropy.shape == (2, len(overlaps))
        rows.append([found.entropy.mean(axis=0), found.slope.mean(axis=0)])
    return np.array(rows)


def follows(rows, predicted, most=3.5):
    """Whether the mean over instances is within some standard errors of the theory."""
    gaps = rows.mean(axis=0) - np.array([predicted.entropy, predicted.slope])
    return np.all(np.abs(gaps) < most * rows.std(axis=0, ddof=1) / len(rows) ** 0.5)


@slow
@pytest.mark.parametrize(
    ("model", "alpha", "explorers", "wrong"),
    [
        (sphere(), 1.0, sphere(), sphere(0.2)),
        (BARRIER, 0.5, BARRIER, Model(Binary(), jaxsl.LogBarrier(3))),
        (BARRIER, 0.5, binary(), Model(Binary(), jaxsl.LogBarrier(3))),
    ],
)
def test_around_samples_it_follows_the_theory_at_n_2000(model, alpha, explorers, wrong):
    rows = measured(model, alpha, 6, explorers)
    assert follows(rows, theory.franz_parisi(explorers, alpha, OVERLAPS, reference=model))
    assert not follows(rows, theory.franz_parisi(explorers, alpha, OVERLAPS, reference=wrong))


@slow
def test_it_follows_the_theory_with_a_teacher_and_non_negative_weights():
    model, explorers = (Model(jaxsl.NonNegative(), jaxsl.Probit(x)) for x in (1.0, 0.3))
    rows = measured(model, 1.0, 8, explorers, Teacher(), n=1000, overlaps=(p := OVERLAPS - 0.05))
    assert follows(rows, theory.franz_parisi(explorers, 1.0, p, Teacher(), model))
    assert not follows(rows, theory.franz_parisi(explorers, 1.0, p, None, model))


def test_it_reaches_the_part_that_is_not_concave():
    # With labels from a teacher, the teacher is a typical solution, and so is isolated.
    instance = jaxsl.random_instance(key(0), 2000, 0.5, Teacher(binary=True))
    p = np.array([0.94, 0.96, 0.98, 0.99])
    center = instance.teacher_weights
    found = jaxsl.local_entropy(binary(), instance, center, p)
    assert found.converged.all() and found.slope[-1] > found.slope[-2]
    # A fixed field of that strength has the same fixed point, but runs away from it.
    tilted = [jaxsl.amp(binary(), instance, tilt=(-x * center, 0.0)) for x in found.slope[::3]]
    reached = [np.mean(one.mean * center) for one in tilted]
    assert reached[0] == pytest.approx(p[0], abs=1e-3) and abs(reached[1] - p[3]) > 0.005
    legendre = tilted[0].free_entropy + found.slope[0] * p[0]
    assert found.entropy[0] == pytest.approx(float(legendre), abs=1e-5)


def test_without_binding_constraints_it_counts_the_flips():
    instance = jaxsl.random_instance(key(0), 2000, 0.5, Teacher(binary=True))
    p = np.array([-0.999, 0.0, 0.5, 0.999])
    found = jaxsl.local_entropy(binary(-9.0), instance, instance.teacher_weights, p)
    exact = special.entr((1 + p) / 2) + special.entr((1 - p) / 2)
    np.testing.assert_allclose(found.entropy, exact, atol=1e-5)


SMALL = jaxsl.random_instance(key(0), 200, 1.0, Teacher())


@slow
def test_it_is_pure_and_has_derivatives():
    center = SMALL.teacher_weights

    def entropy(kappa, p):
        return jaxsl.local_entropy(sphere(kappa), SMALL, center, p).entropy

    found = jaxsl.local_entropy(sphere(), SMALL, center, OVERLAPS)
    mapped = jax.jit(jax.vmap(entropy, (None, 0)))(0.0, OVERLAPS.astype("f4"))
    np.testing.assert_allclose(mapped, found.entropy, atol=1e-5)
    by_kappa, by_overlap = jax.grad(entropy, (0, 1))(0.0, 0.8)
    assert by_overlap == pytest.approx(float(found.slope[1]), rel=2e-3)
    assert by_kappa == pytest.approx(
        float(entropy(0.01, 0.8) - entropy(-0.01, 0.8)) / 0.02, rel=2e-3
    )


def test_where_there_is_no_answer_it_gives_no_number():
    # No solution is nearly opposite to the teacher.
    found = jaxsl.local_entropy(sphere(), SMALL, SMALL.teacher_weights, [-0.9, 0.5])
    assert found.converged.tolist() == [False, True] and np.isnan(found.entropy[0])
    repeated = jaxsl.Instance(np.tile(SMALL.patterns[:, :100], 2), SMALL.labels)
    with pytest.warns(UserWarning, match="correlated"):
        found = jaxsl.local_entropy(sphere(-1.0), repeated, SMALL.teacher_weights, [0.9, 0.95])
    assert not found.converged.any() and np.isnan(found.entropy).all()


@pytest.mark.parametrize(
    ("model", "center", "overlap", "words"),
    [
        (binary(), np.ones(200), 1.01, "strictly between -1 and 1, .* not 1.01"),
        (binary(), np.ones(200), np.nan, "strictly between"),
        (Model(jaxsl.NonNegative(), Margin(0)), np.ones(200), -0.1, "between -?0 and 1"),
        (Model(jaxsl.Discrete([0, 2]), Margin(0)), np.resize([0, 2], 200), 2.5, "-?0 and 2,"),
        (binary(), np.ones(199), 0.5, r"shape \(\.\.\., 200\)"),
        (binary(), np.full(200, 0.5), 0.5, r"Centre 0 .* off the support of Binary"),
        (sphere(), np.outer([1, 2], np.ones(200)), 0.5, "Centre 1 .* off the support"),
        (sphere(), np.full(200, np.nan), 0.5, "off the support"),
        (Model(Binary(), Margin(0), jaxsl.Tree(5)), np.ones(200), 0.5, "Tree"),
    ],
)
def test_bad_input_gets_one_message(model, center, overlap, words):
    with pytest.raises(ValueError, match=words):
        jaxsl.local_entropy(model, SMALL, center, overlap)


@slow
def test_the_command_draws_measured_dots_on_the_theory(drawn):  # noqa: F811
    ax = drawn("local-entropy {}/run.npz --kappa -0.2")
    (d, entropy), dots = ax.lines[-1].get_data(), ax.collections[0].get_offsets()
    exact = theory.franz_parisi(sphere(-0.2), 1.0, 1 - 2 * d, reference=sphere()).entropy
    np.testing.assert_allclose(entropy, exact)
    # The run has N = 60, so its free entropy scatters by about 0.1.
    assert dots.shape == (160, 2)
    assert np.abs(dots[:, 1] - np.interp(dots[:, 0], d, entropy)).mean() < 0.15
