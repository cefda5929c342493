import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.random import key
from scipy import special, stats

import jaxsl
from jaxsl.models.likelihood import soft_energy
from jaxsl.models.parameters import cast
from tests.cases import small_instance, sphere
from tests.oracles.exact import signed

slow = pytest.mark.slow
BARRIER = jaxsl.Model(jaxsl.Binary(), jaxsl.LogBarrier(2))


def test_the_barrier_softens_into_the_papers_potentials():
    s, factor = jnp.array([-0.7, 0.3, 2.0]), cast(jaxsl.LogBarrier(2), jnp.float32)
    np.testing.assert_allclose(
        soft_energy(factor, s, jnp.float32(0.5)),
        [4 * 1.7, 4 * (1 - 0.3**0.5), 4 * (1 - 2**0.5)],
        rtol=1e-4,
    )
    np.testing.assert_allclose(
        soft_energy(factor, s, jnp.float32(0))[1:], -2 * np.log(s[1:]), rtol=1e-5
    )


def chi_square(weights, instance, psi):
    """The p-value of samples against the enumerated measure, with rare states pooled."""
    states = np.array(list(itertools.product((-1.0, 1.0), repeat=instance.n)))
    with np.errstate(divide="ignore"):
        expected = len(weights) * special.softmax(np.log(psi(states @ signed(instance).T)).sum(1))
    index = (weights > 0) @ 2 ** np.arange(instance.n)[::-1]
    observed = np.bincount(index, minlength=len(states))
    assert not observed[expected == 0].any()
    rare = expected < 5
    rare[np.argmin(np.where(rare, np.inf, expected))] = True
    return stats.chisquare(
        *(np.append(x[~rare], x[rare].sum()) for x in (observed, expected))
    ).pvalue


@pytest.mark.parametrize(
    ("factor", "psi"),
    [
        (jaxsl.LogBarrier(2), lambda s: np.maximum(s, 0) ** 2),
        pytest.param(jaxsl.Window(0.6), lambda s: np.abs(s) <= 0.6, marks=slow),
        pytest.param(jaxsl.Margin(0), lambda s: s >= 0, marks=slow),
        pytest.param(jaxsl.ErrorCount(2), lambda s: np.exp(-2.0 * (s < 0)), marks=slow),
    ],
    ids=lambda x: type(x).__name__,
)
def test_annealing_passes_chi_square_and_a_wrong_measure_fails(factor, psi):
    instance = jaxsl.random_instance(key(1), 10, 0.4)
    model = jaxsl.Model(jaxsl.Binary(), factor)
    result = jaxsl.sample(
        key(0),
        model,
        instance,
        2000,
        method="anneal",
        effort=1 if isinstance(factor, jaxsl.Window) else 0.25,
    )
    assert result.ok.all()
    assert result.converged.all()
    assert chi_square(result.weights, instance, lambda s: psi(s) * 1.0) > 1e-3
    assert chi_square(result.weights, instance, lambda s: psi(s) * np.exp(s)) < 1e-6


def test_annealing_is_pure_and_its_runs_are_saved(tmp_path):
    instance = jaxsl.random_instance(key(0), 60, 0.4)
    result = jaxsl.sample(key(0), BARRIER, instance, 8, method="anneal", effort=0.2)
    pure = jax.jit(lambda key: jaxsl.anneal(key, BARRIER, instance, 8, effort=0.2))(key(0))
    np.testing.assert_array_equal(pure.weights, result.weights)
    result.save(tmp_path / "run.npz")
    assert jaxsl.load_result(tmp_path / "run.npz").settings == result.settings
    with pytest.raises(ValueError, match="binary weights"):
        jaxsl.sample(key(0), sphere(), small_instance(), method="anneal")
