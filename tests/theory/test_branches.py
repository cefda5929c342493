"""Competing branches, and what must be true of any model whichever branch it is on."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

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


@slow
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


def u_function(kappa):
    """The soft u-function perceptron, whose forbidden stabilities cost 40."""
    walls = jaxsl.Potential(
        lambda s: jnp.where(jnp.abs(s) < kappa, 40.0, 0.0), breaks=(-kappa, kappa)
    )
    return Model(jaxsl.Binary(), walls)


@pytest.mark.parametrize(
    ("model", "capacity"),
    [
        (Model(jaxsl.Binary(), jaxsl.Outside(2.0)), 0.213390),
        (Model(jaxsl.Binary(), jaxsl.Outside(1.5)), 0.339940),
        pytest.param(u_function(2.0), 0.213390, marks=slow),
    ],
    ids=str,
)
def test_the_capacity_lies_on_the_dominant_branch_and_not_at_q_0(model, capacity):
    found = theory.threshold(model, "capacity")
    assert found.alpha == pytest.approx(capacity, abs=6e-7)
    assert found.overlap > 0.1
    assert f"The replicon is {theory.solve(model, found.alpha).replicon:.3g}" in found.reason


@slow
def test_a_noisy_teacher_alone_outweighs_the_first_branch():
    given = Model(jaxsl.Binary(), jaxsl.ErrorCount(1.0)), 2.7, jaxsl.Teacher(1, 0.01, binary=True)
    point, alone = theory.solve(*given), -2.7 * math.atan(0.01) / math.pi
    assert point.free_entropy == pytest.approx(-0.0704, abs=1e-4)
    assert "metastable" in point.reason
    assert alone <= point.rival.free_entropy < alone + 1e-3
    teacher = next(x for x in theory.branches(*given) if x.overlap == 1)
    assert teacher.free_entropy == pytest.approx(alone, abs=1e-7)


def recovery_of_a_matched_probit(noise):
    """By the scalar recursion of a student that is like its teacher, where m = q and m̂ = q̂."""
    z = np.linspace(-9, 9, 20_001)
    masses = special.softmax(-(z**2) / 2)

    def phi(alpha, conjugate):
        for _ in range(300):
            fields = conjugate + conjugate**0.5 * z
            q = masses @ np.tanh(fields)
            u = z * (q / (left := 1 + noise**2 - q)) ** 0.5
            logs = special.log_ndtr(u)
            conjugate = alpha * masses @ np.exp(-(u**2) - logs) / (np.pi * left)
        weights = masses @ np.logaddexp(fields, -fields) - conjugate * (1 + q) / 2
        return weights + 2 * alpha * masses @ (np.exp(logs) * logs)

    return optimize.brentq(lambda alpha: phi(alpha, 1.0) - phi(alpha, 30.0), 1.53, 1.55, xtol=1e-9)


@slow
def test_a_first_order_transition_between_two_smooth_branches():
    model, teacher = Model(jaxsl.Binary(), jaxsl.Probit(0.1)), jaxsl.Teacher(1, 0.1, binary=True)
    found = theory.branches(model, 1.542, teacher)
    assert [x.stability for x in found] == ["dominant", "metastable", "metastable", "unstable"]
    assert [x.overlap for x in found[:3]] == pytest.approx([0.9973, 0.8615, 1], abs=5e-5)
    assert theory.solve(model, 1.542, teacher).rival.overlap == pytest.approx(found[0].overlap)
    recovery = theory.threshold(model, "recovery", teacher).alpha
    assert recovery == pytest.approx(recovery_of_a_matched_probit(0.1), rel=1e-7)


@slow
def test_the_spinodal_and_the_recovery_of_smooth_branches_have_gradients(x64):
    def load(noise, kind):
        teacher = jaxsl.Teacher(1, noise, binary=True)
        return theory.threshold(Model(jaxsl.Binary(), jaxsl.Probit(noise)), kind, teacher).alpha

    for kind in ("recovery", "spinodal"):
        difference = (load(0.1001, kind) - load(0.0999, kind)) / 2e-4
        assert jax.grad(load)(0.1, kind) == pytest.approx(difference, rel=1e-5)
        assert jax.jit(jax.grad(load), static_argnums=1)(0.1, kind) == pytest.approx(
            difference, rel=1e-5
        )


def dat_of_the_window(kappa):
    return (math.erf(kappa / 2**0.5) / (2 * kappa * stats.norm.pdf(kappa))) ** 2


@slow
@pytest.mark.parametrize("prior", [jaxsl.Spherical(), jaxsl.Binary()], ids=repr)
def test_the_line_q_0_loses_its_stability_at_the_closed_form(x64, prior):
    def load(kappa):
        return theory.threshold(Model(prior, jaxsl.Window(kappa)), "dat").alpha

    assert load(1.0) == pytest.approx(dat_of_the_window(1.0), rel=1e-8)
    for kappa in np.linspace(0.5, 2, 16):  # Rounding differs from one to the next.
        assert load(kappa) == pytest.approx(dat_of_the_window(kappa), rel=1e-7)
    difference = (dat_of_the_window(1.00001) - dat_of_the_window(0.99999)) / 2e-5
    assert jax.grad(load)(1.0) == pytest.approx(difference, rel=1e-6)
    below, above = theory.solve(Model(prior, jaxsl.Window(1.0)), np.array([1.9, 2.1])).overlap
    assert below < 1e-12 and above > 0.01


@slow
def test_past_the_spinodal_every_sample_is_the_teacher():
    given = Model(jaxsl.Binary(), Margin(0)), 1.6, jaxsl.Teacher(binary=True)
    point = theory.solve(*given)
    assert point.converged
    assert (point.overlap, point.teacher_overlap, point.generalization_error) == (1, 1, 0)
    assert point.free_entropy == pytest.approx(0, abs=1e-7)
    assert theory.sl_overlap(*given[:2], 0.5, given[2]).overlap == 1


def test_branches_takes_one_load_and_is_empty_beyond_capacity():
    assert theory.branches(sphere(), 2.5) == []
    with pytest.raises(ValueError, match="one load"):
        theory.branches(sphere(), [1.0, 1.5])
