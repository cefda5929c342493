"""The Gaussian whose coordinates the chains move in: from EP at first, then from the chains.

The sphere is lifted to all of space. A point v stands for the weights √N·v/‖v‖, and has their
weight times exp(−‖v‖²/2). So its direction follows the measure exactly, whatever the model. Off
the sphere, v is the weights themselves. The chains move in u, with v = axes·(scales·u).

A Gaussian for each mode of a measure, and the hop that carries a chain from one to another.

A hop keeps a chain's place within its mode: u′ = μ_b + L_b·L_a⁻¹·(u − μ_a). The mode a is drawn by
its responsibility for u, and b by its share. With q the mixture's density and π the measure's, a
Metropolis test of π(u′)q(u)/π(u)q(u′) makes that exact. So each mode gets its true share of the
chains, whatever the shares of the mixture.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxsl.backend.compiling import compiled
from jaxsl.inference.modes import FoundModes
from jaxsl.inference.sites import Complement, EpProblem, Normal
from jaxsl.models.parameters import cast
from jaxsl.patterns.linear_map import product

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


def preconditioner_of(table: EpProblem, covariance: Covariance) -> Preconditioner:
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


def from_ep(table: EpProblem, normal: Normal) -> Covariance:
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


def from_prior(table: EpProblem, ratio: ArrayLike) -> Covariance:
    """Return a Gaussian about 0 that is `ratio` times as wide as the prior."""
    width = jnp.sqrt(table.square) * ratio
    axes = jnp.eye(table.rows.shape[1], dtype=table.rows.dtype)
    return Covariance(0 * axes[0], axes, jnp.full(len(axes), width), width)


@compiled
def from_draws(
    table: EpProblem, old: Preconditioner, draws: Float[Array, "chains draws n"]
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


# This fraction of the mixture is spread evenly over the modes, in case Laplace's weights are off.
_EVEN = 0.25


class Mixture(eqx.Module):
    """Gaussians in the first r of the chains' coordinates. The others are standard normal.

    Attributes:
        roots: each times its transpose is a covariance.
        log_heights: the log of each one's share over the determinant of its root.
        several: it has more than one mode, or more than one pair of mirror images.
        hops: those are all that matter. If not, hops would hide from R-hat that some are missing.
    """

    means: Float[Array, "modes r"]
    roots: Float[Array, "modes r r"]
    inverses: Float[Array, "modes r r"]
    log_shares: Float[Array, " modes"]
    log_heights: Float[Array, " modes"]
    several: Bool[Array, ""]
    hops: Bool[Array, ""]

    def _standardized(self, u: Float[Array, " n"]) -> Float[Array, "modes r"]:
        return jax.vmap(product)(self.inverses, u[None, : self.means.shape[1]] - self.means)

    def _log_terms(self, standardized: Float[Array, "modes r"]) -> Float[Array, " modes"]:
        return self.log_heights - jnp.sum(standardized**2, axis=1) / 2

    def energy(self, u: Float[Array, " n"]) -> Float[Array, ""]:
        """Return −log q(u), less the constant that a standard normal has too."""
        rest = jnp.sum(u[self.means.shape[1] :] ** 2) / 2
        return rest - jax.nn.logsumexp(self._log_terms(self._standardized(u)))

    def placed(self, key: PRNGKeyArray, standardized: Float[Array, " n"]) -> Float[Array, " n"]:
        """Carry a standard normal point into a mode that is drawn by its share."""
        mode, r = jax.random.categorical(key, self.log_shares), self.means.shape[1]
        everywhere = self.means + product(self.roots, standardized[:r])
        return standardized.at[:r].set(everywhere[mode])

    def hopped(self, key: PRNGKeyArray, u: Float[Array, " n"]) -> Float[Array, " n"]:
        """Return the proposal of a hop from u."""
        (first, second), standardized = jax.random.split(key), self._standardized(u)
        own = standardized[jax.random.categorical(first, self._log_terms(standardized))]
        return self.placed(second, u.at[: len(own)].set(own))


def mixture_of(table: EpProblem, modes: FoundModes, frame: Covariance, mirrored: bool) -> Mixture:
    """Return the mixture of these modes, in the coordinates that `frame` whitens."""

    def whitened(mode: Covariance) -> tuple[Array, ...]:
        root = product(frame.axes.T, mode.axes * mode.scales[None]) / frame.scales[:, None]
        mean = product(mode.mean, frame.axes) / frame.scales
        return mean, root, jnp.linalg.inv(root), jnp.linalg.slogdet(root)[1]

    *gaussians, log_sizes = jax.lax.map(lambda x: whitened(from_ep(table, x)), modes.normals)
    even = jnp.where(modes.log_shares > -jnp.inf, _EVEN / modes.number.astype(log_sizes.dtype), 0)
    log_shares = jax.nn.log_softmax(jnp.log((1 - _EVEN) * jnp.exp(modes.log_shares) + even))
    several = modes.number > 1 + mirrored
    found = Mixture(
        *gaussians, log_shares, log_shares - log_sizes, several, several & modes.complete
    )  # type: ignore[call-arg]
    return cast(found, jnp.float32)
