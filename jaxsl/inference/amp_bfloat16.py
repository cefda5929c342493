"""AMP with its matrix products in bfloat16, for hardware on which those are faster.

A stability has to be known to much better than √v, and v ends near 1e-5, so X m cannot simply be
rounded to 8 bits. Only the move of m since an anchor is. That move is a few times √v, because the
anchor is renewed in float32 whenever v has fallen tenfold. Xᵀg needs no anchor: its relative error
moves m by the same share of √v. So g is only ever held in bfloat16, and the Onsager term takes out
just what the product put in.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsl.inference.amp import Amp
from jaxsl.inference.drift import Belief
from jaxsl.inference.patterns import Patterns, product
from jaxsl.numerics.hardware import cpu_features, on_one_cpu, platform
from jaxsl.numerics.loop_derivatives import constant, iterated


def _rounded(matrix: Array) -> tuple[Array, Array]:
    """The matrix and its transpose. XLA is fast on a right factor in only one of the two
    layouts, and on a GPU would pad it to multiples of 8 at every product."""
    padding = [(0, 0 if platform() == "cpu" else -size % 8) for size in matrix.shape]
    rounded = jnp.pad(matrix.astype(jnp.bfloat16), padding)
    return rounded, rounded.T


def _anchor(matrix: Array, mean: Array) -> tuple[Array, Array]:
    """Return the anchor at a mean: that mean, and its product with the matrix in float32."""
    return mean, product(mean, matrix.T)


def _renewed(given: tuple[Array, Array], old: tuple[Array, Array]) -> tuple[Array, Array]:
    """Return the anchor at a new mean. It reads the old one, or XLA would hoist it from a loop."""
    matrix, mean = given
    return _anchor(matrix, jnp.where(jnp.isnan(old[0]), old[0], mean))


class _InFloat32(Amp):
    """Plain AMP without a transposed copy of the patterns, which one chain would not repay."""

    def __init__(self, patterns: Patterns, shares: Array | None = None) -> None:
        self.patterns, self.matrix, self.shares = patterns, None, shares


class Bfloat16Amp(Amp):
    """AMP whose messages also hold an anchor, which is an earlier mean with its exact X m."""

    rounded_matrix: Array
    transposed: Array
    # AMX is a third faster on a right factor's transpose, and AVX512-BF16 three times slower.
    from_transpose: bool = eqx.field(static=True)

    def __init__(self, patterns: Patterns, shares: Array | None = None) -> None:
        self.patterns, self.matrix, self.shares = patterns, None, shares
        self.rounded_matrix, self.transposed = _rounded(patterns.matrix)
        self.from_transpose = on_one_cpu() and "amx_bf16" in cpu_features()

    @staticmethod
    def memory(m: int, n: int) -> int:
        return 4 * m * n

    def in_float32(self) -> Amp:
        return _InFloat32(self.patterns, self.shares)

    def adopt(self, belief: Belief) -> Belief:
        force = self.rounded(belief.messages.force)
        anchor = _anchor(self.patterns.matrix, belief.mean)
        return belief._replace(messages=belief.messages._replace(force=force, anchor=anchor))

    def refresh(self, beliefs: Belief, due: Bool[Array, ""]) -> Belief:
        """Renew the anchors in a loop of one turn or none, since a branch would copy them."""
        given, turns = (self.patterns.matrix, beliefs.mean), due.astype(jnp.int32)
        old, fixed = beliefs.messages.anchor, constant(given)
        new = jax.lax.fori_loop(0, turns, lambda _, x: _renewed(fixed, x), constant(old))
        anchor = iterated(_renewed, given, old, turns, new)
        return beliefs._replace(messages=beliefs.messages._replace(anchor=anchor))

    def rounded(self, move: Array) -> Array:
        return move.astype(jnp.bfloat16)

    def _product(self, a: Array, b: Array, transpose: Array) -> Array:
        """a @ b, from bfloat16 factors summed in float32. b may be padded."""
        padded = jnp.pad(self.rounded(a), (0, len(b) - a.size))
        right, axis = (transpose, 1) if self.from_transpose else (b, 0)
        axes = ((0,), (axis,)), ((), ())
        found = jax.lax.dot_general(padded, right, axes, preferred_element_type=jnp.float32)
        # XLA would fold the next sum into the product, and write its other term to memory for that.
        return jax.lax.optimization_barrier(found)

    def stabilities(self, belief: Belief) -> Float[Array, " m"]:
        anchor, image = belief.messages.anchor
        move = self._product(belief.mean - anchor, self.transposed, self.rounded_matrix)
        return self.patterns.signs * (image + move[: image.size])

    def pull(self, signed_force: Float[Array, " m"]) -> Float[Array, " n"]:
        pull = self._product(signed_force, self.rounded_matrix, self.transposed)
        return pull[: self.patterns.shape[1]]
