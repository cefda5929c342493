import jax.numpy as jnp
import numpy as np
import pytest

from jaxsl.numerics.proximal import Concave


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float64])
def test_the_hinge_at_and_beside_the_ends_of_its_kink(x64, dtype):
    hinge = Concave(lambda s: jnp.where(s < 1, s - 1, 0), (None, 1.0, None))
    eps = np.finfo(dtype).eps
    fields = np.add.outer([0.0, 1.0], [-0.5, -1e-4, -9 * eps, -eps, 0, eps, 9 * eps, 1e-4, 0.5])
    found = hinge.proximal(1.0, 1.0, jnp.asarray(fields, dtype))
    exact = np.where(fields < 0, fields + 1, np.maximum(fields, 1))
    np.testing.assert_allclose([found.point, found.force], [exact, exact - fields], atol=20 * eps)


def test_a_barrier_and_an_exponential_far_from_their_roots(x64):
    fields = jnp.array([-1e8, -30.0, 0.0, 200.0])
    barrier = Concave(jnp.log, (0.0, None)).proximal(1.0, 1e-3, fields).point
    np.testing.assert_allclose(barrier - 1e-3 / barrier, fields, rtol=1e-12, atol=1e-12)
    count = Concave(lambda z: 3 * z - jnp.exp(z), (None, None)).proximal(1.0, 1e4, fields).point
    np.testing.assert_allclose(count - 1e4 * (3 - jnp.exp(count)), fields, rtol=1e-12, atol=1e-9)
