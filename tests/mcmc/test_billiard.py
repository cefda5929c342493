"""The motion between the walls, against a plain argmax and the exact oracle's trajectory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsl
from jaxsl.mcmc import sphere as billiard
from jaxsl.mcmc.collision import soonest
from jaxsl.models.parameters import cast
from jaxsl.patterns.linear_map import patterns_of
from tests.oracles import exact


@pytest.mark.parametrize("m", [1, 17, 103])
def test_the_soonest_is_found_wherever_it_lies(m):
    rows = np.random.default_rng(m).random((m, m)) + np.eye(m)
    index, most = jax.jit(jax.vmap(lambda row: soonest(row.__getitem__, m)))(rows)
    np.testing.assert_array_equal(index, np.arange(m))
    np.testing.assert_allclose(most, np.diag(rows), rtol=1e-6)


def starts(kappa, n, m, chains=5):
    """An instance, with starts that lie inside and velocities at right angles to them."""
    rng = np.random.default_rng(0)
    w = 1 + 0.01 * rng.normal(size=(chains, n))
    w /= np.sqrt(np.mean(w**2, axis=1, keepdims=True))
    x = rng.normal(size=(8 * m, n))
    instance = jaxsl.Instance(x[(w @ x.T).min(axis=0) > kappa * n**0.5][:m])
    v = rng.normal(size=w.shape)
    v -= w * np.mean(w * v, axis=1, keepdims=True)
    return instance, w, v / np.sqrt(np.mean(v**2, axis=1, keepdims=True))


def moved(kappa, instance, w, v, angle, most_bounces=10_000):
    factor = cast(jaxsl.Margin(kappa), jnp.float32)
    arrays = (jnp.asarray(x, jnp.float32) for x in (w, v, np.full(len(w), angle)))
    fly = jax.jit(lambda *arguments: billiard.billiard(*arguments))
    patterns = patterns_of(instance)
    return fly(factor, patterns, billiard.Gram(patterns), *arrays, most_bounces)


@pytest.mark.parametrize(
    ("kappa", "n", "m", "angle"),
    [
        (-1.5, 12, 40, 2.0),
        pytest.param(0.0, 150, 200, 1.2, marks=pytest.mark.slow),
        pytest.param(0.3, 150, 100, 1.2, marks=pytest.mark.slow),
    ],
)
def test_a_trajectory_ends_where_the_exact_trajectory_does(monkeypatch, kappa, n, m, angle):
    # So the frame is multiplied out many times, and the chains fly in uneven groups.
    monkeypatch.setattr(billiard, "_FRAME_STEPS", 4)
    monkeypatch.setattr(billiard, "_FRAME_SIZE", 1.2)
    monkeypatch.setattr(billiard, "_CACHED_ENTRIES", 2 * m)
    instance, w, v = starts(kappa, n, m)
    x = exact.signed(instance)
    expected = [
        exact._trajectory(x, x @ x.T, kappa, a.copy(), b.copy(), angle)
        for a, b in zip(w, v, strict=True)
    ]
    end, velocity, arrived = moved(kappa, instance, w, v, angle)
    assert arrived.all()
    np.testing.assert_allclose(end, expected, atol=2e-4)
    assert np.abs(np.cos(angle) * w + np.sin(angle) * v - expected).max(axis=1).min() > 0.1
    np.testing.assert_allclose(np.mean(np.square(velocity), axis=1), 1, atol=1e-4)


@pytest.mark.slow
def test_a_trajectory_that_runs_out_of_bounces_says_so():
    assert not moved(0.0, *starts(0.0, 150, 200), 1.2, most_bounces=5)[2].any()
