"""A factor's response read from a table, so that no iteration pays for a quadrature."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.inference.prior_table import tabulate_prior
from jaxsl.models.channel import Channel, Response
from jaxsl.models.declared import defines
from jaxsl.models.factor import Factor, Support, edges
from jaxsl.models.inferred import mean_square
from jaxsl.models.model import Model
from jaxsl.models.observed import Observed
from jaxsl.models.parameters import Parameter, cast
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.grid import GradedGrid, bilinear

# Bilinear interpolation on this many values of √V and of ω gives g to about 0.2%.
_DEVIATIONS, _MEANS = 96, 640
# The table's range, in units of the rows' lengths. Smaller deviations are read as the least one,
# and means beyond the reach are extrapolated.
_LEAST_DEVIATION, _GREATEST_DEVIATION, _REACH = 3e-5, 3.0, 10.0


class Tabulated(Factor):
    """`factor`, with √V·g and V·∂g/∂ω tabulated over log V and a grid in ω graded at its edges."""

    factor: Factor
    grid: GradedGrid
    log_variances: Float[Array, " deviations"]
    forces: Float[Array, "deviations means"]
    curvatures: Float[Array, "deviations means"]

    def __init__(self, factor: Factor, norms: Float[Array, " m"]) -> None:
        longest = jnp.sqrt(jnp.max(norms))
        least = _LEAST_DEVIATION * jnp.minimum(jnp.sqrt(jnp.mean(norms)), 1)
        layers = [(jnp.asarray(edge, norms.dtype), least) for edge in edges(factor)]
        self.factor = factor
        self.grid = GradedGrid(layers, longest / 2, _REACH * longest, _MEANS)
        ends = 2 * jnp.log(least), 2 * jnp.log(_GREATEST_DEVIATION * longest)
        self.log_variances = jnp.linspace(*ends, _DEVIATIONS, dtype=norms.dtype)
        means = self.grid.points

        def row(variance: Array) -> tuple[Array, Array]:
            force, curvature = factor.response(means, variance)
            return jnp.sqrt(variance) * force, variance * curvature

        self.forces, self.curvatures = jax.lax.map(row, jnp.exp(self.log_variances))

    def log_weight(self, s: Array) -> Array:
        return self.factor.log_weight(s)

    @property
    def support(self) -> Support:
        return self.factor.support

    @property
    def breaks(self) -> tuple[Parameter, ...]:
        return self.factor.breaks

    def response(self, omega: Array, variance: Array) -> tuple[Array, Array]:
        first, last = self.log_variances[0], self.log_variances[-1]
        variance = jnp.clip(variance, jnp.exp(first), jnp.exp(last))
        row = (jnp.log(variance) - first) / (last - first) * (_DEVIATIONS - 1)
        column = self.grid.position(omega)
        return (
            bilinear(self.forces, row, column) * jax.lax.rsqrt(variance),
            bilinear(self.curvatures, row, jnp.clip(column, 0, _MEANS - 1)) / variance,
        )


@compiled
def _tabulate(model: Model, norms: Float[Array, " m"]) -> Tabulated:
    return Tabulated(model.factor, norms * mean_square(model.prior, norms.dtype))


class _TabulatedChannel(Observed):
    """A channel with its targets, whose response is read from the channel's own table."""

    table: Response

    def response(self, omega: Array, variance: Array) -> tuple[Array, Array]:
        return self.table(omega, variance, self.targets)


@compiled
def _table_of(channel: Channel) -> Response:
    table = cast(channel, jnp.float32).tabulated_response()
    assert table is not None
    return table


def with_channel_table(model: Model) -> Model:
    """Return the model with its channel's table, if that has one. It takes many chains to repay."""
    channel = model.channel
    if channel is None or not defines(type(channel), "tabulated_response"):
        return model
    return Model(model.prior, _TabulatedChannel(**vars(model.factor), table=_table_of(channel)))


def with_fast_response(model: Model, norms: Float[Array, " m"]) -> Model:
    """The model, with a table for each part that would otherwise need a quadrature."""
    prior, factor = model.prior, model.factor
    fits_a_table = (
        prior.on_sphere and prior.mirror_symmetric and defines(type(prior), "log_partition")
    )
    if not factor.closed_form:
        factor = _tabulate(model, norms)
    return Model(
        tabulate_prior(prior) if prior.needs_quadrature and fits_a_table else prior, factor
    )
