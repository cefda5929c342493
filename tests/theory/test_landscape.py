import numpy as np
import pytest
from jax.random import key
from scipy import integrate

import jaxsl
from jaxsl import theory
from jaxsl.theory.landscape import phases
from tests.cases import binary, sphere
from tests.oracles import by_hand


@pytest.mark.slow
def test_the_three_times_of_the_papers_first_figure():
    times = np.array([0.02062, 0.02064, 0.03629, 0.03631, 0.04701, 0.04703])
    found = theory.sl_landscape(sphere(-2.5), 278, times)
    assert found.count.tolist() == [1, 2, 2, 2, 2, 1]
    assert found.global_index.tolist() == [0, 0, 0, 1, 1, 0]
    assert phases(sphere(-2.5), 278, times).tolist() == [0, 1, 1, 2, 2, 0]
    np.testing.assert_allclose(found.overlaps[2, :2], [0.2948, 0.7291], atol=2e-4)
    assert found.overlaps[5, 0] == pytest.approx(0.7432, abs=1e-4)
    for time, q in zip(times, found.overlaps[:, 0], strict=True):
        r = by_hand.overlap(-2.5, 278)
        assert by_hand.time(-2.5, 278, r, q) == pytest.approx(time, abs=1e-7)


def test_the_overlap_runs_from_the_untilted_one_to_one():
    overlaps = [theory.sl_overlap(sphere(), 1.0, t).overlap for t in (0.0, 1e6, 1e12)]
    assert overlaps[0] == pytest.approx(theory.solve(sphere(), 1.0).overlap, abs=1e-9)
    np.testing.assert_allclose(1 - np.array(overlaps[1:]), [1e-6, 1e-12], rtol=0.01)


def test_the_free_entropy_is_nan_outside_its_range():
    assert np.isnan(theory.sl_free_entropy(sphere(), 1.0, 1.0, [0.5, 1.1])).all()


@pytest.mark.slow
def test_the_flat_binary_measure_always_has_a_peak_at_one():
    found = theory.sl_landscape(binary(), 0.01, 0.5)
    assert found.count == 2
    assert found.overlaps[1] == 1
    # There a configuration is alone, so at t = 0 it lies below the first maximum by the entropy.
    depth = theory.sl_free_entropy(binary(), 0.5, 0.0, [0.9, 1.0])[1]
    assert depth == pytest.approx(-theory.solve(binary(), 0.5).free_entropy, abs=1e-4)


def departures(kappa, alpha, seed=0, n=1001):
    """How far a run is from the theory: in the overlap along the way, and in the KS distance."""
    model, instance = sphere(kappa), jaxsl.random_instance(key(seed), n, alpha)
    result = jaxsl.sample(key(1), model, instance, refine=0)
    predicted = theory.sl_overlap(model, alpha, result.trajectory.times).overlap
    s = np.linspace(kappa, 6, 2001)
    expected = integrate.cumulative_trapezoid(
        theory.stability_density(model, alpha, s), s, initial=0
    )
    found = np.searchsorted(np.sort(result.stabilities.ravel()), s) / result.stabilities.size
    return np.abs(result.trajectory.overlap - predicted).max(), np.abs(found - expected).max()


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [5.0, 20.0])
def test_samples_follow_the_theory(alpha):
    overlap, ks = departures(-2.1, alpha)
    print(overlap, ks)
    assert overlap < 0.02
    assert ks < 0.01
