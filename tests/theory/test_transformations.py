import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsl
from jaxsl import theory
from tests.cases import sphere

slow = pytest.mark.slow
FUNCTIONS = {
    "solve": lambda a: theory.solve(sphere(), a).overlap,
    "free_entropy": lambda a: theory.free_entropy(sphere(), a, theory.Order(0.5, 1.0, 2.0)),
    "sl_free_entropy": lambda a: theory.sl_free_entropy(sphere(), a, 1.0, 0.9),
    "sl_overlap": lambda a: theory.sl_overlap(sphere(), a, 1.0).overlap,
    "sl_landscape": lambda a: theory.sl_landscape(sphere(), a, 1.0).free_entropies[0],
    "stability_density": lambda a: theory.stability_density(sphere(), a, 0.5),
    "threshold": lambda a: theory.threshold(sphere(-a), "dat").alpha,
}
NAMES = [name if name == "solve" else pytest.param(name, marks=slow) for name in FUNCTIONS]


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("transform", [jax.jit, jax.grad, lambda f: jax.jit(lambda _: f(1.0))])
def test_without_x64_jit_and_grad_ask_for_it(name, transform):
    with pytest.raises(RuntimeError, match="jax_enable_x64"):
        transform(FUNCTIONS[name])(1.0)


def test_eager_calls_return_float64_and_leave_the_setting_alone():
    assert FUNCTIONS["solve"](1.0).dtype == np.float64
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("name", NAMES)
def test_vmap_works_without_x64(name):
    f = FUNCTIONS[name]
    np.testing.assert_allclose(jax.vmap(f)(jnp.array([0.5, 1.0])), [f(0.5), f(1.0)], rtol=1e-9)


@pytest.mark.parametrize("name", NAMES)
def test_jit_of_grad_matches_central_differences(x64, name):
    f = FUNCTIONS[name]
    assert float(jax.jit(jax.grad(f))(1.0)) == pytest.approx(
        (f(1.0001) - f(0.9999)) / 2e-4, rel=1e-6
    )


@slow
def test_gradients_are_finite_where_the_overlap_is_zero(x64):
    assert float(jax.grad(FUNCTIONS["solve"])(0.0)) == pytest.approx(2 / np.pi)

    def window(kappa):
        point = theory.solve(jaxsl.Model(jaxsl.Binary(), jaxsl.Window(kappa)), 1.0)
        return point.free_entropy + point.overlap

    assert float(jax.grad(window)(1.0)) == pytest.approx(2 * 0.24197072 / 0.68268949)


def test_new_numbers_compile_nothing(compilations):
    theory.solve(sphere(), 1.0), theory.threshold(sphere(-1.0), "dat")
    compilations.clear()
    theory.solve(sphere(-1), 2), theory.threshold(sphere(-2), "dat")
    assert not compilations


def total_overlap(loads):
    return theory.solve(sphere(), loads).overlap.sum()


def in_a_loop(loads):
    return jax.lax.map(lambda alpha: theory.solve(sphere(), alpha).overlap, loads).sum()


SECOND_DERIVATIVES = {
    "grad of grad": lambda f: jax.grad(lambda x: jax.grad(f)(x).sum()),
    "jacfwd of grad": lambda f: lambda x: jnp.diag(jax.jacfwd(jax.grad(f))(x)),
    "grad of jacfwd": lambda f: jax.grad(lambda x: jax.jacfwd(f)(x).sum()),
    "jacfwd of jacfwd": lambda f: lambda x: jnp.diag(jax.jacfwd(jax.jacfwd(f))(x)),
    "vmap of grad of grad": lambda f: jax.vmap(jax.grad(jax.grad(f))),
    "grad of vmap of grad": lambda f: jax.grad(lambda x: jax.vmap(jax.grad(f))(x).sum()),
    "in a user's loop": lambda _: jax.jit(jax.grad(lambda x: jax.grad(in_a_loop)(x).sum())),
}


@slow
@pytest.mark.parametrize("name", SECOND_DERIVATIVES)
def test_second_derivatives_at_an_array_of_loads(x64, name):
    loads = np.array([0.5, 1.0])
    low, middle, high = (theory.solve(sphere(), loads + h).overlap for h in (-1e-3, 0, 1e-3))
    found = SECOND_DERIVATIVES[name](total_overlap)(jnp.asarray(loads))
    np.testing.assert_allclose(found, (low - 2 * middle + high) / 1e-6, rtol=1e-5)


@slow
@pytest.mark.parametrize(
    "name", ["sl_overlap", "sl_free_entropy", "stability_density", "threshold"]
)
def test_second_derivatives_of_the_other_functions(x64, name):
    slope = jax.grad(FUNCTIONS[name])
    difference = (slope(1.0001) - slope(0.9999)) / 2e-4
    np.testing.assert_allclose(jax.grad(slope)(1.0), difference, rtol=1e-5)
