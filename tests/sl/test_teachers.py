"""SL with a teacher, and with priors off the sphere, against the replica theory."""

import numpy as np
import pytest
from jax.random import key

import jaxsl
from jaxsl import Margin, Model, Teacher, theory

slow = pytest.mark.slow


def runs(model, alpha, teacher, count, n=1001, chains=32):
    """Each instance has noise of its own, since a shared one would not average out."""
    instances = (jaxsl.random_instance(key(seed), n, alpha, teacher) for seed in range(count))
    return [jaxsl.sample(key(count + k), model, x, chains) for k, x in enumerate(instances)]


@slow
@pytest.mark.parametrize(
    ("model", "alpha", "teacher"),
    [
        (Model(jaxsl.Spherical(), Margin(0)), 1.0, Teacher()),
        (Model(jaxsl.Spherical(), Margin(-0.5)), 1.5, Teacher(noise=0.5)),
        (Model(jaxsl.Sparse(0.2), Margin(0)), 0.5, Teacher(0.2)),
        (Model(jaxsl.Binary(), jaxsl.LogBarrier(2)), 0.5, Teacher(binary=True)),
        (Model(jaxsl.Discrete([-1, 0, 1]), jaxsl.LogBarrier(2)), 0.4, None),
        (Model(jaxsl.NonNegative(), Margin(0)), 0.3, None),
        (Model(jaxsl.Gaussian(), jaxsl.Logistic(2)), 1.0, Teacher(noise=0.3)),
    ],
    ids=repr,
)
def test_the_overlap_follows_the_tilted_theory(model, alpha, teacher):
    # Sparse weights scatter by 0.03 from one instance to the next, which is more than the bound.
    found = runs(model, alpha, teacher, 32 if isinstance(model.prior, jaxsl.Sparse) else 8)
    times = np.mean([result.trajectory.times for result in found], axis=0)[:-1:3]
    ours = np.mean([np.interp(times, *result.trajectory[:2]) for result in found], axis=0)
    gap = np.abs(ours - theory.sl_overlap(model, alpha, times, teacher).overlap).max()
    print(f"gap {gap:.4f}, {np.mean([result.ok for result in found]):.0%} ok")
    assert gap < 0.02


@slow
def test_sparse_samples_generalize_as_predicted():
    model, teacher = Model(jaxsl.Sparse(0.05), Margin(0)), Teacher(0.05)
    found = runs(model, 1.0, teacher, 6, n=1000)
    errors = [result.summary(theory=False).generalization_error for result in found]
    expected = theory.solve(model, 1.0, teacher).generalization_error
    print(errors, expected, np.mean([result.ok for result in found]))
    assert np.mean(errors) == pytest.approx(expected, abs=0.02)
    assert np.mean([result.weights != 0 for result in found]) == pytest.approx(0.05, abs=0.01)


@pytest.mark.parametrize(
    "family", [jaxsl.Gaussian, pytest.param(lambda x: jaxsl.Discrete([-x, 0, x]), marks=slow)]
)
def test_the_scale_of_the_weights_is_only_a_unit(family):
    instance = jaxsl.random_instance(key(0), 200, 0.3)
    small, usual, large = (
        jaxsl.sample(key(1), Model(family(x), Margin(0)), instance, 16).weights / x
        for x in (2.0**-10, 1, 2.0**10)
    )
    for scaled in (small, large):
        assert np.median(np.abs(scaled - usual)) < 0.01
