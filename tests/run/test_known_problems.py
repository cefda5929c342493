"""`evidence` and `sample` on problems whose answer is known, with several modes among them."""

import itertools
import math

import numpy as np
import pytest
from jax.random import key
from scipy import integrate, special, stats

import jaxsl
from jaxsl import Gaussian, Instance, Margin, Model
from jaxsl.models.mass import log_prior_mass
from jaxsl.patterns.separation import only_zero
from jaxsl.run.evidence import Smc
from jaxsl.smc.population import ExtinctError
from tests.cases import warned
from tests.small_problems import FACTORS, PRIORS, known_problem

slow = pytest.mark.slow
CONE = Model(Gaussian(), Margin(0))


def normal(seed, m, n):
    return Instance(np.random.default_rng(seed).standard_normal((m, n)))


def scores(known, seed):
    """Those of log Z and of the worst mean, in errors. NaN for what did not converge."""
    found = jaxsl.evidence(key(seed), known.model, known.instance)
    if found.converged:
        assert found.log_z - found.log_evidence == pytest.approx(known.log_mass, abs=2e-3)
    score = (found.log_z - known.log_z) / math.hypot(found.error, known.error, 1e-9)
    result = jaxsl.sample(key(seed), known.model, known.instance, 128)
    values = np.c_[result.weights, result.stabilities][result.ok]
    # A rare value moves a mean by one sample's worth, however small the deviation is.
    errors = known.deviation * (1 / len(values) + 1 / known.draws) ** 0.5 + 1 / len(values)
    worst = np.abs((values.mean(axis=0) - known.mean) / errors).max()
    return score if found.converged else np.nan, worst if result.converged.all() else np.nan


@slow
def test_three_hundred_random_problems():
    cases = list(itertools.product(PRIORS, FACTORS, range(6)))
    found = np.array([scores(known_problem(*case[:2], k), k) for k, case in enumerate(cases)])
    (counts, means), converged = found.T, np.mean(~np.isnan(found), axis=0)
    spread = np.sqrt(np.nanmean(counts**2))
    print(len(cases), converged, np.nanmax(np.abs(found), axis=0), spread)
    assert (converged >= 0.85).all()
    assert np.nanmax(np.abs(counts)) < 4.5
    assert spread < 1.3
    assert np.nanmax(means) < 5  # the worst of some 8,000


@slow
@pytest.mark.parametrize("seed", [3, 11])
def test_a_mode_that_ep_misses_is_counted(seed):
    instance, w = normal(seed, 30, 5), np.random.default_rng(0).standard_normal((2_000_000, 5))
    errors = np.concatenate([np.sum(x @ instance.patterns.T < 0, 1) for x in np.split(w, 20)])
    weights = np.exp(-2.0 * errors)
    truth, error = math.log(weights.mean()), weights.std() / weights.mean() / len(w) ** 0.5
    for k in range(6):
        found = jaxsl.evidence(key(k), Model(jaxsl.Spherical(), jaxsl.ErrorCount(2)), instance)
        assert found.converged
        assert abs(found.log_z - truth) < 3.5 * math.hypot(found.error, error)


@slow
def test_a_point_mass_at_zero_has_its_exact_share():
    model, instance = Model(jaxsl.Sparse(0.5), jaxsl.ErrorCount(2)), normal(0, 60, 40)
    found = jaxsl.evidence(key(0), model, instance)
    assert found.converged
    assert 0 <= found.log_z - 40 * math.log(0.5) < 2e-3
    result = jaxsl.sample(key(0), model, instance, 32)
    assert result.converged.all()
    assert not result.weights.any()
    assert warned(result, "are w = 0")


def test_a_second_route_that_does_not_end_is_named(monkeypatch):
    count = Smc._count

    def only_the_first(self, path, enough, first_chain=0):
        if first_chain:
            raise ExtinctError
        return count(self, path, enough)

    monkeypatch.setattr(Smc, "_count", only_the_first)
    mild = Model(jaxsl.Spherical(), jaxsl.ErrorCount(0.5))  # so the first route raises no doubt
    found = jaxsl.evidence(key(0), mild, normal(3, 30, 5))
    assert not found.converged
    assert "a missed mode cannot be ruled out" in found.reason


def test_zero_alone_is_counted_where_nothing_else_is_a_solution():
    model = Model(jaxsl.Sparse(0.4), Margin(0))
    found = jaxsl.evidence(key(0), model, normal(0, 30, 4))
    assert found.converged
    assert found.log_z == pytest.approx(4 * math.log(0.6))
    # Rows that cancel, and yet leave the other weights free.
    assert not only_zero(model, Instance(np.array([[1.0, 0], [-1, 0], [2, 0]])))


@slow
def test_a_phase_of_small_norm_is_counted():
    found = jaxsl.evidence(key(0), Model(jaxsl.Sparse(0.2), Margin(-0.1)), normal(0, 60, 40))
    assert found.log_z > 40 * math.log(0.8) - 3 * found.error


@slow
@pytest.mark.parametrize("limit", [5.0, 3.0, 8.0])
def test_a_probability_near_one_keeps_the_digits_of_its_complement(limit):
    loadings, t = 0.99**0.5 * (-1.0) ** np.arange(20), np.linspace(-12, 12, 48001)
    logs = special.log_ndtr((limit - np.outer(t, loadings)) / 0.1).sum(axis=1)
    truth = math.log1p(np.trapezoid(np.expm1(logs) * stats.norm.pdf(t), t))
    root = np.linalg.cholesky(np.outer(loadings, loadings) + 0.01 * np.eye(20))
    found = jaxsl.evidence(key(0), CONE, Instance(-(20**0.5) * root, offsets=np.full(20, -limit)))
    assert found.converged
    assert abs(found.log_z - truth) < 4 * found.error < 0.05 * abs(truth)


@slow
def test_far_and_infinite_limits():
    def beyond(*limits):
        rows = len(limits) ** 0.5 * np.eye(len(limits))
        return jaxsl.evidence(key(0), CONE, Instance(rows, offsets=np.array(limits)))

    assert beyond(1e5).converged
    assert beyond(1e5).log_z == pytest.approx(-5000000012.43, abs=0.01)
    assert beyond(np.inf, 0.0).log_z == -np.inf
    assert beyond(-np.inf, 1.0).log_z == pytest.approx(stats.norm.logsf(1))
    half_open = jaxsl.sample(key(0), CONE, Instance(np.eye(2), offsets=[-np.inf, 1.0]), 32)
    assert half_open.ok.all()


def test_the_mass_of_a_prior():
    assert log_prior_mass(jaxsl.Binary(), 10) == pytest.approx(10 * math.log(2))
    assert log_prior_mass(jaxsl.NonNegative(), 10) == pytest.approx(-10 * math.log(2))
    assert log_prior_mass(jaxsl.Sparse(0.3), 10) == pytest.approx(0, abs=1e-12)
    assert log_prior_mass(jaxsl.Diluted(1.5, 2), 50) == pytest.approx(-75, abs=1e-4)

    def on_circle(angle):
        return math.exp(-3 * 2**0.25 * (math.cos(angle) ** 0.5 + math.sin(angle) ** 0.5))

    mean = integrate.quad(on_circle, 0, math.pi / 2)[0] * 2 / math.pi
    assert log_prior_mass(jaxsl.Diluted(3, 0.5), 2) == pytest.approx(math.log(mean), abs=5e-3)


@pytest.mark.parametrize("prior", [jaxsl.NonNegative(), jaxsl.Binary()], ids=repr)
@slow
def test_the_evidences_of_the_two_labels_add_up_to_one(prior):
    model, x = Model(prior, jaxsl.Logistic(2)), np.ones((1, 10))
    found = [jaxsl.evidence(key(0), model, Instance(x, np.array([y]))) for y in (-1, 1)]
    assert sum(math.exp(one.log_evidence) for one in found) == pytest.approx(1, abs=0.06)


@slow
@pytest.mark.parametrize("prior", PRIORS)
def test_a_factor_with_a_hole(prior):
    found = np.array([scores(known_problem(prior, "outside", k), k) for k in range(3)])
    assert np.isfinite(found).mean(axis=0).min() > 0.5, found
    assert np.nanmax(np.abs(found)) < 4.5, found


@pytest.mark.slow
def test_chains_that_barely_cross_a_hole_have_not_converged_and_the_advice_works():
    model, instance = Model(jaxsl.Spherical(), jaxsl.Outside(0.3)), normal(0, 40, 100)
    result = jaxsl.sample(key(0), model, instance, 32, budget=200)
    assert not result.converged.any()
    assert "refine=0" in " ".join(result.summary(theory=False).warnings)
    assert jaxsl.sample(key(0), model, instance, 32, method="amp", refine=0).solved.all()


def test_valid_samples_outside_a_hole_count_as_solved():
    model, instance = Model(jaxsl.Spherical(), jaxsl.Outside(0.3)), normal(0, 150, 300)
    result = jaxsl.sample(key(0), model, instance, 32)
    assert result.solved.all()
    assert np.abs(result.stabilities).min() >= 0.3
    assert 0.45 < np.mean(result.stabilities > 0) < 0.55
