import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxsl

FIELD = np.linspace(-3, 4, 9, dtype=np.float32)


@pytest.mark.parametrize("prior", [jaxsl.Spherical(), jaxsl.Binary()])
def test_closed_moments_are_derivatives_of_the_log_partition(prior):
    precision = jnp.float32(1.7)
    np.testing.assert_allclose(
        prior.moments(precision, FIELD), jaxsl.Prior.moments(prior, precision, FIELD), atol=1e-6
    )


@given(scale=st.floats(0, 1e6), precision=st.floats(-5, 1e5))
def test_the_multiplier_holds_the_weights_to_the_sphere(scale, precision):
    prior, field = jaxsl.Spherical(), jnp.asarray(FIELD * np.float32(scale))
    mean, variance = prior.moments(prior.total_precision(jnp.float32(precision), field), field)
    assert jnp.mean(mean**2 + variance) == pytest.approx(1, abs=1e-6)


def test_the_generic_multiplier_matches_the_closed_form():
    prior, arguments = jaxsl.Spherical(), (jnp.float32(2), jnp.asarray(30 * FIELD))
    assert jaxsl.Prior.total_precision(prior, *arguments) == pytest.approx(
        float(prior.total_precision(*arguments)), rel=1e-5
    )


def test_the_generic_multiplier_has_the_reverse_gradient_of_the_closed_form():
    def gradient(kind):
        return jax.grad(lambda field: kind.total_precision(jaxsl.Spherical(), 2.0, field))(FIELD)

    np.testing.assert_allclose(gradient(jaxsl.Prior), gradient(jaxsl.Spherical), rtol=1e-4)


def test_a_multiplier_that_cannot_reach_the_sphere_has_no_gradient():
    def total(h):
        return jaxsl.Diluted(h).total_precision(jnp.float32(1), jnp.asarray(FIELD))

    assert total(50.0) < 1e-4
    assert jax.grad(total)(50.0) == 0


@pytest.mark.parametrize("prior", [jaxsl.Spherical(), jaxsl.Binary()])
def test_projection_lands_on_the_support_but_never_hides_a_nan(prior):
    assert not prior.contains(FIELD)
    assert prior.contains(prior.project(jnp.asarray(FIELD).at[0].set(0)))
    assert not prior.contains(prior.project(jnp.asarray(FIELD).at[0].set(jnp.nan)))
