"""Gibbs sweeps against enumeration, where only the redraws of pairs can mix."""

import numpy as np
import pytest
from jax.random import key

import jaxsl
from tests import hard_problems as hard

TERNARY = [(np.log(p), value, 0) for p, value in zip((0.2, 0.5, 0.3), (-1, 0, 1), strict=True)]


@pytest.mark.parametrize(
    ("prior", "components"),
    [
        (jaxsl.Sparse(0.4), hard.spike_and_slab(0.4)),
        pytest.param(jaxsl.Discrete([-1, 0, 1], [0.2, 0.5, 0.3]), TERNARY, marks=pytest.mark.slow),
    ],
)
def test_parallel_columns_trade_their_weights(prior, components):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 6))
    x[:, 1], x[:, 3] = x[:, 0], -x[:, 2]
    y = (x[:, 0] + x[:, 4]) / 6**0.5 + 0.05 * rng.normal(size=30)
    model = jaxsl.Model(prior, jaxsl.Linear(0.05))
    problem = hard.enumerated(model, x, y, 0.05, components, rng, on=True)
    result = jaxsl.sample(key(0), model, problem.instance, 1024, geometry="gibbs", refine=64)
    assert result.converged.all()
    assert hard.errors_off(problem, result.weights) < 4
