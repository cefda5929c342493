"""The distribution of the stabilities, with replica symmetry broken."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.models.factor import allows
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.smoothing import grid_around, log_average
from jaxsl.numerics.tails import log_cdf
from jaxsl.theory.broken.free_entropy import Levels, stability_side
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.free_entropy import label_gain


@compiled
def densities(problem: Problem, alpha: Array, levels: Levels, s: Array) -> Array:
    """The law of the field is carried outwards through the levels, by the step that made the f_l.

    A level takes P to P′(y) = exp(m f′(y)) E[P exp(−m f)](y + √Δ z). The stability is one more
    level, with m = 1, f′ = log ψ and Δ = V.
    """
    side, gain = stability_side(problem, levels), label_gain(problem, alpha, levels.outermost)
    first, reach = levels.steps[0] + 1e-9 * levels.square, side.grid.points[-1]
    # The outermost field bends at 0, by its label or by its own narrowness.
    bends = [*side.bends, (0 * first, jax.lax.rsqrt(1 / first + (0 if gain is None else gain**2)))]
    grid = grid_around(
        bends, 2 * jnp.sqrt(levels.square), reach, side.grid.points.size + problem.nodes(120)
    )
    side, x = side._replace(grid=grid), grid.points
    outer, rows = side.inward(problem.log_z(x, levels.variance))
    law = -(x**2) / (2 * first) - jnp.log(2 * jnp.pi * first) / 2
    law += 0 if gain is None else jnp.log(2) + log_cdf(gain * x)

    def level(law: Array, step: tuple[Array, ...]) -> tuple[Array, None]:
        variance, m, before, after = step
        return m * after + log_average(grid, law - m * before, variance, x, bends, side.nodes), None

    befores = jnp.concatenate([outer[None], rows[:-1]])
    law, _ = jax.lax.scan(level, law, (side.steps, side.sizes, befores, rows))
    factor, flat = problem.model.factor, s.ravel()
    present = allows(factor, flat) & (jnp.abs(flat) < reach / 2)
    lower, upper = (jnp.clip(end, -reach / 2, reach / 2) for end in factor.support)
    safe = jnp.where(present, flat, lower + (upper - lower) / 100)
    logs = log_average(grid, law - rows[-1], levels.variance, safe, bends, side.nodes)
    absent = jnp.where(jnp.isnan(flat), flat, 0) + 0 * first
    return jnp.where(present, jnp.exp(factor.log_weight(safe) + logs), absent).reshape(s.shape)
