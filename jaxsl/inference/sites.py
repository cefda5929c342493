"""The Gaussian of a set of sites.

Each factor ψ(s) is replaced by a site exp(νs − τs²/2), and the prior by exp(−λ‖w‖²/2), with a site
for each weight too unless it is isotropic. On the sphere, λ makes the mean of ‖w‖² equal to N.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.inference.patterns import product
from jaxsl.inference.table import Table
from jaxsl.numerics.bisection import bisect
from jaxsl.numerics.loop_derivatives import constant

# Up to this trace, the precision matrix keeps enough digits in float64. Past it, and in float32,
# its root is decomposed instead.
_WELL_SCALED = 1e10
# Off the sphere, λ is this over ⟨w²⟩ where the weights have sites, which may all be flat.
LEAST_STIFFNESS = 0.05


class Sites(NamedTuple):
    """τ and ν of each row, and then of each weight that has a site."""

    precision: Float[Array, " k"]
    field: Float[Array, " k"]


class Normal(NamedTuple):
    """A Gaussian, in the coordinates of a table.

    Attributes:
        root: its columns are the principal axes, each as long as its deviation.
        free_variance: along each direction that the coordinates leave out.
        stiffness: λ.
    """

    mean: Float[Array, " r"]
    root: Float[Array, "r r"]
    free_variance: Float[Array, ""]
    stiffness: Float[Array, ""]

    def norm_variance(self, free: int) -> Float[Array, ""]:
        """Half the variance of ‖w‖², which is also minus the slope of its mean in λ."""
        along, gram = product(self.mean, self.root), product(self.root.T, self.root)
        return jnp.sum(gram**2) + 2 * jnp.sum(along**2) + free * self.free_variance**2


def site_rows(table: Table) -> Float[Array, "k r"]:
    """The directions that the sites act on."""
    if table.isotropic:
        return table.rows
    return jnp.vstack([table.rows, jnp.eye(table.n, dtype=table.rows.dtype)])


def fixed_stiffness(table: Table) -> Float[Array, ""]:
    """λ off the sphere, and 0 on it."""
    prior = table.model.prior
    if prior.on_sphere:
        return 0 * table.square
    return (
        LEAST_STIFFNESS / table.square if prior.gaussian_scale is None else prior.gaussian_scale**-2
    )


def _spectrum(root: Float[Array, "k r"]) -> tuple[Array, Array]:
    """The eigenvalues and eigenvectors of rootᵀ·root."""

    def of_the_square() -> tuple[Array, Array]:
        values, axes = jnp.linalg.eigh(product(root.T, root))
        return jnp.maximum(values, 0), axes

    def of_the_root() -> tuple[Array, Array]:
        _, values, axes = jnp.linalg.svd(jnp.linalg.qr(root, mode="r"))
        return jnp.pad(values**2, (0, len(axes) - len(values))), axes.T

    if root.dtype == jnp.float32:
        return of_the_root()
    return jax.lax.cond(jnp.sum(root**2) < _WELL_SCALED, of_the_square, of_the_root)


def normal_of(table: Table, sites: Sites) -> Normal:
    """That of these sites. It has no derivatives; see `with_derivatives`."""
    rows, free = site_rows(table), table.free
    values, axes = _spectrum(jnp.sqrt(sites.precision)[:, None] * rows)
    field, least = product(product(sites.field, rows), axes), fixed_stiffness(table)
    shift = 0 * least
    if table.model.prior.on_sphere:
        shift = shift if free else values.min()  # λ may be negative

        def too_long(log_least: Array) -> Array:
            variances = 1 / (values - shift + jnp.exp(log_least))
            square = jnp.sum((field * variances) ** 2 + variances) + free * jnp.exp(-log_least)
            return square > table.n

        ends = jnp.log(jnp.stack([0.5 / table.n + least, 2 + 2 * jnp.sum(jnp.abs(field))]))
        least = jnp.exp(bisect(too_long, ends[0], ends[1], jnp.finfo(rows.dtype).nmant + 6))
    variances = 1 / (values - shift + least)
    root = axes * jnp.sqrt(variances)[None]
    return Normal(product(axes, field * variances), root, 1 / least, least - shift)


def with_derivatives(normal: Normal, table: Table, sites: Sites) -> Normal:
    """The same Gaussian, with its first derivatives in the table and the sites.

    They are taken in its own whitened basis, which is well conditioned whatever the units, and
    needs no derivative of an eigenvector.
    """
    rows, stiffness = site_rows(table), fixed_stiffness(table)
    whitened = product(rows, normal.root)
    forces = sites.field - sites.precision * product(rows, normal.mean)
    given = (
        product(whitened.T * sites.precision[None], whitened),
        product(forces, whitened),
        stiffness,
    )
    precision, field, stiffness = (x - constant(x) for x in given)
    variances, along = jnp.sum(normal.root**2, axis=0), product(normal.mean, normal.root)
    if table.model.prior.on_sphere:
        growth = 2 * jnp.sum(along * field) - jnp.sum(variances * jnp.diag(precision))
        stiffness = growth / normal.norm_variance(table.free)
    precision, field = precision + stiffness * jnp.diag(variances), field - stiffness * along
    return Normal(
        normal.mean + product(normal.root, field),
        normal.root - product(normal.root, precision) / 2,
        normal.free_variance * (1 - stiffness * normal.free_variance),
        normal.stiffness + stiffness,
    )
