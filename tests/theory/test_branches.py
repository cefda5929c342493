"""Competing branches, and what must be true of any model whichever branch it is on."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import optimize, special

import jaxsl
from jaxsl import Discrete, Margin, Model, Sparse, theory
from tests.cases import sphere

slow = pytest.mark.slow


@pytest.mark.slow
def test_the_branch_of_small_norm_takes_over():
    points = theory.solve(Model(Sparse(0.2), Margin(-0.1)), np.array([0.1, 0.3, 0.4, 0.5, 0.7]))
    assert points.converged.all()
    assert (np.diff(points.free_entropy) < 0).all()
    assert points.free_entropy[-1] == pytest.approx(-0.187, abs=1e-3)
    assert points.self_overlap[0] > 0.5 > 0.05 > points.self_overlap[3]
    assert points.rival.free_entropy[3] == pytest.approx(-0.333, abs=1e-3)


@slow
def test_sl_fails_where_the_norm_jumps(x64):
    def jump(kappa):
        return theory.threshold(Model(Sparse(0.2), Margin(kappa)), "sl")

    found = jump(-0.1)
    assert "norm jumps" in found.reason
    sides = theory.solve(Model(Sparse(0.2), Margin(-0.1)), found.alpha * np.array([0.999, 1.001]))
    assert sides.self_overlap[0] > 10 * sides.self_overlap[1]
    difference = (jump(-0.0999).alpha - jump(-0.1001).alpha) / 2e-4
    assert jax.grad(lambda kappa: jump(kappa).alpha)(-0.1) == pytest.approx(difference, rel=1e-3)


@slow
def test_a_branch_that_was_asked_for_names_the_one_that_outweighs_it():
    point = theory.solve(Model(Sparse(0.2), Margin(-0.1)), 0.4, start=0.3)
    assert point.self_overlap > 0.5
    assert "metastable" in point.reason
    assert f"φ = {point.rival.free_entropy:.6g}" in point.reason


def test_at_margin_zero_the_point_zero_is_left_out_and_named():
    light, heavy = theory.solve(Model(Sparse(0.2), Margin(0)), np.linspace(0.1, 0.5, 5)).reason[::4]
    assert light == "converged"
    assert f"w = 0 is left out, and would dominate, with φ = {math.log(0.8):.6g}" in heavy


@pytest.mark.parametrize("factor", [Margin(-1), jaxsl.Window(0.5)], ids=repr)
@slow
def test_large_values_leave_the_capacity_of_the_small_ones(factor):
    few, many = (
        theory.threshold(Model(prior, factor), "capacity").alpha
        for prior in (jaxsl.Binary(), Discrete([-10, -1, 1, 10]))
    )
    assert few - 1e-6 <= many < 1.01 * few


@slow
@settings(max_examples=20)
@example(0.035, -0.018)  # where the scan strays to a large overlap just before the maximum
@given(st.floats(0.03, 0.9), st.floats(-1.0, -0.01))
def test_the_free_entropy_never_rises_with_the_load(density, kappa):
    alphas = np.array([0.05, 0.2, 0.63, 1.05, 6])
    points = theory.solve(Model(Sparse(density), Margin(kappa)), alphas)
    assert points.converged.all()
    assert (np.diff(points.free_entropy) < 0).all()
    assert points.free_entropy[-1] > math.log1p(-density)


@slow
@settings(max_examples=12)
@given(st.floats(1.3, 20), st.floats(-1.0, 0.4))
def test_more_values_never_lower_the_count_or_the_capacity(size, kappa):
    few, many = (Model(Discrete(x), Margin(kappa)) for x in ([-1, 1], [-size, -1, 1, size]))
    capacity = theory.threshold(few, "capacity").alpha
    assert theory.threshold(many, "capacity").alpha > capacity - 1e-6
    first, second = (theory.solve(model, 0.8 * capacity).free_entropy for model in (few, many))
    assert second > first - 1e-7


@slow
@settings(max_examples=4)
@given(st.floats(-2.0, -0.6), st.floats(1.02, 1.15))
def test_more_steps_never_raise_the_free_entropy(kappa, past):
    alpha = past * theory.threshold(sphere(kappa), "dat").alpha
    values = [theory.solve(sphere(kappa), alpha, rsb=k).free_entropy for k in (0, 1, 2)]
    assert (np.diff(values) <= 0).all()


@slow
def test_negative_entropy_need_not_mean_freezing():
    model = Model(jaxsl.Binary(), jaxsl.Potential(lambda s: jnp.square(s) / 2))
    point = theory.solve(model, 100.0, rsb=1)
    z = np.linspace(-10, 10, 1001)
    masses = special.softmax(-(z**2) / 2)

    def one_step(low, high, m):
        """The factor's term is Gaussian, and gives the conjugates."""
        inner = 2 - high
        outer = inner + m * (high - low)
        first, rise = 100 * low / outer**2, 100 * (high - low) / (inner * outer)
        fields = np.add.outer(first**0.5 * z, rise**0.5 * z)
        logs = special.logsumexp(m * np.logaddexp(fields, -fields) + np.log(masses), axis=1)
        weights = masses @ logs / m - ((first + rise) * (1 - high + m * high) - m * first * low) / 2
        return weights - 50 * (math.log(inner) + math.log(outer / inner) / m + low / outer)

    assert point.free_entropy < -42.657  # the lowest step with q₀ = 0
    found = np.r_[point.overlaps, point.sizes]
    assert point.free_entropy == pytest.approx(one_step(*found), abs=1e-5)
    assert np.abs(optimize.approx_fprime(found, lambda x: one_step(*x), 1e-7)).max() < 1e-2
    full = theory.solve(model, 100.0, rsb="full")
    assert full.free_entropy <= point.free_entropy
    assert full.error > 0
