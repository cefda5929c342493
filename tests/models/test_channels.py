"""Channels against SciPy's laws and quadrature, and what they refuse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxsl
from jaxsl import Between, Instance, Linear, Model, Ordinal, Poisson
from jaxsl.models.parameters import cast
from jaxsl.models.traits import channel_traits
from jaxsl.models.wrappers import Observed
from tests.channel_cases import CASES, Laplace

X = np.random.default_rng(0).standard_normal((3, 2))


def by_quadrature(log_density, y, omega, variance):
    """log Z, g and ∂g/∂ω, by Gauss–Legendre between a few thousand cuts."""
    reach = 14 * variance**0.5
    ends = np.r_[np.ravel(y), 0, -0.8, 0.1, 1.0, omega + np.linspace(-reach, reach, 3000)]
    ends = np.unique(np.clip(ends, omega - reach, omega + reach))
    x, w = special.roots_legendre(8)
    z = (ends[:-1, None] + np.diff(ends)[:, None] * (x + 1) / 2).ravel()
    with np.errstate(over="ignore"):
        logs = log_density(z, y) + stats.norm.logpdf(z, omega, variance**0.5)
    logs += np.log(np.diff(ends)[:, None] * w / 2).ravel()
    shares = special.softmax(logs)
    mean = shares @ z
    spread = shares @ (z - mean) ** 2
    return special.logsumexp(logs), (mean - omega) / variance, (spread / variance - 1) / variance


def forms(channel, dtype, y, omega, variance):
    @jax.jit
    @jax.vmap
    def each(y, omega, variance):
        own = Observed(cast(channel, dtype), y, traits)
        return own.log_partition(omega, variance), *own.response(omega, variance)

    traits = channel_traits(channel, np.r_[y, np.ones_like(y)])

    with jax.enable_x64(dtype == "float64"):
        return np.array(each(*(jnp.asarray(x, dtype) for x in (y, omega, variance))), float)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 2e-6), ("float32", 3e-3)])
@pytest.mark.parametrize("name", CASES)
def test_the_convolution_and_its_derivatives(name, dtype, tolerance):
    channel, log_density, targets = CASES[name]
    rng = np.random.default_rng(0)
    omega, variance = rng.normal(0, 1.5, 40), 10 ** rng.uniform(-3, 0.3, 40)
    y = targets(rng, omega + 1.5 * variance**0.5 * rng.standard_normal(40))
    expected = np.transpose(
        [by_quadrature(log_density, *x) for x in zip(y, omega, variance, strict=True)]
    )
    scales = np.array([1 + 0 * variance, variance**-0.5, 1 / variance])
    found = forms(channel, dtype, y, omega, variance)
    assert np.abs((found - expected) / scales).max() < tolerance


@pytest.mark.parametrize(
    ("noise", "df", "claim"), [(1e-3, 1, 0.01), (1, 4, 5e-3), (1e4, 300, 5e-3)]
)
def test_the_table_of_students_t_follows_the_quadrature(noise, df, claim):
    """The last rows are far outliers, at variances from far below the noise's to far above it."""
    rng = np.random.default_rng(0)
    variance = noise**2 * 10 ** rng.uniform(-8, 6, 2000)
    deviation = np.sqrt(variance + noise**2)
    y = deviation * np.r_[rng.uniform(-4, 4, 1900), 10 ** rng.uniform(3, 8, 100)]
    channel = jaxsl.StudentT(noise, df)
    expected = forms(channel, "float64", y, 0 * y, variance)[1:]
    table = cast(channel, jnp.float32).tabulated_response()
    found = np.array(table(*(jnp.asarray(x, jnp.float32) for x in (0 * y, variance, y))), float)
    scales = np.array([deviation, deviation**2])
    np.testing.assert_allclose(found * scales, expected * scales, rtol=claim, atol=claim)
    pull = (df + 1) * y / (df * noise**2 + y**2)  # that of a far outlier is tiny, and still right
    for forces in (found[0], expected[0]):
        np.testing.assert_allclose(forces[1900:], pull[1900:], rtol=5e-3)


@pytest.mark.parametrize(("y", "variance"), [(0, 1e-9), (3, 1e-6), (1e4, 1e-12)])
def test_poissons_response_at_a_tiny_variance_is_that_of_its_weight(y, variance):
    omega = np.log(max(y, 1)) + 0.3
    found = forms(Poisson(), "float32", [y], [omega], [variance])[1:, 0]
    np.testing.assert_allclose(found, [y - np.exp(omega), -np.exp(omega)], rtol=1e-3)


def test_a_subclass_with_another_convolution_loses_the_response_and_its_table():
    class Flat(jaxsl.StudentT):
        def log_partition(self, omega, variance, y):
            return 2 * omega

    one = jnp.ones(())
    assert Flat(1, 4).tabulated_response() is None
    assert Flat(1, 4).response(one, one, one) == (2, 0)


@pytest.mark.parametrize("name", CASES)
def test_the_weight_is_scipys(name):
    channel, log_density, targets = CASES[name]
    z = np.linspace(-3, 3, 24)
    y = targets(np.random.default_rng(0), z)
    with jax.enable_x64(True):
        found = cast(channel, jnp.float64).log_weight(jnp.asarray(z), jnp.asarray(y))
    np.testing.assert_allclose(found, log_density(z, y), atol=1e-9)


@pytest.mark.parametrize(
    ("channel", "log_density", "y", "omega", "variance"),
    [
        (Poisson(), CASES["poisson"][1], 1e6, 13.8, 1e-4),
        (Poisson(), CASES["poisson"][1], 0, -2, 9),
        (jaxsl.StudentT(0.01, 1), lambda z, y: stats.t.logpdf(y, 1, z, 0.01), 0.5, 0, 1),
        (jaxsl.StudentT(1, 300), lambda z, y: stats.t.logpdf(y, 300, z, 1), 5, 0, 0.5),
        (jaxsl.StudentT(1, 4), lambda z, y: stats.t.logpdf(y, 4, z, 1), 1e4, 0, 2),
        (Between(0.5), CASES["censored"][1], np.array([1, 1 + 1e-5]), 0, 1),
        (Between(0.5), CASES["censored"][1], np.array([6, np.inf]), 0, 0.5),
    ],
)
def test_extreme_targets(channel, log_density, y, omega, variance):
    expected = by_quadrature(log_density, y, omega, variance)
    found = forms(channel, "float64", [y], [omega], [variance])[:, 0]
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["linear", "student", "magnitude", "poisson", "ordinal"])
def test_draws_moments_and_cdf_are_one_law(name):
    channel, _, targets = CASES[name]
    z = np.full(40_000, -0.4 if name == "magnitude" else 0.7)
    theirs = targets(np.random.default_rng(0), z)
    ours = np.asarray(cast(channel, jnp.float32).draw(jax.random.key(0), jnp.asarray(z, "f4")))
    for y in np.quantile(theirs, [0.1, 0.5, 0.9], method="lower"):
        shares = [np.mean(x <= y) for x in (ours, theirs)]
        np.testing.assert_allclose(shares, channel.cdf(z[:1], y)[0], atol=0.01)
    mean, variance = channel.moments(z[:1])
    assert mean[0] == pytest.approx(theirs.mean(), abs=0.02)
    assert variance[0] == pytest.approx(theirs.var(), rel=0.15 if name == "student" else 0.03)


@pytest.mark.parametrize(
    ("channel", "targets", "words"),
    [
        (Linear(1), [0, np.nan, 1], r"targets\[1\] is NaN"),
        (Linear(1), [0, 1, np.inf], r"targets\[2\] is inf.*finite"),
        (Linear(1), [0, 1], r"shape \(3,\)"),
        (Linear(1), np.ones((3, 2)), r"shape \(3,\), not \(3, 2\)"),
        (Linear(1), None, "has labels, but the channel"),
        (jaxsl.Logistic(), [0, 1, 2], "has targets, but the factor"),
        (Poisson(), [0, -1, 2], r"targets\[1\] is -1.*counts"),
        (Poisson(), [0, 1, 2.5], r"targets\[2\] is 2.5.*counts"),
        (Ordinal([0, 1]), [1, 2, 3], r"targets\[2\] is 3.*0 to 2"),
        (Between(1), [[0, 1], [2, 1], [0, 1]], r"targets\[1\] is \(2, 1\).*low"),
        (Between(1), [[0, 1], [0, 1], [np.inf, np.inf]], r"targets\[2\]"),
        (Between(), [[1, 1], [0, 1], [0, 1]], r"targets\[0\].*no density"),
        (Between(), [0, 1, 2], r"shape \(3, 2\)"),
    ],
)
def test_bad_targets_are_named(channel, targets, words):
    with pytest.raises(ValueError, match=words):
        jaxsl.sample(
            jax.random.key(0), Model(jaxsl.Gaussian(), channel), Instance(X, targets=targets)
        )


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Linear(0), "noise must be positive.*no density"),
        (lambda: jaxsl.Magnitude(0), "no density"),
        (lambda: jaxsl.StudentT(1, 0), "df must be positive"),
        (lambda: Ordinal([1, 0]), "increasing"),
        (lambda: Ordinal([np.inf]), "finite"),
        (lambda: jaxsl.Teacher(channel=Between(1)), "cannot teach"),
        (lambda: Instance(X, [1, -1, 1], targets=[0, 1, 2]), "not both"),
    ],
)
def test_bad_arguments_are_named(build, words):
    with pytest.raises(ValueError, match=words):
        build()


def test_a_subclass_with_another_weight_loses_the_closed_forms():
    class Robust(Linear):
        def log_weight(self, z, y):
            return -jnp.abs(y - z) / 0.5

    given = "float64", [0.0], [0.3], [0.5]
    assert Robust(1).gaussian_noise is None
    np.testing.assert_allclose(forms(Robust(1), *given), forms(Laplace(), *given), rtol=1e-9)


def test_kinks_that_are_not_listed_leave_the_response_near_the_truth():
    class Insensitive(jaxsl.Channel):
        def log_weight(self, z, y):
            return -2 * jnp.maximum(jnp.abs(y - z) - 0.3, 0)

    expected = by_quadrature(lambda z, y: -2 * np.maximum(np.abs(y - z) - 0.3, 0), 0.5, 0.3, 0.5)
    found = forms(Insensitive(), "float64", [0.5], [0.3], [0.5])[:, 0]
    np.testing.assert_allclose(found, expected, atol=0.05)


@pytest.mark.parametrize(
    ("log_weight", "expected"),
    [
        (lambda z, y: -((y - z) ** 2) / 1e-4, (False, False, False)),
        (lambda z, y: y * z - jnp.exp(z), (False, False, False)),
        (lambda z, y: -jnp.abs(y - z) / 1e5, (False, False, True)),
        (lambda z, y: -jnp.log1p(100 * (y - z) ** 2), (False, False, True)),
        (lambda z, y: -((y - jnp.abs(z)) ** 2), (True, True, False)),
        (lambda z, y: jax.scipy.special.log_ndtr(10 * y * z), (False, True, False)),
    ],
)
def test_symmetry_and_bends_are_read_off_the_weight(log_weight, expected):
    own = type("Own", (jaxsl.Channel,), {"log_weight": lambda _, z, y: log_weight(z, y)})
    traits = channel_traits(own(), np.arange(1.0, 9))
    assert (traits.mirror_symmetric, traits.bends_at_zero, traits.bends_at_target) == expected


def test_a_teachers_rows_do_not_depend_on_the_load():
    teacher = jaxsl.Teacher(0.5, channel=Poisson())
    few, many = (jaxsl.random_instance(jax.random.key(0), 50, a, teacher) for a in (0.5, 40))
    np.testing.assert_array_equal(few.targets, many.targets[:25])
    rates = np.exp(np.asarray(many.patterns) @ np.asarray(many.teacher_weights) / 50**0.5)
    assert np.mean((many.targets - rates) ** 2 / rates) == pytest.approx(1, abs=0.15)
    assert "channel=Poisson()" in repr(teacher)
