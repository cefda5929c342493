import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

from jaxsl.numerics.tails import log_cdf, log_interval, truncated

mpmath.mp.dps = 120
# 9.3 and 26.6 (times √2) are where jax.scipy.special.erfcx returns 0.
POINTS = [-1e7, -1e4, -100, -37.6, -26.6, -13.1, -9.3, -4, -1.5, -1e-3, 0, 0.3, 1, 2.5, 5, 9.3, 12]
PRECISIONS = [(jnp.float32, 3e-6), (jnp.float64, 2e-14)]


def derivatives(f, x, order):
    for _ in range(order):
        f = jax.grad(f)
    return jax.jit(jax.vmap(f))(x)


def exact_log_cdf(x):
    return mpmath.log(mpmath.ncdf(x))


@pytest.mark.parametrize(("dtype", "rtol"), PRECISIONS)
@pytest.mark.parametrize("order", [0, 1, 2])
def test_log_cdf_and_its_derivatives_match_mpmath(x64, dtype, rtol, order):
    x = jnp.array(POINTS, dtype)
    exact = [float(mpmath.diff(exact_log_cdf, float(p), order)) for p in x]
    found = derivatives(log_cdf, x, order)
    assert found.dtype == dtype
    np.testing.assert_allclose(found, exact, rtol=rtol)


@pytest.mark.parametrize("order", [3, 4])
def test_higher_derivatives_match_mpmath(x64, order):
    exact = [float(mpmath.diff(exact_log_cdf, p, order)) for p in POINTS]
    np.testing.assert_allclose(derivatives(log_cdf, jnp.array(POINTS), order), exact, atol=1e-13)


@pytest.mark.parametrize(("dtype", "rtol"), PRECISIONS)
def test_truncated_variance_keeps_its_relative_accuracy(x64, dtype, rtol):
    x = jnp.array(POINTS, dtype)
    exact = [float(1 + mpmath.diff(exact_log_cdf, float(p), 2)) for p in x]
    np.testing.assert_allclose(truncated(x).variance, exact, rtol=rtol)


@pytest.mark.parametrize(("dtype", "rtol"), PRECISIONS)
@pytest.mark.parametrize("order", [0, 1, 2])
def test_an_interval_in_either_tail(x64, dtype, rtol, order):
    centres = [-300.0, -40.0, -6.0, -0.5, 0.25, 6.0, 40.0, 300.0]

    def exact(c):
        return mpmath.log(mpmath.ncdf(1 - abs(c)) - mpmath.ncdf(-1 - abs(c)))

    found = derivatives(lambda c: log_interval(c - 1, c + 1), jnp.array(centres, dtype), order)
    expected = [float(mpmath.diff(exact, c, order)) for c in centres]
    np.testing.assert_allclose(found, expected, rtol=3 * rtol)
