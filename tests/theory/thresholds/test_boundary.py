import jax.numpy as jnp
import numpy as np
import pytest

import jaxsl
from jaxsl import theory
from tests.cases import sphere


@pytest.mark.slow
@pytest.mark.parametrize("ends", [(-3, -0.05), (-0.05, -3)])
def test_the_sl_line_joins_the_dat_line(ends):
    line = theory.phase_boundary(sphere, "sl", *ends, points=20)
    assert line.converged
    assert (line.parameter[0], line.parameter[-1]) == ends
    assert (np.diff(line.parameter) * np.sign(ends[1] - ends[0]) > 0).all()
    for kappa, alpha in zip(line.parameter[::3], line.alpha[::3], strict=True):
        assert alpha == pytest.approx(theory.threshold(sphere(kappa), "sl").alpha, rel=1e-6)
    logarithmic = line.slope / line.alpha
    between = np.diff(np.log(line.alpha)) / np.diff(line.parameter)
    np.testing.assert_allclose(between, (logarithmic[1:] + logarithmic[:-1]) / 2, rtol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dynamical", "kauzmann"])
def test_discontinuous_lines_end_on_the_dat_line(kind):
    line = theory.phase_boundary(sphere, kind, -3, -0.05)
    assert line.converged
    assert "meets the dAT line at -2.043" in line.reason
    assert (line.parameter[-1], line.alpha[-1]) == pytest.approx((-2.0431, 70.01), rel=1e-4)
    backwards = theory.phase_boundary(sphere, kind, -0.05, -3)
    assert backwards.parameter[[0, -1]] == pytest.approx([-2.0431, -3], rel=1e-4)
    assert "does not exist" in theory.phase_boundary(sphere, kind, -1, -0.5).reason


def test_the_dat_line_ends_at_capacity():
    line = theory.phase_boundary(sphere, "dat", -1, 0.5)
    assert (line.parameter[-1], line.alpha[-1]) == pytest.approx((0, 2), abs=5e-3)
    assert "capacity" in line.reason


@pytest.mark.slow
def test_a_line_along_any_function_of_the_parameter():
    line = theory.phase_boundary(lambda x: sphere(jnp.cos(x)), "capacity", 0, 6)
    assert line.alpha.max() == pytest.approx(13.273, rel=0.01)
    assert line.alpha[0] == pytest.approx(
        theory.threshold(jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(1)), "capacity").alpha
    )
