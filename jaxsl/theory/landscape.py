"""φ_t(q), its maxima, and the overlap that SL follows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, ArrayLike

from jaxsl.backend.compiling import compiled
from jaxsl.models.covariance import Covariance
from jaxsl.models.instance import Teacher
from jaxsl.models.model import Model
from jaxsl.numerics.derivatives import constant
from jaxsl.numerics.roots import implicit, rising_root
from jaxsl.status import Status, first_of, or_nan, succeeded
from jaxsl.theory.problem import Problem, Solved, as_float64, elementwise, in_float64, make_problem
from jaxsl.theory.symmetric.saddle import SaddlePoint, solvable, solve_problem
from jaxsl.theory.tilted import QUADRATURE_TOLERANCE, Curve, Stationary, always_peaked
from jaxsl.theory.weights_side import FullOrder

# t(q) is computed at these shares of the greatest depth, and interpolated by cubics between them.
_SCAN = np.sinh(3 * np.linspace(0, 1, 48)) / np.sinh(3)
_SUBDIVISIONS = 64
# The curve ends where 1 − q/Q is about 1e-10 for discrete weights, and 1e-7 otherwise.
_DISCRETE_DEPTH, _GREATEST_CONJUGATE = 3.45, 1e7
MOST_MAXIMA = 4
# A q this far under the untilted overlap is taken to be it, rounded.
_ROUNDING = 1e-6


class Landscape(Solved):
    """The maxima of φ_t, in increasing q. The last axis is padded with NaN to a fixed length.

    Attributes:
        overlaps: their positions. AMP reaches the first.
        free_entropies: their heights, over φ_t at the untilted overlap.
        count: how many there are.
        global_index: which of them is the highest. Where it is not 0, SL fails.
    """

    overlaps: Any
    free_entropies: Any
    count: Any
    global_index: Any


class TiltedOverlap(Solved):
    """The overlap that AMP reaches at time t, in `overlap`."""

    overlap: Any


class _Base(NamedTuple):
    """An untilted saddle point."""

    problem: Problem
    alpha: Array
    order: FullOrder

    def curve(self) -> Curve:
        return Curve(self.problem, self.alpha, self.order)

    def overlap(self, curve: Curve, depth: Array) -> Array:
        """That of `curve.at`, for less work where it can be."""
        return curve.at(depth).overlap if self.problem.weights.spectrum else curve.overlap(depth)[0]

    def greatest_depth(self) -> Array:
        if self.problem.prior.discrete:
            return jnp.array(_DISCRETE_DEPTH)
        overlaps = constant(self.order.overlaps)
        return jnp.log1p(_GREATEST_CONJUGATE * overlaps.variance / overlaps.square)


def _height(curve: Curve, point: Stationary, time: Array) -> Array:
    return time * (point.overlap - curve.plain.overlap) / 2 + point.gain - point.cost


def _time_gap(parameters: tuple[_Base, Array], depth: Array) -> Array:
    return (parameters[0].curve().at(depth[0]).time - parameters[1])[None]


def _fine_curve(base: _Base) -> tuple[Array, Array, Array]:
    """Depths, t and q, so closely spaced that a maximum about to vanish is not stepped over."""
    curve, depths = base.curve(), _SCAN * base.greatest_depth()
    points, slopes = jax.lax.map(lambda depth: jax.jvp(curve.at, (depth,), (jnp.ones(()),)), depths)
    x, h = np.arange(_SUBDIVISIONS)[None] / _SUBDIVISIONS, jnp.diff(depths)[:, None]

    def cubic(values: Array, slopes: Array) -> Array:
        left = (1 - x) ** 2 * ((1 + 2 * x) * values[:-1, None] + x * h * slopes[:-1, None])
        right = x**2 * ((3 - 2 * x) * values[1:, None] - (1 - x) * h * slopes[1:, None])
        return jnp.append(left + right, values[-1])

    times = cubic(points.time.at[0].set(0), slopes.time)
    return cubic(depths, jnp.ones_like(depths)), times, cubic(points.overlap, slopes.overlap)


def _maxima(
    base: _Base, fine: tuple[Array, Array], time: Array, most: int
) -> tuple[Array, Array, Array, Array]:
    """The first `most` maxima: overlaps, heights, which exist, and whether all is well."""
    (depths, times), (fixed, now) = fine, constant((base, time))
    # φ_t rises where t(q) < t, so it has a maximum wherever t(q) passes t upwards.
    crossings = (times[:-1] <= now) & (times[1:] > now)
    peaked = always_peaked(fixed.problem.model)
    at_the_end = (times[-1] <= now) | (peaked & (fixed.alpha > 0))
    (cells,) = jnp.nonzero(jnp.append(crossings, at_the_end), size=most, fill_value=-1)
    fixed_curve, curve = fixed.curve(), base.curve()

    def refine(cell: Array) -> tuple[Array, Array, Array]:
        inner = (cell >= 0) & (cell < crossings.size)
        lower = depths[jnp.maximum(cell - 1, 0)]
        upper = depths[jnp.minimum(cell + 2, crossings.size)]
        bracket = lower - 1e-7, upper, depths[cell]
        depth, _, found = rising_root(
            lambda d: fixed_curve.at(d).time - now, *bracket, wanted=inner
        )
        depth = jnp.where(inner, implicit(_time_gap, (base, time), depth[None])[0], depths[-1])
        point = curve.at(depth)
        # Past the end of the scan, Q − q is 0 for discrete weights, and falls as 1/t otherwise.
        square, left = curve.plain.square, curve.plain.square - point.overlap
        later = jnp.where(inner, 1, point.time / jnp.where(inner, 1, time))
        rest = 0 if base.problem.prior.discrete else later
        overlap = jnp.where(inner, point.overlap, square - left * rest)
        height = _height(curve, point, time) + time * (overlap - point.overlap) / 2
        if not base.problem.prior.discrete:
            height += point.volume * jnp.log(rest) / 2
        return overlap, height, found & (~inner | (point.error < QUADRATURE_TOLERANCE))

    overlaps, heights, fine_enough = jax.lax.map(refine, cells)
    return overlaps, heights, cells >= 0, fine_enough.all() & (cells[0] >= 0)


@compiled
def _landscape(
    problem: Problem, alpha: Array, point: SaddlePoint, time: Array, most: int
) -> Landscape:
    def at_load(alpha: Array, status: Array, order: FullOrder, time: Array) -> Landscape:
        base = _Base(problem, alpha, order)
        fine = _fine_curve(constant(base))[:2]

        def at_time(time: Array) -> Landscape:
            overlaps, heights, exist, good = _maxima(base, fine, time, most)
            alone = status == int(Status.TEACHER_ALONE)  # then no tilt has anything left to move
            code = first_of(
                (succeeded(status) & ~(good | alone), Status.QUADRATURE), otherwise=status
            )
            overlaps = jnp.where(alone, order.overlaps.square / problem.weights.power, overlaps)
            heights = jnp.where(alone, 0, heights)
            exist = jnp.where(alone, np.arange(most) == 0, exist)
            exist &= succeeded(code)
            best = jnp.where(exist.any(), jnp.argmax(jnp.where(exist, heights, -jnp.inf)), -1)
            overlaps, heights = or_nan(
                code, [jnp.where(exist, x, jnp.nan) for x in (overlaps, heights)]
            )
            return Landscape(code, overlaps, heights, exist.sum(), best)

        return elementwise(at_time, time)

    return _over_loads(at_load, alpha, point, time)


def _over_loads(
    at_load: Callable[..., Any], alpha: Array, point: SaddlePoint, *arrays: Array
) -> Any:
    """Broadcast α against other arrays. For a scalar α, the work on α alone is shared."""
    if alpha.ndim == 0:
        return at_load(alpha, point._status, point._order, *arrays)
    return elementwise(at_load, alpha, point._status, point._order, *arrays)


def _overlap_gap(parameters: tuple[_Base, Array], depth: Array) -> Array:
    base, overlap = parameters
    square = (curve := base.curve()).plain.square
    return jnp.log((square - overlap) / (square - base.overlap(curve, depth[0])))[None]


@compiled
def _free_entropy(
    problem: Problem, alpha: Array, point: SaddlePoint, time: Array, overlap: Array
) -> Array:
    def at_load(alpha: Array, _: Array, order: FullOrder, time: Array, overlap: Array) -> Array:
        base = _Base(problem, alpha, order)
        curve, deepest = base.curve(), base.greatest_depth()
        plain = curve.plain
        last = constant(base.overlap(curve, deepest))

        def at(time: Array, overlap: Array) -> Array:
            in_range = (overlap >= plain.overlap - _ROUNDING) & (overlap <= plain.square + 1e-12)
            q = jnp.where(in_range & (overlap < last), overlap, last)
            fixed = constant((base, q))
            guess = jnp.clip(constant(jnp.log(plain.variance / (plain.square - q))), 0, deepest)
            bracket = jnp.array(-1e-3), deepest, guess
            root = rising_root(lambda d: _overlap_gap(fixed, d[None])[0], *bracket, wanted=q < last)
            depth, found = root.value, root.converged
            depth = implicit(_overlap_gap, (base, q), jnp.where(q < last, depth, deepest)[None])[0]
            stationary = curve.at(depth)
            height = _height(curve, stationary, time) + time * (overlap - q) / 2
            if not problem.prior.discrete:  # past the last q, only the volume still changes
                left = plain.square - q
                shrunk = jnp.maximum(plain.square - overlap, 0) / left
                height += stationary.volume * jnp.log(shrunk) / 2
            good = in_range & found & (stationary.error < QUADRATURE_TOLERANCE)
            return height * jnp.where(good, 1, jnp.nan)

        return elementwise(at, time, overlap)

    return _over_loads(at_load, alpha, point, time, overlap)


def _untilted(
    model: Model, alpha: ArrayLike, teacher: Teacher | None, resolution: float, covariance: Any
) -> tuple[Problem, Array, SaddlePoint]:
    problem = make_problem(model, teacher, resolution, covariance)
    load = as_float64("alpha", alpha, 0)
    return problem, solvable(problem, load), solve_problem(problem, load)


@in_float64
def sl_free_entropy(
    model: Model,
    alpha: ArrayLike,
    t: ArrayLike,
    q: ArrayLike,
    teacher: Teacher | None = None,
    *,
    covariance: Covariance = None,
    resolution: float = 1.0,
) -> Array:
    """φ_t(q) − φ_t(r), where r is the untilted overlap. α, t and q broadcast.

    It is NaN for q outside [r, Q], and where the untilted saddle point does not exist.
    """
    untilted = _untilted(model, alpha, teacher, resolution, covariance)
    return _free_entropy(*untilted, as_float64("t", t, 0), jnp.asarray(q, jnp.float64))


@in_float64
def sl_landscape(
    model: Model,
    alpha: ArrayLike,
    t: ArrayLike,
    teacher: Teacher | None = None,
    *,
    covariance: Covariance = None,
    resolution: float = 1.0,
) -> Landscape:
    """Every maximum of φ_t, and which is the highest. α and t broadcast."""
    untilted = _untilted(model, alpha, teacher, resolution, covariance)
    return _landscape(*untilted, as_float64("t", t, 0), MOST_MAXIMA)


@in_float64
def sl_overlap(
    model: Model,
    alpha: ArrayLike,
    t: ArrayLike,
    teacher: Teacher | None = None,
    *,
    covariance: Covariance = None,
    resolution: float = 1.0,
) -> TiltedOverlap:
    """The overlap that AMP reaches at time t: the first maximum of φ_t. α and t broadcast."""
    untilted = _untilted(model, alpha, teacher, resolution, covariance)
    found = _landscape(*untilted, as_float64("t", t, 0), 1)
    return TiltedOverlap(found._status, found.overlaps[..., 0])


@compiled
def _stationary_curve(problem: Problem, alpha: Array, point: SaddlePoint) -> tuple[Array, ...]:
    return *_fine_curve(_Base(problem, alpha, point._order))[1:], always_peaked(problem.model)


@in_float64
def phases(
    model: Model,
    alpha: float,
    times: np.ndarray,
    teacher: Teacher | None = None,
    covariance: Any = None,
) -> np.ndarray:
    """At each time: 0 if φ_t has one maximum, 1 if the first of several is the highest, else 2.

    This reads the interpolated curve alone, so it is fast enough to fill a diagram.
    """
    untilted = _untilted(model, alpha, teacher, 1.0, covariance)
    curve, overlaps, peaked = map(np.asarray, _stationary_curve(*untilted))
    if not np.isfinite(curve).all():
        return np.full(len(times), np.nan)
    rise = np.asarray(times)[:, None] - curve  # twice the slope of φ_t
    heights = scipy.integrate.cumulative_trapezoid(rise, overlaps)
    maxima = (rise[:, :-1] >= 0) & (rise[:, 1:] < 0)
    maxima[:, -1] |= (rise[:, -1] >= 0) | (peaked & (alpha > 0))
    highest = np.argmax(np.where(maxima, heights, -np.inf), axis=1)
    return (maxima.sum(axis=1) > 1) + (highest != np.argmax(maxima, axis=1)).astype(float)
