import numpy as np
import pytest
from scipy import stats

import jaxsl
from jaxsl.inference import ep
from jaxsl.models.outline import outline


def on_sphere(factor, rows, n):
    shape = outline(jaxsl.Spherical())
    return ep.propagate(shape, factor, rows, np.zeros(len(rows)), n, tolerance=1e-7)


@pytest.mark.parametrize("spread", [1, 1e12])
def test_orthogonal_walls_give_half_normals_at_any_scale(spread):
    basis = stats.ortho_group.rvs(6, random_state=0)
    found = on_sphere(jaxsl.Margin(0), np.geomspace(1, spread, 4)[:, None] * basis[:4], 9)
    covariance = basis @ found.axes * found.variances @ (basis @ found.axes).T
    walled = np.arange(6) < 4
    assert found.converged
    np.testing.assert_allclose(basis @ found.mean, walled * np.sqrt(2 / np.pi), atol=1e-5)
    np.testing.assert_allclose(covariance, np.diag(1 - walled * 2 / np.pi), atol=1e-5)
    assert found.free_variance == pytest.approx(1)


def test_a_gaussian_factor_is_matched_exactly_and_keeps_to_the_sphere():
    rows = np.random.default_rng(0).normal(size=(30, 5))
    found = on_sphere(jaxsl.Potential(lambda s: (s - 0.1) ** 2 / 2), rows, 5)
    precision = found.axes / found.variances @ found.axes.T
    multiplier = precision - rows.T @ rows
    np.testing.assert_allclose(multiplier, multiplier[0, 0] * np.eye(5), atol=1e-4)
    np.testing.assert_allclose(precision @ found.mean, 0.1 * rows.sum(axis=0), atol=1e-4)
    assert multiplier[0, 0] < 0  # the rows alone would leave the weights far inside the sphere
    assert found.mean @ found.mean + found.variances.sum() == pytest.approx(5)


def test_without_room_it_collapses():
    found = on_sphere(jaxsl.Margin(0), np.random.default_rng(0).normal(size=(100, 10)), 10)
    assert found.collapsed
    assert not found.converged
