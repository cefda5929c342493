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

# Cholesky's factor keeps enough digits in float64 while each pivot is this share of its diagonal
# entry. Otherwise, and in float32, the root of the precision matrix is factored by QR instead.
_LEAST_PIVOT = 1e-8
# Off the sphere, λ is this over ⟨w²⟩ where the weights have sites, which may all be flat.
LEAST_STIFFNESS = 0.05


class Sites(NamedTuple):
    """τ and ν of each row, and then of each weight that has a site."""

    precision: Float[Array, " k"]
    field: Float[Array, " k"]


class Normal(NamedTuple):
    """A Gaussian, in the coordinates of a table.

    Attributes:
        root: root·rootᵀ is the covariance. Once EP has ended, its columns are the principal axes.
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


def _whitening(root: Float[Array, "k r"], stiffness: Array) -> Float[Array, "r r"]:
    """Return a triangular T, such that T·Tᵀ is the inverse of rootᵀ·root + stiffness."""
    unit = jnp.eye(root.shape[1], dtype=root.dtype)

    def by_qr() -> Array:
        return jnp.linalg.qr(jnp.vstack([root, jnp.sqrt(stiffness) * unit]), mode="r")

    if root.dtype == jnp.float32:
        triangle = by_qr()
    else:
        precision = product(root.T, root) + stiffness * unit
        quick = jnp.linalg.cholesky(precision).T
        sound = jnp.all(jnp.diag(quick) ** 2 > _LEAST_PIVOT * jnp.diag(precision))
        triangle = jax.lax.cond(sound, lambda: quick, by_qr)
    return jax.scipy.linalg.solve_triangular(triangle, unit)


def _on_the_sphere(table: Table, root: Float[Array, "r r"], field: Float[Array, " r"]) -> Normal:
    """Return the Gaussian whose λ makes ⟨‖w‖²⟩ = N, given a root of its covariance at λ = 1.

    Once the columns of that root are orthogonal, another λ only changes the length of each.
    """
    root = product(root, jnp.linalg.eigh(product(root.T, root))[1])
    squares, field = jnp.sum(root**2, axis=0), product(field, root)
    # λ may be negative, down to the pole at which the widest direction has no precision left.
    widest = 1 if table.free else squares.max()
    at_the_pole = jnp.maximum(1 - squares / widest, 0)

    def ratios_at(least: Array) -> Array:
        """Return how each variance changes, if the widest direction has this precision."""
        return 1 / (at_the_pole + least * squares)

    def too_long(log_least: Array) -> Array:
        least = jnp.exp(log_least)
        ratios = ratios_at(least)
        return jnp.sum(squares * ratios * (1 + field**2 * ratios)) + table.free / least > table.n

    most = 2 + 2 * jnp.sum(jnp.abs(field) * jax.lax.rsqrt(squares))
    ends = jnp.log(jnp.stack([jnp.full_like(most, 0.5 / table.n), most]))
    least = jnp.exp(bisect(too_long, ends[0], ends[1], jnp.finfo(root.dtype).nmant + 6))
    ratios, stiffness = ratios_at(least), least + (1 - 1 / widest)
    return Normal(
        product(root, field * ratios), root * jnp.sqrt(ratios)[None], 1 / least, stiffness
    )


def normal_of(table: Table, sites: Sites) -> Normal:
    """Return the Gaussian of these sites, with any root. `with_derivatives` differentiates it."""
    rows, on_sphere = site_rows(table), table.model.prior.on_sphere
    stiffness = jnp.ones_like(table.square) if on_sphere else fixed_stiffness(table)
    root = _whitening(jnp.sqrt(sites.precision)[:, None] * rows, stiffness)
    field = product(sites.field, rows)
    if on_sphere:
        return _on_the_sphere(table, root, field)
    return Normal(product(root, product(field, root)), root, 1 / stiffness, stiffness)


def on_principal_axes(normal: Normal) -> Normal:
    """Return the same Gaussian, with the root whose columns are its principal axes."""
    # With the largest rows and columns first, the narrow axes keep their relative accuracy.
    rows, columns = (jnp.argsort(-jnp.abs(normal.root).max(axis=k)) for k in (1, 0))
    axes, deviations, _ = jnp.linalg.svd(normal.root[rows][:, columns])
    return normal._replace(root=axes[jnp.argsort(rows)] * deviations[None])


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
