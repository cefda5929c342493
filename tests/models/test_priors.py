import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate

import jaxsl
from jaxsl.models.parameters import cast

FIELD = np.linspace(-3, 4, 9, dtype=np.float32)


@pytest.mark.parametrize("prior", [jaxsl.Spherical(), jaxsl.Binary()])
def test_closed_moments_are_derivatives_of_the_log_partition(prior):
    precision = jnp.float32(1.7)
    np.testing.assert_allclose(
        prior.moments(precision, FIELD), jaxsl.Prior.moments(prior, precision, FIELD), atol=1e-6
    )


@pytest.mark.parametrize("unit", [1e-4, 1.0, 1e4])
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float64, 1e-8), (jnp.float32, 1e-4)])
def test_the_laplace_prior_matches_scipy(x64, unit, dtype, tolerance):
    prior = cast(jaxsl.Laplace(0.5 * unit), dtype)
    for precision, field in [
        (0, 0),
        (0, 1.5),
        (0.3, -2.0),
        (4.0, 9.0),
        (900.0, 1.0),
        (900.0, 40.0),
    ]:

        def moment(k, a=precision, b=field):
            def f(w):
                return w**k * np.exp(b * w - a * w * w / 2 - 2 * abs(w))

            points = [-10, -1, -0.1, 0, 0.1, 1, 10]
            return integrate.quad(f, -90, 90, points=points, epsabs=1e-13, limit=200)[0]

        mass, first, second = map(moment, range(3))
        tilt = jnp.array(precision / unit**2, dtype), jnp.array(field / unit, dtype)
        mean, variance = prior.moments(*tilt)
        found = prior.log_partition(*tilt), mean / unit, variance / unit**2
        exact = np.log(mass), first / mass, second / mass - (first / mass) ** 2
        np.testing.assert_allclose(found, exact, rtol=tolerance, atol=tolerance / 10)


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
