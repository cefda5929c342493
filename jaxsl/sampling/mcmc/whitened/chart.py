"""A metric's coordinates u, and the patterns as the chains see them there, in float32.

The lifted point is v = axes·(scales·u). Whitened, the patterns are well conditioned, so only the
work that makes a chart needs float64.
"""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxsl.inference.patterns import in_float32, product
from jaxsl.inference.table import Complement, Table
from jaxsl.models.factor import Factor
from jaxsl.numerics.padding import pad_rows
from jaxsl.sampling.mcmc.whitened.metric import Metric
from jaxsl.sampling.mcmc.whitened.walls import Walls, make_walls

# A move has to end several rounding errors inside the constraints, so that the sample is still
# inside when it is checked in float64. This is that of one term in a stability.
_ROUNDING = float(np.finfo(np.float32).eps)


class Chart(eqx.Module):
    """Everything about the patterns that a move needs.

    Attributes:
        centre: the metric's mean, in u.
        rows: row·u/radius − offset is a stability. None for a factor that has no slope.
        counted: which of those are the table's. The last is repeated as padding.
        stiffness: v has the weight exp(−stiffness·‖v‖²/2), from the lift or a Gaussian prior.
        limits: the bounds of a weight.
        guards: how far inside each constraint a move has to end, for all the patterns.
        coarseness: the largest guard over the deviation of its stability.
        weighed: the prior has a slope beyond that.
        two_sided: a stability may have either sign.
    """

    axes: Float[Array, "n r"]
    complement: Complement | None
    scales: Float[Array, " n"]
    centre: Float[Array, " n"]
    rows: Float[Array, "rows r"] | None
    offsets: Float[Array, " rows"]
    counted: Bool[Array, " rows"]
    walls: Walls | None
    stiffness: Float[Array, ""]
    limits: Float[Array, "2"]
    guards: Float[Array, " m"]
    coarseness: Float[Array, ""]
    on_sphere: bool = eqx.field(static=True)
    weighed: bool = eqx.field(static=True)
    two_sided: bool = eqx.field(static=True)

    def dot(self, u: Array, other: Array) -> Float[Array, ""]:
        """v·v′/N of two points."""
        return jnp.mean(self.scales**2 * u * other)

    def stabilities(self, u: Float[Array, " n"]) -> Float[Array, " rows"]:
        """Those of the rows that are not all zero."""
        assert self.rows is not None
        u = u / jnp.sqrt(self.dot(u, u)) if self.on_sphere else u
        return product(u[: self.rows.shape[1]], self.rows.T) - self.offsets

    def weights(self, u: Float[Array, " n"]) -> Float[Array, " n"]:
        """Those that u stands for."""
        v, r = self.scales * u, self.axes.shape[1]
        w = product(v[:r], self.axes.T)
        w = w if self.complement is None else w + self.complement.embed(v[r:])
        return w / jnp.sqrt(jnp.mean(w**2)) if self.on_sphere else w

    def coordinates(self, w: Float[Array, " n"]) -> Float[Array, " n"]:
        """The u of a point."""
        v = product(w, self.axes)
        v = v if self.complement is None else jnp.concatenate([v, self.complement.project(w)])
        return v / self.scales


def make_chart(factor: Factor, table: Table, metric: Metric, m: int, least_walls: int = 0) -> Chart:
    """The chart of a metric, for patterns that were filled up to m rows."""
    axes, shape = table.to_weights(metric.axes.T).T, table.shape
    (n, r), root = axes.shape, metric.axes * metric.scales
    rows, centre = table.rows @ root, metric.mean @ metric.axes / metric.scales
    outside = (1 - np.sum(axes**2, axis=1)).clip(0) * metric.free_scale**2 if n > r else 0
    squares = table.to_weights(metric.mean) ** 2 + axes**2 @ metric.scales**2 + outside
    rounding = _ROUNDING * (2 + np.sqrt(n) / 2)
    guards = rounding * table.term_sizes(squares)

    held, errors = rows, guards[table.present]
    if shape.bounded:
        held, errors = np.vstack([rows, root]), np.append(errors, rounding * np.sqrt(squares))
    walls, near = make_walls(factor, table, held, centre, least_walls)
    # Away from the walls only the rounding itself matters, which is far less than a guard.
    shares = errors / np.sqrt(np.einsum("mr,mr->m", held, held))
    coarseness = max(shares[near].max(initial=0), 0.1 * shares.max(initial=0))
    lower, upper = (float(end) for end in factor.support)
    return Chart(
        in_float32(axes),
        table.complement,
        in_float32(np.pad(metric.scales, (0, n - r), constant_values=metric.free_scale)),
        in_float32(np.pad(centre, (0, n - r))),
        None if factor.piecewise_constant else in_float32(pad_rows(rows, m, "edge")),
        in_float32(pad_rows(table.offsets, m, "edge")),
        jnp.asarray(pad_rows(np.ones(len(rows), bool), m)),
        walls,
        in_float32(1 if shape.prior.on_sphere else shape.stiffness),
        in_float32([shape.lower, shape.upper]),
        in_float32(pad_rows(guards, m)),
        in_float32(coarseness),
        shape.prior.on_sphere,
        not (shape.prior.uniform_on_support or shape.stiffness > 0),
        bool(np.all((lower < -table.offsets) & (-table.offsets < upper))) and shape.lower < 0,
    )
