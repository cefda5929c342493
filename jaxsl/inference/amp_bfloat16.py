"""AMP with its matrix products in bfloat16, for hardware on which those are faster.

A stability has to be known to much better than √v, and v ends near 1e-5, so X m cannot simply be
rounded to 8 bits. Only the move of m since an anchor is. That move is a few times √v, because the
anchor is renewed in float32 whenever v has fallen tenfold. Xᵀg needs no anchor: its relative error
moves m by the same share of √v.
"""

from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxsl.inference.amp import Amp
from jaxsl.inference.drift import Belief, Tilt
from jaxsl.inference.patterns import Patterns
from jaxsl.models.model import Model
from jaxsl.numerics.hardware import cpu_features, on_one_cpu, platform


def _rounded(matrix: Array) -> tuple[Array, Array]:
    """The matrix and its transpose. XLA is fast on a right factor in only one of the two
    layouts, and on a GPU would pad it to multiples of 8 at every product."""
    padding = [(0, -size % 8 * (platform() != "cpu")) for size in matrix.shape]
    rounded = jnp.pad(matrix.astype(jnp.bfloat16), padding)
    return rounded, rounded.T


class _Anchored(Amp):
    """An iteration in float32, on messages whose anchor was just renewed."""

    def __init__(self, patterns: Patterns, shares: Array | None = None) -> None:
        self.patterns, self.matrix, self.shares = patterns, None, shares

    def stabilities(self, belief: Belief) -> Float[Array, " m"]:
        return belief.messages.anchor[1]


class Bfloat16Amp(Amp):
    """Its messages also hold the anchor, and the anchor's stabilities."""

    rounded: Array
    transposed: Array
    exact: Bool[Array, ""]  # this stage is in float32, and renews the anchor
    # AMX is a third faster on a right factor's transpose, and AVX512-BF16 three times slower.
    from_transpose: bool = eqx.field(static=True)

    def __init__(self, patterns: Patterns, shares: Array | None = None) -> None:
        self.patterns, self.matrix, self.shares = patterns, None, shares
        self.rounded, self.transposed = _rounded(patterns.matrix)
        self.exact = jnp.array(True)
        self.from_transpose = on_one_cpu() and "amx_bf16" in cpu_features()

    @staticmethod
    def memory(m: int, n: int) -> int:
        return 4 * m * n

    def between(self, start: Array, stop: Array) -> Self:
        decades = jnp.floor(jnp.log10(1 + jnp.stack([start, stop])))
        exact = (start == stop) | (decades[1] > decades[0])
        return eqx.tree_at(lambda drift: drift.exact, self, exact)

    def start(self, model: Model) -> Belief:
        belief = super().start(model)
        return _anchored(belief, jnp.zeros_like(self.patterns.signs))

    def _product(self, a: Array, b: Array, transpose: Array) -> Array:
        """a @ b, from bfloat16 factors summed in float32. b may be padded."""
        padded = jnp.pad(a.astype(jnp.bfloat16), (0, len(b) - a.size))
        right, axis = (transpose, 1) if self.from_transpose else (b, 0)
        axes = ((0,), (axis,)), ((), ())
        return jax.lax.dot_general(padded, right, axes, preferred_element_type=jnp.float32)

    def stabilities(self, belief: Belief) -> Float[Array, " m"]:
        anchor, image = belief.messages.anchor
        move = self._product(belief.mean - anchor, self.transposed, self.rounded)
        return image + self.patterns.signs * move[: image.size]

    def pull(self, force: Float[Array, " m"]) -> Float[Array, " n"]:
        pull = self._product(self.patterns.signs * force, self.rounded, self.transposed)
        return pull[: self.patterns.shape[1]]

    def step(self, model: Model, belief: Belief, tilt: Tilt, damping: Array) -> Belief:
        def exactly(belief: Belief) -> Belief:
            renewed = _anchored(belief, self.patterns.forward(belief.mean))
            return _Anchored(self.patterns, self.shares).step(model, renewed, tilt, damping)

        return jax.lax.cond(
            self.exact, exactly, lambda belief: Amp.step(self, model, belief, tilt, damping), belief
        )


def _anchored(belief: Belief, image: Float[Array, " m"]) -> Belief:
    return belief._replace(messages=belief.messages._replace(anchor=(belief.mean, image)))
