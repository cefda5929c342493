"""Each hot loop gives the right answer when XLA optimizes it as it does for users.

`conftest.py` lowers XLA's optimization for all other tests, to save compilation time. XLA reads its
flags once, so this file runs itself in one subprocess, with no flags. It calls only public
functions, and compares each result with a closed form or an enumeration.
"""

import itertools
import json
import math
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from jax.random import key
from scipy import special, stats

import jaxsl

CHAINS = 256
# Each case returns its largest error, in standard errors, over at most a few hundred estimates.
LIMIT = 4.5


def largest_error(values, mean, sd):
    """Return the largest error of the columns' means, in standard errors."""
    values = np.asarray(values, float)
    return float(np.max(abs(values.mean(axis=0) - mean) / sd) * len(values) ** 0.5)


def samples(model, instance, **options):
    result = jaxsl.sample(key(0), model, instance, CHAINS, **options)
    assert result.ok.all()
    return np.asarray(result.weights, float), result.summary(theory=False).stages


def quadratic(s):
    return (s - 1) ** 2 / 2


def localization(method, precision="float32"):
    """A Gaussian prior with a quadratic potential has a Gaussian posterior."""
    n = 200
    x = np.random.default_rng(0).standard_normal((n, n)).astype(np.float32)
    model = jaxsl.Model(jaxsl.Gaussian(), jaxsl.Potential(quadratic))
    w, stages = samples(model, jaxsl.Instance(x), method=method, precision=precision)
    assert stages == (method,)
    posterior_precision = np.eye(n) + x.T @ x / n
    mean = np.linalg.solve(posterior_precision, x.sum(axis=0) / n**0.5)
    whitened = (w - mean) @ np.linalg.cholesky(posterior_precision)
    squares = np.mean(whitened**2, axis=1)
    return max(largest_error(whitened, 0, 1), largest_error(squares, 1, (2 / n) ** 0.5))


def hmc(geometry):
    """On the positive orthant of the sphere, each weight has a known mean."""
    n = 16
    model = jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(0))
    w, stages = samples(model, jaxsl.Instance(np.eye(n)), method="hmc", geometry=geometry)
    assert stages[-1] == geometry
    mean = (n / math.pi) ** 0.5 * math.gamma(n / 2) / math.gamma((n + 1) / 2)
    return largest_error(w, mean, (1 - mean**2) ** 0.5)


def binary_problem():
    """Return a binary perceptron with a barrier, its log Z and its mean weights, by enumeration."""
    n, beta, kappa = 10, 2, -1.0
    x = np.random.default_rng(0).standard_normal((4, n))
    w = np.array(list(itertools.product((-1.0, 1.0), repeat=n)))
    weight = np.prod(np.maximum(w @ x.T / n**0.5 - kappa, 0) ** beta, axis=1)
    model = jaxsl.Model(jaxsl.Binary(), jaxsl.LogBarrier(beta, kappa))
    return model, jaxsl.Instance(x), math.log(weight.sum()), weight @ w / weight.sum()


def binary_moves(stage, **options):
    model, instance, _, mean = binary_problem()
    w, stages = samples(model, instance, **options)
    assert stages[-1] == stage
    return largest_error(w, mean, np.sqrt(1 - mean**2))


def sequential_monte_carlo():
    model, instance, log_z, _ = binary_problem()
    found = jaxsl.evidence(key(0), model, instance)
    assert found.converged
    return float(abs(found.log_z - log_z) / found.error)


def sparse_moves(geometry):
    """Once it is known which weights are nonzero, sparse linear regression is Gaussian."""
    m, n, density, noise = 20, 6, 0.5, 0.7
    rng = np.random.default_rng(0)
    x = rng.standard_normal((m, n))
    a = x / n**0.5
    y = a @ np.array([1.5, -1, 0.5, 0, 0, 0]) + noise * rng.standard_normal(m)
    logs, moments = [], []
    for nonzero in itertools.product((0, 1), repeat=n):  # all are equally likely at this density
        prior = np.diag(nonzero) / density
        covariance = a @ prior @ a.T + noise**2 * np.eye(m)
        gain = np.linalg.solve(covariance, a @ prior).T
        logs.append(stats.multivariate_normal.logpdf(y, cov=covariance))
        moments.append([gain @ y, (gain @ y) ** 2 + np.diag(prior - gain @ a @ prior)])
    mean, square = np.tensordot(special.softmax(logs), moments, 1)
    model = jaxsl.Model(jaxsl.Sparse(density), jaxsl.Linear(noise))
    w, stages = samples(model, jaxsl.Instance(x, targets=y), geometry=geometry)
    assert stages[-1] == geometry
    return largest_error(w, mean, np.sqrt(square - mean**2))


def normal_probability():
    """With every correlation ½, the positive orthant has the probability 1/(n + 1)."""
    n = 6
    found = jaxsl.normal.log_probability(key(0), 0, np.inf, cov=(1 + np.eye(n)) / 2)
    assert found.converged
    assert found.error < 1e-3
    return float(abs(found.value + math.log(n + 1)) / found.error)


CASES = {
    "SL with AMP": partial(localization, "amp"),
    "SL with AMP in bfloat16": partial(localization, "amp", "bfloat16"),
    "SL with VAMP": partial(localization, "vamp"),
    "HMC on the sphere": partial(hmc, "sphere"),
    "whitened HMC": partial(hmc, "whitened"),
    "moves of single weights": partial(binary_moves, "single", geometry="single"),
    "annealing": partial(binary_moves, "anneal", method="anneal"),
    "sequential Monte Carlo": sequential_monte_carlo,
    "moves of the slab": partial(sparse_moves, "slab"),
    "Gibbs sweeps": partial(sparse_moves, "gibbs"),
    "normal probability": normal_probability,
}


def test_each_hot_loop_is_right_with_xlas_default_optimization():
    root = Path(__file__).parent.parent
    command = [sys.executable, "-m", "tests.test_default_optimization"]
    done = subprocess.run(
        command, cwd=root, env=os.environ | {"XLA_FLAGS": ""}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    errors = json.loads(done.stdout)
    assert errors.keys() == CASES.keys()
    assert {name: error for name, error in errors.items() if not error < LIMIT} == {}


if __name__ == "__main__":
    print(json.dumps({name: case() for name, case in CASES.items()}))
