"""The free entropy with k steps of replica symmetry breaking, for any prior, factor and teacher.

    φ = AQ/2 − q̂_k V/2 − ½ Σ m_l (q_l q̂_l − q_{l−1} q̂_{l−1}) − m m̂ + G_S + α G_E

G_E is log Z(ω, V), taken through f → (1/m_l) log E exp(m_l f(ω + √(q_l − q_{l−1}) z)) from l = k
down to 1, and then averaged as in the symmetric theory with q₀. G_S is the same of log ζ(A, B),
with the conjugates. Each level is one step on one grid, so the cost is linear in k.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.models.prior import LOG_SPHERE_AREA
from jaxsl.numerics.averages import Layer, node_count
from jaxsl.numerics.derivatives import slope_and_curvature
from jaxsl.numerics.grid import GradedGrid, grid_around, log_average
from jaxsl.theory.problem import Problem
from jaxsl.theory.weights_side import Conjugates, Overlaps

# Points of the grid for each layer and once more, and nodes in a panel.
_POINTS, _NODES = 96, 32
# The grid covers this many deviations of a field. Its far ends are wrong, but hold no weight.
_REACH = 16.0
Function = Callable[[Array], Array]


class Levels(NamedTuple):
    """The order parameters of k steps.

    Attributes:
        steps: q₀, and each q_l − q_{l−1}.
        conjugate_steps: the same of q̂.
        sizes: m₁ to m_k.
        variance: V = Q − q_k.
    """

    steps: Float[Array, " levels"]
    conjugate_steps: Float[Array, " levels"]
    sizes: Float[Array, " k"]
    variance: Any
    square: Any
    precision: Any
    teacher_overlap: Any
    teacher_conjugate: Any

    @property
    def overlaps(self) -> Overlaps:
        """Return the overlaps of the outermost average."""
        m = 0.0 if self.teacher_overlap is None else self.teacher_overlap
        return Overlaps(self.steps[0], self.square - self.steps[0], m)

    @property
    def conjugates(self) -> Conjugates:
        """Return the conjugates of the outermost average."""
        own = self.precision, self.teacher_conjugate
        return Conjugates(
            self.conjugate_steps[0], *(0 * self.square if x is None else x for x in own)
        )


class Side(NamedTuple):
    """The recursion on the stabilities, or on the weights."""

    grid: GradedGrid
    bends: Sequence[Layer]
    steps: Float[Array, " k"]
    sizes: Float[Array, " k"]
    nodes: int

    def inward(self, last: Float[Array, " n"]) -> tuple[Array, Array]:
        """From f_k on the grid: f₀, and the rows f₁ to f_k."""

        def level(f: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            (variance, m), x = step, self.grid.points
            return log_average(self.grid, m * f, variance, x, self.bends, self.nodes) / m, f

        return jax.lax.scan(level, last, (self.steps, self.sizes), reverse=True)

    def smoothed(self, last: Function, x: Array) -> Array:
        """f₀(x), from the function f_k."""
        return self.grid.at(self.inward(last(self.grid.points))[0], x)


def _side(
    problem: Problem, bends: Sequence[Layer], spread: Array, steps: Array, sizes: Array, fine: Any
) -> Side:
    reach = _REACH * spread + 2 * jnp.max(jnp.abs(jnp.stack([position for position, _ in bends])))
    layers = [(position, fine * width) for position, width in bends]
    points = node_count(_POINTS * (1 + len(bends)), problem.resolution)
    grid = grid_around(layers, 2 * spread, reach, points)
    return Side(grid, bends, steps[1:], sizes, node_count(_NODES, problem.resolution))


def _bends(layers: Sequence[Layer], steps: Array, jammed: bool) -> tuple[list[Layer], float]:
    """At capacity a bend has no width. The least step gives it one, and the grid resolves less."""
    if not jammed:
        return list(layers), 1.0
    return [(position, jnp.sqrt(jnp.min(steps[1:]))) for position, _ in layers], 0.05


def stability_side(problem: Problem, levels: Levels, jammed: bool = False) -> Side:
    """The recursion for G_E."""
    norm = jnp.sqrt(levels.square)
    layers = problem.patterns.layers(levels.variance) or [(0 * norm, jnp.sqrt(levels.variance))]
    bends, fine = _bends(layers, levels.steps, jammed)
    return _side(problem, bends, norm, levels.steps, levels.sizes, fine)


def energy(
    problem: Problem, levels: Levels, last: Function, jammed: bool = False
) -> Float[Array, ""]:
    """G_E, for this f_k."""
    means = problem.patterns.cavity(levels.overlaps)[0]
    return means.average(stability_side(problem, levels, jammed).smoothed(last, means.nodes))


def _gaussian_smoothed(last: Function, levels: Levels, x: Array) -> Array:
    """f₀(x) for a quadratic f_k, which every step leaves quadratic."""
    zero, m, steps = jnp.zeros(1), levels.sizes, levels.conjugate_steps[1:]
    mean, variance = slope_and_curvature(last, zero)
    after = 1 - variance * jnp.append(jnp.cumsum((m * steps)[::-1])[::-1], 0)
    constant = jnp.sum(jnp.log1p(m * steps * variance / after[:-1]) / m) / 2
    completed = (mean + variance * x) ** 2 / after[0] - mean**2
    return last(zero) + constant + completed / (2 * variance)


def weight_entropy(
    problem: Problem, levels: Levels, last: Function, jammed: bool = False
) -> Float[Array, ""]:
    """G_S, for this f_k."""
    order, steps = levels.conjugates, levels.conjugate_steps
    fields, layers = problem.weights.fields(order)[0], problem.prior.layers(order.precision)
    if not layers:
        return fields.average(_gaussian_smoothed(last, levels, fields.nodes))
    signal = order.teacher_conjugate**2 / (problem.teacher.density if problem.teacher else 1)
    # The tilts pull a field outwards, by this much for each unit of its weight.
    spread = jnp.sqrt(steps.sum() + signal) + jnp.sqrt(levels.square) * (levels.sizes @ steps[1:])
    bends, fine = _bends(layers, steps, jammed)
    side = _side(problem, bends, spread, steps, levels.sizes, fine)
    return fields.average(side.smoothed(last, fields.nodes))


def last_functions(problem: Problem, levels: Levels) -> tuple[Function, Function]:
    """f_k of a stability and of a weight."""
    precision = levels.conjugates.precision
    log_z, log_zeta = problem.patterns.log_z, problem.weights.log_zeta
    return lambda x: log_z(x, levels.variance), lambda x: log_zeta(precision, x)


def entropy_and_energy(
    problem: Problem, levels: Levels, jammed: bool = False
) -> tuple[Array, Array]:
    """The two terms of φ = entropy + α·energy."""
    of_stability, of_weight = last_functions(problem, levels)
    q, conjugates = jnp.cumsum(levels.steps), jnp.cumsum(levels.conjugate_steps)
    products = levels.steps[1:] * conjugates[1:] + q[:-1] * levels.conjugate_steps[1:]
    coupling = levels.conjugates.precision * levels.square
    coupling -= conjugates[-1] * levels.variance + levels.sizes @ products
    total = coupling / 2 + weight_entropy(problem, levels, of_weight, jammed)
    if problem.teacher is not None:
        total -= levels.teacher_overlap * levels.teacher_conjugate
    if problem.prior.on_sphere and not jammed:
        total -= LOG_SPHERE_AREA
    return total, energy(problem, levels, of_stability, jammed)


def gammas(problem: Problem, alpha: Array, levels: Levels) -> tuple[Array, Array]:
    """α⟨f_k″²⟩ and its like for the weights, with the averages tilted by every level.

    Such an average is the response of G to a change of f_k.
    """

    def tilted(average: Callable[[Function], Array], last: Function) -> Array:
        def changed(size: Array) -> Array:
            return average(lambda x: last(x) + size * slope_and_curvature(last, x)[1] ** 2)

        return jax.jvp(changed, (jnp.zeros(()),), (jnp.ones(()),))[1]

    of_stability, of_weight = last_functions(problem, levels)
    first = alpha * tilted(lambda f: energy(problem, levels, f), of_stability)
    if not problem.prior.layers(levels.conjugates.precision):
        return first, slope_and_curvature(of_weight, jnp.zeros(1))[1][0] ** 2
    return first, tilted(lambda f: weight_entropy(problem, levels, f), of_weight)
