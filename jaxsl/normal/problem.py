"""Reduce a truncated normal to the standard form that its probability and its draws start from.

The caller gives lower ≤ a·z ≤ upper for z ~ N(mean, cov). The result is a `Box`,

    lower ≤ L·u ≤ upper,    u ~ N(0, I),

in which L is lower triangular, so that each row bounds one variable given the earlier ones. The
module takes these steps in order:

1. `checked` and `centred` check the arguments, and keep the digits that float32 would lose.
2. `standard_walls` lays the batch out flat, and measures each limit in standard deviations.
3. `_fit_sites` runs expectation propagation (EP; Cunningham, Hennig and Lacoste-Julien, arXiv
   1111.6832), which tells how tightly each row binds.
4. `ordered_box` puts the tightest rows first, and makes them triangular. A row that depends on
   earlier rows has no variable of its own, and joins the last variable that it involves (Genz and
   Kwong, J. Stat. Comput. Simul. 68, 1).
"""

import math
from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Float, PyTree

from jaxsl.backend.compiling import concrete, on_host
from jaxsl.backend.hardware import platform
from jaxsl.numerics.tails import far, moments
from jaxsl.patterns.linear_map import product
from jaxsl.status import first_of

Numbers = np.ndarray | Array

# This is the limit on the dimensions, and also on the rows.
MOST_DIMENSIONS = 5000
# A chunk of a batch has about this many points. On a CPU they then stay in the cache.
_POINTS_AT_ONCE = {"cpu": 2**14, "gpu": 2**20, "tpu": 2**20}

# An eigenvalue counts as 0 below this many machine epsilons times the largest one.
_ZERO = 4
# A covariance may be asymmetric, or have a negative eigenvalue, by these fractions of its scale.
# The keys are the bytes of a float.
_ASYMMETRY, _NEGATIVE = {4: 1e-3, 8: 1e-7}, {4: 1e-5, 8: 1e-10}

# EP stops when no marginal moves by this fraction of its standard deviation, or after so many
# sweeps. The sites only guide an exact method, so they need not have converged.
_TOLERANCE, _MOST_SWEEPS = 0.02, 40


class TruncatedNormal(NamedTuple):
    """The constraints lower ≤ a·z ≤ upper, on a normal z with this mean and covariance.

    If `a` is None, the limits are those of z itself. Leading axes are a batch.
    """

    lower: Numbers
    upper: Numbers
    mean: Numbers
    cov: Numbers
    a: Numbers | None = None


class Fault(IntEnum):
    """What is wrong with one problem. Every fault after `EMPTY` is bad input."""

    NONE, EMPTY, LIMITS, MEAN, COV, A, ASYMMETRIC, INDEFINITE = range(8)


_MESSAGES = {
    Fault.EMPTY: "No point lies between the limits, so there is nothing to draw",
    Fault.LIMITS: "lower or upper has a NaN. For no limit, give -inf or inf",
    Fault.MEAN: "mean has a NaN or an infinite entry",
    Fault.COV: "cov has a NaN or an infinite entry",
    Fault.A: "a has a NaN or an infinite entry",
    Fault.ASYMMETRIC: "cov is not symmetric. For a Cholesky factor L, give L @ L.T",
    Fault.INDEFINITE: "cov is not positive semidefinite",
}


def refuse(faults: Array, batch: tuple[int, ...], least: Fault) -> None:
    """Raise ValueError for the first fault of at least this rank.

    Under `jit` and `vmap` the faults are not known. They then show as NaN in the results.
    """
    known = on_host(concrete(faults)).reshape(batch)
    if isinstance(known, np.ndarray) and len(places := np.argwhere(known >= least)):
        where = f" (at index {places[0].tolist()} of the batch)" if batch else ""
        raise ValueError(f"{_MESSAGES[Fault(known[tuple(places[0])])]}{where}.")


def _real(name: str, value: ArrayLike | None) -> Numbers:
    """Return an argument as an array of real numbers. It is in NumPy unless it came from JAX."""
    from_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    array = jnp.asarray(value) if from_jax else np.asarray(value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"{name} must hold real numbers, not {value!r:.60}.")
    return array


def _check_matrices(cov: Numbers, a: Numbers | None) -> None:
    """Refuse a `cov` or an `a` of the wrong shape, or one that is too large."""
    if cov.ndim < 2 or cov.shape[-1] != cov.shape[-2] or not cov.shape[-1]:
        raise ValueError(f"cov must have the shape (..., n, n) with n ≥ 1, not {cov.shape}.")
    if (n := cov.shape[-1]) > MOST_DIMENSIONS:
        raise ValueError(f"cov has {n:,} dimensions, and the limit is {MOST_DIMENSIONS:,}.")
    if a is not None and (a.ndim < 2 or a.shape[-1] != n or not a.shape[-2]):
        raise ValueError(f"a must have the shape (..., m, {n}) with m ≥ 1, not {a.shape}.")
    if a is not None and a.shape[-2] > MOST_DIMENSIONS:
        raise ValueError(f"a has {a.shape[-2]:,} rows, and the limit is {MOST_DIMENSIONS:,}.")


def checked(
    lower: ArrayLike, upper: ArrayLike, mean: ArrayLike, cov: ArrayLike, a: ArrayLike | None
) -> tuple[TruncatedNormal, tuple[int, ...]]:
    """Return the arguments as arrays whose shapes fit together, and the shape of the batch."""
    given = {"lower": lower, "upper": upper, "mean": mean, "cov": cov, "a": a}
    arrays = {name: _real(name, x) for name, x in given.items() if name != "a" or x is not None}
    problem = TruncatedNormal(**arrays)
    _check_matrices(problem.cov, problem.a)
    n = problem.cov.shape[-1]
    m, rows = (n, "cov") if problem.a is None else (problem.a.shape[-2], "a")
    for name, size, source in (("lower", m, rows), ("upper", m, rows), ("mean", n, "cov")):
        if arrays[name].shape[-1:] not in ((), (1,), (size,)):
            raise ValueError(
                f"{name} has the shape {arrays[name].shape}, but its last axis must have "
                f"{size} entries, one for each row of {source}."
            )
    leading = {name: x.shape[: -2 if name in ("cov", "a") else -1] for name, x in arrays.items()}
    try:
        return problem, np.broadcast_shapes(*leading.values())
    except ValueError:
        raise ValueError(f"The leading axes do not broadcast to one batch: {leading}.") from None


def _precision(problem: TruncatedNormal) -> np.dtype:
    """Return float32 if no finer array was given or x64 is off, and else float64."""
    floats = [x for x in problem if x is not None and jnp.issubdtype(x.dtype, jnp.floating)]
    finest = max((x.dtype.itemsize for x in floats if x.ndim), default=8)
    return np.dtype(np.float32) if finest < 8 else jnp.result_type(float)


def _split(x: Numbers) -> tuple[Numbers, Numbers | np.float32]:
    """Return x in float32, and the remainder that a NumPy array loses by that rounding."""
    rounded = x.astype(np.float32)
    if isinstance(x, jax.Array):
        return rounded, np.float32(0)
    return rounded, np.nan_to_num(x - rounded, posinf=0, neginf=0).astype(np.float32)


def _difference(first: Numbers, second: Numbers) -> Numbers:
    """Return first − second, so that a NumPy array keeps its digits through the subtraction."""
    if not (isinstance(first, jax.Array) or isinstance(second, jax.Array)):
        return np.asarray(first, float) - np.asarray(second, float)
    (first, first_rest), (second, second_rest) = _split(first), _split(second)
    first, second, rest = jnp.broadcast_arrays(first, second, first_rest - second_rest)
    # The barrier stops XLA from adding the small remainder to a large term first.
    return jax.lax.optimization_barrier(first - second) + rest


def _check_resolution(lower: Numbers, upper: Numbers) -> None:
    """Refuse limits in NumPy that differ, but would be equal in float32."""
    if isinstance(lower, jax.Array) or isinstance(upper, jax.Array):
        return
    if np.any((lower < upper) & (lower.astype(np.float32) == upper.astype(np.float32))):
        raise ValueError(
            "Two limits are so close that float32 cannot tell them apart. Give float64 "
            'arrays, after jax.config.update("jax_enable_x64", True).'
        )


def centred(problem: TruncatedNormal) -> TruncatedNormal:
    """Return the same problem about the mean 0, if it is to be solved in float32.

    Limits that lie close to a large mean would otherwise lose their distance from it. The centre
    a·mean has to be computed in float64, so a problem in which it is traced stays as it is.
    """
    if _precision(problem) != np.float32:
        return problem
    lower, upper, mean = map(on_host, problem[:3])
    if isinstance(mean, np.ndarray) and not np.isfinite(mean).all():
        return problem  # Its fault would otherwise be blamed on the limits.
    with np.errstate(invalid="ignore", over="ignore"):
        centre = mean
        if problem.a is not None:
            if isinstance(a := on_host(problem.a), jax.Array) or isinstance(mean, jax.Array):
                return problem
            centre = np.sum(a * np.atleast_1d(mean.astype(float))[..., None, :], axis=-1)
        lower, upper = _difference(lower, centre), _difference(upper, centre)
        _check_resolution(lower, upper)
        lower, upper, mean, cov = (
            x.astype(np.float32) for x in (lower, upper, 0 * mean, problem.cov)
        )
    return TruncatedNormal(lower, upper, mean, cov, problem.a)


def flat(problem: TruncatedNormal, batch: tuple[int, ...]) -> list[Array]:
    """Return lower, upper, mean, cov and a with one leading axis, in the precision of the solve."""
    n, dtype = problem.cov.shape[-1], _precision(problem)
    a = jnp.eye(n) if problem.a is None else problem.a
    m, size = a.shape[-2], math.prod(batch)
    return [
        jnp.broadcast_to(jnp.asarray(x).astype(dtype), batch + own).reshape(size, *own)
        for x, own in zip((*problem[:4], a), [(m,), (m,), (n,), (n, n), (m, n)], strict=True)
    ]


def in_chunks(function: Callable[..., PyTree], tree: PyTree, order: Array, points: int) -> PyTree:
    """Apply a function of batches to equal chunks of a batch, and join the results.

    The entries are grouped in this `order`, and come back in their own. Each takes `points` points,
    which sets the size of a chunk.
    """
    if not (size := len(order)):
        return function(tree)
    chunks = -(-size // max(_POINTS_AT_ONCE[platform()] // points, 1))
    padded = jnp.pad(order, (0, -size % chunks), "edge").reshape(chunks, -1)
    found = jax.lax.map(function, jax.tree.map(lambda x: x[padded], tree))
    places = jnp.argsort(order)
    return jax.tree.map(lambda x: x.reshape(padded.size, *x.shape[2:])[places], found)


def epsilon(like: Array) -> float:
    """Return the machine epsilon of an array's precision."""
    return float(jnp.finfo(like.dtype).eps)


class StandardWalls(NamedTuple):
    """The constraints lower ≤ a·x ≤ upper, where x has the mean 0 and each a·x has the variance 1.

    A row with no variance is set to 0, and has no limits. If the region is empty, no row has any.

    Attributes:
        cov: the covariance of x.
        offsets: the size of the mean that was subtracted from each limit, which sets its rounding
            error.
        fault: the value of a `Fault`.
    """

    lower: Float[Array, "*batch m"]
    upper: Float[Array, "*batch m"]
    cov: Float[Array, "*batch n n"]
    a: Float[Array, "*batch m n"]
    offsets: Float[Array, "*batch m"]
    fault: Array


class CovarianceRoot(NamedTuple):
    """A square root of a covariance: cov = root·rootᵀ.

    Attributes:
        largest: the largest eigenvalue of the correlation matrix.
        dropped: the standard deviation that may have been lost where an eigenvalue was taken for 0.
        indefinite: whether an eigenvalue is too negative to be a rounding error.
    """

    root: Float[Array, "n n"]
    largest: Array
    dropped: Array
    indefinite: Array


def deviations(cov: Float[Array, "n n"]) -> Array:
    """Return the standard deviation of each coordinate, with no derivative."""
    return jnp.sqrt(jnp.abs(jnp.diag(stop_gradient(cov))))


def _fault(lower: Array, upper: Array, mean: Array, cov: Array, a: Array, empty: Array) -> Array:
    """Return the `Fault` of one problem."""
    scales = jnp.outer(deviations(cov), deviations(cov))
    return first_of(
        (jnp.isnan(lower).any() | jnp.isnan(upper).any(), Fault.LIMITS),
        (~jnp.isfinite(mean).all(), Fault.MEAN),
        (~jnp.isfinite(cov).all(), Fault.COV),
        (~jnp.isfinite(a).all(), Fault.A),
        ((jnp.abs(cov - cov.T) > _ASYMMETRY[cov.dtype.itemsize] * scales).any(), Fault.ASYMMETRIC),
        (((scales == 0) & (cov != 0)).any(), Fault.INDEFINITE),
        (empty, Fault.EMPTY),
        otherwise=Fault.NONE,
    )


def _walls_of(lower: Array, upper: Array, mean: Array, given_cov: Array, a: Array) -> StandardWalls:
    """Standardize one problem. The result has derivatives, which are 0 at an infinite limit."""
    cov, centre, reach = (given_cov + given_cov.T) / 2, product(a, mean), far(mean)
    variance = jnp.sum(product(a, cov) * a, axis=1)
    fixed = variance <= _ZERO * epsilon(a) * product(a**2, deviations(cov) ** 2)
    empty = jnp.where(fixed, (centre < lower) | (centre > upper), lower >= upper).any()
    scale = jnp.sqrt(jnp.where(fixed, 1, variance))

    def distance(limit: Array, side: int) -> Array:
        absent = fixed | empty | (side * limit > reach**2)
        found = (jnp.where(absent, 0, limit) - centre) / scale
        return jnp.where(absent, side * reach, jnp.clip(found, -reach, reach))

    fault = _fault(lower, upper, mean, given_cov, a, empty)
    a = jnp.where(fixed[:, None], 0, a / scale[:, None])
    offsets = stop_gradient(product(jnp.abs(a), jnp.abs(mean)))
    return StandardWalls(distance(lower, -1), distance(upper, 1), cov, a, offsets, fault)


def standard_walls(problem: TruncatedNormal, batch: tuple[int, ...]) -> StandardWalls:
    """Return the standardized walls of every problem in the batch, along one leading axis."""
    return jax.vmap(_walls_of)(*flat(problem, batch))


def _root_of(cov: Float[Array, "n n"]) -> CovarianceRoot:
    """Return a root of a covariance, which may be singular.

    It comes from the eigenvalues of the correlations, so that no coordinate's unit hides another.
    """
    scales = deviations(cov)
    units = jnp.where(scales > 0, scales, 1)
    constant = jnp.diag(jnp.where(scales > 0, 0, 1)).astype(cov.dtype)
    values, axes = jnp.linalg.eigh(cov / jnp.outer(units, units) + constant)
    zero = _ZERO * epsilon(cov) * values[-1]
    kept = values > zero
    return CovarianceRoot(
        scales[:, None] * axes * jnp.sqrt(jnp.where(kept, values, 0))[None],
        values[-1],
        jnp.where(kept[0], 0, jnp.sqrt(jnp.maximum(zero, -values[0]))),
        values[0] < -_NEGATIVE[cov.dtype.itemsize] * values[-1],
    )


class WallSites(NamedTuple):
    """EP's Gaussian site for each row's value y.

    The log of a site is force·(y − point) − precision·(y − point)²/2.

    Attributes:
        point: the mean of y between its limits, when the site was last updated.
        cavity: the variance of y under the other sites.
    """

    precision: Array
    point: Array
    force: Array
    cavity: Array

    def slope(self, y: Array) -> Array:
        """Return the derivative of the log of each site at y."""
        return self.force - self.precision * (y - self.point)

    @property
    def odds(self) -> Array:
        """How tightly each row binds: its site's precision over that of its cavity."""
        return self.precision * self.cavity


def _update_site(
    normal: tuple[Array, Array], row: tuple[Array, Array, Array, WallSites]
) -> tuple[tuple[Array, Array], tuple[WallSites, Array]]:
    """Match the moments of one row, and update the Gaussian's mean and root by rank one.

    Return the Gaussian, the new site, and how far the row's marginal moved.
    """
    (mean, root), (direction, lower, upper, site) = normal, row
    image, least = product(direction, root), epsilon(mean) ** 0.5
    y, variance = product(direction, mean), jnp.maximum(product(image, image), least**8)
    cavity = variance / jnp.maximum(1 - site.precision * variance, least / 10)
    centre, deviation = y - cavity * site.slope(y), jnp.sqrt(cavity)
    shift, ratio = moments((lower - centre) / deviation, (upper - centre) / deviation)
    # If the site were any sharper, rounding would keep the cavity from being recovered from it.
    ratio = jnp.clip(ratio, least, 1)
    precision, point = (1 / ratio - 1) / cavity, centre + deviation * shift
    site = WallSites(precision, point, shift / deviation, cavity)
    along, shrunk = product(root, image) / variance, jnp.sqrt(ratio * cavity / variance)
    moved = jnp.abs(site.point - y) / jnp.sqrt(ratio * cavity) + jnp.abs(jnp.log(shrunk))
    normal = mean + along * (site.point - y), root + jnp.outer(along * (shrunk - 1), image)
    return normal, (site, moved)


def _fit_sites(
    rows: Float[Array, "m n"], lower: Float[Array, " m"], upper: Float[Array, " m"]
) -> tuple[WallSites, Array]:
    """Run EP for limits on rows·u with a standard normal u, and return the sites and the mean.

    The rows are updated one at a time, since updating all at once overshoots where many are nearly
    the same. The covariance is kept as a square root (Potter's form), which stays positive however
    far in the tail the region lies.
    """
    State = tuple[int | Array, Array, tuple[Array, Array], WallSites]

    def sweep(state: State) -> State:
        done, _, normal, sites = state
        normal, updates = jax.lax.scan(_update_site, normal, (rows, lower, upper, sites))
        sites, moved = updates
        return done + 1, moved.max(), normal, sites

    none, unit = jnp.zeros_like(lower), jnp.eye(rows.shape[1], dtype=rows.dtype)
    start: State = 0, none[0] + 1, (0 * unit[0], unit), WallSites(none, none, none, none + 1)
    *_, (mean, _), sites = jax.lax.while_loop(
        lambda state: (state[0] < _MOST_SWEEPS) & (state[1] > _TOLERANCE), sweep, start
    )
    # The sites diverge if the region is empty, and are then reset.
    sane = jnp.all(jnp.abs(sites.force) < epsilon(mean) ** -2)
    return jax.tree.map(lambda x, y: jnp.where(sane, x, y), (sites, mean), (start[3], start[2][0]))


class Box(NamedTuple):
    """The constraints lower ≤ rows·u ≤ upper on a standard normal u, in triangular form.

    Attributes:
        rows: (m, r). In each row, the last entry that is not 0 is positive.
        variable: the index of that entry. It never decreases from one row to the next.
    """

    rows: Array
    lower: Array
    upper: Array
    variable: Array

    @property
    def own(self) -> Array:
        """Each row's entry for its own variable, or 1 for a row of zeros."""
        entries = jnp.take_along_axis(self.rows, self.variable[:, None], axis=1)[:, 0]
        return jnp.where(entries > 0, entries, 1)

    @property
    def closes(self) -> Array:
        """Whether each row is the last one of its variable."""
        return jnp.append(self.variable[1:] != self.variable[:-1], True)


class OrderedBox(NamedTuple):
    """A box, with EP's approximation of it and the way back to the caller's coordinates.

    Only the box and the points of the sites have derivatives.

    Attributes:
        mean: EP's mean of u.
        pivots: for each variable, the row that brought it in, or m if none did.
        basis: the matrix for which u = basis·ξ, where x = root·ξ.
        order: the caller's index of each row.
        signs: −1 for each row that was negated, and otherwise 1.
        dropped: the largest part of a row that was taken for 0.
        fault: the value of a `Fault`.
    """

    box: Box
    sites: WallSites
    mean: Array
    pivots: Array
    basis: Array
    root: CovarianceRoot
    order: Array
    signs: Array
    dropped: Array
    fault: Array


def floored(x: Array, steps: int = 4) -> Array:
    """Round down to a multiple of 1/steps, so that ties survive small changes and rounding errors.

    The grid is offset, which keeps round numbers away from its edges.
    """
    return jnp.floor(steps * stop_gradient(x) + 0.382) / steps


def _orthogonalized(rows: Float[Array, "m n"], least: float) -> tuple[Array, Array, Array, Array]:
    """Orthogonalize the rows in order, by the Gram–Schmidt process.

    Return the basis, each row's coordinates in it, which rows added a direction, and the length of
    the residual that was dropped from each other row. A residual has to exceed `least` to count.
    """
    r = min(rows.shape)

    def step(state: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], tuple]:
        (basis, rank), entries = state, jnp.zeros(r, rows.dtype)
        for _ in range(2):  # One pass leaves too much of a row that is nearly dependent.
            more = product(basis, row)
            entries, row = entries + more, row - product(more, basis)
        size = jnp.linalg.norm(row)
        new, place = (size > least) & (rank < r), jnp.minimum(rank, r - 1)
        basis = basis.at[place].add(jnp.where(new, row / size, 0))
        entries = entries.at[place].add(jnp.where(new, size, 0))
        return (basis, rank + new.astype(rank.dtype)), (entries, new, jnp.where(new, 0, size))

    start = jnp.zeros((r, rows.shape[1]), rows.dtype), jnp.int32(0)
    (basis, _), (entries, new, left) = jax.lax.scan(step, start, rows)
    return basis, entries, new, left


def pivot_triangle(rows: Array, pivots: Array) -> Array:
    """Return the lower triangle of the pivots' rows, with the identity where there is no pivot."""
    unused = (pivots == len(rows)).astype(rows.dtype)
    return rows.at[pivots].get(mode="fill", fill_value=0) + jnp.diag(unused)


def _as_factor(rows: Array, products: Array, pivots: Array) -> Array:
    """Return the same rows, with the derivatives of a Cholesky factor.

    `products` is rows·rows[pivots]ᵀ. Factoring the products themselves would square the condition
    number. So only their change is factored, in the coordinates that the rows whiten.
    """
    triangle, unit = pivot_triangle(rows, pivots), jnp.eye(len(pivots), dtype=rows.dtype)
    change = solve_triangular(triangle, (products - stop_gradient(products)).T, lower=True).T
    own = solve_triangular(triangle, change.at[pivots].get(mode="fill", fill_value=0), lower=True)
    return solve_triangular(jnp.linalg.cholesky(unit + own), (rows + change).T, lower=True).T


@jax.custom_jvp
def _nan_derivative_if(x: Array, condition: Array) -> Array:
    """Return x, with a derivative that is NaN if the condition holds."""
    return x


_nan_derivative_if.defjvps(
    lambda dx, _, x, lost: dx * jnp.where(lost, jnp.nan, 1).astype(x.dtype), None
)


def _anchored_sites(sites: WallSites, box: Box) -> WallSites:
    """Return the same sites, with points whose derivatives follow the nearer limit.

    That keeps the noise of a gradient low.
    """
    below, above = (stop_gradient(x - sites.point) ** 2 for x in (box.lower, box.upper))
    fraction = above / jnp.maximum(below + above, far(above) ** -3)
    lower, upper = (x - stop_gradient(x) for x in (box.lower, box.upper))
    return sites._replace(point=sites.point + fraction * lower + (1 - fraction) * upper)


def ordered_box(walls: StandardWalls) -> OrderedBox:
    """Return the triangular form of one problem, with the rows that bind most tightly first."""
    frozen: StandardWalls = stop_gradient(walls)
    root, (m, n) = _root_of(frozen.cov), walls.a.shape
    directions = product(frozen.a, root.root)
    sites, mean = _fit_sites(directions, frozen.lower, frozen.upper)
    order = jnp.argsort(-floored(jnp.log(sites.odds)))
    least = epsilon(mean) ** 0.5 / 2
    basis, rows, new, left = _orthogonalized(directions[order], least)

    # Each row belongs to the last variable that it involves, and the rows are sorted by that.
    places = jnp.arange(min(m, n), dtype=jnp.int32)
    last = jnp.maximum(new.sum() - 1, 0).astype(jnp.int32)
    variable = jnp.max(jnp.where(jnp.abs(rows) > least, places[None], -1), axis=1)
    variable = jnp.where(variable < 0, last, variable)
    later = places[None] > variable[:, None]
    dropped = jnp.maximum(left.max(), jnp.max(jnp.abs(rows), where=later, initial=0))
    again, rows = jnp.argsort(variable), jnp.where(later, 0, rows)
    order, rows, new, variable = (x[again] for x in (order, rows, new, variable))
    pivots = jnp.nonzero(new, size=len(places), fill_value=m)[0]

    # A row whose own entry is negative changes its sign, and its limits trade places.
    turned = jnp.take_along_axis(rows, variable[:, None], axis=1)[:, 0] < 0
    signs = jnp.where(turned, -1, 1).astype(rows.dtype)
    ends = walls.lower[order], walls.upper[order]
    lower, upper = jnp.where(turned, -ends[1], ends[0]), jnp.where(turned, -ends[0], ends[1])

    # A dependent row with limits may belong to an early variable. A change that tilted it towards a
    # later variable would not be seen, so the derivative is then NaN.
    special = jnp.any(~new & (variable < last) & (upper - lower < 2 * far(lower)))
    a = signs[:, None] * _nan_derivative_if(walls.a, special)[order]
    cov = _nan_derivative_if(walls.cov, special & (root.dropped > 0))
    products = product(a, product(cov, a.at[pivots].get(mode="fill", fill_value=0).T))
    box = Box(_as_factor(signs[:, None] * rows, products, pivots), lower, upper, variable)
    sites = jax.tree.map(lambda x: x[order], sites)
    sites = _anchored_sites(
        sites._replace(point=signs * sites.point, force=signs * sites.force), box
    )
    indefinite = root.indefinite & (walls.fault <= Fault.EMPTY.value)
    fault = jnp.where(indefinite, Fault.INDEFINITE.value, walls.fault)
    mean = product(basis, mean)
    return OrderedBox(box, sites, mean, pivots, basis, root, order, signs, dropped, fault)
