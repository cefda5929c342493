"""Input past the limits is refused before any work, by the pure functions too."""

import numpy as np
import pytest
from jax.random import key

import jaxsl
from tests.cases import binary, small_instance, sphere


@pytest.mark.parametrize(
    "call",
    [
        lambda: jaxsl.hmc(key(0), sphere(), small_instance(), chains=10**8),
        lambda: jaxsl.hmc(key(0), sphere(), small_instance(), draws=10**10),
        lambda: jaxsl.localize(key(0), sphere(), small_instance(), 10**9),
        lambda: jaxsl.anneal(key(0), binary(), small_instance(), 10**9),
        lambda: jaxsl.normal.sample(key(0), 0, 1, cov=np.eye(2), draws=10**12),
        lambda: jaxsl.study(key(0), sphere(), range(100, 10**10), 1.0),
        lambda: jaxsl.study(key(0), sphere(), 100, 1.0, sweep={"kappa": range(10**30)}),
    ],
)
def test_a_size_past_the_limits_is_refused(call):
    with pytest.raises((ValueError, MemoryError), match=r"limit|needs about"):
        call()
