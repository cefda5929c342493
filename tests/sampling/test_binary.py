import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.random import key
from scipy import special, stats

import jaxsl
from jaxsl.models.parameters import cast
from jaxsl.sampling.softening import soft_energy
from tests.cases import small_instance, sphere
from tests.exact import signed

slow = pytest.mark.slow
BARRIER = jaxsl.Model(jaxsl.Binary(), jaxsl.LogBarrier(2))


@pytest.mark.parametrize(
    ("alpha", "share"),
    [pytest.param(0.4, 0.95, marks=slow), pytest.param(0.55, 0.95, marks=slow), (0.62, 0.9)],
)
@pytest.mark.parametrize("entries", ["gaussian", "binary"])
def test_the_barrier_is_solved_far_past_the_flat_measure(alpha, share, entries):
    instance = jaxsl.random_instance(key(3), 1001, alpha, entries=entries)
    result = jaxsl.sample(key(1), BARRIER, instance)
    weights = result.weights[result.ok].astype(np.float64)
    assert result.solved.mean() >= share
    assert np.isin(weights, (-1, 1)).all()
    assert (weights @ signed(instance).T >= 0).all()


@slow
def test_the_undecided_share_follows_the_theory_and_a_sluggish_drift_does_not():
    def distance(schedule):
        runs = [
            jaxsl.sample(
                key(k), BARRIER, jaxsl.random_instance(key(k), 2001, 0.55), 32, schedule=schedule
            ).trajectory
            for k in range(8)
        ]
        predicted = 1 - jaxsl.theory.sl_overlap(BARRIER, 0.55, runs[0].times).overlap
        measured = 1 - np.mean([run.overlap for run in runs], axis=0)
        return np.abs(measured / predicted - 1)[predicted > 0.02].max()

    assert distance("tuned") < 0.2
    assert distance(jaxsl.TunedSchedule(max_iterations=1, damping=0.5)) > 0.3


def test_last_flips_only_touch_chains_that_failed():
    instance = jaxsl.random_instance(key(0), 200, 0.55)
    plain = jaxsl.sample(key(1), BARRIER, instance, 64, schedule=jaxsl.TunedSchedule(repairs=0))
    mended = jaxsl.sample(key(1), BARRIER, instance, 64)
    flips = (plain.weights != mended.weights).sum(axis=1)
    assert not flips[plain.ok].any()
    assert flips.max() <= 8
    assert mended.summary(theory=False).repaired == mended.ok.sum() - plain.ok.sum() > 0


@slow
@pytest.mark.parametrize(("alpha", "predicted"), [(0.1, 0.0040), (0.3, 0.0060), (0.5, 0.0109)])
def test_the_soft_cross_entropy_violates_the_predicted_share(alpha, predicted):
    model = jaxsl.Model(jaxsl.Binary(), jaxsl.CrossEntropy(10, 2))
    instances = [jaxsl.random_instance(key(seed), 1001, alpha) for seed in range(8)]
    shares = [jaxsl.sample(key(k), model, x).errors.mean() / x.m for k, x in enumerate(instances)]
    assert np.mean(shares) == pytest.approx(predicted, rel=0.2)


def test_the_barrier_softens_into_the_papers_potentials():
    s, factor = jnp.array([-0.7, 0.3, 2.0]), cast(jaxsl.LogBarrier(2), jnp.float32)
    np.testing.assert_allclose(
        soft_energy(factor, s, jnp.float32(0.5)),
        [4 * 1.7, 4 * (1 - 0.3**0.5), 4 * (1 - 2**0.5)],
        rtol=1e-4,
    )
    np.testing.assert_allclose(
        soft_energy(factor, s, jnp.float32(0))[1:], -2 * np.log(s[1:]), rtol=1e-5
    )


def chi_square(weights, instance, psi):
    """The p-value of samples against the enumerated measure, with rare states pooled."""
    states = np.array(list(itertools.product((-1.0, 1.0), repeat=instance.n)))
    with np.errstate(divide="ignore"):
        expected = len(weights) * special.softmax(np.log(psi(states @ signed(instance).T)).sum(1))
    index = (weights > 0) @ 2 ** np.arange(instance.n)[::-1]
    observed = np.bincount(index, minlength=len(states))
    assert not observed[expected == 0].any()
    rare = expected < 5
    rare[np.argmin(np.where(rare, np.inf, expected))] = True
    return stats.chisquare(
        *(np.append(x[~rare], x[rare].sum()) for x in (observed, expected))
    ).pvalue


@pytest.mark.parametrize(
    ("factor", "psi"),
    [
        (jaxsl.LogBarrier(2), lambda s: np.maximum(s, 0) ** 2),
        pytest.param(jaxsl.Window(0.6), lambda s: np.abs(s) <= 0.6, marks=slow),
        pytest.param(jaxsl.Margin(0), lambda s: s >= 0, marks=slow),
        pytest.param(jaxsl.ErrorCount(2), lambda s: np.exp(-2.0 * (s < 0)), marks=slow),
    ],
    ids=lambda x: type(x).__name__,
)
def test_annealing_passes_chi_square_and_a_wrong_measure_fails(factor, psi):
    instance = jaxsl.random_instance(key(1), 10, 0.4)
    model = jaxsl.Model(jaxsl.Binary(), factor)
    result = jaxsl.sample(
        key(0),
        model,
        instance,
        2000,
        method="anneal",
        effort=1 if isinstance(factor, jaxsl.Window) else 0.25,
    )
    assert result.ok.all()
    assert result.converged.all()
    assert chi_square(result.weights, instance, lambda s: psi(s) * 1.0) > 1e-3
    assert chi_square(result.weights, instance, lambda s: psi(s) * np.exp(s)) < 1e-6


def test_annealing_is_pure_and_its_runs_are_saved(tmp_path):
    instance = jaxsl.random_instance(key(0), 60, 0.4)
    result = jaxsl.sample(key(0), BARRIER, instance, 8, method="anneal", effort=0.2)
    pure = jax.jit(lambda key: jaxsl.anneal(key, BARRIER, instance, 8, effort=0.2))(key(0))
    np.testing.assert_array_equal(pure.weights, result.weights)
    result.save(tmp_path / "run.npz")
    assert jaxsl.load_result(tmp_path / "run.npz").settings == result.settings
    with pytest.raises(ValueError, match="binary weights"):
        jaxsl.sample(key(0), sphere(), small_instance(), method="anneal")
