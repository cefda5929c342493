import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsl
from jaxsl.inference.tabulation import with_fast_response
from jaxsl.models.parameters import cast


@pytest.mark.parametrize(
    "factor",
    [jaxsl.LogBarrier(2, -1), pytest.param(jaxsl.CrossEntropy(10, 2), marks=pytest.mark.slow)],
)
def test_the_table_follows_the_quadrature_at_every_scale(factor):
    model = cast(jaxsl.Model(jaxsl.Spherical(), factor), jnp.float32)
    table = with_fast_response(model, jnp.ones(3)).factor
    for variance in jnp.array([0.9, 0.013, 2e-5]):
        layer = factor.support[0] if np.isfinite(factor.support[0]) else 0.0
        omega = jnp.concatenate(
            [jnp.linspace(-10, 6, 50), float(layer) + jnp.sqrt(variance) * jnp.linspace(-5, 5, 50)]
        )
        force, curvature = table.response(omega, variance)
        exact = eqx.filter_jit(lambda f, *x: f.response(*x))(model.factor, omega, variance)
        np.testing.assert_allclose(force, exact[0], rtol=5e-3, atol=5e-3)
        np.testing.assert_allclose(curvature * variance, exact[1] * variance, atol=3e-3)
