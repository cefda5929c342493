import jax
import numpy as np
import pytest
from jax.random import key

import jaxsl
from jaxsl.patterns.independence import extremes, outlier
from jaxsl.patterns.linear_map import patterns_of

EXTREMES = jax.jit(extremes)


def found_in(patterns):
    instance = jaxsl.Instance(patterns)
    return outlier(instance, *jax.device_get(EXTREMES(patterns_of(instance))))


@pytest.mark.parametrize(("n", "alpha"), [(60, 1.0), (200, 0.1), (200, 10.0)])
@pytest.mark.parametrize("entries", ["gaussian", "binary"])
def test_random_patterns_have_none(n, alpha, entries):
    for seed in range(20):
        assert (
            found_in(jaxsl.random_instance(key(seed), n, alpha, entries=entries).patterns) is None
        )


@pytest.mark.parametrize(("multiple", "noise"), [(1, 0), (-1, 0), (30, 0), (1, 0.25), (-1, 0.25)])
def test_one_pair_among_two_thousand_rows_is_found(multiple, noise):
    for seed in range(10):
        x = np.random.default_rng(seed).normal(size=(2000, 200))
        x[1500] = multiple * x[7] + noise * x[1500]
        x[3] = 0
        assert found_in(x)[:2] == (7, 1500)


@pytest.mark.parametrize("scale", [0, 0.3, 2])
def test_one_odd_column_is_found(scale):
    x = np.random.default_rng(0).normal(size=(2000, 200))
    x[:, 11] *= scale
    assert found_in(x).column == 11
