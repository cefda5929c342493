"""Moves of single weights, against enumeration."""

import itertools

import numpy as np
import pytest
from jax.random import key
from scipy import special, stats

import jaxsl
from tests import own_priors, tables
from tests.cases import warned
from tests.oracles.exact import signed

slow = pytest.mark.slow


def chi_square(cells, chances):
    """The p-value, with the cells that expect under 5 pooled."""
    counts, expected = (
        np.bincount(cells, minlength=len(chances)),
        len(cells) * chances / chances.sum(),
    )
    assert not counts[expected == 0].any()
    rare = expected < 5
    pooled = [np.append(x[~rare], x[rare].sum()) for x in (counts, expected)]
    return stats.chisquare(*(x[pooled[1] > 0] for x in pooled)).pvalue


def trusted(model, instance, chains=2048, **options):
    result = jaxsl.sample(key(0), model, instance, chains, batch=1024, **options)
    assert result.settings["geometry"] == options.get("geometry", "single")
    assert result.ok.all()
    assert result.summary(theory=False).warnings == ()
    return result


@pytest.mark.parametrize(
    ("probabilities", "factor", "entries"),
    [
        pytest.param(None, jaxsl.Margin(0), "gaussian", marks=slow),
        (None, jaxsl.Margin(0), "binary"),  # many stabilities are exactly 0
        pytest.param([0.2, 0.5, 0.3], jaxsl.LogBarrier(1), "gaussian", marks=slow),
        pytest.param([0.2, 0.5, 0.3], jaxsl.ErrorCount(2), "binary", marks=slow),
        pytest.param(None, jaxsl.Window(0.5), "gaussian", marks=slow),
    ],
)
def test_ternary_weights_follow_the_enumeration(probabilities, factor, entries):
    instance = jaxsl.random_instance(key(2), 7, 0.6, entries=entries)
    result = trusted(jaxsl.Model(jaxsl.Discrete([-1, 0, 1], probabilities), factor), instance)
    states = np.array(list(itertools.product((-1, 0, 1), repeat=7)))
    s = (states @ signed(instance).T).round(12)
    psi = np.exp(np.asarray(factor.log_weight(np.clip(s, *factor.support).astype("f4")), float))
    chances = np.prod(psi * (s == np.clip(s, *factor.support)), axis=1)
    chances *= np.prod(np.array(probabilities or [1, 1, 1])[states + 1], axis=1)
    cells = (result.weights + 1).astype(int) @ 3 ** np.arange(7)[::-1]
    assert chi_square(cells, chances) > 1e-3
    assert chi_square(cells, chances * np.exp(0.2 * np.abs(states).sum(axis=1))) < 1e-4


def check_supports(result, draws, psi):
    """Against draws of the prior, weighted by ψ."""
    weights, powers = np.prod(psi(draws @ signed(result.instance).T), axis=1), 2 ** np.arange(5)
    chances = np.bincount((draws != 0) @ powers, weights, 32)
    cells = (result.weights != 0) @ powers
    assert chi_square(cells, chances) > 1e-3
    assert chi_square(cells, chances * 1.25 ** np.bitwise_count(np.arange(32))) < 1e-4
    for power in (1, 2):
        ours, exact = result.weights**power, weights @ draws**power / weights.sum()
        assert (np.abs(ours.mean(axis=0) - exact) < 4.5 * stats.sem(ours)).all()


@pytest.mark.parametrize(
    ("factor", "psi", "options"),
    [
        (jaxsl.Margin(0.05), lambda s: s >= 0.05, {}),
        (jaxsl.Logistic(3), lambda s: special.expit(3 * s), {"geometry": "single"}),
        (jaxsl.Logistic(3), lambda s: special.expit(3 * s), {"geometry": "slab"}),
    ],
)
@slow
def test_the_support_of_sparse_weights(factor, psi, options):
    instance, rng = jaxsl.random_instance(key(2), 5, 0.8), np.random.default_rng(0)
    draws = rng.normal(0, 0.4**-0.5, (2_000_000, 5)) * (rng.random((2_000_000, 5)) < 0.4)
    check_supports(trusted(jaxsl.Model(jaxsl.Sparse(0.4), factor), instance, **options), draws, psi)


@slow
def test_a_spike_and_a_slab_written_by_hand():
    instance, rng = jaxsl.random_instance(key(2), 5, 0.8), np.random.default_rng(0)
    draws = rng.exponential(size=(2_000_000, 5)) * (rng.random((2_000_000, 5)) < 0.5)
    result = trusted(jaxsl.Model(own_priors.SpikeAndExponential(), jaxsl.Probit()), instance)
    check_supports(result, draws, special.ndtr)


@slow
def test_samples_of_nothing_but_zeros_are_named():
    instance = jaxsl.Instance(np.random.default_rng(0).normal(size=(40, 5)))
    result = jaxsl.sample(key(0), jaxsl.Model(jaxsl.Sparse(0.4), jaxsl.Margin(0)), instance, 32)
    assert warned(result, "are w = 0")


@slow
def test_chains_that_cannot_meet_are_not_called_mixed():
    model = jaxsl.Model(jaxsl.Sparse(0.5), jaxsl.Margin(0.01))
    result = jaxsl.sample(key(0), model, tables.wine(), 64, budget=100)
    assert not result.converged.any()
    assert result.summary(theory=False).warnings


def test_hmc_refuses_atoms_and_says_what_to_use():
    model = jaxsl.Model(jaxsl.Sparse(0.5), jaxsl.Margin(0))
    with pytest.raises(ValueError, match="refine=20"):
        jaxsl.sample(key(0), model, tables.wine(), method="hmc")
