"""A Gaussian for each mode of a measure, and the hop that carries a chain from one to another.

A hop keeps a chain's place within its mode: u′ = μ_b + L_b·L_a⁻¹·(u − μ_a). The mode a is drawn by
its responsibility for u, and b by its share. With q the mixture's density and π the measure's, a
Metropolis test of π(u′)q(u)/π(u)q(u′) makes that exact. So each mode gets its true share of the
chains, whatever the shares of the mixture.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxsl.inference.mode_search import FoundModes
from jaxsl.inference.patterns import product
from jaxsl.inference.table import Table
from jaxsl.models.parameters import cast
from jaxsl.sampling.mcmc.whitened.preconditioner import Covariance, from_ep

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


def mixture_of(table: Table, modes: FoundModes, frame: Covariance, mirrored: bool) -> Mixture:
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
