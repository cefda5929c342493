"""Expectation propagation for walls about a standard normal, one row at a time.

Updating all rows at once overshoots where many are nearly the same. The covariance is kept as a
square root (Potter's form), which stays positive however far in the tail. The sites only guide an
exact method, so they need not have settled.

The walls in order, as a triangle: each bounds one variable, given the earlier ones.

A row that depends on earlier rows has no variable of its own. It joins the last one that it
involves (Genz and Kwong, J. Stat. Comput. Simul. 68, 1).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from jaxsl.normal.problem import Fault, Root, Walls, root_of, rounding
from jaxsl.numerics.tails import far, moments
from jaxsl.patterns.linear_map import product

# It stops when no marginal moves by this share of its deviation, or after so many sweeps.
_TOLERANCE, _MOST_SWEEPS = 0.02, 40


class Sites(NamedTuple):
    """The log of a row's site is force·(y − point) − precision·(y − point)²/2.

    Attributes:
        point: the mean of y between its walls, when the site was set.
        cavity: the variance of y under the other sites.
    """

    precision: Array
    point: Array
    force: Array
    cavity: Array

    def slope(self, y: Array) -> Array:
        """Of the log of the site."""
        return self.force - self.precision * (y - self.point)

    @property
    def odds(self) -> Array:
        """How hard a row binds: its precision over that of the others."""
        return self.precision * self.cavity


def _update(
    normal: tuple[Array, Array], row: tuple[Array, Array, Array, Sites]
) -> tuple[tuple[Array, Array], tuple[Sites, Array]]:
    (mean, root), (direction, lower, upper, site) = normal, row
    image, least = product(direction, root), rounding(mean) ** 0.5
    y, variance = product(direction, mean), jnp.maximum(product(image, image), least**8)
    cavity = variance / jnp.maximum(1 - site.precision * variance, least / 10)
    centre, deviation = y - cavity * site.slope(y), jnp.sqrt(cavity)
    shift, share = moments((lower - centre) / deviation, (upper - centre) / deviation)
    # The cavity could not be had back from a site that is any sharper.
    share = jnp.clip(share, least, 1)
    site = Sites((1 / share - 1) / cavity, centre + deviation * shift, shift / deviation, cavity)
    along, shrunk = product(root, image) / variance, jnp.sqrt(share * cavity / variance)
    moved = jnp.abs(site.point - y) / jnp.sqrt(share * cavity) + jnp.abs(jnp.log(shrunk))
    normal = mean + along * (site.point - y), root + jnp.outer(along * (shrunk - 1), image)
    return normal, (site, moved)


def fit_sites(
    rows: Float[Array, "m n"], lower: Float[Array, " m"], upper: Float[Array, " m"]
) -> tuple[Sites, Array]:
    """The sites, and the mean that they give."""
    State = tuple[int | Array, Array, tuple[Array, Array], Sites]

    def sweep(state: State) -> State:
        done, _, normal, sites = state
        found: Any = jax.lax.scan(_update, normal, (rows, lower, upper, sites))
        normal, (sites, moved) = found
        return done + 1, moved.max(), normal, sites

    none, unit = jnp.zeros_like(lower), jnp.eye(rows.shape[1], dtype=rows.dtype)
    start: State = 0, none[0] + 1, (0 * unit[0], unit), Sites(none, none, none, none + 1)
    *_, (mean, _), sites = jax.lax.while_loop(
        lambda state: (state[0] < _MOST_SWEEPS) & (state[1] > _TOLERANCE), sweep, start
    )
    # They run away if the walls leave no room.
    sane = jnp.all(jnp.abs(sites.force) < rounding(mean) ** -2)
    return jax.tree.map(lambda x, y: jnp.where(sane, x, y), (sites, mean), (start[3], start[2][0]))


class Box(NamedTuple):
    """lower ≤ rows·u ≤ upper, for a standard normal u.

    Attributes:
        rows: (m, r). The last entry that is not 0 is positive.
        variable: the place of that entry. It never falls from one row to the next.
    """

    rows: Array
    lower: Array
    upper: Array
    variable: Array

    @property
    def own(self) -> Array:
        """Each row's entry for its variable, or 1 for a row that is 0."""
        entries = jnp.take_along_axis(self.rows, self.variable[:, None], axis=1)[:, 0]
        return jnp.where(entries > 0, entries, 1)

    @property
    def closes(self) -> Array:
        """Whether a row is the last of its variable."""
        return jnp.append(self.variable[1:] != self.variable[:-1], True)


class Ordered(NamedTuple):
    """A box, with what is known of it. Only the box and the points of the sites have derivatives.

    Attributes:
        mean: EP's, of u.
        pivots: for each variable, the row that brought it in, or m if none did.
        basis: u is this times the normal that the root acts on.
        order: the caller's index of each row, and `signs` whether it was turned round.
        dropped: the largest part of a row that was taken for 0.
    """

    box: Box
    sites: Sites
    mean: Array
    pivots: Array
    basis: Array
    root: Root
    order: Array
    signs: Array
    dropped: Array
    fault: Array


def coarse(x: Array, steps: int = 4) -> Array:
    """Rounded down, so that equal numbers stay equal under small changes and rounding."""
    return jnp.floor(steps * stop_gradient(x) + 0.382) / steps


def _orthogonalized(rows: Float[Array, "m n"], least: float) -> tuple[Array, Array, Array, Array]:
    """By Gram and Schmidt: the basis, each row in it, which rows are new, and what others left."""
    r = min(rows.shape)

    def step(
        state: tuple[Array, Array], row: Array
    ) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        (basis, rank), entries = state, jnp.zeros(r, rows.dtype)
        for _ in range(2):  # once leaves too much of a row that is nearly dependent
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


def square(rows: Array, pivots: Array) -> Array:
    """The lower triangle of the pivots' rows, with the identity where there is none."""
    unused = (pivots == len(rows)).astype(rows.dtype)
    return rows.at[pivots].get(mode="fill", fill_value=0) + jnp.diag(unused)


def _as_factor(rows: Array, products: Array, pivots: Array) -> Array:
    """The same rows, with the derivatives of a Cholesky factor. `products` is rows·rows[pivots]ᵀ.

    Factoring the products themselves would square their condition number. So only their change is
    factored, in the coordinates that the rows whiten.
    """
    triangle, unit = square(rows, pivots), jnp.eye(len(pivots), dtype=rows.dtype)
    change = solve_triangular(triangle, (products - stop_gradient(products)).T, lower=True).T
    own = solve_triangular(triangle, change.at[pivots].get(mode="fill", fill_value=0), lower=True)
    return solve_triangular(jnp.linalg.cholesky(unit + own), (rows + change).T, lower=True).T


@jax.custom_jvp
def _no_slope_if(x: Array, condition: Array) -> Array:
    return x


_no_slope_if.defjvps(lambda dx, _, x, lost: dx * jnp.where(lost, jnp.nan, 1).astype(x.dtype), None)


def _anchored(sites: Sites, box: Box) -> Sites:
    """With points that follow their nearer limit, which keeps a gradient's noise low."""
    below, above = (stop_gradient(x - sites.point) ** 2 for x in (box.lower, box.upper))
    share = above / jnp.maximum(below + above, far(above) ** -3)
    lower, upper = (x - stop_gradient(x) for x in (box.lower, box.upper))
    return sites._replace(point=sites.point + share * lower + (1 - share) * upper)


def ordered(walls: Walls) -> Ordered:
    """The walls that bind hardest go first."""
    frozen: Walls = stop_gradient(walls)
    root, (m, n) = root_of(frozen.cov), walls.a.shape
    directions = product(frozen.a, root.root)
    sites, mean = fit_sites(directions, frozen.lower, frozen.upper)
    order = jnp.argsort(-coarse(jnp.log(sites.odds)))
    least = rounding(mean) ** 0.5 / 2
    basis, rows, new, left = _orthogonalized(directions[order], least)

    places, last = (
        jnp.arange(min(m, n), dtype=jnp.int32),
        jnp.maximum(new.sum() - 1, 0).astype(jnp.int32),
    )
    variable = jnp.max(jnp.where(jnp.abs(rows) > least, places[None], -1), axis=1)
    variable = jnp.where(variable < 0, last, variable)
    later = places[None] > variable[:, None]
    dropped = jnp.maximum(left.max(), jnp.max(jnp.abs(rows), where=later, initial=0))
    again = jnp.argsort(variable)
    order, rows, new, variable = (
        x[again] for x in (order, jnp.where(later, 0, rows), new, variable)
    )
    pivots = jnp.nonzero(new, size=len(places), fill_value=m)[0]
    turned = jnp.take_along_axis(rows, variable[:, None], axis=1)[:, 0] < 0
    signs = jnp.where(turned, -1, 1).astype(rows.dtype)
    ends = walls.lower[order], walls.upper[order]
    lower, upper = jnp.where(turned, -ends[1], ends[0]), jnp.where(turned, -ends[0], ends[1])

    # A change that tilted such a row towards a later variable would not be seen.
    special = jnp.any(~new & (variable < last) & (upper - lower < 2 * far(lower)))
    a = signs[:, None] * _no_slope_if(walls.a, special)[order]
    cov = _no_slope_if(walls.cov, special & (root.dropped > 0))
    products = product(a, product(cov, a.at[pivots].get(mode="fill", fill_value=0).T))
    box = Box(_as_factor(signs[:, None] * rows, products, pivots), lower, upper, variable)
    sites = jax.tree.map(lambda x: x[order], sites)
    sites = _anchored(sites._replace(point=signs * sites.point, force=signs * sites.force), box)
    indefinite = root.indefinite & (walls.fault <= Fault.EMPTY.value)
    fault = jnp.where(indefinite, Fault.INDEFINITE.value, walls.fault)
    return Ordered(
        box, sites, product(basis, mean), pivots, basis, root, order, signs, dropped, fault
    )
