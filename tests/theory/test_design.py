import re
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsl
from jaxsl import theory
from tests.oracles.by_hand import binary_sl_ratio
from tests.release.programs import Power

slow = pytest.mark.slow


def in_the_manual():
    """The SL thresholds of the shipped potentials, by the N that they are for."""
    page = (Path(__file__).parents[2] / "docs/binary.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `designed_potential\((\d*)\)` .*\| ([\d.]+) \|$", page, re.MULTILINE)
    return {int(n) if n else None: float(alpha) for n, alpha in rows}


@pytest.mark.parametrize("n", [None, 1001, 4001])
def test_the_manuals_thresholds_solve_hand_derived_equations(n):
    log_excess, slope, *heights = jaxsl.designed_potential(n).fn.coefficients

    def log_psi(s):
        scales = 0.04, 0.1, 0.25, 0.6, 1.5, 4
        bumps = sum(c * s / (s + a) for c, a in zip(heights, scales, strict=True))
        return (1 + np.exp(log_excess)) * np.log(s) + slope * s + bumps

    alpha = in_the_manual()[n]
    assert binary_sl_ratio(log_psi, alpha - 1e-4) < 1 < binary_sl_ratio(log_psi, alpha + 1e-4)


@slow
@pytest.mark.parametrize("resolution", [1, 2])
@pytest.mark.parametrize("n", [None, 1001, 4001])
def test_the_shipped_potentials_have_the_thresholds_that_the_manual_gives(n, resolution):
    model = jaxsl.Model(jaxsl.Binary(), jaxsl.designed_potential(n))
    found = theory.threshold(model, "sl", resolution=resolution)
    assert found.alpha == pytest.approx(in_the_manual()[n], abs=5e-5)


@slow
def test_the_potential_designed_for_a_size_solves_more_chains_there():
    """Between the loads at which the manual has each solve half. One instance may suit both."""
    instances = [jaxsl.random_instance(jax.random.key(seed), 4001, 0.72) for seed in range(20, 24)]
    models = [
        jaxsl.Model(jaxsl.Binary(), factor)
        for factor in (jaxsl.LogBarrier(2), jaxsl.designed_potential(4001))
    ]
    barrier, designed = (
        sum(jaxsl.sample(jax.random.key(0), model, each, 16).ok.sum() for each in instances)
        for model in models
    )
    assert designed > barrier + 10


@slow
def test_a_finite_size_asks_for_a_steeper_barrier():
    start = jaxsl.Potential(Power(jnp.array(1.4)), 0)
    design = theory.design_potential(jaxsl.Binary(), n=1001, start=start, steps=12)
    assert design.converged
    assert design.factor.fn.beta > 2
    assert design.threshold < design.initial_threshold


def test_a_size_chooses_the_nearest_design():
    shipped = jaxsl.designed_potential
    assert eqx.tree_equal(shipped(100), shipped(1999))
    assert eqx.tree_equal(shipped(2003), shipped(10**6))
    assert not eqx.tree_equal(shipped(1999), shipped(2003))
    with pytest.raises(ValueError, match="n must be"):
        shipped(0)
    with pytest.raises(ValueError, match="binary weights"):
        theory.design_potential(jaxsl.Spherical(), -1.0, n=100)


@slow
def test_training_a_users_potential_finds_the_best_barrier():
    """The thresholds of β = 1.4, 1.5 and 2 are 0.66695, 0.66628 and 0.65142."""
    design = theory.design_potential(
        jaxsl.Binary(), start=jaxsl.Potential(Power(jnp.array(2.0)), 0), steps=12
    )
    assert design.converged
    assert design.initial_threshold == pytest.approx(0.65142, abs=1e-5)
    assert design.threshold > 0.6665
    assert 1.2 < design.factor.fn.beta < 1.5


def test_a_start_that_cannot_be_trained_is_explained():
    with pytest.raises(TypeError, match="array leaves"):
        theory.design_potential(jaxsl.Binary(), start=jaxsl.Potential(jnp.square))
    design = theory.design_potential(
        jaxsl.Binary(), start=jaxsl.Potential(Power(jnp.array(0.5)), 0)
    )
    assert not design.converged
    assert "too abrupt" in design.reason


def test_potentials_are_saved_and_loaded(tmp_path):
    path = tmp_path / "potential.npz"
    jaxsl.save_potential(path, jaxsl.designed_potential())
    assert eqx.tree_equal(jaxsl.load_potential(path), jaxsl.designed_potential())
    jaxsl.save_potential(path, jaxsl.Potential(Power(np.array(1.7)), 0.1))
    with pytest.raises(ValueError, match=r"Power.*like"):
        jaxsl.load_potential(path)
    loaded = jaxsl.load_potential(path, jaxsl.Potential(Power(np.array(0.0)), 0))
    assert (loaded.fn.beta, loaded.kappa) == (1.7, 0.1)


@slow
def test_design_on_the_sphere_gains_and_does_not_leap_to_capacity():
    """At κ = −1 the flat measure's threshold is 7.87356, and the capacity 13.2732."""
    design = theory.design_potential(jaxsl.Spherical(), -1.0, steps=30)
    assert design.converged
    assert 10.1 < design.threshold < 13
    assert design.history[-1] == pytest.approx(design.threshold, rel=0.01)
