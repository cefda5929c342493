"""A model with a density as the chains see it: whitened, and in float32.

From a problem to its whitened target. Only this step needs float64.
"""

import dataclasses
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxsl.backend.compiling import compiled, is_traced
from jaxsl.backend.hardware import brought_here, float64
from jaxsl.backend.loops import when
from jaxsl.inference.ep import Approximation, propagate
from jaxsl.inference.modes import FoundModes, needs_search, search
from jaxsl.inference.sites import EpProblem, ep_problem, fixed_stiffness
from jaxsl.mcmc import preconditioner as covariances
from jaxsl.mcmc.collision import Walls, all_walls, is_curved, nearest
from jaxsl.mcmc.kernel import ChainTarget, folded, normals
from jaxsl.mcmc.preconditioner import (
    Covariance,
    Mixture,
    Preconditioner,
    mixture_of,
    preconditioner_of,
)
from jaxsl.models.factor import allows, hull, is_hard, is_stepwise, log_weight_in_hull
from jaxsl.models.inferred import limits
from jaxsl.models.instance import Instance, offsets_of
from jaxsl.models.model import Model, is_convex, is_mirrored
from jaxsl.models.parameters import cast
from jaxsl.models.unlisted import has_peaks
from jaxsl.numerics.derivatives import softplus
from jaxsl.patterns.linear_map import product
from jaxsl.stage import Driver, Source, Target, Trajectory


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


# Past this `coarseness` of a target, the guards cut a share of the measure that could be seen.
COARSE = 0.03
# A move has to end several rounding errors inside the constraints, so that the sample is still
# inside when it is checked in float64. This is that of one term in a stability.
_ROUNDING = float(np.finfo(np.float32).eps)
_MOST_EP_ITERATIONS = 120
# How many moves the chains get to find a solution: usually, and after EP collapsed.
_SEARCH, _HOPELESS_SEARCH = 24, 2
# Up to this many weights, draws from the prior can hit a mode that no trajectory would get to.
FEW_WEIGHTS = 8


class Setup(NamedTuple):
    """What all batches start from. The trajectory is EP's estimate, which stays at t = 0."""

    table: EpProblem
    modes: FoundModes | None
    approximation: Approximation
    target: WhitenedTarget
    trajectory: Trajectory
    patience: Int[Array, ""]


def _shape(model: Model, instance: Instance) -> Shape:
    """What a trace hides is taken to be the general case."""
    multimodal = not is_convex(model, instance)
    scattered = multimodal and instance.n <= FEW_WEIGHTS
    peaked = not (model.prior.on_sphere or is_traced(model.prior)) and has_peaks(model.prior)
    ends, support = limits(model.prior), hull(model.factor)
    # With data for each row, each may have walls of its own.
    if model.factor.per_row or is_traced(ends, support, model.factor.breaks, instance.offsets):
        return Shape(not model.prior.on_sphere, multimodal, scattered, peaked)
    zero = -offsets_of(instance)[np.isfinite(offsets_of(instance))]  # the stabilities of w = 0
    curved = is_curved(model.factor) or zero.any() or any(0 < abs(end) < np.inf for end in ends)
    two_sided = ends[0] < 0 and np.all((float(support[0]) < zero) & (zero < float(support[1])))
    flat = not (model.prior.on_sphere and curved)
    return Shape(flat, multimodal and bool(two_sided), scattered, peaked)


@compiled
def _whitened(
    shape: Shape, table: EpProblem, covariance: Covariance
) -> tuple[WhitenedTarget, Array]:
    """With all its walls, and how many of them are near. `_completed` adds the problem."""
    prior, root = table.model.prior, covariance.axes * covariance.scales[None]
    rows, centre = product(table.rows, root), product(covariance.mean, covariance.axes)
    squares = table.to_weights(covariance.mean) ** 2
    squares += table.variances(root, covariance.free_scale**2)
    terms = jnp.sum(table.to_weights(table.rows) ** 2 * squares[None], axis=1) + table.offsets**2
    rounding = _ROUNDING * (2 + table.n**0.5 / 2)
    held, errors = rows, rounding * jnp.sqrt(terms)
    if any(end is not None for end in table.limits):
        held, errors = jnp.vstack([rows, root]), jnp.append(errors, rounding * jnp.sqrt(squares))
    walls, near, count = all_walls(table, held, centre / covariance.scales, shape.flat)
    # Away from the walls only the rounding itself matters, which is far less than a guard.
    lengths = jnp.linalg.norm(held, axis=1)
    shares = jnp.where(near, 1, 0.1) * jnp.where(lengths == 0, 0, errors / lengths)
    ends = [far if x is None else x for x, far in zip(table.limits, (-np.inf, np.inf), strict=True)]
    stiffness = fixed_stiffness(table)
    if prior.gaussian_scale is None:
        stiffness = jnp.full_like(stiffness, prior.on_sphere)
    target = WhitenedTarget(
        None,  # type: ignore[arg-type]
        None,  # type: ignore[arg-type]
        preconditioner_of(table, covariance),
        None if is_stepwise(table.model.factor) else rows,
        table.offsets,
        table.present,
        walls,
        stiffness,
        jnp.array(ends),
        errors[: len(rows)],
        jnp.max(shares),
        shape,
    )
    return cast(target, jnp.float32), count


def _completed(problem: Target, target: WhitenedTarget, near: Array, least: int) -> WhitenedTarget:
    """With at least this many walls. A program would have copied the patterns to return them."""
    walls = None if target.walls is None else nearest(target.walls, near, least)
    return dataclasses.replace(target, model=problem.model, patterns=problem.patterns, walls=walls)


@compiled
def _from_ep(
    shape: Shape, table: EpProblem, found: Approximation, modes: FoundModes | None, mirrored: bool
) -> tuple[tuple[WhitenedTarget, Array], Trajectory, Array]:
    zero, overlap = jnp.float32(0), jnp.float32(jnp.sum(found.normal.mean**2) / table.n)
    figures = zero, overlap, zero, found.iterations, found.converged
    patience = jnp.where(found.collapsed, jnp.int32(_HOPELESS_SEARCH), _SEARCH)
    covariance = covariances.from_ep(table, found.normal)
    target, near = _whitened(shape, table, covariance)
    if modes is not None:
        target = dataclasses.replace(target, mixture=mixture_of(table, modes, covariance, mirrored))
    return (target, near), Trajectory._make(x[None] for x in figures), patience


def set_up(source: Source, tolerance: float) -> Setup:
    """Run EP at the heaviest mode that can be found, and whiten the problem by it.

    Under a trace without x64, that is in float32.
    """
    model, instance = source.model, source.instance
    problem = Target(source.rounded_model, source.patterns)
    mirrored = is_mirrored(model, instance.offsets)
    with float64(not source.traced):
        table = ep_problem(model, instance, source.patterns.shape[0])
        modes = search(table, mirrored) if needs_search(model) else None
        limits = np.array(tolerance), np.int32(_MOST_EP_ITERATIONS)
        found = propagate(table, *limits, None if modes is None else modes.heaviest)
        whitened, *others = _from_ep(_shape(model, instance), table, found, modes, mirrored)
    (target, near), others = brought_here((whitened, others))
    if not (source.traced or target.mixture is None or target.mixture.several):
        target = dataclasses.replace(target, mixture=None)
    return Setup(table, modes, found, _completed(problem, target, near, 0), *others)  # type: ignore[arg-type]


def at_the_prior(setup: Setup, width: float = 1.0) -> WhitenedTarget:
    """Return the target with every wall, and a Gaussian about 0 in the place of EP's.

    That Gaussian is `width` times as wide as the prior.
    """
    with float64():
        covariance = compiled(covariances.from_prior)(setup.table, np.array(width))
        whitened = _whitened(setup.target.shape, setup.table, covariance)
    return _completed(setup.target, *brought_here(whitened), 2**62)


@compiled
def _unless(flag: Array, exception: Array) -> Array:
    return flag & ~exception


def refitted(
    table: EpProblem, driver: Driver, target: WhitenedTarget, draws: Array
) -> tuple[WhitenedTarget, ArrayLike]:
    """Return the target whose preconditioner fits these draws, and whether that is a new one.

    Chains that hop between modes keep theirs, since a fit to all modes would suit none.
    """

    wide = table.rows.dtype == jnp.float64

    def whitened(old: WhitenedTarget) -> WhitenedTarget:
        with float64(wide):
            new = _whitened(old.shape, table, covariance)
        walls = 0 if old.walls is None else len(old.walls.rows)
        return dataclasses.replace(_completed(old, *brought_here(new), walls), mixture=old.mixture)

    with float64(wide):
        covariance, misfit = driver.call(
            covariances.from_draws, table, target.preconditioner, draws
        )
    if target.mixture is not None:
        misfit = driver.call(_unless, brought_here(misfit), target.mixture.hops)
    return when(driver.read(misfit), whitened, target), misfit
