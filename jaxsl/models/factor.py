"""What a factor on one stability has to provide, and what it gets for free."""

import abc
import functools
import itertools
import math
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.backend.compiling import compiled, is_traced
from jaxsl.backend.hardware import float64_on_host
from jaxsl.models.declared import defines, drop_stale_shortcuts
from jaxsl.models.parameters import Parameter, cast, describe, finite_or_none
from jaxsl.numerics.derivatives import slope_and_curvature
from jaxsl.numerics.quadrature import NODES, log_convolution

Interval = tuple[Parameter, Parameter]
Support = Interval | tuple[Interval, ...]
# log ψ is taken to be this in a hole. It is finite so that derivatives are too.
_LOG_ZERO = -1e30


class Factor(eqx.Module):
    """The weight ψ(s) that one pattern gives to its stability s.

    A subclass defines `log_weight`, and `support` if ψ vanishes somewhere. If ψ jumps or has a
    kink inside its support, it also lists those points in `breaks`. Closed forms of
    `log_partition` and `response` are optional, and only make it faster.

    Attributes:
        piecewise_constant: ψ is constant between its breaks, so HMC needs no kicks from it.
        log_concave: log ψ is concave, and need not be probed for that.
        self_described: a subclass that redefines ψ loses this class's closed forms and claims.
        per_row: the names of its fields that have a row a pattern. Its methods see one row of each.
    """

    piecewise_constant: ClassVar[bool] = False
    log_concave: ClassVar[bool] = False
    self_described: ClassVar[bool] = False
    per_row: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        shortcuts = "log_partition", "piecewise_constant", "log_concave"
        drop_stale_shortcuts(cls, ("log_weight", "support"), shortcuts)
        sources = "log_weight", "support", "log_partition", "response"
        drop_stale_shortcuts(cls, sources, ("response", "response_by_rows"))

    @abc.abstractmethod
    def log_weight(self, s: Array) -> Array:
        """log ψ(s), elementwise. It is only called on the support."""

    @property
    def support(self) -> Support:
        """The closed interval outside which ψ = 0. An open end is `-math.inf` or `math.inf`.

        A support with holes is a tuple of such intervals, in increasing order.
        """
        return -math.inf, math.inf

    @property
    def breaks(self) -> tuple[Parameter, ...]:
        """The points inside the support where ψ jumps or bends sharply, in increasing order."""
        return ()

    def log_partition(self, omega: Array, variance: Array) -> Array:
        """log Z(ω, V) = log ∫ N(s; ω, V) ψ(s) ds, elementwise."""
        return integrate(self, omega, variance)

    def response(self, omega: Array, variance: Array) -> tuple[Array, Array]:
        """g = ∂ log Z/∂ω and ∂g/∂ω, elementwise."""
        return slope_and_curvature(lambda x: self.log_partition(x, variance), omega)

    def response_by_rows(self, omega: Array, rows: Array, scale: Array) -> tuple[Array, Array]:
        """Return `response` at V = rows·scale, with a number for each row and one for the chain.

        A closed form can take the root of each apart, and not that of every entry of a batch.
        """
        return self.response(omega, rows * scale)

    def is_error(self, s: Any) -> Any:
        """Whether a stability is on the wrong side of the margin, for NumPy or JAX arrays.

        That is outside the support, or below 0 if the support is the whole line.
        """
        return ~allows(self, s) if is_hard(self) else ~(s >= 0)

    def convolution_layers(self, variance: Array) -> list[tuple[Array, Array]]:
        """Each ω near which log Z(·, V) bends, with the width of the bend.

        The theory puts its quadrature nodes there. By default they are the edges and the breaks.
        """
        layers = [(jnp.asarray(x, variance.dtype), jnp.sqrt(variance)) for x in edges(self)]
        for lower, upper in holes(
            self
        ):  # in the middle of a hole, one wall takes over from the other
            width = variance / (upper - lower + jnp.sqrt(variance))
            layers.append((jnp.asarray((lower + upper) / 2, variance.dtype), width))
        return layers

    @property
    def closed_form(self) -> bool:
        """Whether it has its own `log_partition`."""
        return defines(type(self), "log_partition")

    @property
    def needs_quadrature(self) -> bool:
        """Whether log Z is so costly that the theory tabulates it."""
        return not self.closed_form

    @property
    def vouched(self) -> bool:
        """Whether it is known to be valid, whatever its units, and need not be probed."""
        return False

    @property
    def mirror_symmetric(self) -> bool:
        """Whether ψ(−s) = ψ(s), with data that may have come from one w and so from −w too."""
        return False

    @property
    def gaussian_noise(self) -> Parameter | None:
        """σ, if ψ is a Gaussian of that width."""
        return None

    @property
    def finest(self) -> Parameter | None:
        """How finely it pins a stability down, if that is known."""
        return None

    def __repr__(self) -> str:
        return describe(self)


def intervals(factor: Factor) -> tuple[Interval, ...]:
    """Return the intervals that make up the support, in increasing order."""
    support: Any = factor.support
    return tuple(support) if isinstance(support[0], tuple | list) else (support,)


def hull(factor: Factor) -> Interval:
    """Return the least interval that holds the support."""
    return intervals(factor)[0][0], intervals(factor)[-1][1]


def holes(factor: Factor) -> list[Interval]:
    """Return the open gaps between the intervals of the support."""
    return [(before[1], after[0]) for before, after in itertools.pairwise(intervals(factor))]


def panels(factor: Factor) -> tuple[Parameter, ...]:
    """Return the ends of the support (None for infinity), and between them, in increasing order,
    the breaks and the edges of any holes."""
    (lower, upper), inner = hull(factor), [*factor.breaks, *itertools.chain(*holes(factor))]
    if factor.breaks and holes(factor):
        inner = list(jnp.sort(jnp.array(inner))) if is_traced(inner) else sorted(inner)
    return finite_or_none(lower), *inner, finite_or_none(upper)


def nearest_allowed(factor: Factor, s: Any, numbers: Any = jnp) -> Any:
    """Return the point of the support nearest to each stability. On the host, `numbers` is
    NumPy."""
    s = numbers.clip(s, *hull(factor))
    for lower, upper in holes(factor):
        wall = numbers.where(2 * s < lower + upper, lower, upper)
        s = numbers.where((s > lower) & (s < upper), wall, s)
    return s


def kinks_of_distance(factor: Factor) -> list[Parameter]:
    """Return where the distance to the support bends: at each wall, and in the middle of a hole."""
    walls = [end for end in itertools.chain(*intervals(factor)) if finite_or_none(end) is not None]
    return walls + [(lower + upper) / 2 for lower, upper in holes(factor)]


def edges(factor: Factor) -> tuple[Parameter, ...]:
    """The points near which log Z(·, V) changes within a width √V."""
    return tuple(point for point in panels(factor) if point is not None)


def is_hard(factor: Factor) -> bool:
    """Whether the factor forbids some stabilities."""
    return any(finite_or_none(end) is not None for end in hull(factor)) or bool(holes(factor))


def is_stepwise(factor: Factor) -> bool:
    """Return whether ψ is constant between its breaks, on a support with no holes."""
    return factor.piecewise_constant and not holes(factor)


def only_walls(factor: Factor) -> bool:
    """Whether the factor is constant on its support, which is one interval."""
    return is_stepwise(factor) and not factor.breaks


def only_signs(factor: Factor) -> bool:
    """Whether the factor sees only the sign of a stability, so that units do not matter."""
    return factor.piecewise_constant and not factor.per_row and not any(edges(factor))


def inner_point(factor: Factor) -> Array:
    """A stability on the last piece of the support, clear of its ends."""
    lower, upper = intervals(factor)[-1]
    last = functools.reduce(jnp.maximum, factor.breaks[-1:], lower)
    inset = jnp.minimum(1, (upper - last) / 2)
    return jnp.clip(0, last + inset, upper - inset)


@compiled
def _log_tops(factor: Factor, rows: Array) -> Array:
    factor = cast(factor, jnp.float64)
    return total_log_weight(factor, jnp.broadcast_to(inner_point(factor), rows.shape), rows)


def log_height(factor: Factor, rows: Array) -> float:
    """Σ log ψ over these rows, on the last piece of a factor that is piecewise constant."""
    with float64_on_host():
        return float(_log_tops(factor, rows))


def edge_powers(factor: Factor, distance: Array) -> list[Array]:
    """For each wall of the support, the β in ψ ~ d^β, read over the decade from this distance."""
    return [
        (factor.log_weight(end + 10 * side * distance) - factor.log_weight(end + side * distance))
        / math.log(10)
        for interval in intervals(factor)
        for end, side in zip(interval, (1, -1), strict=True)
        if finite_or_none(end) is not None
    ]


def allows(factor: Factor, s: Any) -> Any:
    """Whether s is on the support, in the precision of s. False for NaN."""
    lower, *_, upper = panels(factor)
    inside = (s >= (-math.inf if lower is None else lower)) & (
        s <= (math.inf if upper is None else upper)
    )
    for start, stop in holes(factor):
        inside &= (s <= start) | (s >= stop)
    return inside


def log_weight_in_hull(factor: Factor, s: Array) -> Array:
    """Return log ψ anywhere between the ends of the support. In a hole it is hugely negative."""
    if not holes(factor):
        return factor.log_weight(s)
    outside = functools.reduce(jnp.logical_or, [(s > a) & (s < b) for a, b in holes(factor)])
    logs = factor.log_weight(jnp.where(outside, inner_point(factor).astype(s.dtype), s))
    return jnp.where(outside, _LOG_ZERO, logs)


def total_log_weight(factor: Factor, s: Array, rows: Array) -> Array:
    """Σ log ψ over these rows, which is −∞ if one is off the support."""
    inside = allows(factor, s)
    # Elsewhere log ψ may have no slope, and its NaN would get into a gradient.
    terms = factor.log_weight(jnp.where(rows & inside, s, inner_point(factor).astype(s.dtype)))
    return jnp.sum(jnp.where(inside, terms, -jnp.inf), where=rows)


def integrate(
    factor: Factor,
    omega: Array,
    variance: Array,
    nodes: int = NODES,
    rolled: bool = False,
    power: Any = 1,
) -> Array:
    """Return log ∫ N(s; ω, V) ψ(s)^power ds by quadrature, even if there is a closed form."""
    omega = jnp.asarray(omega, jnp.result_type(omega, float))
    variance = jnp.asarray(variance, omega.dtype)

    def log_weight(s: Array) -> Array:
        return power * log_weight_in_hull(factor, s)

    return log_convolution(log_weight, panels(factor), omega, variance, nodes, rolled)
