"""The theory off the sphere, against identities, independent values, and AMP."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.random import key
from scipy import stats

import jaxsl
from jaxsl import Discrete, Gaussian, NonNegative, Sparse, Teacher, theory
from tests import own_priors
from tests.cases import binary, sphere

slow = pytest.mark.slow


def walled(prior, kappa=0.0):
    return jaxsl.Model(prior, jaxsl.Margin(kappa))


@pytest.mark.parametrize(
    ("model", "alpha", "teacher", "values"),
    [
        (walled(Gaussian(2), -1), 2.0, None, (0.325296, 1.338564, -0.662283)),
        pytest.param(
            walled(Discrete([-1, 0, 1])), 0.8, None, (0.332545, 0.662511, 0.446989), marks=slow
        ),
        pytest.param(walled(NonNegative()), 0.6, None, (0.866822, 1, -1.693319), marks=slow),
        pytest.param(walled(Sparse(0.3)), 0.5, None, (0.369427, 1.027512, -0.383044), marks=slow),
        pytest.param(walled(Sparse(0.2)), 1.0, Teacher(0.2), (0.759739, 1, -0.527492), marks=slow),
    ],
    ids=repr,
)
def test_values_from_equations_derived_by_hand(model, alpha, teacher, values):
    point = theory.solve(model, alpha, teacher)
    assert (point.overlap, point.self_overlap, point.free_entropy) == pytest.approx(values, 5e-6)
    assert theory.free_entropy(model, alpha, point.order, teacher) == pytest.approx(values[2], 5e-6)


@pytest.mark.parametrize("scale", [1e-3, 1, 50])
@slow
def test_at_margin_zero_gaussian_weights_point_like_the_sphere(scale):
    loads = np.array([0.2, 1.0, 1.9, 3.0])
    ours, known = theory.solve(walled(Gaussian(scale)), loads), theory.solve(sphere(), loads)
    assert ours.converged.tolist() == [True, True, True, False]
    np.testing.assert_allclose(ours.overlap / scale**2, known.overlap, rtol=1e-6)
    np.testing.assert_allclose(ours.free_entropy, known.free_entropy, rtol=1e-6)


@slow
def test_two_values_are_binary_weights():
    spins, factor = Discrete([-1, 1]), jaxsl.LogBarrier(2)
    for name in ("overlap", "free_entropy", "replicon", "entropy"):
        ours, known = (getattr(theory.solve(m, 0.5), name) for m in (walled(spins), binary()))
        assert ours == pytest.approx(known, rel=1e-7)
    for kind, used in (("capacity", jaxsl.Margin(0)), ("dat", jaxsl.Margin(0)), ("sl", factor)):
        ours, known = (
            theory.threshold(jaxsl.Model(prior, used), kind) for prior in (spins, jaxsl.Binary())
        )
        assert ours.alpha == pytest.approx(known.alpha, rel=1e-5), kind


@pytest.mark.parametrize("kappa", [-1.0, 0.0, 0.7])
def test_signs_halve_the_capacity(kappa):
    inverse = (1 + kappa**2) * stats.norm.cdf(kappa) + kappa * stats.norm.pdf(kappa)
    found = theory.threshold(walled(NonNegative(), kappa), "capacity")
    assert found.alpha == pytest.approx(0.5 / inverse, rel=1e-7)


def test_a_free_norm_has_the_capacity_of_margin_zero_or_none():
    assert theory.threshold(walled(Gaussian(), 0.7), "capacity").alpha == pytest.approx(2)
    assert not theory.threshold(walled(Gaussian(), -0.7), "capacity").alpha < math.inf


@slow
def test_priors_that_only_define_log_zeta():
    assert theory.threshold(walled(own_priors.Positive()), "capacity").alpha == pytest.approx(
        1, 1e-5
    )
    ternary, normal = walled(own_priors.Ternary()), walled(own_priors.Normal())
    assert theory.solve(ternary, 0.8).overlap == pytest.approx(0.4988, abs=5e-5)
    assert theory.threshold(ternary, "capacity").alpha == pytest.approx(1.17448, abs=1e-5)
    assert theory.solve(normal, 1.0).overlap == pytest.approx(0.58531, abs=1e-5)
    assert not theory.solve(normal, 3.0).converged


def test_a_saddle_point_that_is_not_the_measure_says_so():
    frozen = theory.solve(binary(), 1.0)
    assert frozen.entropy == pytest.approx(-0.204, abs=1e-3)
    assert "entropy is negative" in frozen.reason
    assert theory.solve(binary(), 0.8).reason == "converged"


@slow
def test_a_metastable_branch_says_so():
    before, after = theory.solve(binary(), np.array([1.2, 1.4]), Teacher(binary=True)).reason
    assert before == "converged"
    assert "metastable" in after


@slow
@pytest.mark.parametrize(
    ("family", "at"),
    [(Gaussian, 1.3), (Sparse, 0.3), (lambda x: Discrete(jnp.array([-1, 0, x])), 1.5)],
)
def test_gradients_in_a_parameter_of_the_prior(x64, family, at):
    def overlap(x):
        return theory.solve(walled(family(x), 0.2), 0.4).overlap

    by_differences = (overlap(at + 1e-4) - overlap(at - 1e-4)) / 2e-4
    assert jax.grad(overlap)(at) == pytest.approx(by_differences, rel=1e-5)


@slow
def test_probit_with_the_noise_of_the_teacher_is_its_posterior():
    point = theory.solve(jaxsl.Model(Gaussian(), jaxsl.Probit(0.5)), 2.0, Teacher(noise=0.5))
    assert (point.teacher_overlap, point.self_overlap) == pytest.approx((point.overlap, 1), 1e-7)


def drawn_prior(kind, rng):
    if kind == "atoms":
        return own_priors.Listed(rng.uniform(-1.6, 1.6, 3))
    if kind == "interval":
        return own_priors.Interval(np.array([rng.uniform(-2, 0.2), rng.uniform(0.5, 2)]))
    return own_priors.Mixture(rng.uniform(-1.2, 1.2, 2), rng.uniform(0.15, 1, 2))


@pytest.mark.parametrize("kind", ["atoms", "interval", "mixture"])
@slow
def test_drawn_priors_agree_with_amp_or_are_refused(kind):
    rng, agreed = np.random.default_rng(0), 0
    instances = [jaxsl.random_instance(key(seed), 1000, 0.4) for seed in range(8)]
    for _ in range(8):
        model = walled(drawn_prior(kind, rng), rng.uniform(-0.5, 0.1))
        point = theory.solve(model, 0.4)
        if point.reason == "converged":
            found = [jaxsl.amp(model, instance) for instance in instances]
            overlap = np.mean([np.mean(x.mean**2) for x in found])
            square = overlap + np.mean([x.variance for x in found])
            assert (overlap, square) == pytest.approx((point.overlap, point.self_overlap), abs=0.02)
            agreed += 1
    assert agreed >= 5


@pytest.mark.parametrize(
    ("log_weight", "words"),
    [
        (lambda w: -jnp.log1p(w**2), "no finite variance"),
        (lambda w: jnp.log(w) - w, "give the `support`"),
        (lambda w: -(w**2) / 2 - jnp.where(w > 0.3, 3.0, 0.0), "`breaks`"),
    ],
)
@slow
def test_a_prior_that_cannot_be_integrated_is_refused(log_weight, words):
    prior = type("Own", (jaxsl.Prior,), {"log_weight": lambda _, w: log_weight(w)})()
    with pytest.raises(ValueError, match=words):
        theory.solve(walled(prior), 0.5)
