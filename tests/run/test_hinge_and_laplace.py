"""`Hinge` and `Laplace` in the samplers, against importance sampling and the theory."""

import itertools

import jax
import numpy as np
import pytest
from scipy import special

import jaxsl
from jaxsl import Hinge, Laplace, Model

slow = pytest.mark.slow
RNG = np.random.default_rng(0)
SMALL = jaxsl.random_instance(jax.random.key(2), 5, 2.0, jaxsl.Teacher(noise=0.5))
ROWS = np.asarray(SMALL.patterns * SMALL.labels[:, None], float) / 5**0.5


def on_the_sphere(size):
    w = RNG.standard_normal(size)
    return w / np.sqrt(np.mean(w**2, axis=1, keepdims=True))


@pytest.mark.parametrize(
    ("prior", "draw", "log_mass", "options"),
    [
        (Laplace(0.8), lambda size: RNG.laplace(0, 0.8, size), 0, {}),
        pytest.param(jaxsl.Spherical(), on_the_sphere, 0, {}, marks=slow),
        pytest.param(
            jaxsl.Spherical(), on_the_sphere, 0, {"refine": 40, "geometry": "sphere"}, marks=slow
        ),
        pytest.param(jaxsl.Gaussian(), RNG.standard_normal, 0, {}, marks=slow),
        pytest.param(
            jaxsl.Sparse(0.5),
            lambda size: RNG.normal(0, 2**0.5, size) * (RNG.random(size) < 0.5),
            0,
            {},
            marks=slow,
        ),
        *(
            pytest.param(
                jaxsl.Binary(),
                lambda _: np.array([*itertools.product((-1.0, 1.0), repeat=5)]),
                5 * np.log(2),
                options,
                marks=slow,
            )
            for options in ({}, {"method": "anneal"})
        ),
    ],
    ids=["laplace", "whitened", "sphere", "gaussian", "slab", "single", "anneal"],
)
def test_exact_moves_and_the_evidence_follow_the_measure(prior, draw, log_mass, options):
    points, chains = draw((10**6, 5)), 2048
    logs = -0.7 * np.maximum(1 - points @ ROWS.T, 0).sum(axis=1)
    model, shares = Model(prior, Hinge(0.7)), special.softmax(logs)
    result = jaxsl.sample(jax.random.key(0), model, SMALL, chains, **options)

    def worst(shares):
        features = np.c_[points, np.abs(points)]
        mean = shares @ features
        spread = np.sqrt(np.maximum(shares @ features**2 - mean**2, 1e-9) / chains)
        return np.abs(
            (np.c_[result.weights, np.abs(result.weights)].mean(axis=0) - mean) / spread
        ).max()

    assert result.converged.all()
    assert worst(shares) < 4.5 < worst(special.softmax(1.4 * logs))
    if not options:
        found = jaxsl.evidence(jax.random.key(0), model, SMALL)
        exact = special.logsumexp(logs, b=1 / len(logs)) + log_mass
        assert found.log_z == pytest.approx(exact, abs=4 * found.error + 0.01)


@slow
def test_independent_proposals_say_that_the_kinks_are_too_far_from_a_gaussian():
    model = Model(jaxsl.Gaussian(), Hinge(0.7))
    result = jaxsl.sample(jax.random.key(0), model, SMALL, 2048, geometry="independent")
    assert not result.converged.any()
    assert "too far from a Gaussian" in str(result.summary(theory=False))


@slow
@pytest.mark.parametrize("method", ["amp", "vamp"])
def test_sl_follows_the_theory(method):
    model, teacher = Model(Laplace(0.7), Hinge(2.0)), jaxsl.Teacher(0.3, noise=0.3)
    keys, found = jax.random.split(jax.random.key(0), 6), []
    for key in keys:
        instance = jaxsl.random_instance(key, 600, 1.5, teacher)
        result = jaxsl.sample(key, model, instance, 16, method=method, refine=0)
        assert result.converged.all()
        w = result.weights
        found.append(
            [np.mean(w**2), np.mean(w[1:] * w[:-1]), np.mean(w * instance.teacher_weights[None])]
        )
    point = jaxsl.theory.solve(model, 1.5, teacher)
    gaps = np.mean(found, axis=0) - [point.self_overlap, point.overlap, point.teacher_overlap]
    assert (np.abs(gaps) < 4 * np.std(found, axis=0, ddof=1) / len(keys) ** 0.5).all()
