"""The proximal map of a concave function of one variable, which may have kinks and walls.

At zero temperature it takes the place of a Gaussian convolution. The point s that maximizes

    b·f(s) + field·s − a·s²/2

solves a·s − b·f′(s) = field. The left side rises with s, and jumps at each kink of f, so a whole
interval of fields holds s on that kink. A stability has a = 1 and b = V. A weight has a = A and
b = 1. With two coefficients, either V or A may tend to 0.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from jaxsl.backend.loops import iterate
from jaxsl.numerics.derivatives import constant, slope, slope_and_curvature

# A root takes about six steps. Bisection across all of float64's range would take this many.
_MOST_STEPS = 200


class Proximal(NamedTuple):
    """The proximal point s and the force f′(s), each with its slope in the field.

    On a kink, the force is the one between the two slopes of f that holds s there.
    """

    point: Array
    force: Array
    point_slope: Array
    force_slope: Array


class Concave(NamedTuple):
    """A concave function f, which acts on each element of an array.

    Attributes:
        panels: the ends of its domain, with None for infinity, and between them its kinks, in
            increasing order. A point may be listed that is no kink.
    """

    function: Callable[[Array], Array]
    panels: Sequence[ArrayLike | None]

    def field_at(self, a: ArrayLike, b: ArrayLike, s: Array) -> Array:
        """Return the field whose proximal point is s."""
        return a * s - b * slope(self.function, s)

    def proximal(
        self, a: Array | float, b: Array | float, field: Array, guess: Array | None = None
    ) -> Proximal:
        """Return the proximal point of each field, with its derivatives up to the third.

        It is NaN where the point lies on a kink that is not listed. A good `guess` saves steps.
        """
        lower, upper = jnp.full_like(field, -jnp.inf), jnp.full_like(field, jnp.inf)
        held, kink = jnp.zeros(field.shape, bool), jnp.zeros_like(field)
        for index, place in enumerate(self.panels):
            if place is None:
                continue
            place = jnp.broadcast_to(jnp.asarray(place, field.dtype), field.shape)
            left, right = beside(place)
            least = -jnp.inf if index == 0 else a * place - b * slope(self.function, left)
            most = (
                jnp.inf
                if index == len(self.panels) - 1
                else a * place - b * slope(self.function, right)
            )
            on_it = (least < field) & (field < most)
            held, kink = held | on_it, jnp.where(on_it, place, kink)
            # A point that is held still needs a place where f is smooth, beside its kink.
            after = (field >= most) | (on_it & (index == 0))
            lower = jnp.where(after, right, lower)
            upper = jnp.where(after, upper, jnp.minimum(upper, left))

        def gap_and_rate(s: Array) -> tuple[Array, Array]:
            force, curvature = slope_and_curvature(self.function, s)
            return a * s - b * force - field, a - b * curvature

        start = jnp.clip(jnp.where(held, kink, field / a if guess is None else guess), lower, upper)
        s, missed = _root(*constant((start, lower, upper, a, held, field)), gap_and_rate)
        for _ in range(2):  # Newton's steps at the root give it its derivatives.
            gap, rate = gap_and_rate(s)
            s -= jnp.where(held, 0, gap) / rate
            s += constant(jnp.clip(s, lower, upper) - s)  # Rounding must not cross a kink.
        force, curvature = slope_and_curvature(self.function, s)
        rate, point = a - b * curvature, jnp.where(held, kink, jnp.where(missed, jnp.nan, s))
        # Of the two forms of the force, each loses its digits where the other keeps them.
        force = jnp.where(held | (rate > 2 * a), (a * point - field) / b, force)
        slopes = jnp.where(held, 0, 1 / rate), jnp.where(held, -1 / b, curvature / rate)
        return Proximal(point, force, *slopes)


def beside(place: Array) -> tuple[Array, Array]:
    """Return the nearest points on each side of a kink at which rounding cannot hide the side."""
    eps = float(jnp.finfo(place.dtype).eps)
    gap = constant(8 * eps * (jnp.abs(place) + eps))
    return place - gap, place + gap


def _root(
    start: Array,
    lower: Array,
    upper: Array,
    least_rate: Array | float,
    held: Array,
    field: Array,
    gap_and_rate: Callable[[Array], tuple[Array, Array]],
) -> tuple[Array, Array]:
    """Return the zero of a gap that rises at least at this rate, and whether it jumps past 0.

    Newton's step is replaced by a bisection if it leaves the bracket or fails to halve. The
    bisection is in asinh s, since a barrier or an exponential makes the first bracket vast.
    """
    eps, ends = float(jnp.finfo(start.dtype).eps), (upper, lower)

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        s, lower, upper, last, done, _ = state
        gap, rate = constant(gap_and_rate(s))
        farthest = jnp.clip(s - 2 * gap / least_rate, -(eps**-4), eps**-4)
        lower = jnp.where(gap < 0, s, jnp.maximum(lower, farthest))
        upper = jnp.where(gap < 0, jnp.minimum(upper, farthest), s)
        new, size = s - gap / rate, jnp.abs(s) + jnp.abs(field) / rate
        # The root may also lie in the sliver between an end of the bracket and its kink.
        found = (jnp.abs(new - s) <= eps**0.5 * size) | (s == jnp.where(gap < 0, *ends))
        trusted = (lower <= new) & (new <= upper) & (jnp.abs(new - s) < last / 2)
        middle = jnp.sinh((jnp.arcsinh(lower) + jnp.arcsinh(upper)) / 2)
        new = jnp.where(done | found, s, jnp.where(trusted, new, middle))
        return new, lower, upper, jnp.abs(new - s), done | ~(jnp.abs(new - s) > 0), ~found

    state: tuple[Array, ...] = start, lower, upper, jnp.full_like(start, jnp.inf), held, held
    s, *_, missed = iterate(step, lambda now, _: now[4].all(), state, _MOST_STEPS).state
    return s, missed
