import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

from jaxsl.numerics.quadrature import log_convolution

MEANS = np.array([-30.0, -3.0, -0.4, -1e-3, 0.0, 0.02, 1.0, 8.0])


@pytest.mark.parametrize("beta", [0.5, 1.4, 2.0])
@pytest.mark.parametrize("variance", [1e-8, 1e-3, 1.0])
def test_a_power_matches_the_parabolic_cylinder_function(x64, beta, variance):
    def exact(mean):
        with mpmath.workdps(50):
            x = mpmath.mpf(mean) / mpmath.sqrt(variance)
            value = mpmath.gamma(beta + 1) * mpmath.pcfd(-beta - 1, -x) * mpmath.exp(-x * x / 4)
            return float(mpmath.log(value * variance ** (beta / 2) / mpmath.sqrt(2 * mpmath.pi)))

    found = log_convolution(lambda s: beta * jnp.log(s), (0.0, None), MEANS, jnp.array(variance))
    np.testing.assert_allclose(found, [exact(m) for m in MEANS], rtol=1e-12, atol=1e-10)


@pytest.mark.parametrize("width", [0.02, 1.0])
def test_a_narrow_gaussian_far_from_the_mean(x64, width):
    found = log_convolution(lambda s: -((s / width) ** 2) / 2, (None, None), MEANS, jnp.array(0.7))
    total = 0.7 + width**2
    np.testing.assert_allclose(
        found, np.log(width / total**0.5) - MEANS**2 / (2 * total), atol=1e-8
    )


def test_the_gradient_in_a_bound_is_the_integrand_there(x64):
    def mass(bound):
        return jnp.exp(log_convolution(jnp.sin, (bound, None), jnp.array(0.2), jnp.array(1.0)))

    density = np.exp(-(0.3**2) / 2 + np.sin(0.5)) / np.sqrt(2 * np.pi)
    assert jax.jit(jax.grad(mass))(0.5) == pytest.approx(-density, rel=1e-10)
