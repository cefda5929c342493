"""What `sample` and `evidence` call converged is right, on problems that are made to mislead."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.random import key
from scipy import special

import jaxsl
from jaxsl import Gaussian, Instance, Linear, Model, Sparse, StudentT
from tests import hard_problems as hard
from tests import tables
from tests.cases import warned

slow = pytest.mark.slow


def scores(problem, seed, chains=256):
    """The errors by which the samples and log Z are off. NaN for what did not converge."""
    result = jaxsl.sample(key(seed), problem.model, problem.instance, chains)
    kept = result.ok & result.converged
    found = [hard.errors_off(problem, result.weights[kept]) if kept.mean() > 0.9 else np.nan]
    if problem.log_evidence is not None:
        counted = jaxsl.evidence(key(seed), problem.model, problem.instance)
        score = abs(counted.log_evidence - problem.log_evidence) / counted.error
        found.append(score if counted.converged else np.nan)
    return found


@slow
def test_three_hundred_hard_problems():
    found = {
        (generator.__name__, seed): scores(generator(seed), seed)
        for generator, count in hard.GENERATORS.items()
        for seed in range(count)
    }
    every = np.concatenate([*found.values()])
    print(len(found), np.mean(~np.isnan(every)), np.nanmax(every))
    assert not {name: x for name, x in found.items() if any(score > 4.5 for score in x)}
    assert np.mean([not np.isnan(x).any() for x in found.values()]) >= 0.9


def two_regressions(seed, n):
    rng = np.random.default_rng(seed)
    x, (a, b) = rng.normal(size=(100, n)), 3 * rng.normal(size=(2, n))
    x[60:] *= 5
    return x, np.r_[x[:60] @ a, x[60:] @ b] / n**0.5 + 0.1 * rng.normal(size=100)


@slow
def test_the_heavier_of_two_modes_is_found():
    x, y = two_regressions(0, 2)
    problem = hard.in_the_plane(x, y, 1e3, StudentT(0.1, 3), hard.student(0.1, 3), 20, 1e-3)
    assert problem.log_evidence == pytest.approx(-486.03, abs=0.01)
    assert np.max(scores(problem, 0)) < 4


@slow
def test_the_heavier_mode_is_found_among_ten_columns():
    x, y = two_regressions(1, 10)
    found = jaxsl.evidence(key(0), Model(Gaussian(3.0), StudentT(0.1, 3)), Instance(x, targets=y))
    assert found.converged
    assert found.log_evidence > -611.78 - 4 * found.error  # a bound from importance sampling


@slow
def test_the_heavier_of_two_modes_is_found_where_sl_would_run_alone():
    """SL settles on the first of two regressions, although the second fits more rows."""
    rng = np.random.default_rng(3)
    x, (a, b) = rng.normal(size=(1600, 160)), rng.normal(size=(2, 160))
    y = np.r_[x[:790] @ a, x[790:] @ b] / 160**0.5 + 0.1 * rng.normal(size=1600)
    model, instance = Model(Gaussian(3.0), StudentT(0.1, 3)), Instance(x, targets=y)
    heights = [hard.student(0.1, 3)(x @ w / 160**0.5, y).sum() - w @ w / 18 for w in (a, b)]
    assert heights[1] > heights[0] + 50
    alone = jaxsl.sample(key(0), model, instance, 32, refine=0)
    assert np.abs(alone.weights - a).mean() < 0.2
    assert not alone.converged.any()
    assert warned(alone, "rows unexplained")
    result = jaxsl.sample(key(0), model, instance, 32)
    assert result.converged.all()
    assert np.abs(result.weights - b).mean() < 0.2


class HeavyTails(jaxsl.Channel):
    """`StudentT(0.3, 3)`, from a user who has no need of `draw`."""

    def log_weight(self, z, y):
        return -2 * jnp.log1p(((y - z) / 0.3) ** 2 / 3)


@slow
def test_a_channel_that_cannot_draw_is_searched_for_its_modes():
    rng = np.random.default_rng(3)
    x, (a, b) = rng.normal(size=(1600, 160)), rng.normal(size=(2, 160))
    y = np.r_[x[:700] @ a, x[700:] @ b] / 160**0.5 + 0.3 * rng.normal(size=1600)
    model, instance = Model(Gaussian(3.0), HeavyTails()), Instance(x, targets=y)
    result = jaxsl.sample(key(0), model, instance, 8)
    assert result.converged.all()
    assert result.settings["geometry"] == "whitened"
    assert np.abs(result.weights - b).mean() < np.abs(result.weights - a).mean() / 2
    assert warned(jaxsl.sample(key(0), model, instance, 8, refine=0), "has no draw")


@slow
def test_a_mode_that_no_moves_would_search_for_is_not_passed_over():
    """With a sparse prior, SL settles on the regression that fits fewer of the rows."""
    rng = np.random.default_rng(3)
    x = rng.normal(size=(3400, 340))
    a, b = rng.normal(size=(2, 340)) * (rng.random((2, 340)) < 0.5) * 2**0.5
    noise, model = 0.1 * rng.normal(size=3400), Model(Sparse(0.5), StudentT(0.1, 3))
    y = np.r_[x[:1680] @ a, x[1680:] @ b] / 340**0.5 + noise
    result = jaxsl.sample(key(0), model, Instance(x, targets=y), 8)
    assert np.abs(result.weights - a).mean() < 0.1
    assert not result.converged.any()
    assert warned(result, "rows unexplained")
    clean = Instance(x, targets=x @ a / 340**0.5 + noise)
    assert jaxsl.sample(key(0), model, clean, 8).converged.all()


@slow
def test_moves_between_atoms_do_not_vouch_for_the_mode_that_sl_found():
    rng = np.random.default_rng(3)
    x, (a, b) = rng.normal(size=(600, 60)), rng.choice([-1.0, 1.0], (2, 60))
    y = np.r_[x[:290] @ a, x[290:] @ b] / 60**0.5 + 0.1 * rng.normal(size=600)
    result = jaxsl.sample(
        key(0), Model(jaxsl.Binary(), StudentT(0.1, 3)), Instance(x, targets=y), 8
    )
    assert result.settings["geometry"] == "single"
    assert not result.converged.any()
    assert warned(result, "rows unexplained")
    blind = jaxsl.sample(key(0), Model(jaxsl.Binary(), HeavyTails()), Instance(x, targets=y), 8)
    assert blind.settings["geometry"] == "single"
    assert warned(blind, "has no draw")


@slow
def test_two_modes_get_their_shares():
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(20, 2)), 0.1 * rng.normal(size=20)
    x, y = np.r_[x, x], np.r_[x @ [4.0, 1.0] + noise, x @ [-6.0, 2.0] + noise] / 2**0.5
    problem = hard.in_the_plane(x, y, 3.0, StudentT(0.1, 3), hard.student(0.1, 3), 20, 1e-3)
    assert problem.deviation[0] > 3  # both matter
    assert np.max(scores(problem, 0, 1024)) < 4


@slow
def test_robust_regression_does_not_settle_on_the_outliers():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(200, 10))
    y = 1 + x @ np.r_[2.0, np.full(9, 0.3)] + 0.3 * rng.normal(size=200)
    x[:50, 0] += 5
    y[:50] = -5 + 0.3 * rng.normal(size=50)
    found = jaxsl.fit(key(0), x, StudentT(0.3, 4), labels=y)
    assert found.summary().converged
    assert found.coefficients()["mean"].iloc[0] == pytest.approx(2, abs=0.1)
    assert found.leave_one_out_error > 5  # the outliers are missed by far, at that mode too


@pytest.mark.parametrize(
    ("channel", "noise"),
    [(Linear, 1e-4), (Linear, 1e-5), pytest.param(hard.ByHand, 1e-5, marks=slow)],
)
def test_with_little_noise_the_samples_are_not_too_wide(channel, noise):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 300))
    y = x @ rng.normal(size=300) / 300**0.5 + noise * rng.normal(size=600)
    problem = hard.ridge(x, y, noise, channel(np.array(noise)), log_evidence=False)
    assert np.max(scores(problem, 0, 128)) < 4
    alone = jaxsl.sample(key(0), problem.model, problem.instance, refine=0)
    assert not alone.converged.any()
    assert warned(alone, "out of balance") or not alone.ok.any()


@slow
def test_a_weight_is_on_as_often_as_a_gibbs_sampler_says():
    rng, x = np.random.default_rng(3), np.random.default_rng(0).normal(size=(200, 200))
    w = (rng.random(200) < 0.02) * rng.normal(size=200) / 0.02**0.5
    instance = Instance(x, targets=x @ w / 200**0.5 + rng.normal(size=200))
    result = jaxsl.sample(key(0), Model(Sparse(0.02), Linear(1.0)), instance, 2048)
    assert result.converged.all()
    assert np.mean(result.weights[:, 142] != 0) == pytest.approx(0.268, abs=0.035)


@slow
def test_binary_weights_fit_their_targets_as_a_gibbs_sampler_does():
    rng = np.random.default_rng(0)
    x, truth = rng.normal(size=(100, 200)), rng.choice([-1.0, 1.0], 200)
    y = x @ truth / 200**0.5 + 0.35 * rng.normal(size=100)

    def chi_square(w):
        return np.mean((w @ x.T / 200**0.5 - y) ** 2, axis=1) / 0.35**2

    def redraw(_, b, rng):
        return np.where(rng.random(len(b)) < special.expit(2 * b), 1, -1)

    right = chi_square(hard.gibbs(x, y, 0.35, redraw, truth, rng, (1000, 1000))).mean()
    result = jaxsl.sample(key(0), Model(jaxsl.Binary(), Linear(0.35)), Instance(x, targets=y), 512)
    assert result.converged.all()
    assert chi_square(result.weights).mean() == pytest.approx(right, abs=0.025)


@slow
def test_idle_columns_stay_off_beside_two_equal_ones():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 10))
    x[:, 1] = x[:, 0]
    y = x[:, [0, 2, 3]] @ [2.0, -1.0, 1.5] / 10**0.5 + 1e-6 * rng.normal(size=40)
    model = Model(Sparse(0.3), Linear(1e-6))
    problem = hard.enumerated(model, x, y, 1e-6, hard.spike_and_slab(0.3), rng, on=True)
    result = jaxsl.sample(key(0), model, problem.instance, 256)
    assert result.converged.all()
    assert not result.weights[:, 4:].any()
    assert hard.errors_off(problem, result.weights) < 4


@slow
def test_two_equal_columns_among_many_take_turns():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 200))
    x[:, 1] = x[:, 0]
    y = (8 * x[:, 0] + 6 * x[:, 7]) / 200**0.5 + 0.01 * rng.normal(size=200)
    result = jaxsl.sample(key(0), Model(Sparse(0.02), Linear(0.01)), Instance(x, targets=y), 256)
    on = result.weights[:, :2] != 0
    assert result.converged.all()
    np.testing.assert_allclose(on.mean(axis=0), 0.505, atol=0.11)
    assert on.all(axis=1).mean() < 0.04  # by their marginal likelihoods, 0.01


@slow
def test_a_raw_table_mixes_quickly_on_the_sphere():
    from sklearn.datasets import load_diabetes

    x, y = load_diabetes(return_X_y=True, scaled=False)
    instance = Instance(np.c_[x, np.ones(len(x))], np.where(y > 140, 1, -1))
    model = Model(jaxsl.Spherical(), jaxsl.CrossEntropy(11**0.5 / 2, 11**0.5 / 2))
    for seed in range(4):
        summary = jaxsl.sample(key(seed), model, instance, 512).summary(theory=False)
        assert summary.converged
        assert summary.hmc_moves <= 150


def test_an_unlisted_jump_is_refused_by_every_function():
    model = Model(jaxsl.Spherical(), jaxsl.Potential(lambda s: jnp.where(s < 0.5, 3.0, 0)))
    for function in (jaxsl.sample, jaxsl.localize, jaxsl.hmc, jaxsl.evidence):
        with pytest.raises(ValueError, match=r"jumps at 0\.5\. List"):
            function(key(0), model, tables.noisy())
    with pytest.raises(ValueError, match="jumps at"):
        jaxsl.amp(model, tables.noisy())
    with pytest.raises(ValueError, match="jumps at"):
        jaxsl.theory.solve(model, 1.0)


@pytest.mark.parametrize(
    ("energy", "options", "place"),
    [
        (lambda s: 5 * s**2 + jnp.where(s > 1.7, 0.01, 0), {}, "1.7"),
        (
            lambda s: jnp.where(s < 0, 2.0, 0) + jnp.where(s < 3e-5, 1.0, 0),
            {"breaks": [0.0]},
            "3e-05",
        ),
        (lambda s: -jnp.log(s) + jnp.where(s > 4000, 1.0, 0), {"kappa": 0.0}, "4000"),
        (lambda s: jnp.where(s < 0, 2.0, 0), {"breaks": [0.0]}, None),
        (lambda s: -jnp.log(s), {"kappa": 0.0}, None),
        (lambda s: 6 * jnp.maximum(0.5 - s, 0), {}, None),
        (lambda s: 8 * jnp.cos(s), {}, None),
        (lambda s: -jnp.log(1 / (1 + jnp.exp(-s))), {}, None),
    ],
)
def test_only_true_jumps_are_refused(energy, options, place):
    factor = jaxsl.Potential(energy, **options)
    if place is None:
        return jaxsl.models.checks.check_factor(factor)
    with pytest.raises(ValueError, match=f"jumps at {place}"):
        jaxsl.models.checks.check_factor(factor)


def test_an_unlisted_jump_of_a_channel_is_refused():
    class Trimmed(jaxsl.Channel):
        def log_weight(self, z, y):
            return jnp.where(jnp.abs(y - z) < 2, -((y - z) ** 2) / 2, -5.0)

    with pytest.raises(ValueError, match="jumps at"):
        jaxsl.sample(key(0), Model(Gaussian(), Trimmed()), Instance(np.eye(3), targets=np.ones(3)))


@slow
@pytest.mark.parametrize("far", [100.0, -1e3])
def test_a_distant_peak_of_a_prior_is_refused_until_it_is_listed(far):
    numbers = np.sort([0.0, far]), np.ones(2)
    with pytest.raises(ValueError, match=r"several peaks.*breaks = \("):
        jaxsl.models.checks.check_prior(hard.Mixture(*numbers))
    jaxsl.models.checks.check_prior(hard.TwoPeaks(*numbers))


def test_a_listed_peak_beyond_the_reach_of_the_quadrature_stays_refused():
    with pytest.raises(ValueError, match="too far apart"):
        jaxsl.models.checks.check_prior(hard.TwoPeaks(np.array([-3e4, 0.0]), np.ones(2)))


@slow
@pytest.mark.parametrize("noise", [5.0, 200.0])
def test_a_distant_peak_that_is_listed_gets_its_share(noise):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(16, 10))
    y = x @ rng.normal(100 * rng.integers(2, size=10)) / 10**0.5 + noise * rng.normal(size=16)
    model = Model(hard.TwoPeaks(np.array([0.0, 100.0]), np.ones(2)), Linear(noise))
    peaks = [(np.log(0.5), 0, 1), (np.log(0.5), 100, 1)]
    assert np.max(scores(hard.enumerated(model, x, y, noise, peaks, rng), 0)) < 4
