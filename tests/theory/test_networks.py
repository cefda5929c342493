"""The theory of tree and parity machines, against independent equations and known limits."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxsl
from jaxsl import Binary, Gaussian, Margin, Model, Parity, Spherical, Teacher, Tree, theory
from jaxsl.theory.problem import make_problem
from jaxsl.theory.weights_side import Overlaps
from jaxsl.theory.wide_tree import activation_traits
from tests.oracles import trees

THREE, RELU, SIGNS = Tree(3), Tree(math.inf, "relu"), Tree(math.inf)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def sphere(network, kappa=0.0):
    return Model(Spherical(), Margin(kappa), network)


def linear(z):
    return z


def hard_tanh(z):
    return jnp.clip(z, -1, 1)


def side_of(model, teacher=None):
    return make_problem(model, teacher, 1.0).patterns


@jax.jit
def averages(side, overlaps):
    """Return q̂, A, m̂, G_E and γ₁, per unit load."""
    asked, energy, gamma = side.respond(Overlaps(*overlaps))
    return jnp.stack([*asked[:3], energy, gamma])


# These values come from equations that were derived and solved apart from this package.
@pytest.mark.parametrize(
    ("model", "field", "alpha", "value"),
    [
        (sphere(THREE), "overlap", 1.0, 0.38854075),
        (sphere(THREE), "free_entropy", 1.0, -0.75595868),
        (sphere(THREE), "overlap", 1.5, 0.53856547),
        (sphere(RELU), "overlap", 1.0, 0.45261387),
        (sphere(RELU), "free_entropy", 1.5, -1.2636571),
        slow(sphere(Tree(math.inf, "erf"), -0.3), "overlap", 2.0, 0.48580415),
    ],
)
def test_reference_saddle_points(model, field, alpha, value):
    assert getattr(theory.solve(model, alpha), field) == pytest.approx(value, rel=1e-7)


@pytest.mark.parametrize(
    ("network", "alpha", "t", "value"),
    [
        (THREE, 1.2, 1.0, 0.73488788),
        slow(RELU, 1.2, 2.0, 0.82794433),
        slow(Parity(3), 2.0, 0.5, 0.52220555),
    ],
)
def test_reference_overlaps_in_time(network, alpha, t, value):
    assert theory.sl_overlap(sphere(network), alpha, t).overlap == pytest.approx(value, rel=1e-6)


@pytest.mark.parametrize(
    ("model", "kind", "rsb", "value"),
    [
        (sphere(THREE), "sl", 0, 1.7299071),
        (sphere(THREE), "capacity", 0, 4.02519),
        slow(sphere(RELU), "capacity", 0, 2.9338844),
        slow(sphere(THREE), "dat", 0, 1.7299071),
        slow(Model(Binary(), Margin(), THREE), "capacity", 0, 0.9206194),
        slow(sphere(Parity(3)), "sl", 0, 2.6541216),
        slow(sphere(Parity(2)), "dat", 0, np.pi**2 / 8),
        slow(sphere(RELU), "dat", 0, 1.7211953),
        slow(Model(Binary(), Margin(), RELU), "capacity", 0, 0.90398628),
        slow(sphere(RELU), "capacity", 1, 2.66428),
        slow(sphere(SIGNS), "dat", 0, 2.987817),
    ],
)
def test_reference_thresholds(model, kind, rsb, value):
    assert theory.threshold(model, kind, rsb=rsb).alpha == pytest.approx(value, rel=3e-6)


def test_one_sign_has_the_averages_of_a_perceptron(x64):
    for teacher in (None, {"noise": 0.0}):
        one, plain = (
            side_of(sphere(network), teacher and Teacher(network=network, **teacher))
            for network in (Tree(1), None)
        )
        for q in (0.0, 1e-4, 0.5, 0.99):
            overlaps = jnp.array([q, 1 - q, 0.9 * q if teacher else 0])
            expected = averages(plain.scaled(2), overlaps)
            np.testing.assert_allclose(averages(one, overlaps), expected, 1e-8, 1e-12)


@pytest.mark.slow
def test_one_sign_is_a_perceptron():
    def values(network):
        model, loads = sphere(network), np.array([0.3, 1.0, 1.8])
        point = theory.solve(model, loads)
        tilted = theory.sl_overlap(model, loads, 0.7).overlap
        priors = Spherical(), Binary()
        limits = [theory.threshold(Model(x, Margin(), network), "capacity").alpha for x in priors]
        return np.r_[point.overlap, point.free_entropy, point.replicon, tilted, limits]

    np.testing.assert_allclose(values(Tree(1)), values(None), 1e-8)


def logistic(s):
    return special.expit(1.5 * s)


FEW_SIGNS = [
    (THREE, trees.committee, Margin(-1.0), lambda s: s >= -1, None, None),
    (
        THREE,
        trees.committee,
        jaxsl.Logistic(1.5),
        logistic,
        {"noise": 0.7},
        lambda s: stats.norm.cdf(s / 0.7),
    ),
    (
        Parity(2),
        np.prod,
        jaxsl.ErrorCount(2.0),
        lambda s: np.exp(-2.0 * (s < 0)),
        {"factor": jaxsl.Logistic(1.5)},
        logistic,
    ),
    slow(THREE, trees.committee, jaxsl.Outside(1.0), lambda s: abs(s) >= 1, None, None),
]


@pytest.mark.slow
@pytest.mark.parametrize(("network", "output", "factor", "psi", "teacher", "chance"), FEW_SIGNS)
def test_a_few_signs_against_enumeration(x64, network, output, factor, psi, teacher, chance):
    teacher = teacher and Teacher(network=network, **teacher)
    side = side_of(Model(Spherical(), factor, network), teacher)
    given, m = (psi, output, network.units, chance), 0.25 if teacher else 0.0
    energy, overlaps = functools.partial(trees.energy, *given), (0.4, 0.9, m)
    expected = *trees.conjugates(energy, *overlaps), energy(*overlaps)
    expected = *expected, trees.gamma(*given, *overlaps)
    np.testing.assert_allclose(averages(side, jnp.array(overlaps)), expected, 2e-6, 1e-9)

    r, q, order = 0.2, 0.4, jnp.array([0.2, 0.8, m])
    gain = jax.jit(lambda one: one.tilted(Overlaps(*order), None)(1 - q, q - r)[0])(side)
    rise = trees.tilted_energy(*given, r, m, q) - trees.tilted_energy(*given, r, m, r)
    np.testing.assert_allclose(gain, rise - averages(side, order)[0] * (q - r) / 2, 1e-4)


@pytest.mark.slow
def test_five_signs_fail_where_enumeration_finds_the_replicon_zero():
    found = theory.threshold(sphere(Tree(5)), "sl")
    q, given = found.overlap, (lambda s: s >= 0, trees.committee, 5, None)
    asked = trees.conjugates(functools.partial(trees.energy, *given, nodes=13), q, 1 - q, 0.0)[0]
    assert found.alpha * asked == pytest.approx(q / (1 - q) ** 2, rel=1e-3)
    gamma = trees.gamma(*given, q, 1 - q, 0.0, nodes=15)
    assert found.alpha * gamma * (1 - q) ** 2 == pytest.approx(1, rel=5e-3)


@pytest.mark.parametrize(
    ("activation", "kernel"), [("relu", trees.relu_covariance), ("erf", trees.erf_covariance)]
)
def test_infinitely_many_units_against_their_kernels(x64, activation, kernel):
    network = Tree(math.inf, activation)
    teacher = Teacher(noise=0.3, prior=Gaussian(2.0), network=network)
    side = side_of(Model(Gaussian(), Margin(0.2), network), teacher)
    energy, overlaps = functools.partial(trees.wide_energy, kernel, 0.2, 2.0, 0.3), (1.1, 0.6, 0.7)
    expected = *trees.conjugates(energy, *overlaps), energy(*overlaps)
    np.testing.assert_allclose(averages(side, jnp.array(overlaps))[:4], expected, 1e-7)


@pytest.mark.parametrize(
    ("function", "kinks", "jumps"),
    [
        (jax.nn.gelu, (0,), False),
        (lambda z: jnp.tanh(1000 * z), (0,), False),
        (jax.nn.relu6, (0, 6), False),
        (lambda z: jnp.where(z > 0.3, 1.0, 0.0), (0, 0.3), True),
    ],
)
def test_the_kinks_of_an_activation_are_found(function, kinks, jumps):
    traits = activation_traits(Tree(math.inf, function))
    assert (traits.kinks, traits.jumps) == (kinks, jumps)


@pytest.mark.slow
def test_the_capacity_of_a_users_activation():
    """It is 2 E g′²/Var g (Zavatone-Veth and Pehlevan, arXiv 2007.11136)."""
    inside = special.erf(0.5**0.5)
    found = theory.threshold(sphere(Tree(math.inf, hard_tanh)), "capacity")
    assert found.alpha == pytest.approx(2 * inside / (1 - 2 * stats.norm.pdf(1)), rel=2e-6)
    assert "upper bound" in found.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        sphere(SIGNS),
        sphere(THREE, -2.0),
        Model(Gaussian(), Margin(), Tree(math.inf, "erf")),
        sphere(Tree(math.inf, lambda z: jnp.sqrt(jnp.abs(z)))),
    ],
)
def test_an_infinite_capacity_gives_no_number(model):
    found = theory.threshold(model, "capacity")
    assert np.isnan(found.alpha) and not found.converged


@pytest.mark.parametrize(
    ("network", "factor"),
    [(Tree(5), Margin(-0.5)), (Tree(5), jaxsl.Window(0.5)), (Parity(4), Margin())],
)
def test_the_cost_of_flipping_units_against_simulation(x64, network, factor):
    h = np.random.default_rng(0).normal(size=(200_000, network.units))
    lower, upper = factor.support
    allowed = [
        np.array(signs)
        for signs in itertools.product((-1.0, 1.0), repeat=network.units)
        if lower <= (np.prod if isinstance(network, Parity) else trees.committee)(signs) <= upper
    ]
    costs = np.min([np.sum(np.minimum(signs * h, 0) ** 2, axis=1) for signs in allowed], axis=0)
    found = jax.jit(lambda side: side.hard_limit(0.0)[0])(side_of(Model(Binary(), factor, network)))
    assert abs(found - costs.mean()) < 4 * stats.sem(costs)


def test_the_generalization_error_against_simulation(x64):
    theirs, own, noise = np.random.default_rng(1).normal(size=(3, 400_000, 3))
    labels = np.sign(theirs).sum(1) / 3**0.5 + 0.5 * noise[:, 0]
    wrong = labels * np.sign(0.8 * theirs + 0.6 * own).sum(1) < 0
    side = side_of(sphere(THREE), Teacher(noise=0.5, network=THREE))
    found = jax.jit(type(side).generalization_error)(side, Overlaps(*jnp.array([3.0, 1.0, 1.6])))
    assert abs(found - wrong.mean()) < 4 * stats.sem(wrong)


def test_no_number_is_given_near_or_beyond_the_capacity():
    reasons = [theory.solve(sphere(THREE), alpha).reason for alpha in (3.0, 3.9, 4.1, 100.0)]
    assert "unstable" in reasons[0] and "quadrature" in reasons[1]
    assert all("capacity" in reason for reason in reasons[2:])


@pytest.mark.slow
def test_the_parity_machine_is_symmetric_where_sl_fails_and_has_a_capacity():
    model = sphere(Parity(3))
    point = theory.solve(model, 3.0)
    assert point.overlap == pytest.approx(0, abs=1e-12) and point.replicon == pytest.approx(1)
    assert point.free_entropy == pytest.approx(-3.0 * np.log(2))
    assert theory.sl_landscape(model, 3.0, np.linspace(0, 0.5, 26)).global_index.max() == 1
    assert "capacity" in theory.solve(model, 500.0).reason


@pytest.mark.slow
def test_a_linear_activation_is_a_perceptron_with_broken_symmetry():
    found, plain = (
        theory.solve(sphere(x, -1.0), 10.0, rsb=1) for x in (Tree(math.inf, linear), None)
    )
    assert plain.overlaps[1] > plain.overlaps[0] + 0.01
    np.testing.assert_allclose(found.overlaps, plain.overlaps, 1e-4)
    assert found.free_entropy == pytest.approx(plain.free_entropy, rel=1e-8)
    assert found.replicon == pytest.approx(plain.replicon, abs=1e-4)


@pytest.mark.slow
def test_state_evolution_follows_amp_with_a_teacher():
    model, teacher = sphere(THREE), Teacher(network=THREE)
    expected = theory.state_evolution(model, 2.0, teacher, iterations=6).overlap
    overlaps = []
    for key in jax.random.split(jax.random.key(0), 6):
        instance = jaxsl.random_instance(key, 1500, 2.0, teacher)
        found = jaxsl.amp(model, instance, damping=0, history=True, max_iterations=6)
        overlaps.append(found.history.overlap)
    np.testing.assert_allclose(np.mean(overlaps, axis=0), expected, atol=0.025)


@pytest.mark.slow
def test_a_taught_parity_of_two_learns_nothing_up_to_its_dat_point():
    network = Parity(2)
    found = theory.solve(sphere(network), np.array([1.2, 1.3]), Teacher(network=network))
    assert abs(found.teacher_overlap[0]) < 1e-9 and found.teacher_overlap[1] > 0.03
    np.testing.assert_allclose(found.overlap, found.teacher_overlap, atol=1e-8)


@pytest.mark.slow
def test_a_boundary_and_a_gradient_agree_with_differences(x64):
    def load(kappa):
        return theory.threshold(sphere(RELU, kappa), "dat").alpha

    line = theory.phase_boundary(functools.partial(sphere, RELU), "dat", 0.0, -0.3, points=3)
    slope = (load(1e-3) - load(-1e-3)) / 2e-3
    assert line.converged and line.alpha[-1] == pytest.approx(load(-0.3), rel=1e-6)
    np.testing.assert_allclose([line.slope[0], jax.grad(load)(0.0)], slope, 1e-4)


@pytest.mark.slow
def test_the_gradient_of_the_sl_threshold_of_a_parity_machine(x64):
    def load(beta):
        return theory.threshold(Model(Spherical(), jaxsl.ErrorCount(beta), Parity(3)), "sl").alpha

    assert float(jax.grad(load)(3.0)) == pytest.approx((load(3.001) - load(2.999)) / 2e-3, rel=1e-4)


@pytest.mark.parametrize("network", [THREE, Parity(2), SIGNS])
def test_binary_signs_are_never_safe_even_under_a_barrier(network):
    assert theory.threshold(Model(Binary(), jaxsl.LogBarrier(2.0), network), "sl").alpha == 0


@pytest.mark.slow
def test_a_traced_margin_that_allows_no_output_gives_no_number():
    def at(kappa):
        model = sphere(Parity(2), kappa)
        return theory.solve(model, 0.1).free_entropy, theory.threshold(model, "capacity").alpha

    found = np.array(jax.vmap(at)(jnp.array([0.0, 1.5])))
    np.testing.assert_allclose(found, [[-0.1 * np.log(2), np.nan], [2 / (1 - 2 / np.pi), np.nan]])


def solving(*parts, **options):
    return lambda: theory.solve(Model(*parts), 1.0, **options)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (solving(Spherical(), Margin(), Tree(7)), "units=7.*at most 5"),
        (solving(Spherical(), Margin(), Tree(10, "relu")), "relu.*units=math.inf"),
        (solving(Spherical(), Margin(), THREE, teacher=Teacher()), "teacher has no hidden units"),
        (solving(Spherical(), Margin(), teacher=Teacher(network=THREE)), "model has no hidden"),
        (solving(Spherical(), Margin(), THREE, covariance=[1.0, 2.0]), "Tree.*covariance"),
        (solving(Spherical(), Margin(), THREE, rsb=1), "rsb.*Tree"),
        (solving(Spherical(), Margin(2.0), THREE), "allows none of the outputs"),
        (solving(Spherical(), jaxsl.Linear(0.1), RELU), "Tree.*channel"),
        (solving(jaxsl.Sparse(0.5), Margin(), RELU), "Tree.*Sparse"),
        (solving(jaxsl.Diluted(math.inf, 1), Margin(), RELU), "Tree.*Diluted"),
        (solving(Gaussian(), jaxsl.Outside(1.0), RELU), "shift the output"),
        (solving(Gaussian(), Margin(), Tree(math.inf, jnp.square)), "faster than z"),
        (solving(Spherical(), Margin(), Tree(math.inf, jnp.floor)), "at most 8 kinks"),
        (lambda: theory.mode(Model(Gaussian(), jaxsl.Logistic(), RELU), 1.0), "Tree"),
        (lambda: theory.franz_parisi(sphere(RELU), 1.0, 0.5), "Tree"),
        (lambda: theory.threshold(sphere(RELU), "local"), "Tree"),
        (lambda: theory.gardner_hessian(sphere(RELU), 1.0), "gardner_hessian.*Tree"),
        (lambda: theory.stability_density(sphere(THREE), 1.0, 0.5), "stability_density.*Tree"),
        (lambda: theory.critical_dilution(1, 1.0, Teacher(network=THREE)), "Tree"),
        (lambda: theory.threshold(sphere(THREE), "gardner"), "rsb.*Tree"),
        (lambda: theory.threshold(sphere(RELU), "capacity", Teacher(network=RELU)), "a teacher"),
        (
            lambda: theory.threshold(Model(Spherical(), jaxsl.Outside(1.0), THREE), "capacity"),
            "Tree.*holes",
        ),
    ],
)
def test_what_is_not_covered_is_refused_by_name(call, words):
    with pytest.raises(ValueError, match=words):
        call()
