"""New values for the weights, from kernels that are reversible under the prior alone."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxsl.models.declared import Atoms, bounds
from jaxsl.models.inferred import atoms_of
from jaxsl.models.prior import Prior
from jaxsl.numerics.tails import LOG_SQRT_2PI, log_pdf


def _pick(key: PRNGKeyArray, values: Array, log_masses: Array) -> Array:
    """One value from each column."""
    masses = jnp.cumsum(jnp.exp(log_masses - log_masses.max(axis=0, keepdims=True)), axis=0)
    level = masses[-1:] * jax.random.uniform(key, (1, masses.shape[1]), masses.dtype)
    index = jnp.sum(masses[:-1] <= level, axis=0, keepdims=True)
    return jnp.take_along_axis(values, index, axis=0)[0]


class Proposals(eqx.Module):
    """A prior's atoms, and a Gaussian that is like the rest of it, the slab.

    Attributes:
        widest: the variance of the whole prior, or of its slab if that is more.
        slab: the log of its mass, its mean and its deviation. None for a discrete prior.
    """

    prior: Prior
    atoms: Atoms
    widest: Float[Array, ""]
    slab: Float[Array, "3"] | None

    def __init__(self, prior: Prior) -> None:
        zero, atoms = jnp.zeros(1, jnp.float32), atoms_of(prior, jnp.float32)
        (mean,), (variance,) = prior.moments(zero, zero)
        self.prior, self.atoms, self.widest, self.slab = prior, atoms, variance, None
        if not prior.discrete:
            total = prior.log_partition(zero, zero)[0]
            shares = jnp.exp(atoms.log_masses - total)
            share = jnp.maximum(1 - shares.sum(), 1e-6)
            centre = (mean - jnp.sum(shares * atoms.values)) / share
            rest = variance + (mean - centre) ** 2 - jnp.sum(shares * (atoms.values - centre) ** 2)
            spread = jnp.maximum(rest / share, 1e-4 * variance)
            self.widest = jnp.maximum(variance, spread)
            self.slab = jnp.stack([total + jnp.log(share), centre, jnp.sqrt(spread)])

    def _on_atom(self, w: Array) -> Bool[Array, " n"]:
        return self.atoms.nearest(w) == w

    def _log_density(self, w: Array) -> Array:
        held = jnp.clip(w, *bounds(self.prior))
        return jnp.where(held == w, self.prior.log_weight(held), -jnp.inf)

    def _columns(self, n: int) -> list[Array]:
        return [jnp.repeat(x[:, None], n, axis=1) for x in self.atoms]

    def fresh(self, key: PRNGKeyArray, n: int) -> Float[Array, " n"]:
        """Independent draws of the atoms and the Gaussian."""
        (values, log_masses), keys = self._columns(n), jax.random.split(key)
        if self.slab is not None:
            log_mass, mean, deviation = self.slab
            drawn = mean + deviation * jax.random.normal(keys[1], (1, n), jnp.float32)
            values = jnp.vstack([values, drawn])
            log_masses = jnp.vstack([log_masses, jnp.full((1, n), log_mass)])
        return _pick(keys[0], values, log_masses)

    def log_ratio(self, w: Float[Array, " n"]) -> Float[Array, " n"]:
        """Of the prior to the law of `fresh`."""
        if self.slab is None:
            return jnp.zeros_like(w)
        log_mass, mean, deviation = self.slab
        stand_in = log_mass + log_pdf((w - mean) / deviation) - jnp.log(deviation)
        return jnp.where(self._on_atom(w), 0, self._log_density(w) - stand_in)

    def nearby(self, key: PRNGKeyArray, w: Float[Array, " n"], reach: Array) -> Float[Array, " n"]:
        """Blur each weight by its `reach`, and draw it again from the prior given the blur.

        Two points stand for the slab, and one of them is the weight itself if it is there. That
        keeps the draw exact (Andrieu, Doucet and Holenstein, J. R. Stat. Soc. B 72, 269).
        """
        (values, log_masses), keys = self._columns(w.size), jax.random.split(key)
        noise = jax.random.normal(keys[1], (1 if self.slab is None else 3, w.size), w.dtype)
        blurred = w + reach * noise[0]
        log_masses -= ((values - blurred[None]) / reach[None]) ** 2 / 2
        if self.slab is not None:
            points = blurred[None] + reach[None] * noise[1:]
            points = points.at[0].set(jnp.where(self._on_atom(w), points[0], w))
            own = self._log_density(points) + jnp.log(reach)[None] + LOG_SQRT_2PI - math.log(2)
            values, log_masses = jnp.vstack([values, points]), jnp.vstack([log_masses, own])
        return _pick(keys[0], values, log_masses)
