"""The free entropy of the tilted measure (Demyanenko et al., arXiv 2502.16292, section 4.3).

    φ_t(q) = min over λ of [(t − r̂ − λ) q/2 + G_S(λ)] + α G_E(q)

G_S and G_E are one construction, on the prior and on the factor: spread the untilted field by a
Gaussian, weight it by the new partition function, and average the log of that function. The
stationary points of every φ_t lie on one curve, which λ runs along.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.models.inferred import atoms_of
from jaxsl.numerics.averages import REACH, Layer, Rule, tilted_average
from jaxsl.numerics.derivatives import slope_and_curvature
from jaxsl.numerics.grid import GradedGrid
from jaxsl.numerics.loop_derivatives import constant
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.free_entropy import prior_resolution
from jaxsl.theory.symmetric.order import FullOrder
from jaxsl.theory.symmetric.stability import sites

# A factor without a closed form is integrated at this many means, and interpolated between them.
_TABLE_POINTS = 512
# For discrete weights Q − q falls as exp(−grain·λ/2), on a scale that does not depend on r.
_DISCRETE_UNIT = 1.5
# A point whose `error` is above this is refused.
QUADRATURE_TOLERANCE = 1e-5


class _Side(NamedTuple):
    """The untilted field on a weight or on a stability, and its log partition there."""

    rule: Rule
    values: Array
    response: tuple[Array, Array]

    def spread(
        self,
        log_f: Callable[[Array], Array],
        variance: Array,
        resolution: tuple[list[Layer], Array, int],
        even: bool = False,
    ) -> tuple[Array, Array]:
        """G, less its tangent at variance 0; and an estimate of the quadrature's error.

        The spread must give back the untilted partition function, and the error is its defect.
        """
        tilted = jax.vmap(
            lambda x, response: tilted_average(log_f, x, variance, response, *resolution, even)
        )(self.rule.nodes, self.response)
        weights = jnp.abs(self.rule.weights)
        defect = jnp.sum(weights * jnp.abs(tilted.log_mass - self.values)) / (
            jnp.sum(weights) + 1e-300
        )
        return self._curved(tilted.mean_log, variance), defect

    def spread_gaussian(
        self, log_f: Callable[[Array], Array], variance: Array
    ) -> tuple[Array, Array]:
        """`spread` for a quadratic `log_f`, where the field's mean and variance suffice."""
        slope, curvature = self.response
        mean = self.rule.nodes + variance * slope
        spread = variance * (1 + variance * curvature)
        mean_log = log_f(mean) + spread * slope_and_curvature(log_f, mean)[1] / 2
        return self._curved(mean_log, variance), jnp.zeros(())

    def _curved(self, mean_log: Array, variance: Array) -> Array:
        # At a saddle point the tangent's slope is r/2 for the prior and r̂/2 for the factor. Taken
        # in this form, it also cancels while Newton's method is still on its way there.
        return self.rule.average(mean_log - self.values - variance * self.response[0] ** 2 / 2)


class Stationary(NamedTuple):
    """A stationary point of φ_t. Its height over q = r is t(q − r)/2 + gain − cost."""

    overlap: Array  # q
    time: Array  # t = λ − pull
    pull: Array  # what the patterns add to λ
    gain: Array
    cost: Array
    error: Array  # of the quadrature


class Curve(eqx.Module):
    """The tilted measures that start from one saddle point. A teacher acts only through that.

    Points are named by a depth ℓ ≥ 0, which is about log((1 − r)/(1 − q)) on the sphere.
    """

    problem: Problem
    order: FullOrder
    grain: Array | None
    factor: _Side
    prior: _Side

    def __init__(self, problem: Problem, alpha: Array, order: FullOrder) -> None:
        self.problem, self.order, prior = problem, order, problem.model.prior
        self.grain = constant(atoms_of(prior, jnp.float64).grain) if prior.discrete else None
        self.factor, self.prior = (
            _Side(rule, f(rule.nodes), slope_and_curvature(f, rule.nodes))
            for rule, f in sites(problem, alpha, order)
        )

    @property
    def unit(self) -> Array:
        """The scale of λ."""
        return 1 / self.order.variance if self.grain is None else _DISCRETE_UNIT / self.grain

    def conjugate(self, depth: Array) -> Array:
        """λ at this depth."""
        return self.unit * jnp.expm1(depth)

    def entropic(self, conjugate: Array) -> tuple[Array, Array]:
        """G_S(λ) − G_S(0) − λr/2, and the error."""
        precision = self.order.total_precision + conjugate
        log_zeta = functools.partial(self.problem.log_zeta, precision)
        resolution = prior_resolution(self.problem, precision)
        if not resolution[0]:
            return self.prior.spread_gaussian(log_zeta, conjugate)
        return self.prior.spread(log_zeta, conjugate, resolution)

    def _log_z(
        self, problem: Problem, variance: Array, layers: list[Layer]
    ) -> Callable[[Array], Array]:
        if not problem.model.factor.needs_quadrature:
            return lambda omega: problem.log_z(omega, variance)
        edges = tuple(position for position, _ in layers)
        norm = jnp.sqrt(self.order.square)
        reach = (REACH + 3) * norm + sum(jnp.abs(edge) for edge in edges)
        size = self.problem.nodes(_TABLE_POINTS)
        layers = [(edge, 2 * jnp.sqrt(variance)) for edge in edges]
        grid = GradedGrid(layers, norm, jnp.asarray(reach), size)
        return functools.partial(grid.at, problem.log_z(grid.points, variance), stencil=12)

    def energetic(self, overlap: Array) -> tuple[Array, Array]:
        """α(G_E(q) − G_E(r)) − r̂(q − r)/2, and the error."""
        variance, gap = self.order.square - overlap, overlap - self.order.overlap

        def row(problem: Problem, side: _Side) -> tuple[Array, Array, Array]:
            factor, layers = problem.model.factor, problem.factor_layers(variance)
            log_z, mass = self._log_z(problem, variance, layers), jnp.abs(side.rule.weights).sum()
            if factor.gaussian_noise is not None:
                return *side.spread_gaussian(log_z, gap), mass
            resolution = layers, jnp.sqrt(variance), problem.factor_nodes(layers)
            return *side.spread(log_z, gap, resolution, factor.mirror_symmetric), mass

        gains, errors, masses = self.problem.over_targets(row, self.factor)
        return jnp.sum(gains), jnp.sum(masses * errors) / (jnp.sum(masses) + 1e-300)

    def overlap(self, depth: Array) -> tuple[Array, Array, Array]:
        """The q at which λ is the minimum; the cost λq/2 − G_S there; and the error."""
        conjugate = self.conjugate(depth)
        value, slope, error = jax.jvp(self.entropic, (conjugate,), (jnp.ones(()),), has_aux=True)
        # This is 1 at a saddle point. On the way to one, it keeps q below Q.
        share = self.order.variance / self.prior.rule.average(self.prior.response[1])
        return self.order.overlap + 2 * share * slope, share * (conjugate * slope - value), error

    def at(self, depth: Float[Array, ""]) -> Stationary:
        """The stationary point at this depth."""
        overlap, cost, first = self.overlap(depth)
        gain, slope, second = jax.jvp(self.energetic, (overlap,), (jnp.ones(()),), has_aux=True)
        time = self.conjugate(depth) - 2 * slope
        return Stationary(overlap, time, 2 * slope, gain, cost, jnp.maximum(first, second))
