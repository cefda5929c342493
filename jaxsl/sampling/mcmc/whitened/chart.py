"""A metric's coordinates u, and the patterns as the chains see them there, in float32.

The lifted point is v = axes·(scales·u). Whitened, the patterns are well conditioned, so only the
work that makes a chart needs float64.
"""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsl.models.factor import Factor
from jaxsl.sampling.mcmc.collision import has_walls, is_curved
from jaxsl.sampling.mcmc.whitened.metric import Metric
from jaxsl.sampling.mcmc.whitened.table import Complement, Table
from jaxsl.sampling.patterns import in_float32, product

# Hard walls further than this many deviations from the mean are left out of the flights. A move
# that ends beyond one is refused, so it stays exact.
# Fitted: `python -m benchmarks.constants whitened-moves`.
_NEAR = 5.0
# A move has to end several rounding errors inside the constraints, so that the sample is still
# inside when it is checked in float64. This is that of one term in a stability.
_ROUNDING = float(np.finfo(np.float32).eps)
# Off flat walls, a bounce reads a row of their Gram matrix, if that has at most this many entries.
GRAM_ENTRIES = 250_000_000


class Chart(eqx.Module):
    """Everything about the patterns that a move needs.

    Attributes:
        centre: the metric's mean, in u.
        rows: row·u is a stability, times the radius ‖v‖/√N.
        guards: how far inside each constraint a move has to end, for all the patterns.
        coarseness: the largest guard over the deviation of its stability.
        flat: every wall is a plane through the origin.
        two_sided: a stability may have either sign.
    """

    axes: Float[Array, "n r"]
    complement: Complement | None
    scales: Float[Array, " n"]
    centre: Float[Array, " n"]
    rows: Float[Array, "walls r"]
    gram: Float[Array, "walls walls"] | None
    guards: Float[Array, " m"]
    coarseness: Float[Array, ""]
    flat: bool = eqx.field(static=True)
    two_sided: bool = eqx.field(static=True)

    def dot(self, u: Array, other: Array) -> Float[Array, ""]:
        """v·v′/N of two points."""
        return jnp.mean(self.scales**2 * u * other)

    def forward(self, u: Float[Array, " n"]) -> Float[Array, " walls"]:
        """rows·u."""
        return product(u[: self.rows.shape[1]], self.rows.T)

    def normal(self, index: Array) -> Float[Array, " n"]:
        """One row, with zeros along the complement."""
        return jnp.pad(self.rows[index], (0, self.scales.size - self.rows.shape[1]))

    def weights(self, u: Float[Array, " n"]) -> Float[Array, " n"]:
        """The point of the sphere that u stands for."""
        v, r = self.scales * u, self.axes.shape[1]
        w = product(v[:r], self.axes.T)
        w = w if self.complement is None else w + self.complement.embed(v[r:])
        return w / jnp.sqrt(jnp.mean(w**2))

    def coordinates(self, w: Float[Array, " n"]) -> Float[Array, " n"]:
        """The u of a point."""
        v = product(w, self.axes)
        v = v if self.complement is None else jnp.concatenate([v, self.complement.project(w)])
        return v / self.scales


def only_walls(factor: Factor) -> bool:
    """Whether the factor is constant on its support."""
    return factor.piecewise_constant and not factor.breaks


@eqx.filter_jit
def _gram(rows: Array) -> Array:
    return product(rows, rows.T)


def _rounded_up(count: int) -> int:
    """To one of two sizes an octave, so that a program for another count is seldom compiled."""
    unit = 2 ** max(count.bit_length() - 2, 4)
    return -(-max(count, 1) // unit) * unit


def make_chart(factor: Factor, table: Table, metric: Metric, m: int, least_walls: int = 0) -> Chart:
    """The chart of a metric, for patterns that were filled up to m rows."""
    axes = table.to_weights(metric.axes.T).T
    n, r = axes.shape
    rows = table.rows @ (metric.axes * metric.scales)
    means, deviations = table.rows @ metric.mean, np.sqrt(np.einsum("mr,mr->m", rows, rows))
    outside = (1 - np.sum(axes**2, axis=1)).clip(0) * metric.free_scale**2 if n > r else 0
    squares = table.to_weights(metric.mean) ** 2 + axes**2 @ metric.scales**2 + outside
    guards = _ROUNDING * (2 + np.sqrt(n) / 2) * table.term_sizes(squares)

    flat = has_walls(factor) and not is_curved(factor)
    if flat and factor.piecewise_constant:  # then a row's length has no effect, and may be extreme
        rows /= deviations[:, None]
    lower, upper = (float(end) for end in factor.support)
    distances = np.minimum(means - lower, upper - means) / deviations
    near = distances < _NEAR
    # Away from the walls only the rounding itself matters, which is far less than a guard.
    coarseness = np.max(guards[table.present] / deviations * np.where(near, 1, 0.1), initial=0)
    if only_walls(factor):
        rows = rows[np.argsort(distances)[: max(_rounded_up(int(near.sum())), least_walls)]]
    walls = in_float32(rows if len(rows) else np.zeros((1, r)))
    centre = np.pad(metric.mean @ metric.axes / metric.scales, (0, n - r))
    return Chart(
        in_float32(axes),
        table.complement,
        in_float32(np.pad(metric.scales, (0, n - r), constant_values=metric.free_scale)),
        in_float32(centre),
        walls,
        _gram(walls) if flat and len(walls) ** 2 <= GRAM_ENTRIES else None,
        in_float32(np.pad(guards, (0, m - len(guards)))),
        in_float32(coarseness),
        flat,
        lower < 0 < upper,
    )
