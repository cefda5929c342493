"""log Z, against closed forms, enumeration and importance sampling."""

import json
import math

import jax
import numpy as np
import pytest
from jax.random import key
from scipy import optimize, special, stats
from typer.testing import CliRunner

import jaxsl
from jaxsl import Gaussian, Instance, Margin, Model
from jaxsl.backend.compiling import compiled
from jaxsl.cli.app import app
from jaxsl.normal import genz as inside
from jaxsl.normal import probability
from jaxsl.smc import from_ep
from tests import tables
from tests.cases import binary, sphere
from tests.oracles.exact import signed

slow = pytest.mark.slow
CONE = Model(Gaussian(), Margin(0))


def orthogonal(n):
    return sphere(), Instance(np.eye(n)), -n * math.log(2)


def equicorrelated(m):
    return CONE, Instance(np.c_[np.eye(m), np.ones(m)]), -math.log(m + 1)


def ordered(n):
    return sphere(), Instance(np.diff(np.eye(n), axis=0)), -math.lgamma(n + 1)


def in_a_plane():
    angles = np.linspace(0, 2.5, 30)
    rows = np.c_[np.cos(angles), np.sin(angles)] @ np.linalg.qr(np.vander(np.arange(9), 2))[0].T
    return sphere(), Instance(rows), math.log((math.pi - 2.5) / (2 * math.pi))


def cap():
    share = special.betainc(9.5, 0.5, 1 - 2.5**2 / 20) / 2
    return sphere(2.5), Instance(np.r_[np.ones((2, 20))]), math.log(share)


def enumerated():
    instance = jaxsl.random_instance(key(0), 16, 0.6)
    spins = 1 - 2 * (np.arange(2**16)[:, None] >> np.arange(16) & 1)
    return binary(), instance, math.log((spins @ signed(instance).T >= 0).all(axis=1).sum())


def separate(prior, factor, each):
    rows = np.r_[4 * np.eye(16), np.zeros((1, 16))]
    return lambda: (
        Model(prior, factor),
        Instance(rows),
        16 * math.log(each) + factor.log_weight(np.zeros(1, "f"))[0],
    )


def far_box():
    offsets = np.r_[np.full(5, 6.0), np.full(5, -6.5)]
    mass = stats.norm.sf(6) - stats.norm.sf(6.5)
    return (
        CONE,
        Instance(5**0.5 * np.r_[np.eye(5), -np.eye(5)], offsets=offsets),
        5 * math.log(mass),
    )


def redundant_box():
    """A further wall that cuts nothing off leaves more directions than dimensions."""
    model, box, truth = far_box()
    return model, Instance(np.r_[box.patterns, np.ones((1, 5))], offsets=[*box.offsets, 0]), truth


def one_factor(loadings, lower, upper=np.inf):
    """P(lower ≤ z ≤ upper) for z = loadings·t + noise, which is an integral over t."""
    n, t = len(loadings), np.linspace(-12, 16, 14001)
    root = n**0.5 * np.linalg.cholesky(np.outer(loadings, loadings) + np.diag(1 - loadings**2))
    low, high = ((x - np.outer(t, loadings)) / np.sqrt(1 - loadings**2) for x in (lower, upper))
    terms = special.log_ndtr(-low) + np.log(
        -np.expm1(stats.norm.logsf(high) - stats.norm.logsf(low)) + 1e-300
    )
    truth = special.logsumexp(terms.sum(axis=1) + stats.norm.logpdf(t), b=t[1] - t[0])
    if upper == np.inf:
        return CONE, Instance(root, offsets=np.full(n, lower)), truth
    return CONE, Instance(np.r_[root, -root], offsets=np.repeat([lower, -upper], n)), truth


class Slab(jaxsl.Factor):
    support = (0.5, 2.0)
    piecewise_constant = True

    def log_weight(self, s):
        return 0 * s + 0.3


def in_slabs():
    """A factor with two walls and a height, a wider prior, and a row that stands twice."""
    _, instance, truth = one_factor(np.full(6, 0.6), 0.25, 1.0)
    rows = np.c_[instance.patterns[[0, *range(6)]], np.zeros((7, 18))]
    return Model(Gaussian(2), Slab()), Instance(2 * rows), truth + 7 * 0.3


MIXED = np.random.default_rng(0).uniform(-0.8, 0.8, 100)
VOLUMES = {
    "orthant": lambda: one_factor(MIXED, 0.0),
    "far and tight": lambda: one_factor(np.full(10, 0.975), 9.0),
    "rectangle": lambda: one_factor(MIXED[:20], -0.5, 1.5),
    "slabs": in_slabs,
    "ordered": lambda: (CONE, *ordered(40)[1:]),
}
QUICK = {
    "orthogonal": lambda: orthogonal(30),
    "ordered": lambda: ordered(30),
    "enumerated": enumerated,
    "box": far_box,
}
LONG = {
    "plane": in_a_plane,
    "cap": cap,
    "redundant box": redundant_box,
    "errors": separate(
        Gaussian(), jaxsl.ErrorCount(2, 0.5), 1 - (1 - math.exp(-2)) * stats.norm.cdf(0.5)
    ),
    "logistic": separate(Gaussian(3), jaxsl.Logistic(), 0.5),
    "barrier": separate(Gaussian(), jaxsl.LogBarrier(1), (2 * math.pi) ** -0.5),
    "sparse": separate(jaxsl.Sparse(0.3), Margin(0), 0.85),
    "signs": lambda: (
        Model(jaxsl.NonNegative(), Margin(0)),
        ordered(12)[1],
        ordered(12)[2] + orthogonal(12)[2],
    ),
    "equicorrelated": lambda: equicorrelated(1000),
    "equicorrelated, on the sphere": lambda: (sphere(), *equicorrelated(1000)[1:]),
    "large": lambda: orthogonal(300),
}


def agrees(found, truth):
    return found.converged and abs(found.log_z - truth) < 4 * found.error


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=slow) for name in LONG)])
def test_exact_cases(name):
    model, instance, truth = (QUICK | LONG)[name]()
    if name == "barrier":  # whose all-zero row has no weight
        instance, truth = Instance(instance.patterns[:16]), -8 * math.log(2 * math.pi)
    found = jaxsl.evidence(key(0), model, instance)
    assert agrees(found, truth), (found, truth)
    assert found.error < 0.1 + 0.001 * abs(truth)
    assert name in ("sparse", "plane") or found.estimate == pytest.approx(
        float(truth), abs=0.5, rel=0.02
    )


@slow
@pytest.mark.parametrize("name", VOLUMES)
def test_gaussian_volumes_have_three_digits(name):
    model, instance, truth = VOLUMES[name]()
    found = jaxsl.evidence(key(0), model, instance)
    assert agrees(found, truth), (found, truth)
    assert found.error < (5e-5 if name == "orthant" else 1e-3)


@slow
def test_uneven_weights_are_left_to_the_populations(monkeypatch):
    guides, measured = inside._guides, probability._measured

    def unguided(found):
        return guides(found._replace(sites=jax.tree.map(lambda x: 0 * x, found.sites)))

    monkeypatch.setattr(inside, "_guides", unguided)
    monkeypatch.setattr(probability, "_measured", lambda *given: measured(*given))
    _, instance, truth = ordered(30)
    found = jaxsl.evidence(key(0), CONE, instance)
    assert "populations" in found.reason
    assert agrees(found, truth)


def test_walls_that_do_no_work_fail(monkeypatch):
    moved = from_ep._moved

    def idle(*given):
        positions, info = moved(*given)
        return positions, info._replace(log_weight=0 * info.log_weight)

    monkeypatch.setattr(from_ep, "_moved", idle)
    monkeypatch.setattr(from_ep, "_stepped", compiled(lambda *given: from_ep._step(*given)))
    model, instance, truth = orthogonal(30)
    assert not agrees(jaxsl.evidence(key(0), model, instance), truth)


@slow
@pytest.mark.parametrize("case", [lambda: ordered(30), cap, enumerated, *VOLUMES.values()])
def test_the_error_is_the_scatter(case):
    model, instance, truth = case()
    seeds = range(200 if model.prior.gaussian_scale else 50)  # volumes cost far less
    found = [jaxsl.evidence(key(seed), model, instance) for seed in seeds]
    scatter = np.sqrt(np.mean([(x.log_z - truth) ** 2 for x in found]))
    assert np.mean([x.error for x in found]) == pytest.approx(scatter, rel=0.3)


@slow
def test_logistic_regression_on_real_data_agrees_with_importance_sampling():
    instance = tables.cancer_standardized()
    x = signed(instance)

    def log_p(w):
        return stats.norm.logpdf(w, scale=5).sum(axis=-1) - np.logaddexp(0, -w @ x.T).sum(axis=-1)

    mode = optimize.minimize(lambda w: -log_p(w), np.zeros(instance.n)).x
    curvature = x.T * special.expit(x @ mode) * special.expit(-x @ mode) @ x
    proposal = stats.multivariate_t(
        mode, np.linalg.inv(curvature + np.eye(instance.n) / 25), 12, seed=0
    )
    draws = np.split(proposal.rvs(400_000), 40)
    truth = special.logsumexp([log_p(w) - proposal.logpdf(w) for w in draws]) - math.log(400_000)
    found = jaxsl.evidence(key(0), Model(Gaussian(5), jaxsl.Logistic()), instance)
    assert found.converged
    assert found.log_z == pytest.approx(truth, abs=4 * found.error + 0.05)


def test_no_solutions():
    found = jaxsl.evidence(key(0), sphere(), jaxsl.random_instance(key(0), 20, 4.0))
    assert (found.log_z, found.converged) == (-math.inf, False)
    assert "no solutions" in found.reason


@slow
def test_no_binary_solutions():
    found = jaxsl.evidence(key(0), binary(), jaxsl.random_instance(key(0), 16, 1.6))
    assert not found.converged
    assert "no solutions" in found.reason


def test_moves_that_do_not_mix_are_reported(monkeypatch):
    monkeypatch.setattr(from_ep, "_DURATION", 0.01)
    model, instance, _ = ordered(30)
    assert not jaxsl.evidence(key(0), model, instance).converged


def test_the_command(tmp_path):
    np.save(tmp_path / "rows.npy", np.eye(30))
    done = CliRunner().invoke(
        app, ["evidence", str(tmp_path / "rows.npy"), "--no-labels", "--json"]
    )
    fields = json.loads(done.stdout)
    assert fields["log_z"] == pytest.approx(-30 * math.log(2), abs=4 * fields["error"])
