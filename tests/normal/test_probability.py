"""`normal.log_probability`, against integrals in one dimension, closed forms and mpmath."""

import math

import jax
import mpmath
import numpy as np
import pytest
from scipy import special, stats

from jaxsl.normal import log_probability, sample
from tests.oracles.one_factor import Case, equal, integral, random_case

KEY, INF, slow = jax.random.key(0), np.inf, pytest.mark.slow
HALF = (1 + np.eye(3)) / 2


def stacked(cases, dtype=float):
    return [
        np.array([getattr(x, name) for x in cases], dtype) for name in ("lower", "upper", "cov")
    ]


def misses(n, count, dtype=float):
    """In errors, for random cases in units and about means of their own."""
    rng = np.random.default_rng(n)
    cases, truth = zip(*(random_case(rng, n) for _ in range(count)), strict=True)
    (lower, upper, cov), units = stacked(cases), 2.0 ** rng.integers(-8, 8, (count, n))
    mean = units * rng.integers(-2, 3, (count, n))
    given = (
        lower * units + mean,
        upper * units + mean,
        mean,
        cov * units[:, None] * units[..., None],
    )
    *given, cov = (x.astype(dtype) for x in given)
    value, error, converged = jax.device_get(log_probability(KEY, *given, cov=cov))
    assert value.dtype == dtype
    return abs(value - truth)[converged] / error[converged], (error / np.minimum(1, np.abs(truth)))


@pytest.mark.slow
def test_the_truth_is_within_the_errors(x64):
    found, errors = misses(3, 100)
    assert len(found) == 100 and np.sum(found > 4) <= 1 and found.max() < 8
    assert np.median(errors) < 1e-4 and errors.max() < 0.03


@slow
def test_five_hundred_cases_from_one_to_five_hundred_dimensions(x64):
    counts = {1: 30, 2: 70, 4: 90, 6: 90, 10: 90, 30: 70, 100: 40, 500: 20}
    found = np.hstack([misses(n, count)[0] for n, count in counts.items()])
    print(len(found), np.sum(found > 4), found.max(), np.mean(found**2) ** 0.5)
    assert len(found) == 500 and np.mean(found > 4) <= 0.01 and found.max() < 8
    assert np.mean(found**2) ** 0.5 > 0.5  # nor are the errors far too wide


@slow
@pytest.mark.parametrize("n", [1, 3, 20])
def test_float32_states_what_it_loses(n):
    found, errors = misses(n, 200, np.float32)
    print(n, len(found), np.sum(found > 4), found.max(), np.median(errors))
    assert len(found) > 180 and np.mean(found > 4) <= 0.01 and found.max() < 8


def test_one_dimension_is_exact(x64):
    limits = [(-1, 2), (400, INF), (-INF, -30), (-6, 7), (-INF, 30), (0, 1e-9), (8, 8.01)]
    found = log_probability(KEY, *np.transpose(limits)[..., None], cov=[[1]])
    with mpmath.workdps(300):
        truth = [float(mpmath.log(mpmath.ncdf(-a) - mpmath.ncdf(-b))) for a, b in limits[:2]]
        truth += [float(mpmath.log(mpmath.ncdf(b) - mpmath.ncdf(a))) for a, b in limits[2:]]
    np.testing.assert_allclose(found.value, truth, rtol=1e-12)


@slow
def test_general_covariances_against_closed_forms(x64):
    roots = np.random.default_rng(0).normal(size=(100, 3, 3))
    cov = roots @ roots.mT
    scales = np.sqrt(np.einsum("kii->ki", cov))
    angles = np.arcsin((cov / scales[:, None] / scales[..., None])[:, *np.triu_indices(3, 1)])
    found = log_probability(KEY, 0, INF, cov=cov)
    assert (
        abs(found.value - np.log(1 / 8 + angles.sum(axis=1) / 4 / np.pi)) < 5 * found.error
    ).all()
    steps = np.arange(1, 61)  # a random walk stays positive (Sparre Andersen)
    walk = log_probability(KEY, 0, INF, cov=np.minimum.outer(steps, steps))
    assert abs(walk.value - math.log(math.comb(120, 60) / 4**60)) < 4 * walk.error < 0.02
    ordered = log_probability(KEY, 0, INF, cov=np.eye(40), a=np.diff(np.eye(40), axis=0))
    assert abs(ordered.value + math.lgamma(41)) < 4 * ordered.error < 0.01


def test_edges_of_the_domain(x64):
    """The batch has the shape of the first test's, and so its program."""
    twins, still = np.array([[1, 1, 0], [1, 1, 0], [0, 0, 1.0]]), np.diag([1.0, 0, 1])
    between = math.log(stats.norm.cdf(1) - 0.5)
    far = equal(3, 0.9, -INF, 6.5)
    table = [
        ([0, 1, 0], [1, 1, 1], HALF, -INF),
        ([0, 2, 0], [1, 1, 1], HALF, -INF),
        ([0, INF, 0], INF, HALF, -INF),
        (-INF, INF, HALF, 0),
        ([0, -INF, -INF], [1, INF, 1e300], HALF, between),
        ([0, -1, -INF], [3, 1, 0], twins, between - math.log(2)),
        ([1, -INF, -INF], [INF, 0, INF], twins, -INF),
        ([0, -1, -2], [3, 2, 1], np.ones((3, 3)), between),
        ([0, 0, 0], [1, 0, 1], still, 2 * between),
        ([0, 1, 0], [1, 2, 1], still, -INF),
        (-1, 1, np.zeros((3, 3)), 0),
        ([0, 0, -INF], INF, 1.5 * np.eye(3) - 0.5, math.log(1 / 6)),
        (-INF, 9, np.ones((3, 3)), special.log_ndtr(9)),
        (far.lower, far.upper, far.cov, far.log_p()),
    ]
    table += table[-1:] * (100 - len(table))
    lower, upper = (np.array([np.broadcast_to(x[k], 3) for x in table], float) for k in (0, 1))
    cov, truth = (np.array([x[k] for x in table]) for k in (2, 3))
    found = log_probability(KEY, lower, upper, np.zeros((100, 3)), cov=cov)
    assert found.converged.all() and np.isfinite(found.error).all()
    np.testing.assert_allclose(found.value, truth, rtol=1e-3)
    assert len({*found.value[-50:].tolist()}) == 50  # each has points of its own


@slow
def test_more_walls_than_dimensions(x64):
    """Regular polygons, from a small one to one with nearly all the mass, and an empty one."""
    angles, radii = 2 * np.pi * np.arange(7) / 7, np.array([0.1, 1, 3, 6, -1])
    a = np.c_[np.cos(angles), np.sin(angles)]

    def measured(radii):
        return log_probability(KEY, -INF, radii[:, None], cov=np.eye(2), a=a, points=65536)

    def exact(radius):
        outside = integral(lambda t: np.exp(-((radius / np.cos(t)) ** 2) / 2), 0, np.pi / 7)
        return np.log1p(-7 * outside / np.pi)

    found = jax.device_get(measured(radii))
    assert found.converged.tolist() == [True] * 4 + [False] and found.value[-1] == -INF
    assert (abs(found.value[:4] - [*map(exact, radii[:4])]) < 4 * found.error[:4]).all()
    slopes = jax.grad(lambda x: measured(x).value[:4].sum())(radii)
    expected = [(exact(x + 1e-6) - exact(x - 1e-6)) / 2e-6 for x in radii[:4]]
    np.testing.assert_allclose(slopes, [*expected, 0], rtol=3e-3)


def gradient_cases(n):
    rng = np.random.default_rng(n)
    mixed, lower = rng.uniform(-0.9, 0.9, n), rng.normal(size=n)
    box = Case(mixed, np.where(np.arange(n) == 1, -INF, lower), np.where(lower > 0, INF, lower + 2))
    tail = Case(mixed, 20 + lower, np.full(n, INF))
    return [
        box,
        tail,
        equal(n, 0.5, 0),
        equal(n, 0.9, 6),
        equal(n, 0.6, -5, 5.5),
        equal(n, 0.3, -1, 1),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("n", [3, 8, 40])
def test_gradients(n, x64):
    cases = gradient_cases(n)

    def total(lower, upper, cov, mean):
        return log_probability(KEY, lower, upper, mean, cov=cov).value.sum()

    found = jax.jit(jax.grad(total, range(4)))(*stacked(cases), np.zeros((len(cases), n)))
    for case, lower, upper, cov, mean in zip(cases, *jax.device_get(found), strict=True):
        by_loadings = 2 * (cov - np.diag(np.diag(cov))) @ case.loadings
        limits = np.r_[case.slopes("lower"), case.slopes("upper")]
        exact = case.slopes("loadings")
        # Near P = 1 the correlations hardly matter, and the variances make the gradient's length.
        length = np.linalg.norm(cov if case.log_p() > -0.1 else exact)
        found = (
            np.linalg.norm(np.r_[lower, upper] - limits) / np.linalg.norm(limits),
            np.linalg.norm(by_loadings - exact) / length,
        )
        print(n, *found)
        assert max(found) < 3e-3
        np.testing.assert_allclose(mean, -lower - upper, rtol=1e-9)
        assert not lower[np.isinf(case.lower)].any() and not upper[np.isinf(case.upper)].any()
        # Stretching one coordinate with its limits changes nothing.
        moved = sum(
            np.nan_to_num(x, posinf=0, neginf=0) * g
            for x, g in zip(case[1:], (lower, upper), strict=True)
        )
        np.testing.assert_allclose(
            2 * np.sum(cov * case.cov, axis=1), -moved, atol=1e-9 * abs(cov).max()
        )


@slow
def test_second_derivatives_forward_mode_and_the_slope_in_a(x64):
    def wedge(angle):
        a = jax.numpy.array([[1, 0.0], [jax.numpy.cos(angle), jax.numpy.sin(angle)]])
        return log_probability(KEY, 0, INF, cov=np.eye(2), a=a).value

    room = np.pi - 1.0
    assert jax.jacfwd(wedge)(1.0) == pytest.approx(-1 / room, rel=1e-3)
    assert jax.hessian(wedge)(1.0) == pytest.approx(-1 / room**2, rel=3e-3)


@slow
def test_second_derivatives_in_a_batch(x64):
    """In a common loading and a common limit, both inside and near P = 1."""

    def value(x):
        cov = x[0] ** 2 + (1 - x[0] ** 2) * np.eye(3)
        return log_probability(KEY, x[1] - np.array([[0.0], [3.0]]), INF, cov=cov).value

    def exact(x):
        return np.array([equal(3, x[0] ** 2, x[1] - shift).log_p() for shift in (0, 3)])

    x, steps = np.array([0.7, 0.2]), 1e-3 * np.eye(2)
    truth = [
        [exact(x + u + v) - exact(x + u - v) - exact(x - u + v) + exact(x - u - v) for u in steps]
        for v in steps
    ]
    for ours, theirs in zip(
        jax.jit(jax.hessian(value))(x), np.transpose(truth) / 4e-6, strict=True
    ):
        assert np.linalg.norm(np.asarray(ours) - theirs) < 3e-3 * np.linalg.norm(theirs)


@slow
def test_a_slope_that_cannot_be_had_is_nan(x64):
    def value(lower, cov):
        return log_probability(KEY, lower, INF, cov=cov).value

    twins = np.array([[1, 1, 0], [1, 1, 0], [0, 0, 1.0]])
    by_lower, by_cov = jax.grad(value, (0, 1))(np.array([1.0, 0, -1]), twins)
    hazards = [stats.norm.pdf(x) / stats.norm.sf(x) for x in (1, -1)]
    np.testing.assert_allclose(by_lower, [-hazards[0], 0, -hazards[1]], rtol=1e-3, atol=1e-9)
    assert np.isnan(by_cov).all()


BAD_NUMBERS = [
    ({"lower": np.array([0, np.nan, 0])}, "lower or upper has a NaN"),
    ({"mean": np.array([0, INF, 0])}, "mean has"),
    ({"cov": HALF * np.nan}, "cov has"),
    ({"cov": np.linalg.cholesky(HALF)}, "not symmetric"),
    ({"cov": -HALF}, "not positive semidefinite"),
    ({"cov": 1.6 * np.eye(3) - 0.6}, "not positive semidefinite"),
    ({"cov": HALF - np.diag([1, 0, 0])}, "not positive semidefinite"),
]
GOOD = {"lower": np.zeros(3), "upper": np.ones(3), "mean": np.zeros(3), "cov": HALF}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        *BAD_NUMBERS,
        ({"cov": 1.0}, "cov must have the shape"),
        ({"upper": np.ones(4)}, r"upper has the shape \(4,\), but its last axis must have 3"),
        ({"a": np.ones((3, 2))}, "a must have the shape"),
        ({"a": np.ones((2, 3))}, "one for each row of a"),
        ({"a": np.ones((5001, 3))}, "limit is 5,000"),
        ({"lower": np.zeros((5, 3)), "mean": np.zeros((4, 3))}, "do not broadcast"),
        ({"lower": None}, "lower must hold real numbers"),
        ({"points": 8}, "points must be at least 64"),
    ],
)
def test_refusals(given, words):
    with pytest.raises((ValueError, TypeError), match=words):
        log_probability(KEY, **GOOD | given)


@slow
def test_under_a_trace_bad_numbers_spoil_only_their_own_entry():
    every = [GOOD, *(GOOD | given for given, _ in BAD_NUMBERS)]
    batch = jax.tree.map(lambda *x: np.stack(x), *every)

    def call(given):
        return log_probability(KEY, **given)

    for found in jax.jit(call)(batch), jax.vmap(call)(batch):
        assert found.converged.tolist() == [True] + [False] * len(BAD_NUMBERS)
        assert np.isnan(found.value[1:]).all()
        assert found.value[0] == pytest.approx(equal(3, 0.5, 0, 1).log_p(), abs=1e-4)


@slow
def test_a_batch_with_no_entries():
    assert log_probability(KEY, np.zeros((0, 3)), INF, cov=HALF).value.shape == (0,)


@pytest.mark.slow
def test_float32_keeps_the_distance_of_a_limit_from_a_large_mean():
    def value(mean, lower=1e8 - 1, upper=1e8 + 1):
        limits = np.full(3, lower), np.full(3, upper)
        return log_probability(KEY, *limits, mean, cov=np.eye(3)).value

    with jax.enable_x64(False):
        right = pytest.approx(3 * np.log(0.682689492), abs=1e-4)
        assert value(np.full(3, 1e8)) == right
        assert jax.jit(value)(np.full(3, 1e8, np.float32)) == right
        # A JAX array that the function closes over is not traced, although the limits are.
        mean = jax.numpy.full(3, 1e4)
        closed = jax.jit(lambda x: log_probability(KEY, x, x + 2, mean, cov=np.eye(3)).value)
        assert closed(np.full(3, 1e4 - 1, np.float32)) == right
        with pytest.raises(ValueError, match="float32 cannot tell them apart"):
            value(np.zeros(3))
        drawn = sample(KEY, 1e8 - 1, 1e8 + 1, 1e8, cov=np.eye(3), draws=10)
        assert not drawn.converged
