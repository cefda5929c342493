"""The forms that an accelerator takes give what those of a CPU give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.random import key

import jaxsl
from jaxsl.backend import compiling, loops
from tests.cases import small_run


@pytest.fixture
def as_an_accelerator(monkeypatch):
    def switch():
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, default, **_: default(*x))
        monkeypatch.setattr(
            compiling, "_programs", compiling.Programs()
        )  # without the CPU's programs

    return switch


def doubled(count):
    return loops.counted(lambda on, x: jnp.where(on, 2 * x, x), count, jnp.float32(1), (2, 5, 9))


def test_a_counted_loop_makes_just_its_steps(as_an_accelerator):
    as_an_accelerator()
    counts = jnp.arange(10)
    np.testing.assert_array_equal(jax.lax.map(doubled, counts), 2 ** np.arange(10))
    np.testing.assert_array_equal(jax.vmap(doubled)(counts), 2 ** np.arange(10))
    assert "cond[" in str(jax.make_jaxpr(jax.vmap(doubled))(counts))  # and not every branch


def test_both_forms_of_a_sum_agree(as_an_accelerator):
    def sums():
        return loops.summed(lambda k: (k * jnp.ones(2), k * k), jnp.arange(4.0))

    found = [sums()]
    as_an_accelerator()
    for first, second in (*found, sums()):
        assert (first.tolist(), second) == ([6, 6], 14)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factor", "geometry"),
    [(jaxsl.Logistic(), "whitened"), (jaxsl.Logistic(), "sphere"), (jaxsl.Margin(0), "sphere")],
)
def test_hmc_makes_the_same_moves(as_an_accelerator, factor, geometry):
    model, run = jaxsl.Model(jaxsl.Spherical(), factor), small_run()

    def draws():
        return jaxsl.hmc(key(0), model, run.instance, run.weights, 2, warmup=0, geometry=geometry)[
            0
        ]

    expected = draws()
    as_an_accelerator()
    gaps = np.abs(draws() - expected).max(axis=(1, 2))
    assert np.median(gaps) < 2e-3  # rounding can turn a chain's test of Metropolis
