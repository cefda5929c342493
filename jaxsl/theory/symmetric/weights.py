"""The prior's side of the symmetric solution: the field on a weight, in each mode of the patterns.

With a covariance, Q, q and m are measured through it. A mode with the eigenvalue λ then has the
precision λA + μ, where μ holds the sphere, and the field √(λq̂) z + λm̂w₀.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.models.inferred import mean_square
from jaxsl.numerics.averages import REACH, Layer, Rule, gaussian_rule
from jaxsl.numerics.derivatives import slope_and_curvature
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.order import FullOrder

Site = tuple[Rule, Callable[[Array], Array]]
Value = TypeVar("Value")
# Gauss–Hermite nodes for a prior without layers, whose log ζ is a polynomial.
_SMOOTH_PRIOR_NODES = 32
# With this many layers the panels between them are short, and take fewer nodes.
_MANY_LAYERS, _SHORT_PANEL_NODES = 4, 32


def prior_resolution(problem: Problem, precision: Array) -> tuple[list[Layer], Array, int]:
    """The layers of log ζ(A, ·), the length on which it is smooth, and the nodes for a panel."""
    layers = list(problem.model.prior.layers(precision))
    if not layers:
        return layers, jnp.sqrt(jnp.maximum(precision, 1)), problem.nodes(_SMOOTH_PRIOR_NODES)
    nodes = problem.nodes() if len(layers) < _MANY_LAYERS else problem.nodes(_SHORT_PANEL_NODES)
    return layers, jnp.min(jnp.stack([width for _, width in layers])), nodes


def field_mixture(
    problem: Problem, variance: Array, signal: Array, fold: bool
) -> list[tuple[Any, Any, Array]]:
    """The share, mean and variance of each Gaussian in signal·w₀ + √variance·z.

    With `fold`, one Gaussian stands for a pair that mirror each other.
    """
    teacher = problem.teacher
    if teacher is None:
        return [(1.0, 0.0, variance)]
    signal, off = signal / jnp.sqrt(teacher.density), (1 - teacher.density, 0.0, variance)
    if not teacher.binary:
        return [off, (teacher.density, 0.0, variance + signal**2)]
    means = [signal] if fold else [signal, -signal]
    return [off, *((teacher.density / len(means), mean, variance) for mean in means)]


def field_rule(problem: Problem, order: FullOrder) -> Rule:
    """The law of the field B on one weight."""
    layers, scale, nodes = prior_resolution(problem, order.total_precision)

    def component(share: Any, mean: Any, variance: Array) -> Rule:
        even = problem.model.prior.mirror_symmetric and isinstance(mean, float)
        # A few weights beyond a distant layer can carry the norm, so the rule reaches past it.
        far = [(position - mean) ** 2 / jnp.maximum(variance, 1e-30) for position, _ in layers]
        reach = jnp.sqrt(REACH**2 + jnp.minimum(jnp.max(jnp.array([0.0, *far])), REACH**2))
        # Near the mean, log ζ is smooth over a good part of the way to the nearest layer.
        clear = [width + jnp.abs(position - mean) / 4 for position, width in layers]
        rule = gaussian_rule(
            mean, variance, layers, jnp.min(jnp.array(clear or [scale])), nodes, reach, even
        )
        return Rule(rule.nodes, share * rule.weights)

    variance, signal = order.conjugate, order.teacher_conjugate
    if problem.bias:
        square = mean_square(problem.model.prior, jnp.float64)
        variance, signal = variance + problem.bias / square, signal + problem.bias / square**0.5
    mixture = field_mixture(problem, variance, signal, problem.model.prior.mirror_symmetric)
    parts = [component(*part) for part in mixture]
    return Rule(*map(jnp.concatenate, zip(*parts, strict=True)))


def mode_orders(problem: Problem, order: FullOrder) -> FullOrder:
    """The conjugates of each mode, along a leading axis."""
    assert problem.modes is not None
    values = problem.modes.nodes
    precision = values * order.total_precision + (
        0 if order.multiplier is None else order.multiplier
    )
    signal = None if order.teacher_conjugate is None else values * order.teacher_conjugate
    return FullOrder(0 * values, values * order.conjugate, precision, None, signal)


def mean_over_modes(
    problem: Problem, order: FullOrder, function: Callable[[FullOrder], Value]
) -> Value:
    """Of a function of one mode's conjugates."""
    if (modes := problem.modes) is None:
        return function(order)
    return jax.tree.map(modes.average, jax.vmap(function)(mode_orders(problem, order)))


def prior_site(problem: Problem, order: FullOrder) -> Site:
    """The law of the field on √λ·w, over all modes, and the log partition at those nodes."""
    if (modes := problem.modes) is None:
        return field_rule(problem, order), lambda x: problem.log_zeta(order.total_precision, x)
    own, roots = mode_orders(problem, order), jnp.sqrt(modes.nodes)[:, None]
    nodes, weights = jax.vmap(lambda one: field_rule(problem, one))(own)

    def log_partition(x: Array) -> Array:
        return jax.vmap(problem.log_zeta)(own.precision, roots * x.reshape(nodes.shape)).ravel()

    return Rule((nodes / roots).ravel(), (weights * modes.weights[:, None]).ravel()), log_partition


def plain_overlaps(problem: Problem, order: FullOrder) -> FullOrder:
    """With Q, q and m as w·w′/N, and not measured through the covariance."""
    if problem.modes is None:
        return order

    def of_mode(one: FullOrder) -> tuple[Array, Array, Any]:
        def log_zeta(field: Array) -> Array:
            return problem.log_zeta(one.total_precision, field)

        def mean_log(signal: Array) -> Array:
            fields = field_rule(problem, one._replace(teacher_conjugate=signal))
            return fields.average(log_zeta(fields.nodes))

        fields = field_rule(problem, one)
        mean, variance = slope_and_curvature(log_zeta, fields.nodes)
        m = None if problem.teacher is None else jax.grad(mean_log)(one.teacher_conjugate)
        return fields.average(mean**2), fields.average(variance), m

    q, variance, m = mean_over_modes(problem, order, of_mode)
    return order._replace(overlap=q, self_overlap=q + variance, teacher_overlap=m)
