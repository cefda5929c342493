"""A problem as EP takes it: in the widest floats at hand, and in as few coordinates as it needs."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxsl.inference.patterns import product
from jaxsl.inference.transfer import arrays_of
from jaxsl.models.by_row import over_rows
from jaxsl.models.factor import only_walls, total_log_weight
from jaxsl.models.inferred import is_bounded, limits, mean_square
from jaxsl.models.instance import FARTHEST, Instance
from jaxsl.models.model import Model
from jaxsl.models.parameters import cast, finite_or_none
from jaxsl.models.prior import Prior
from jaxsl.numerics.compiling import compiled, is_traced
from jaxsl.numerics.loop_derivatives import constant
from jaxsl.numerics.padding import pad_rows, padded_rows


class Complement(eqx.Module):
    """An orthonormal basis of the N − r directions that no row touches, in O(Nr) numbers.

    It is the last columns of a product of Householder reflections, I − V T Vᵀ, so coordinates z
    stand for z at the places `free`, less left·right·z.
    """

    free: Int[Array, " c"]
    left: Float[Array, "n r"]
    right: Float[Array, "r c"]

    def embed(self, z: Float[Array, " c"]) -> Float[Array, " n"]:
        return (-product(product(z, self.right.T), self.left.T)).at[self.free].add(z)

    def project(self, w: Float[Array, " n"]) -> Float[Array, " c"]:
        return w[self.free] - product(product(w, self.left), self.right)


def is_isotropic(prior: Prior) -> bool:
    """Whether a Gaussian that is alike in all directions can stand in for it."""
    return (prior.on_sphere or prior.gaussian_scale is not None) and not is_bounded(prior)


def width(prior: Prior, m: int, n: int) -> int:
    """The number r of coordinates that are kept: all, unless the rows span at most half."""
    return min(padded_rows(m, n), n) if 2 * m <= n and is_isotropic(prior) else n


class Table(eqx.Module):
    """A stability is rows·spanᵀ·w − offsets. The rows are padded as `Patterns` are.

    Attributes:
        present: the rows that are not all zero, or infinitely offset. The others are set to zero.
        constant: the log weight of those others, which no w changes.
        counted: which of those have a site. A second copy of a wall has none.
        span: an orthonormal basis that holds the rows; None for the weights' own coordinates.
        limits: the bounds of a weight, with None for an open end.
        square: ⟨w²⟩ under the prior alone.
    """

    model: Model
    rows: Float[Array, "m r"]
    offsets: Float[Array, " m"]
    present: Bool[Array, " m"]
    constant: Float[Array, ""]
    counted: Bool[Array, " m"]
    span: Float[Array, "n r"] | None
    complement: Complement | None
    limits: tuple[Array | None, Array | None]
    square: Float[Array, ""]
    isotropic: bool = eqx.field(static=True)

    @property
    def n(self) -> int:
        return self.rows.shape[1] if self.span is None else len(self.span)

    @property
    def free(self) -> int:
        """The number of directions that the coordinates leave out."""
        return self.n - self.rows.shape[1]

    def to_weights(self, vectors: Array) -> Array:
        """Vectors, one a row, from the table's coordinates to the weights'."""
        return vectors if self.span is None else product(vectors, self.span.T)

    def from_weights(self, weights: Array) -> Array:
        """And back, leaving out the complement."""
        return weights if self.span is None else product(weights, self.span)

    def variances(self, root: Float[Array, "r r"], free_variance: Array) -> Float[Array, " n"]:
        """Of the weights, given a root of the covariance in the table's coordinates."""
        outside = 0 if self.span is None else jnp.maximum(1 - jnp.sum(self.span**2, axis=1), 0)
        return jnp.sum(self.to_weights(root.T) ** 2, axis=0) + outside * free_variance


def _first_copies(rows: Float[Array, "m n"], offsets: Array) -> Bool[Array, " m"]:
    """Which rows do not repeat an earlier one with its offset, by a random projection."""
    direction = np.random.default_rng(0).standard_normal((1, rows.shape[1]))
    images = jnp.sum(rows * direction.astype(rows.dtype), axis=1)
    order = jnp.lexsort((offsets, images))
    new = (jnp.diff(images[order]) != 0) | (jnp.diff(offsets[order]) != 0)
    return jnp.ones(len(rows), bool).at[order[1:]].set(new)


def _span(rows: Float[Array, "r n"]) -> tuple[Float[Array, "n r"], Complement]:
    r, n = rows.shape
    # With the largest columns first, each coordinate keeps its own relative accuracy.
    order = jnp.argsort(-jnp.abs(rows).max(axis=0)).astype(jnp.int32)
    packed, sizes = jnp.linalg.qr(rows.T[order], mode="raw")
    first = jnp.eye(n, r, dtype=rows.dtype)
    reflectors = jnp.tril(packed.T, -1) + first
    overlaps = sizes[:, None] * jnp.triu(product(reflectors.T, reflectors), 1)
    triangle = jax.scipy.linalg.solve_triangular(first[:r] + overlaps, jnp.diag(sizes))
    left, back = product(reflectors, triangle), jnp.argsort(order)
    span = (first - product(left, reflectors[:r].T))[back]
    return span, cast(Complement(order[r:], left[back], reflectors[r:].T), jnp.float32)


@compiled
def table_of(
    model: Model, arrays: list[Array | None], ends: list[ArrayLike | None], r: int, isotropic: bool
) -> Table:
    """From padded patterns, labels and offsets, with r coordinates."""
    dtype = jnp.result_type(float)
    patterns, labels, offsets = jax.tree.map(lambda x: jnp.asarray(x, dtype), arrays)
    model, (m, n) = cast(model, dtype), patterns.shape
    alike = only_walls(model.factor) and not model.factor.per_row
    model = Model(model.prior, over_rows(model.factor, m))
    offsets = jnp.zeros(m, dtype) if offsets is None else offsets
    present = jnp.any(patterns != 0, axis=1) & jnp.isfinite(offsets)
    rows = jnp.where(present, labels / n**0.5, 0)[:, None] * patterns
    offsets, counted = jnp.clip(offsets, -FARTHEST, FARTHEST), present
    if alike:
        counted &= _first_copies(*constant((rows, offsets)))
    span, complement = _span(rows[:r]) if r < n else (None, None)
    return Table(
        model,
        rows if span is None else product(rows, span),
        jnp.where(present, offsets, 0),
        present,
        total_log_weight(model.factor, -offsets, (labels != 0) & ~present),
        counted,
        span,
        complement,
        jax.tree.map(lambda end: jnp.asarray(end, dtype), tuple(ends)),
        mean_square(model.prior, dtype),
        isotropic,
    )


def finite_limits(prior: Prior) -> list[ArrayLike | None]:
    """Those of a weight, with None for an open end."""
    ends = [finite_or_none(end) for end in limits(prior)]
    return [end if end is None or is_traced(end) else np.array(end) for end in ends]


def make_table(model: Model, instance: Instance, rows: int, reduced: bool = True) -> Table:
    """In float64 if x64 is on. Only a table that is not `reduced` has derivatives in its rows."""
    arrays = [
        pad_rows(x if is_traced(x) else np.asarray(x, float), rows) if x is not None else None
        for x in arrays_of(instance)
    ]
    r = width(model.prior, instance.m, instance.n) if reduced else instance.n
    return table_of(model, arrays, finite_limits(model.prior), r, is_isotropic(model.prior))
