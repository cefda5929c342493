"""A normal between two limits, against mpmath; and the scrambled net."""

import jax
import mpmath
import numpy as np
import pytest

from jaxsl.numerics import hashing as sobol
from jaxsl.numerics import tails as interval

LIMITS = [
    (-1, 2),
    (0, 1e-12),
    (-1e9, 0.3),
    (40, 1e9),
    (-450, -449.99),
    (3, 3.0001),
    (-9, 8),
    (5, 6),
]


def exact(a, b, share):
    """The log mass, the mean, the variance, and the share of the mass below a point."""
    a, b, z = map(mpmath.mpf, (a, b, share))

    def between(x, y):
        return mpmath.ncdf(-x) - mpmath.ncdf(-y) if x > 0 else mpmath.ncdf(y) - mpmath.ncdf(x)

    mass = between(a, b)
    mean = (mpmath.npdf(a) - mpmath.npdf(b)) / mass
    variance = 1 + (a * mpmath.npdf(a) - b * mpmath.npdf(b)) / mass - mean**2
    return [float(x) for x in (mpmath.log(mass), mean, variance, between(a, z) / mass)]


@pytest.mark.parametrize("share", [1e-7, 0.3, -0.01])
def test_masses_moments_and_quantiles(share, x64):
    a, b = jax.numpy.array(LIMITS).T
    found = jax.jit(
        lambda s: (interval.log_mass(a, b), *interval.moments(a, b), interval.quantile(a, b, s))
    )(0 * a + share)
    found = jax.device_get(found)
    with mpmath.workdps(80):
        truth = np.transpose([*map(exact, *(x.tolist() for x in (a, b, found[3])))])
    np.testing.assert_allclose(found[0], truth[0], rtol=1e-11, atol=1e-15)
    np.testing.assert_allclose(found[1], truth[1], rtol=1e-9)
    np.testing.assert_allclose(found[2], truth[2], rtol=1e-6)
    density = np.exp(-(found[3] ** 2) / 2 - truth[0]) / (2 * np.pi) ** 0.5
    np.testing.assert_array_less(abs(truth[3] - share % 1) / density, 1e-10)  # the miss in z


def test_a_scrambled_net_is_still_a_net():
    seeds = np.random.default_rng(0).integers(2**32, size=(2, 2, 1), dtype=np.uint32)
    x, y = sobol.scramble(sobol.net(2, 256), *seeds)
    for bits in range(1, 8):
        assert len({*zip(x >> (32 - bits), y >> (24 + bits), strict=True)}) == 256
    assert np.mean(x & 0xFFFFFF) == pytest.approx(2**23, rel=0.15)
