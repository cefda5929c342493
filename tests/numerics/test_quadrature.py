import numpy as np
import pytest
from scipy import special

from jaxsl.numerics.quadrature import clustered, gauss_hermite, hermite_window


def test_gauss_hermite_gives_gaussian_moments():
    z, w = gauss_hermite(5)
    np.testing.assert_allclose([w @ z**k for k in (0, 2, 4, 6, 8)], [1, 1, 3, 15, 105])


def test_tables_are_cached_and_cannot_be_changed():
    assert gauss_hermite(40) is gauss_hermite(40)
    with pytest.raises(ValueError, match="read-only"):
        gauss_hermite(40).nodes[0] = 0


def test_window_integrates_a_bump_that_is_off_centre():
    x, w = hermite_window(64)
    assert w @ np.exp(-0.5 * ((x - 0.45) / 0.05) ** 2) == pytest.approx(0.05 * (2 * np.pi) ** 0.5)


def test_clustered_rule_handles_powers_at_both_ends():
    x, w = clustered(64)
    assert w @ (x**0.3 * (1 - x) ** 1.5) == pytest.approx(special.beta(1.3, 2.5), rel=1e-8)
