"""From a problem to its whitened target. Only this step needs float64."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from jaxsl.inference.ep import Approximation, propagate
from jaxsl.inference.mode_search import FoundModes, needs_search, search
from jaxsl.inference.patterns import product
from jaxsl.inference.sites import fixed_stiffness
from jaxsl.inference.table import Table, make_table
from jaxsl.models.factor import hull, is_stepwise
from jaxsl.models.inferred import limits
from jaxsl.models.instance import Instance, offsets_of
from jaxsl.models.model import Model, is_convex, is_mirrored
from jaxsl.models.parameters import cast
from jaxsl.models.unlisted import has_peaks
from jaxsl.numerics.compiling import compiled, is_traced
from jaxsl.numerics.control import when
from jaxsl.numerics.float64 import float64
from jaxsl.numerics.hardware import brought_here
from jaxsl.sampling.mcmc.collision import is_curved
from jaxsl.sampling.mcmc.whitened import preconditioner as covariances
from jaxsl.sampling.mcmc.whitened.mixture import mixture_of
from jaxsl.sampling.mcmc.whitened.preconditioner import Covariance, preconditioner_of
from jaxsl.sampling.mcmc.whitened.target import Shape, WhitenedTarget
from jaxsl.sampling.mcmc.whitened.walls import all_walls, nearest
from jaxsl.sampling.outcome import Trajectory
from jaxsl.sampling.sampler import Driver, Source, Target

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

    table: Table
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
def _whitened(shape: Shape, table: Table, covariance: Covariance) -> tuple[WhitenedTarget, Array]:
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
    shape: Shape, table: Table, found: Approximation, modes: FoundModes | None, mirrored: bool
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
        table = make_table(model, instance, source.patterns.shape[0])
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
    table: Table, driver: Driver, target: WhitenedTarget, draws: Array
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
