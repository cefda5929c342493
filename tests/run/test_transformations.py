import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.random import key

import jaxsl
from tests.cases import small_instance, small_run, sphere


@pytest.mark.parametrize("method", ["auto", "vamp"])
def test_new_keys_patterns_and_margins_compile_nothing(compilations, method):
    jaxsl.sample(key(0), sphere(), small_instance(), 16, method=method)
    others = small_instance(5), small_instance(6)  # the first may have been drawn long ago
    compilations.clear()
    jaxsl.sample(key(1), sphere(-0.3), others[0], 16, method=method)
    jaxsl.sample(key(2), sphere(-1), others[1], 16, method=method)
    assert not compilations
    jax.jit(lambda x: x + 1)(1.0)
    assert compilations  # so the count above could have failed


def test_the_key_decides_the_samples():
    again, other = (jaxsl.sample(key(k), sphere(), small_instance(), 16, refine=0) for k in (1, 2))
    np.testing.assert_array_equal(again.weights, small_run().weights)
    assert not np.allclose(other.weights, again.weights, atol=0.1)


def test_x64_mode_changes_nothing(request):
    before = small_run()
    request.getfixturevalue("x64")
    after = jaxsl.sample(key(1), sphere(), small_instance(), 16, refine=0)
    assert after.weights.dtype == np.float32
    np.testing.assert_allclose(after.weights, before.weights, atol=1e-4)


def test_the_core_under_jit_and_vmap_gives_the_eager_samples():
    @jax.jit
    @jax.vmap
    def run(key, kappa, seed):
        instance = jaxsl.random_instance(jax.random.key(seed), 60, 1.0)
        return jaxsl.localize(key, sphere(kappa), instance, 16)

    batch = run(jnp.stack([key(1), key(2)]), jnp.array([0.0, 3.0]), jnp.array([0, 1]))
    assert batch.ok[0].all()
    assert not batch.ok[1].any()
    np.testing.assert_allclose(batch.weights[0], small_run().weights, atol=1e-3)
    np.testing.assert_allclose(batch.stabilities[0], small_run().stabilities, atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"method": "vamp"}, marks=pytest.mark.slow),
        pytest.param({"precision": "bfloat16"}, marks=pytest.mark.slow),
    ],
)
def test_instances_under_vmap_get_the_samples_that_each_gets_alone(options):
    def run(key, instance):
        return jaxsl.localize(key, sphere(0.1), instance, 16, **options)

    cases = [(key(seed), small_instance(seed)) for seed in range(3)]
    together = jax.vmap(run)(*jax.tree.map(lambda *x: jnp.stack(x), *cases))
    tolerance = 0.05 if "precision" in options else 2e-3
    for k, alone in enumerate(run(*case) for case in cases):
        np.testing.assert_allclose(together.weights[k], alone.weights, atol=tolerance)
        np.testing.assert_allclose(together.stabilities[k], alone.stabilities, atol=tolerance)
        np.testing.assert_array_equal(together.trajectory.iterations[k], alone[-1].iterations)
    assert together.ok.mean(dtype=float) > 0.9


def test_sample_under_jit_points_to_the_core():
    with pytest.raises(TypeError, match="localize"):
        jax.jit(lambda key: jaxsl.sample(key, sphere(), small_instance()))(key(0))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("method", "model"),
    [("amp", jaxsl.Model(jaxsl.Binary(), jaxsl.LogBarrier(2))), ("vamp", sphere())],
)
def test_the_core_lowers_for_accelerators(platform, method, model):
    def run(key, model, instance):
        return jaxsl.localize(key, model, instance, 16, method=method).weights

    exported = jax.export.export(jax.jit(run), platforms=[platform])(
        key(0), model, small_instance()
    )
    assert exported.out_avals[0].shape == (16, 60)
    products = [line for line in exported.mlir_module().splitlines() if "hlo.dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
