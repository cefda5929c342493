"""A model with a density as the chains see it: whitened, and in float32."""

import dataclasses
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxsl.inference.patterns import product
from jaxsl.models.factor import allows, is_hard, log_weight_in_hull
from jaxsl.numerics.derivatives import softplus
from jaxsl.sampling.mcmc.kernel import ChainTarget, folded, normals
from jaxsl.sampling.mcmc.whitened.mixture import Mixture
from jaxsl.sampling.mcmc.whitened.preconditioner import Preconditioner
from jaxsl.sampling.mcmc.whitened.walls import Walls


class Tempering(NamedTuple):
    """A point on SMC's path from the preconditioner's Gaussian to the model."""

    shift: Float[Array, ""]  # how far out the hard walls are, in deviations
    closing: Float[Array, ""]  # and how far they may come in during a move
    share: Float[Array, ""]  # of the model in the energy, the rest being the Gaussian's


class Shape(NamedTuple):
    """What a program is specific to.

    Attributes:
        flat: every wall is a plane.
        two_sided: a stability may have either sign, so −w may be a mode too.
        scattered: there may be further modes, and so few weights that blind draws can hit them.
        peaked: the prior has several peaks, between which single weights leap.
        one_state: of two mirror states, only the one at the preconditioner's centre is kept, with
            twice its weight. That leaves Z as it is, and SMC then has no second mode to miss.
    """

    flat: bool
    two_sided: bool
    scattered: bool
    peaked: bool = False
    one_state: bool = False


class WhitenedTarget(ChainTarget):
    """A position is nearly standard normal about `preconditioner.centre`.

    Attributes:
        rows: row·u/radius − offset is a stability. None for a factor that has no slope.
        present: which of those count.
        stiffness: v has the weight exp(−stiffness·‖v‖²/2), from the lift or a Gaussian prior.
        limits: the bounds of a weight.
        guards: how far inside each constraint a move has to end, for the patterns.
        coarseness: the largest guard over the deviation of its stability.
        mixture: the measure's modes, if it has several. The chains then start from it, and so does
            SMC's path.
    """

    preconditioner: Preconditioner
    rows: Float[Array, "m r"] | None
    offsets: Float[Array, " m"]
    present: Bool[Array, " m"]
    walls: Walls | None
    stiffness: Float[Array, ""]
    limits: Float[Array, "2"]
    guards: Float[Array, " m"]
    coarseness: Float[Array, ""]
    shape: Shape = eqx.field(static=True)
    tempering: Tempering | None = None
    mixture: Mixture | None = None

    @property
    def weighed(self) -> bool:
        """Whether the prior has a slope beyond the stiffness."""
        prior = self.model.prior
        return not prior.uniform_on_support and prior.gaussian_scale is None

    def weights(self, positions: Array) -> Float[Array, "chains n"]:
        return jax.vmap(self.preconditioner.weights)(positions)

    def positions(self, weights: Array) -> Float[Array, "chains n"]:
        return jax.vmap(self.preconditioner.position)(weights)

    def start(self, keys: PRNGKeyArray, weights: Array | None) -> Float[Array, "chains n"]:
        centre = self.preconditioner.centre
        noise = normals(keys, centre.size)
        drawn = centre[None] + noise
        if (mixture := self.mixture) is not None:
            drawn = jnp.where(
                mixture.several, jax.vmap(mixture.placed)(folded(keys, 1), noise), drawn
            )
        if weights is None:
            return drawn
        given, rows = self.positions(weights), slice(len(weights))
        return drawn.at[rows].set(jnp.where(self.allows(given)[:, None], given, drawn[rows]))

    # Hard constraints.

    def _gaps(self, walls: Walls, u: Float[Array, " n"]) -> Float[Array, " walls"]:
        return (
            walls.forward(u) / (1 if walls.flat else self.preconditioner.radius(u)) - walls.levels
        )

    def depths(self, positions: Array) -> Float[Array, " chains"]:
        """How far each is beyond the worst of the near hard walls."""
        if (walls := self.walls) is None:
            return jnp.full(len(positions), -jnp.inf, jnp.float32)
        gaps = jax.vmap(lambda u: self._gaps(walls, u))(positions)
        return jnp.max(-gaps, axis=1, where=walls.hard[None], initial=-jnp.inf)

    def allows(self, positions: Array) -> Bool[Array, " chains"]:
        if self.tempering is not None:
            return self.depths(positions) < self.tempering.shift
        prior, factor = self.model.prior, self.model.factor

        def one(w: Array) -> Array:
            held = prior.contains(w) & jnp.all((w >= self.limits[0]) & (w <= self.limits[1]))
            if not is_hard(factor):
                return held
            s = self.patterns.stabilities(w)
            allowed = allows(factor, s - self.guards) & allows(factor, s + self.guards)
            return jnp.all(allowed, where=self.patterns.present) & held

        return jax.vmap(one)(self.weights(positions))

    def tempered_walls(self) -> Walls | None:
        """Where they stand, and how high the jumps are, at this point of the path."""
        if (walls := self.walls) is None or self.tempering is None:
            return walls
        shift, _, share = self.tempering
        jumps = None if walls.jumps is None else jnp.where(walls.hard, jnp.inf, share * walls.jumps)
        levels = walls.levels - jnp.where(walls.hard, shift, 0)
        return dataclasses.replace(walls, levels=levels, jumps=jumps)

    # The energy, which is minus the log density on the support.

    def _slopes(self, u: Float[Array, " n"]) -> Array:
        """One chain's terms beyond the stiffness and the jumps."""
        terms = [u[:0]]
        if self.weighed:
            w = jnp.clip(self.preconditioner.weights(u), *self.limits)
            terms += [self.model.prior.log_weight(w)]
        if self.rows is not None:
            direction = u[: self.rows.shape[1]] / self.preconditioner.radius(u)
            # log ψ may have no slope at a row of zeros, and the inner choice keeps that NaN out.
            s = jnp.where(self.present, product(direction, self.rows.T) - self.offsets, 0)
            terms += [jnp.where(self.present, log_weight_in_hull(self.model.factor, s), 0)]
        if self.shape.one_state:  # its share of the Gaussian and the mirror image of that
            terms += [math.log(2) - softplus(-2 * product(u, self.preconditioner.centre))[None]]
        return -jnp.concatenate(terms)

    def _jumps(self, positions: Array) -> Float[Array, " chains"]:
        if (walls := self.walls) is None or walls.jumps is None:
            return jnp.zeros(len(positions), jnp.float32)
        below = jax.vmap(lambda u: self._gaps(walls, u))(positions) < 0
        return jnp.sum(jnp.where(below & ~walls.hard[None], walls.jumps[None], 0), axis=1)

    def _tempered(self, models: Array, gaussians: Array) -> Array:
        if self.tempering is None:
            return models
        share = self.tempering.share  # at 0 the chains may be where the model gives NaN
        return jnp.where(share > 0, share * models, 0) + (1 - share) * gaussians

    def energy(self, positions: Array) -> Float[Array, " chains"]:
        """The model's own."""
        squares = self.stiffness * (self.preconditioner.scales[None] * positions) ** 2
        slopes = jnp.sum(jax.vmap(self._slopes)(positions), axis=1)
        return jnp.sum(squares, axis=1) / 2 + slopes + self._jumps(positions)

    def excess(self, positions: Array) -> Float[Array, " chains"]:
        """Return the model's energy less that of the density at which SMC's path starts."""
        if self.mixture is not None:
            return self.energy(positions) - jax.vmap(self.mixture.energy)(positions)
        squares = (positions - self.preconditioner.centre[None]) ** 2
        return self.energy(positions) - jnp.sum(squares, axis=1) / 2

    def smooth_rise(self, first: Array, last: Array) -> Float[Array, " chains"]:
        """`rise` without the jumps. It goes term by term, as sums may be too large for float32."""
        scales, centre = self.preconditioner.scales[None], self.preconditioner.centre[None]
        slopes = jax.vmap(self._slopes)(last) - jax.vmap(self._slopes)(first)
        squares = self.stiffness * scales**2 * (last - first) * (last + first)
        gaussians = jnp.sum((last - first) * (last + first - 2 * centre), axis=1) / 2
        if self.mixture is not None:
            gaussians = jax.vmap(self.mixture.energy)(last) - jax.vmap(self.mixture.energy)(first)
        return self._tempered(jnp.sum(squares, axis=1) / 2 + jnp.sum(slopes, axis=1), gaussians)

    def rise(self, first: Array, last: Array) -> Float[Array, " chains"]:
        """The energy at the last positions less that at the first."""
        jumps = self._jumps(last) - self._jumps(first)
        return self.smooth_rise(first, last) + self._tempered(jumps, 0 * jumps)

    def gradient(self, positions: Array, valid: Array) -> Float[Array, "chains n"]:
        """Of the energy. Chains that are not valid feel only the stiffness."""
        scales, centre = self.preconditioner.scales[None], self.preconditioner.centre[None]
        slopes = jax.vmap(jax.grad(lambda u: jnp.sum(self._slopes(u))))(positions)
        models = jnp.where(valid[:, None], slopes, 0) + self.stiffness * scales**2 * positions
        if self.mixture is not None and self.tempering is not None:
            return self._tempered(models, jax.vmap(jax.grad(self.mixture.energy))(positions))
        return self._tempered(models, positions - centre)
