import math

import equinox as eqx
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

import jaxsl
from jaxsl.inference.tabulation import tabulate_prior
from jaxsl.models.parameters import cast


@eqx.filter_jit
def evaluate(prior, precision, field):
    return jnp.stack([prior.log_partition(precision, field), *prior.moments(precision, field)])


def by_mpmath(h, p, a, b):
    cuts = sorted({0, *np.geomspace(1e-14, 1, 8), *np.linspace(0, abs(b) / a + 12 / a**0.5, 30)})

    def moment(k):
        def f(w):
            return (
                w**k
                * mpmath.exp(-a * w * w / 2 - h * w**p)
                * (mpmath.exp(b * w) + (-1) ** k * mpmath.exp(-b * w))
            )

        return mpmath.quad(f, cuts)

    with mpmath.workdps(20):
        z, first, second = map(moment, range(3))
        return float(mpmath.log(z)), float(first / z), float(second / z - (first / z) ** 2)


@pytest.mark.parametrize(
    ("h", "p", "a", "b"),
    [
        (3, 1, 0.01, 3.1),
        (18, 0.1, 0.5, 4.6),
        (4, 0.5, 2, -40),
        (1, 1.5, 1e-2, 2),
        (15, 0.1, 1, 0.3),
    ],
)
def test_the_integral_over_the_cusp_matches_mpmath(x64, h, p, a, b):
    found = evaluate(jaxsl.Diluted(h, p), jnp.float64(a), jnp.float64(b))
    np.testing.assert_allclose(found, by_mpmath(h, p, a, b), rtol=1e-8)


@pytest.mark.parametrize(("h", "p"), [(3, 1), (15, 0.1)])
def test_the_samplers_table_follows_the_quadrature(h, p):
    prior = cast(jaxsl.Diluted(h, p), jnp.float32)
    table = tabulate_prior(prior)
    for precision in jnp.array([0.03, 1.7, 400.0, 1e6]):
        field = jnp.linspace(-3, 3, 61) * (precision + jnp.sqrt(precision) + h / 3)
        _, mean, variance = evaluate(prior, precision, field)
        found = table.moments(precision, field)
        assert (jnp.abs(found[0] - mean) < 0.02 * jnp.sqrt(variance)).all()
        np.testing.assert_allclose(found[1], variance, rtol=0.02)


@pytest.mark.parametrize(
    ("h", "p", "message"),
    [
        (3, 0, "Use p = 0.1"),
        (-1, 1, "h must be"),
        (1, 2.5, "p must be"),
        (math.inf, 0.5, "p = 1 or p = 0"),
    ],
)
def test_bad_parameters_are_named(h, p, message):
    with pytest.raises(ValueError, match=message):
        jaxsl.Diluted(h, p)
