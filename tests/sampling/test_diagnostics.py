import numpy as np
import pytest
from jax.random import key

import jaxsl
from jaxsl.sampling.diagnostics import judge, mean_overlap
from jaxsl.sampling.independence import spectrum
from jaxsl.sampling.patterns import Patterns
from tests.cases import sphere


def test_the_overlap_is_unbiased_and_its_error_bar_is_honest():
    rng = np.random.default_rng(0)
    found = np.array([mean_overlap(0.6 + 0.8 * rng.normal(size=(30, 50))) for _ in range(400)])
    assert found[:, 0].mean() == pytest.approx(0.36, abs=0.004)
    assert found[:, 1].mean() == pytest.approx(found[:, 0].std(), rel=0.15)


def test_ok_needs_the_sphere_the_constraints_and_no_nan():
    weights = np.array([[1.0, 1], [1, 1], [1, 1.001], [np.nan, 1]])
    stabilities = np.array([[0.0, 1], [-1e-12, 1], [1, 1], [np.nan, np.nan]])
    ok, errors = judge(sphere(), weights, stabilities)
    assert ok.tolist() == [True, False, False, False]
    assert errors.tolist() == [0, 1, 0, 2]


@pytest.mark.parametrize(("n", "alpha"), [(60, 1.0), (200, 0.1), (200, 10.0)])
def test_random_patterns_look_independent(n, alpha):
    for seed in range(10):
        for entries in ("gaussian", "binary"):
            instance = jaxsl.random_instance(key(seed), n, alpha, entries=entries)
            assert spectrum(Patterns(instance)).independent


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x + 0.1,
        lambda x: x * np.geomspace(0.7, 1.4, 200),
        lambda x: x + 0.15 * np.roll(x, 1, axis=1),
        lambda x: np.concatenate([x[:1000], x[:1000]]),
    ],
    ids=["mean", "column scales", "neighbours", "duplicates"],
)
def test_structure_is_noticed(spoil):
    patterns = spoil(np.random.default_rng(0).normal(size=(2000, 200)))
    assert not spectrum(Patterns(jaxsl.Instance(patterns))).independent
