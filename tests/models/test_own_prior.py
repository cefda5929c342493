"""Priors and factors as users write them, against closed forms and enumeration."""

import itertools
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.random import key
from scipy import special, stats

import jaxsl
from jaxsl import theory
from jaxsl.models.parameters import cast
from jaxsl.patterns.linear_map import patterns_of
from jaxsl.sl.rounding import mend
from tests.oracles.exact import signed
from tests.release.programs import Leaning, Spins

FREE = jaxsl.ErrorCount(0)  # ψ = 1, so the measure is the prior


class Biased(jaxsl.Binary):
    """Only the measure is redefined. The parent's mean and symmetry no longer hold."""

    def log_partition(self, precision, field):
        return super().log_partition(precision, field + 0.4)


class Atoms(jaxsl.Prior):
    values: np.ndarray
    on_sphere: ClassVar[bool] = False
    discrete: ClassVar[bool] = True

    def log_partition(self, precision, field):
        return jax.nn.logsumexp(
            jnp.stack([field * w - precision * w**2 / 2 for w in self.values]), axis=0
        )


OTHER_VALUES = [[-1.0, 0.0, 1.0], [0.0, 1.0], [-1.2, 1.2], [-1.0, 1.0, 2.0]]


@pytest.mark.parametrize("prior", [Spins(np.array(0.4)), Biased()], ids=repr)
def test_biased_spins_with_no_constraint_have_their_own_mean(prior):
    model, instance = jaxsl.Model(prior, FREE), jaxsl.random_instance(key(0), 60, 1.0)
    np.testing.assert_allclose(jaxsl.amp(model, instance).mean, math.tanh(0.4), rtol=1e-4)
    assert not prior.mirror_symmetric


@pytest.mark.slow
@pytest.mark.parametrize("prior", [Spins(np.array(0.4)), Biased()], ids=repr)
def test_the_theory_of_biased_spins_with_no_constraint(prior):
    point = theory.solve(jaxsl.Model(prior, FREE), 1.0)
    assert point.overlap == pytest.approx(math.tanh(0.4) ** 2)
    assert point.free_entropy == pytest.approx(math.log(2 * math.cosh(0.4)))


def test_sl_samples_a_leaning_sphere():
    """Its mean is the root of m/(1 − m²) = lean."""
    model = jaxsl.Model(Leaning(np.array(0.75)), FREE)
    result = jaxsl.sample(key(0), model, jaxsl.random_instance(key(0), 400, 0.05), 256)
    assert result.ok.all()
    mean = (math.sqrt(1 + 4 * 0.75**2) - 1) / 1.5
    assert result.weights.mean() == pytest.approx(mean, abs=0.008)
    assert np.abs(result.weights.mean(axis=0) - mean).max() < 4.5 * math.sqrt((1 - mean**2) / 256)


def test_annealing_samples_the_bias_of_the_prior():
    instance = jaxsl.random_instance(key(1), 10, 0.4)
    model = jaxsl.Model(Spins(np.array(0.4)), jaxsl.LogBarrier(2))
    result = jaxsl.sample(key(0), model, instance, 2000, method="anneal", effort=0.1)
    states = np.array(list(itertools.product((-1.0, 1.0), repeat=10)))
    psi = np.prod(np.maximum(states @ signed(instance).T, 0) ** 2, axis=1)

    def worst_weight(bias):
        chances = psi * special.softmax(bias * states.sum(axis=1))
        mean = chances @ states / chances.sum()
        return np.abs((result.weights.mean(axis=0) - mean) / np.sqrt((1 - mean**2) / 2000)).max()

    assert result.ok.all()
    assert worst_weight(0.4) < stats.norm.isf(1e-4) < worst_weight(0.3)


@pytest.mark.parametrize("values", OTHER_VALUES, ids=str)
def test_annealing_refuses_other_values(values):
    model = jaxsl.Model(Atoms(np.array(values)), jaxsl.Margin(0))
    with pytest.raises(ValueError, match=r"between \+1 and −1"):
        jaxsl.sample(key(0), model, jaxsl.random_instance(key(0), 60, 1.0), method="anneal")


def test_annealing_gives_nan_for_other_values_that_it_cannot_see():
    @jax.jit
    def run(values):
        model = jaxsl.Model(Atoms(values), FREE)
        return jaxsl.anneal(key(0), model, jaxsl.Instance(np.ones((1, 4))), 2, effort=1e-3).weights

    assert np.isnan(run(jnp.array([-1.0, 0.0]))).all()
    assert (np.abs(run(jnp.array([-1.0, 1.0]))) == 1).all()


def flipped(prior):
    """One broken constraint, which a flip of the first or of the second weight mends."""
    patterns = patterns_of(jaxsl.Instance(np.array([[1.0, -1.0, 0.5]])))
    model = cast(jaxsl.Model(prior, jaxsl.Margin(0)), jnp.float32)
    return mend(model, patterns, jnp.array([[-1.0, 1.0, 1.0]]), 1)[0][0].tolist()


def test_the_last_flips_follow_the_prior_and_leave_other_values_alone():
    assert flipped(Spins(np.array(0.4))) == [1, 1, 1]
    assert flipped(Spins(np.array(-0.4))) == [-1, -1, 1]
    assert flipped(Atoms(np.array(OTHER_VALUES[0]))) == [-1, 1, 1]


class Sloping(jaxsl.Margin):
    def log_weight(self, s):
        return -s


def test_a_subclass_with_another_weight_loses_the_closed_form():
    """∫₀^∞ N(s; 0, 1) exp(−s) ds = √e Φ(−1)."""
    found = cast(Sloping(0), jnp.float32).log_partition(jnp.float32(0), jnp.float32(1))
    assert found == pytest.approx(0.5 + stats.norm.logcdf(-1), rel=1e-4)
    assert not Sloping(0).piecewise_constant
    assert jaxsl.Margin(0).piecewise_constant
    assert "log_partition" not in vars(Sloping)


class Wide(jaxsl.Prior):
    def log_weight(self, w):
        return -(w**2) / 8


def wide_log_partition(_, precision, field):
    return field**2 / (2 * precision + 0.5) + jnp.log(2 * jnp.pi / (precision + 0.25)) / 2


@pytest.mark.slow
def test_a_closed_form_never_changes_the_measure():
    quick = type("Quick", (Wide,), {"log_partition": wide_log_partition})()
    point = jaxsl.theory.solve(jaxsl.Model(quick, jaxsl.Margin(0)), 0.5)
    assert point.self_overlap == pytest.approx(4, rel=1e-6)
    spins = {"atoms": (-1.0, 1.0), "log_partition": jaxsl.Binary.log_partition}
    assert type("Spins", (jaxsl.Prior,), spins)().discrete


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"log_partition": wide_log_partition}, "has to say .* `on_sphere = True`"),
        ({"log_partition": wide_log_partition, "atoms": (0.0,)}, "Give their `support`"),
        (
            {"log_partition": jaxsl.Spherical.log_partition, "log_weight": lambda _, w: 0 * w},
            "no finite variance.*on_sphere = True",
        ),
    ],
)
def test_a_prior_whose_measure_is_open_is_refused(members, message):
    model = jaxsl.Model(type("Own", (jaxsl.Prior,), members)(), jaxsl.Margin(0))
    with pytest.raises(ValueError, match=message):
        jaxsl.sample(jax.random.key(0), model, jaxsl.Instance(np.eye(3)))
    with pytest.raises(ValueError, match=message):
        jaxsl.theory.solve(model, 0.5)


class OwnSlab(jaxsl.Prior):
    atoms, support, slab_precision = (0.0,), (-math.inf, math.inf), np.float64(0.25)

    def log_weight(self, w):
        return -(w**2) / 8 - 2.0


@pytest.mark.slow
def test_a_declared_slab_is_integrated_out():
    density = 1 / (1 + math.exp(2) / math.sqrt(8 * math.pi))
    instance = jaxsl.random_instance(key(0), 6, 2.0, jaxsl.Teacher(0.5, noise=0.5))
    own, built_in = (
        jaxsl.sample(key(0), jaxsl.Model(prior, jaxsl.Logistic()), instance, 2048)
        for prior in (OwnSlab(), jaxsl.Sparse(density, 2 * density**0.5))
    )
    assert own.settings["geometry"] == "slab"
    on = [np.mean(result.weights != 0, axis=0) for result in (own, built_in)]
    np.testing.assert_allclose(*on, atol=4 * (0.5 / 2048) ** 0.5)
