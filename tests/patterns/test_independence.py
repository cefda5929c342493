import numpy as np
import pytest
from jax.random import key

import jaxsl
from jaxsl.patterns.independence import spectrum
from jaxsl.patterns.linear_map import patterns_of


@pytest.mark.parametrize(("n", "alpha"), [(60, 1.0), (200, 0.1), (200, 10.0)])
def test_random_patterns_look_independent(n, alpha):
    for seed in range(10):
        for entries in ("gaussian", "binary"):
            instance = jaxsl.random_instance(key(seed), n, alpha, entries=entries)
            assert spectrum(patterns_of(instance)).independent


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
    assert not spectrum(patterns_of(jaxsl.Instance(patterns))).independent
