"""The Gaussian whose coordinates the chains move in: from EP at first, then from the chains.

The sphere is lifted to all of space. A point v stands for the weights √N·v/‖v‖, and has their
weight times exp(−‖v‖²/2). So its direction follows the measure exactly, whatever the model. Off
the sphere, v is the weights themselves. The chains move in u, with v = axes·(scales·u).
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxsl.inference.patterns import product
from jaxsl.inference.sites import Normal
from jaxsl.inference.table import Complement, Table
from jaxsl.models.parameters import cast
from jaxsl.numerics.compiling import compiled

# A preconditioner is replaced once the chains' variance along some axis is off by this factor.
_MISFIT = 2.0


class Covariance(NamedTuple):
    """The mean and the principal axes of v, in a table's coordinates and floats."""

    mean: Float[Array, " r"]
    axes: Float[Array, "r r"]
    scales: Float[Array, " r"]
    free_scale: Float[Array, ""]  # along the complement


class Preconditioner(eqx.Module):
    """The same in float32, as a map between u and the weights of one chain. `centre` is in u."""

    axes: Float[Array, "n r"]
    complement: Complement | None
    scales: Float[Array, " n"]
    centre: Float[Array, " n"]
    on_sphere: bool = eqx.field(static=True)

    def dot(self, u: Array, other: Array) -> Float[Array, ""]:
        """v·v′/N of two points."""
        return jnp.mean(self.scales**2 * u * other)

    def radius(self, u: Array) -> Float[Array, ""]:
        """‖v‖/√N on the sphere, and 1 off it."""
        return jnp.sqrt(self.dot(u, u)) if self.on_sphere else jnp.float32(1)

    def weights(self, u: Float[Array, " n"]) -> Float[Array, " n"]:
        """Those that u stands for."""
        v, r = self.scales * u, self.axes.shape[1]
        w = product(v[:r], self.axes.T)
        w = w if self.complement is None else w + self.complement.embed(v[r:])
        return w / jnp.sqrt(jnp.mean(w**2)) if self.on_sphere else w

    def position(self, w: Float[Array, " n"]) -> Float[Array, " n"]:
        """The u of a point."""
        v = product(w, self.axes)
        v = v if self.complement is None else jnp.concatenate([v, self.complement.project(w)])
        return v / self.scales


def preconditioner_of(table: Table, covariance: Covariance) -> Preconditioner:
    mean, axes, scales, free_scale = covariance
    found = Preconditioner(
        table.to_weights(axes.T).T,
        table.complement,
        jnp.append(scales, jnp.full(table.free, free_scale)),
        jnp.pad(product(mean, axes) / scales, (0, table.free)),
        table.model.prior.on_sphere,
    )
    return cast(found, jnp.float32)


def _from_root(mean: Array, root: Array, free_variance: Array) -> Covariance:
    axes, scales, _ = jnp.linalg.svd(root, full_matrices=False)
    return Covariance(mean, axes, jnp.maximum(scales, 1e-18), jnp.sqrt(free_variance))


def from_ep(table: Table, normal: Normal) -> Covariance:
    """On the sphere, it is conditioned on its norm to first order, and given the lift's radius."""
    mean, root, free_variance, _ = normal
    variances = jnp.sum(root**2, axis=0)
    if not table.model.prior.on_sphere:
        scales = jnp.sqrt(variances)
        return Covariance(mean, root / scales[None], scales, jnp.sqrt(free_variance))
    radial, spread = product(mean, root), jnp.sum(variances**2) + table.free * free_variance**2
    total = jnp.sum(radial**2) + spread / 2
    root -= jnp.outer(product(root, radial), radial) / (total + jnp.sqrt(total * spread / 2))
    return _from_root(mean, jnp.c_[root, mean / (2 * table.n) ** 0.5], free_variance)


def from_prior(table: Table, ratio: ArrayLike) -> Covariance:
    """Return a Gaussian about 0 that is `ratio` times as wide as the prior."""
    width = jnp.sqrt(table.square) * ratio
    axes = jnp.eye(table.rows.shape[1], dtype=table.rows.dtype)
    return Covariance(0 * axes[0], axes, jnp.full(len(axes), width), width)


@compiled
def from_draws(
    table: Table, old: Preconditioner, draws: Float[Array, "chains draws n"]
) -> tuple[Covariance, Bool[Array, ""]]:
    """What these draws ask for, and whether that is far from the old preconditioner.

    The axes come from half of the chains, and the variances along them from the other half.
    Eigenvalues from one sample would spread by chance, and spoil a preconditioner that was right.
    """
    (n, r), dtype = old.axes.shape, table.rows.dtype
    weights, old = cast((draws[:, draws.shape[1] // 4 :].reshape(-1, n), old), dtype)
    if old.on_sphere:
        noise = jax.random.normal(jax.random.key(0), weights.shape, jnp.float32)
        weights *= jnp.sqrt(jnp.mean(noise**2, axis=1, keepdims=True)).astype(dtype)
    points, axes, scales = table.from_weights(weights), table.from_weights(old.axes.T).T, old.scales
    mean = points.mean(axis=0)
    first, second = jnp.array_split(product(points - mean[None], axes / scales[None, :r]), 2)
    turned = jnp.linalg.eigh(product(first.T, first))[1]
    ratios = jnp.maximum(jnp.mean(product(second, turned) ** 2, axis=0), 1e-2)
    root, free = product(axes * scales[None, :r], turned * jnp.sqrt(ratios)[None]), scales[-1] ** 2
    if table.free:
        free = (jnp.sum(weights**2) - jnp.sum(points**2)) / (len(weights) * table.free)
        ratios = jnp.append(ratios, free / scales[-1] ** 2)
    return _from_root(mean, root, free), jnp.maximum(ratios, 1 / ratios).max() > _MISFIT
