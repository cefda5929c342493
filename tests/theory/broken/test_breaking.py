"""Broken symmetry, against equations derived by hand and against published values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import simpson

import jaxsl
from jaxsl import theory
from jaxsl.numerics.optimization import settle
from jaxsl.theory.broken.ansatz import Profile, Steps
from jaxsl.theory.problem import make_problem
from tests.cases import binary, diluted, sphere
from tests.oracles import nested

slow = pytest.mark.slow


@pytest.mark.parametrize(("kappa", "alpha"), [(-1.0, 9.5), (-1.5, 28.0), (-2.5, 350.0)])
def test_one_step_is_the_minimum_of_the_closed_form(kappa, alpha):
    point = theory.solve(sphere(kappa), alpha, rsb=1)
    found = [*point.overlaps, *point.sizes]
    value, place = nested.one_step(kappa, alpha, 0.98 * np.array(found))
    assert point.free_entropy == pytest.approx(value, rel=1e-7)
    assert point.free_entropy < theory.solve(sphere(kappa), alpha).free_entropy - 1e-4
    np.testing.assert_allclose(found, place, rtol=1e-3)
    assert point.overlap == pytest.approx(place[2] * place[0] + (1 - place[2]) * place[1], 1e-3)
    assert ("unstable" in point.reason) == (kappa > -2)


def test_the_phases_along_a_line_with_a_discontinuous_transition():
    kauzmann = 287.1152
    loads = [285.0, kauzmann + 0.1, kauzmann + 0.2, 445.0, 447.0, 520.0]
    points = theory.solve(sphere(-2.5), loads, rsb=1)
    assert "replica-symmetric solution" in points.reason[0]
    assert points.overlaps[0, 0] == points.overlaps[0, 1]
    assert 2 * points.sizes[1, 0] - points.sizes[2, 0] == pytest.approx(1, abs=1e-5)
    assert points.replicon[3] > 0 > points.replicon[4]
    assert "beyond capacity" in points.reason[5]
    assert np.isnan(points.overlap[5])


@slow
def test_a_continuous_transition_joins_the_symmetric_solution():
    loads = 7.87356 + np.array([0.15, 0.3])
    gains = theory.solve(sphere(-1), loads).free_entropy
    gains = gains - theory.solve(sphere(-1), loads, rsb=1).free_entropy
    assert gains[1] / gains[0] == pytest.approx(8, rel=0.25)


@pytest.mark.parametrize(
    ("kappa", "rsb", "published"),
    # Stojnic, arXiv 2312.16531, and the project replicant.
    [(-1.5, 1, 36.57), (-1.12, 1, 15.80371), pytest.param(-1.12, 3, 15.74629, marks=slow)],
)
def test_published_capacities(kappa, rsb, published):
    found = theory.threshold(sphere(kappa), "capacity", rsb=rsb)
    assert found.alpha == pytest.approx(published, abs=5e-3 if kappa == -1.5 else 1e-5)
    assert kappa == -1.5 or found.contacts == pytest.approx({1: 1.294, 3: 1.089}[rsb], abs=1e-3)


def test_what_is_not_covered_is_refused():
    with pytest.raises(ValueError, match="does not cover Diluted"):
        theory.solve(diluted(np.inf), 1, rsb=1)
    with pytest.raises(ValueError, match="takes no rsb"):
        theory.threshold(sphere(), "sl", rsb=1)
    with pytest.raises(ValueError, match="rsb must be"):
        theory.solve(sphere(), 1, rsb="all")
    with pytest.raises(TypeError, match="jit or vmap"):
        jax.vmap(lambda alpha: theory.solve(sphere(), alpha, rsb=1))(np.ones(2))


@slow
def test_the_full_capacity_is_isostatic():
    found = theory.threshold(sphere(-1.12), "capacity", rsb="full")
    assert found.reason == "converged"
    assert (round(found.alpha, 3), found.error < 3e-4) == (15.743, True)
    assert 1 < found.contacts < 1.03


@slow
def test_the_free_entropy_never_rises_with_the_steps():
    values = [theory.solve(sphere(-1), 10.5, rsb=k).free_entropy for k in (0, 1, 2, 3)]
    assert (np.diff(values) < 0).all()


@slow
def test_gardners_line_ends_where_one_step_is_never_stable():
    assert theory.threshold(sphere(-2.5), "gardner").alpha == pytest.approx(446, abs=1)
    line = theory.phase_boundary(sphere, "gardner", -2.1, -1.1, points=5)
    assert line.converged
    assert -1.7 < line.parameter[-1] < -1.4
    secants = np.diff(np.log(line.alpha)) / np.diff(line.parameter)
    np.testing.assert_allclose((line.slope / line.alpha)[1:], secants, rtol=0.1)


@slow
@pytest.mark.parametrize(
    "value",
    [
        lambda x: theory.threshold(sphere(-x), "capacity", rsb=1).alpha,
        lambda x: theory.solve(sphere(-x), 9.5, rsb=1).free_entropy,
        lambda x: theory.solve(sphere(-x), 9.5, rsb=1).overlap,
        lambda x: theory.solve(diluted(8 * x), 1.0, rsb=1).free_entropy,
        lambda x: theory.solve(barrier(0.3 * x), 10.5, rsb=1).free_entropy,
    ],
    ids=["capacity", "kappa", "overlap", "h", "potential"],
)
def test_gradients_match_central_differences(x64, value):
    difference = float(value(1.0005) - value(0.9995)) / 0.001
    assert jax.grad(value)(1.0) == pytest.approx(difference, rel=1e-4)


@slow
def test_one_step_with_dilution():
    """The values were computed independently of this package."""
    point = theory.solve(diluted(8.0), 1.0, rsb=1)
    np.testing.assert_allclose(point.overlaps, [0.737, 0.888], atol=1e-3)
    assert point.free_entropy == pytest.approx(-5.58082, abs=1e-5)


@slow
def test_a_step_grows_out_of_a_symmetric_solution_that_is_a_maximum_in_its_overlap():
    """Past a continuous transition, the gain starts as the cube of the distance."""
    teacher, gains = jaxsl.Teacher(0.05), []
    for past in (0.1, 0.2):
        model = diluted(36.8461 * (1 + past))
        symmetric, broken = (theory.solve(model, 0.5, teacher, rsb=k) for k in (0, 1))
        assert broken.overlaps[0] < symmetric.overlap < broken.overlaps[1]
        assert symmetric.replicon / 5 < broken.replicon < 0
        assert broken.converged
        gains.append(float(symmetric.free_entropy - broken.free_entropy))
    assert 2.5 < np.log2(gains[1] / gains[0]) < 3.5


def barrier(beta):
    return jaxsl.Model(jaxsl.Spherical(), jaxsl.LogBarrier(beta, -1))


@slow
@pytest.mark.parametrize(
    ("model", "alpha", "teacher"),
    [
        (binary(), 0.6, None),
        (jaxsl.Model(jaxsl.Sparse(0.3), jaxsl.Probit(0.5)), 1.0, jaxsl.Teacher(0.3, 0.5)),
    ],
)
def test_a_step_of_size_one_is_the_symmetric_solution(x64, model, alpha, teacher):
    point = theory.solve(model, alpha, teacher, rsb=1)
    assert "replica-symmetric solution" in point.reason
    ansatz = Steps(make_problem(model, teacher, 1.0), jnp.float64(alpha), 1)
    gap, others = 1 - point.overlap / point.self_overlap, np.full(len(ansatz.logs) - 2, 0.3)
    start = ansatz.coordinates(Profile(gap * np.r_[1, 0.4], np.r_[1 - 1e-7], np.zeros(2), others))
    settled = settle(ansatz.derivatives(), start, ansatz.logs)
    assert settled.value == pytest.approx(point.free_entropy, abs=2e-6)


@slow
def test_the_density_is_normalized_and_gives_the_pressure_on_the_walls():
    """The density at the wall is −∂φ/∂κ over α."""
    s = -1 + np.linspace(0, 3, 301) ** 2
    density = theory.stability_density(sphere(-1), 9.5, s, rsb=1)
    sides = [theory.solve(sphere(-1 + x), 9.5, rsb=1).free_entropy for x in (-1e-4, 1e-4)]
    assert simpson(density, x=s) == pytest.approx(1, abs=1e-5)
    assert 9.5 * density[0] == pytest.approx((sides[0] - sides[1]) / 2e-4, rel=1e-4)


@slow
def test_binary_weights_freeze_at_the_temperature_of_zero_entropy():
    cold, colder = (
        theory.solve(jaxsl.Model(jaxsl.Binary(), jaxsl.ErrorCount(beta)), 1.5, rsb=1)
        for beta in (4.0, 8.0)
    )
    assert "frozen" in cold.reason
    assert cold.sizes[0] == pytest.approx(2 * colder.sizes[0], rel=1e-6)
    critical = jaxsl.Model(jaxsl.Binary(), jaxsl.ErrorCount(4 * cold.sizes[0]))
    assert theory.solve(critical, 1.5).entropy == pytest.approx(0, abs=1e-6)
    assert theory.threshold(binary(), "capacity", rsb=1).alpha == pytest.approx(0.83308, abs=1e-5)
