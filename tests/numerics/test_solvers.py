import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsl.numerics.averages import gaussian_rule
from jaxsl.numerics.continuation import Place, follow
from jaxsl.numerics.derivatives import settled
from jaxsl.numerics.optimization import highest_peak
from jaxsl.numerics.roots import implicit, newton
from jaxsl.numerics.tails import log_cdf
from jaxsl.status import Status

pytestmark = pytest.mark.usefixtures("x64")


def test_newton_shortens_a_step_that_lands_on_nan():
    root = newton(lambda x: (jnp.log(x) + 5, None), jnp.array([1.0]), 1e-10, 50)
    assert root.converged
    assert float(root.value[0]) == pytest.approx(np.exp(-5))


@pytest.mark.parametrize("residual", [lambda x: x**2 + 1, lambda x: jnp.log(-x)])
def test_newton_flags_a_failure(residual):
    assert not newton(lambda x: (residual(x), None), jnp.array([0.7]), 1e-10, 50).converged


def test_implicit_derivatives_of_the_second_order():
    def root(a):
        return implicit(lambda a, x: x**3 - a, a, jnp.array([2.0]))[0]

    assert float(jax.grad(jax.grad(root))(8.0)) == pytest.approx(-2 / 9 * 8 ** (-5 / 3))


def test_continuation_passes_two_turning_points():
    walk = follow(
        lambda x: Place(x[:1] ** 3 - 3 * x[:1] - x[1], jnp.array(True)),
        jnp.array([-3.0, -18.0]),
        jnp.array([0.0, 1.0]),
        18.0,
        room=100,
    )
    assert walk.ending == Status.ARRIVED
    assert np.count_nonzero(np.diff(np.sign(walk.tangents[: walk.taken, 1]))) == 2
    np.testing.assert_allclose(walk.point, [3, 18])


def test_the_higher_of_two_almost_equal_peaks():
    def f(x):
        return jnp.exp(-((x - 1.03) ** 2) * 8) + 1.00001 * jnp.exp(-((x - 3.12) ** 2) * 8)

    value, place = highest_peak(f, jnp.linspace(0, 4, 21), f(0.0), 0.5)
    assert (float(value), float(place)) == pytest.approx((1.00001, 3.12), rel=1e-6)


@pytest.mark.parametrize("variance", [0.0, 1e-12, 0.3, 50.0])
@pytest.mark.parametrize("width", [1e-4, 1.0])
def test_an_average_over_a_layer_and_its_derivative_in_the_variance(variance, width):
    edge = 2 * width

    def average(v):
        rule = gaussian_rule(0.0, v, [(jnp.array(edge), jnp.array(width))], jnp.array(width), 48)
        return rule.average(jnp.exp(log_cdf((rule.nodes - edge) / width)))

    def exact(v):
        return jax.scipy.stats.norm.cdf(-edge / jnp.sqrt(v + width**2))

    found, expected = (jax.jit(jax.value_and_grad(f))(variance) for f in (average, exact))
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
def test_a_fixed_point_has_a_derivative_even_if_its_step_overshoots(derivative):
    """x = θ + rates·x. A rate below −1 only needs damping, and one above 1 is unstable."""

    def point(theta, rates):
        return settled(lambda given, x: given[0] + given[1] * x, (theta, rates), 1 / (1 - rates))

    rates = jnp.array([0.9, -1.0, -7.0])
    np.testing.assert_allclose(derivative(point)(1.0, rates), 1 / (1 - rates), rtol=1e-5)
    assert np.isnan(derivative(point)(1.0, jnp.array([1.5]))).all()
