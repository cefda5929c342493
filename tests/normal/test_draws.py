"""`normal.sample`, against plain rejection and exact marginals."""

import jax
import numpy as np
import pytest
from scipy import stats

from jaxsl.normal import draws as rejection
from jaxsl.normal import sample
from tests.oracles.one_factor import Case, equal, log_between

KEY, INF, slow = jax.random.key(0), np.inf, pytest.mark.slow


def polytope(m, n, rank, seed=0):
    """The arguments, and draws by plain rejection."""
    rng = np.random.default_rng(seed)
    root, a, mean = rng.normal(size=(n, rank)), rng.normal(size=(m, n)), rng.normal(size=n)
    spread, inside = np.linalg.norm(a @ root, axis=1), a @ (mean + root @ rng.normal(size=rank) / 2)
    lower = inside - spread * rng.uniform(0.3, 1.5, m)
    upper = np.where(np.arange(m) % 2, INF, inside + spread)
    z = mean + rng.normal(size=(2_000_000, rank)) @ root.T
    kept = z[np.all((lower <= z @ a.T) & (z @ a.T <= upper), axis=1)]
    return {"lower": lower, "upper": upper, "mean": mean, "cov": root @ root.T, "a": a}, kept


def least_p(draws, exact, a):
    """Of each coordinate, each row, some random directions and the distance from the middle."""
    axes = np.r_[np.eye(a.shape[1]), a, np.random.default_rng(0).normal(size=(5, a.shape[1]))]
    both = [
        np.c_[z @ axes.T, np.linalg.norm(z - exact.mean(axis=0), axis=1)] for z in (draws, exact)
    ]
    return stats.ks_2samp(*both, method="asymp").pvalue.min() * both[0].shape[1]


@pytest.mark.parametrize(
    "shape", [(6, 4, 3), *(pytest.param(x, marks=slow) for x in [(1, 3, 3), (3, 6, 6), (6, 6, 6)])]
)
def test_draws_are_those_of_plain_rejection(shape, x64):
    given, exact = polytope(*shape)
    draws, converged = jax.device_get(sample(KEY, **given, draws=20_000))
    assert converged and draws.shape == (20_000, shape[1])
    assert np.all(
        (given["lower"] <= draws @ given["a"].T) & (draws @ given["a"].T <= given["upper"])
    )
    assert least_p(draws, exact[:100_000], given["a"]) > 0.01
    assert abs(np.corrcoef(draws[1:, 0], draws[:-1, 0])[0, 1]) < 0.03


@slow
def test_a_bound_that_is_too_low_fails(monkeypatch, x64):
    lowest = rejection._minimax_tilt
    monkeypatch.setattr(
        rejection, "_minimax_tilt", lambda x: (y := lowest(x))._replace(bound=y.bound - 3)
    )
    given, exact = polytope(6, 6, 6)
    assert least_p(np.asarray(sample(KEY, **given, draws=20_001).draws), exact, given["a"]) < 1e-4


def marginal(case, k, z):
    """P(coordinate k ≤ z), given the rectangle."""

    def below(t, point):
        low, high = (x[:, k] for x in case.limits(t))
        cut = (point - case.loadings[k] * t) / case.noise[k]
        return np.exp(log_between(low, cut) - log_between(low, high))

    return [case.average(lambda t, x=x: below(t, x))[1] for x in z] / case.average(np.ones_like)[1]


@slow
@pytest.mark.parametrize("precise", [True, False])
@pytest.mark.parametrize(
    "case",
    [
        equal(5, 0.5, 40),
        equal(5, 0.95, 40, 40.05),
        Case(
            np.array([0.9, -0.6, 0.3, 0.8, 0.7]),
            np.array([40, -INF, -1, 30, -INF]),
            np.array([INF, -40, 1, INF, INF]),
        ),
    ],
)
def test_forty_deviations_out(case, precise):
    with jax.enable_x64(precise):
        draws, converged = jax.device_get(sample(KEY, *case[1:], cov=case.cov, draws=20_000))
    assert converged and np.all((np.float32(case.lower) <= draws) & (draws <= case.upper + 4e-6))
    levels = np.array([0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99])
    for k in range(5):
        found = marginal(case, k, np.quantile(draws[:, k].astype(float), levels))
        assert (abs(found - levels) < 4 * np.sqrt(levels * (1 - levels) / len(draws))).all()


@slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_hmc_takes_over_in_a_cone_with_many_walls(wrap):
    """40 values in order, with a wall for each pair, are sorted normal draws."""
    first, second = np.triu_indices(40, 1)
    a = np.eye(40)[second] - np.eye(40)[first]
    found = wrap(lambda key: sample(key, 0, INF, cov=np.eye(40), a=a, draws=1500))(KEY)
    exact = np.sort(np.random.default_rng(0).normal(size=(20_000, 40)))
    assert (
        found.converged and least_p(np.asarray(found.draws), exact, a[first + 1 == second]) > 0.01
    )


@slow
def test_batches_and_bad_input():
    lower, upper = np.array([[0.0, 0], [2, -INF], [1, 1]]), np.array([[1.0, 1], [INF, INF], [1, 2]])
    with pytest.raises(ValueError, match=r"nothing to draw \(at index \[2\]"):
        sample(KEY, lower, upper, cov=np.eye(2), draws=4000)
    draws, converged = jax.jit(lambda x: sample(KEY, x, upper, cov=np.eye(2), draws=4000))(lower)
    assert converged.tolist() == [True, True, False] and np.isnan(draws[2]).all()
    expected = stats.truncnorm(lower[:2], upper[:2])
    assert (
        abs(np.mean(np.asarray(draws[:2]), axis=1) - expected.mean()) < expected.std() / 16
    ).all()
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(lambda x: sample(KEY, x, INF, cov=np.eye(2), draws=4).draws.sum())(0.0)
    nowhere = sample(KEY, 1, INF, cov=np.eye(2), a=[[1, 0], [0, 1], [-1, -1]], draws=4)
    assert not nowhere.converged and np.isnan(nowhere.draws).all()
