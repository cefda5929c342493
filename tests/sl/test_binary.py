import numpy as np
import pytest
from jax.random import key

import jaxsl
from tests.oracles.exact import signed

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


@slow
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
