"""The distribution of the stabilities, with replica symmetry broken."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.models.factor import allows, inner_point
from jaxsl.numerics.averages import node_count
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.smoothing import grid_around, log_average
from jaxsl.numerics.tails import log_cdf
from jaxsl.theory.broken.free_entropy import Levels, stability_side
from jaxsl.theory.problem import Problem


@compiled
def densities(problem: Problem, levels: Levels, s: Array) -> Array:
    """The law of the field is carried outwards through the levels, by the step that made the f_l.

    A level takes P to P′(y) = exp(m f′(y)) E[P exp(−m f)](y + √Δ z). The stability is one more
    level, with m = 1, f′ = log ψ and Δ = V.
    """
    side, gain = stability_side(problem, levels), problem.patterns.label_gain(levels.overlaps)
    first, reach = levels.steps[0] + 1e-9 * levels.square, side.grid.points[-1]
    # The outermost field bends at 0, by its label or by its own narrowness.
    bends = [*side.bends, (0 * first, jax.lax.rsqrt(1 / first + (0 if gain is None else gain**2)))]
    points = side.grid.points.size + node_count(120, problem.resolution)
    grid = grid_around(bends, 2 * jnp.sqrt(levels.square), reach, points)
    side, x = side._replace(grid=grid), grid.points
    outer, rows = side.inward(problem.patterns.log_z(x, levels.variance))
    law = -(x**2) / (2 * first) - jnp.log(2 * jnp.pi * first) / 2
    law += 0 if gain is None else jnp.log(2) + log_cdf(gain * x)

    def level(law: Array, step: tuple[Array, ...]) -> tuple[Array, None]:
        variance, m, before, after = step
        return m * after + log_average(grid, law - m * before, variance, x, bends, side.nodes), None

    befores = jnp.concatenate([outer[None], rows[:-1]])
    law, _ = jax.lax.scan(level, law, (side.steps, side.sizes, befores, rows))
    factor, flat = problem.factor, s.ravel()
    present = allows(factor, flat) & (jnp.abs(flat) < reach / 2)
    safe = jnp.where(present, flat, inner_point(factor))
    logs = log_average(grid, law - rows[-1], levels.variance, safe, bends, side.nodes)
    absent = jnp.where(jnp.isnan(flat), flat, 0) + 0 * first
    return jnp.where(present, jnp.exp(factor.log_weight(safe) + logs), absent).reshape(s.shape)
