import jax
import numpy as np
import pytest
from scipy import linalg, stats

import jaxsl
from jaxsl.inference.ep import propagate
from jaxsl.inference.sites import ep_problem
from tests import own_priors, tables

pytestmark = pytest.mark.usefixtures("x64")


def on_sphere(factor, rows, n):
    """The rows are filled up with columns of zeros."""
    instance = jaxsl.Instance(n**0.5 * np.pad(rows, [(0, 0), (0, n - rows.shape[1])]))
    table = ep_problem(jaxsl.Model(jaxsl.Spherical(), factor), instance, len(rows), reduced=False)
    found = jax.tree.map(np.asarray, propagate(table, 1e-7, 120))
    return found, found.normal.mean, found.normal.root @ found.normal.root.T


@pytest.mark.parametrize("spread", [1, 1e12])
def test_orthogonal_walls_give_half_normals_at_any_scale(spread):
    basis = stats.ortho_group.rvs(6, random_state=0)
    rows = np.geomspace(1, spread, 4)[:, None] * basis[:4]
    found, mean, covariance = on_sphere(jaxsl.Margin(0), rows, 9)
    basis, walled = linalg.block_diag(basis, np.eye(3)), np.arange(9) < 4
    assert found.converged
    np.testing.assert_allclose(basis @ mean, walled * np.sqrt(2 / np.pi), atol=1e-5)
    expected = np.diag(1 - walled * 2 / np.pi)
    np.testing.assert_allclose(basis @ covariance @ basis.T, expected, atol=1e-5)


def test_a_gaussian_factor_is_matched_exactly_and_keeps_to_the_sphere():
    rows = np.random.default_rng(0).normal(size=(30, 5))
    _, mean, covariance = on_sphere(jaxsl.Potential(lambda s: (s - 0.1) ** 2 / 2), rows, 5)
    precision = np.linalg.inv(covariance)
    multiplier = precision - rows.T @ rows
    np.testing.assert_allclose(multiplier, multiplier[0, 0] * np.eye(5), atol=1e-4)
    np.testing.assert_allclose(precision @ mean, 0.1 * rows.sum(axis=0), atol=1e-4)
    assert multiplier[0, 0] < 0  # the rows alone would leave the weights far inside the sphere
    assert mean @ mean + np.trace(covariance) == pytest.approx(5)


def test_without_room_it_collapses():
    found = on_sphere(jaxsl.Margin(0), np.random.default_rng(0).normal(size=(100, 10)), 10)[0]
    assert found.collapsed
    assert not found.converged


def test_few_rows_give_in_their_span_what_they_give_in_all_space():
    model, wide = jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(0.1)), tables.wide(1e3)

    def solve(x):
        found = jaxsl.amp(model, jaxsl.Instance(x, wide.labels), method="ep")
        return found.mean, found.variance, found.free_entropy

    for ours, whole in zip(solve(wide.patterns), jax.jit(solve)(wide.patterns), strict=True):
        np.testing.assert_allclose(ours, whole, rtol=1e-6, atol=1e-9)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("build", "table"),
    [
        (lambda a, b: jaxsl.Model(jaxsl.Gaussian(a), jaxsl.Probit(b)), tables.wine),
        (lambda a, b: jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(a * b / 50)), tables.wine),
        slow(lambda a, b: jaxsl.Model(jaxsl.Gaussian(a), jaxsl.Logistic(b)), tables.cancer),
        slow(lambda a, b: jaxsl.Model(jaxsl.Diluted(a), jaxsl.Probit(b)), tables.noisy),
        slow(lambda a, b: jaxsl.Model(jaxsl.Gaussian(a), jaxsl.LogBarrier(b)), tables.wine),
        slow(lambda a, b: jaxsl.Model(jaxsl.NonNegative(), jaxsl.Probit(a + b)), tables.noisy),
        slow(
            lambda a, b: jaxsl.Model(own_priors.Laplace(a), jaxsl.Probit(b)),
            lambda: tables.wide(10),
        ),
        slow(
            lambda a, b: jaxsl.Model(jaxsl.Gaussian(a * np.arange(1.0, 14)), jaxsl.Probit(b)),
            tables.wine,
        ),
    ],
)
def test_derivatives_are_finite_differences(build, table):
    """Of the free entropy and of one mean: in two parameters, and along the patterns."""
    instance = table()
    x = np.asarray(instance.patterns, float)
    direction = x * np.random.default_rng(0).standard_normal(x.shape) / 100

    def values(a, b, t):
        moved = jaxsl.Instance(x + t * direction, instance.labels)
        found = jaxsl.amp(build(a, b), moved, method="ep", tolerance=1e-14)
        return jax.numpy.stack([found.free_entropy, found.mean[0]])

    # EP stops with an error of up to 1e-7, which the slight move of the patterns has to exceed.
    point, steps = np.array([1.5, 0.7, 0.0]), np.diag([1e-3, 1e-3, 1e-2])
    slopes = jax.jit(jax.jacrev(lambda point: values(*point)))(point)
    differences = [(values(*point + d) - values(*point - d)) / (2 * d.sum()) for d in steps]
    np.testing.assert_allclose(slopes, np.transpose(differences), rtol=1e-4, atol=1e-7)


def test_without_x64_it_maps_but_says_that_it_cannot_be_compiled():
    def entropy(scale):
        model = jaxsl.Model(jaxsl.Gaussian(scale), jaxsl.Probit())
        return jaxsl.amp(model, tables.wine(), method="ep").free_entropy

    with jax.enable_x64(False):
        mapped = jax.vmap(entropy)(np.float32([1, 2]))
        np.testing.assert_allclose(mapped, [entropy(1), entropy(2)], rtol=1e-6)
        for transformed in (jax.jit(entropy), jax.grad(entropy)):
            with pytest.raises(RuntimeError, match="jax_enable_x64"):
                transformed(1.0)
