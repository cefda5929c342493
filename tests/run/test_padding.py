"""Rows of padding change no sample and no figure, and let loads share their programs."""

import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.random import key

import jaxsl
from jaxsl.backend import padding
from jaxsl.mcmc.sphere import GRAM_ENTRIES
from tests.cases import small_instance, sphere

# A row of zeros would break the first, and has no finite slope or weight under the others.
MARGIN = sphere(0.2)
SLOPED = jaxsl.Model(jaxsl.Spherical(), jaxsl.LogBarrier(1))
SPINS = jaxsl.Model(jaxsl.Binary(), jaxsl.LogBarrier(2))
LOGISTIC = jaxsl.Model(jaxsl.Gaussian(), jaxsl.Logistic())
COUNTED = jaxsl.Model(jaxsl.Spherical(), jaxsl.ErrorCount(1, 0.3))


def rows(m, n=60, scale=1.0):
    return jaxsl.Instance(scale * np.random.default_rng(0).standard_normal((m, n)))


def with_and_without(call, monkeypatch):
    padded = call()
    monkeypatch.setattr(padding, "MOST_COPIED", 0)
    assert padding.padded_rows(17, 60) == 17
    return padded, call()


@given(st.integers(1, 10**6), st.integers(1, 10**5))
def test_a_large_product_grows_by_less_than_15_percent(m, n):
    size = padding.padded_rows(m, n)
    assert m <= size
    assert size < 1.15 * m or (size <= 512 and size * n <= 2**18)


@given(st.integers(1, 10**4), st.integers(1, 10**4))
def test_a_sweep_pads_more_only_what_stays_small(m, n):
    size, usual = padding.swept_rows(m, n), padding.padded_rows(m, n)
    assert size == usual or (size > usual and size * n <= 2**19)
    assert n > 512 or padding.swept_rows(min(m, n), n) == padding.swept_rows(n, n)


@pytest.mark.parametrize("n", [1, 30, 200, 1001])
def test_a_doubling_has_a_few_sizes(n):
    for m in (20, 120, 700, 9000):
        assert len({padding.padded_rows(k, n) for k in range(m, 2 * m + 1)}) <= 7
    assert {padding.padded_rows(m, 200) for m in range(120, 241)} == {128, 256}


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (MARGIN, {"method": "amp"}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (MARGIN, {"method": "vamp"}),
                (MARGIN, {"method": "amp", "variances": "site"}),
                (MARGIN, {"method": "amp", "precision": "bfloat16"}),
                (SLOPED, {"method": "amp", "refine": 2, "budget": 0, "geometry": "sphere"}),
                (SPINS, {"method": "amp"}),
                (SPINS, {"method": "anneal", "effort": 0.02}),
                (SPINS, {"budget": 0}),
            ]
        ),
    ],
)
def test_the_samples_are_the_same(model, options, monkeypatch):
    padded, plain = with_and_without(
        lambda: jaxsl.sample(key(0), model, rows(17), 16, **options), monkeypatch
    )
    assert padded.ok.any()
    assert padded.summary(False).method_reason == plain.summary(False).method_reason
    # In most chains, since a flip or a bounce can magnify rounding.
    gaps = np.abs(padded.weights - plain.weights).max(axis=1)
    assert np.quantile(gaps, 0.7) < (0.05 if "precision" in options else 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("model", [MARGIN, SLOPED, LOGISTIC, COUNTED], ids=repr)
@pytest.mark.parametrize("shape", [(17, 20), (17, 70)])
def test_whitened_moves_and_the_evidence_agree_within_their_errors(model, shape, monkeypatch):
    def run():
        result = jaxsl.sample(key(0), model, rows(*shape), 1024, method="hmc", geometry="whitened")
        assert result.converged.all()
        found = jaxsl.evidence(key(0), model, result.instance)
        return np.c_[result.weights, result.stabilities], found

    (padded, first), (plain, second) = with_and_without(run, monkeypatch)
    errors = np.sqrt((padded.var(0) + plain.var(0)) / 1024)
    assert np.abs((padded.mean(0) - plain.mean(0)) / errors).max() < 4.5
    assert abs(first.log_z - second.log_z) < 4 * np.hypot(first.error, second.error)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["amp", "vamp", "ep"])
def test_message_passing_is_the_same_in_any_units(method, monkeypatch):
    model = jaxsl.Model(jaxsl.Gaussian(), jaxsl.Logistic(1000))
    padded, plain = with_and_without(
        lambda: jaxsl.amp(model, rows(17, scale=1e-3), method=method), monkeypatch
    )
    np.testing.assert_allclose(padded.mean, plain.mean, atol=1e-5)
    np.testing.assert_allclose(padded.free_entropy, plain.free_entropy, atol=1e-5)


@pytest.mark.parametrize("teacher", [None, jaxsl.Teacher(noise=0.5)])
def test_a_random_instance_is_the_same(teacher, monkeypatch):
    padded, plain = with_and_without(lambda: small_instance(teacher=teacher), monkeypatch)
    assert jax.tree.structure(padded) == jax.tree.structure(plain)
    jax.tree.map(np.testing.assert_array_equal, padded, plain)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: jaxsl.sample(key(0), sphere(), x, 16, refine=0).predict(x),
        lambda x: jaxsl.amp(sphere(), x),
        lambda x: jaxsl.sample(key(0), LOGISTIC, x, 16, method="hmc", geometry="whitened"),
        *(
            pytest.param(call, marks=pytest.mark.slow)
            for call in [
                lambda x: jaxsl.sample(key(0), sphere(), x, 16, method="vamp", refine=2),
                lambda x: jaxsl.sample(key(0), COUNTED, x, 16, method="hmc", geometry="whitened"),
                lambda x: jaxsl.sample(key(0), SPINS, x, 16, budget=0),
                lambda x: jaxsl.sample(key(0), SPINS, x, 16, method="anneal", effort=0.02),
                lambda x: jaxsl.evidence(key(0), LOGISTIC, x),
            ]
        ),
    ],
)
def test_a_nearby_load_compiles_nothing(call, compilations):
    call(rows(37))
    compilations.clear()
    call(rows(41))
    assert not compilations


def test_rows_that_are_planned_with_a_gram_matrix_still_get_one_when_padded():
    assert padding.padded_rows(math.isqrt(GRAM_ENTRIES), 1001) ** 2 <= GRAM_ENTRIES
