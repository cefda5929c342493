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

from jaxsl.models.model import Model
from jaxsl.sampling.message_passing.amp import Amp
from jaxsl.sampling.message_passing.drift import Belief, Tilt
from jaxsl.sampling.patterns import Patterns


def bfloat16_product(a: Array, b: Array) -> Array:
    """a @ b, from bfloat16 factors summed in float32."""
    return jnp.matmul(a.astype(jnp.bfloat16), b, preferred_element_type=jnp.float32)


class Bfloat16Amp(Amp):
    """Its messages also hold the anchor, and the anchor's stabilities."""

    rounded: Float[Array, "m n"]
    exact: Bool[Array, ""]  # this stage is in float32, and renews the anchor

    def __init__(self, patterns: Patterns) -> None:
        self.patterns = patterns
        self.rounded = patterns.matrix.astype(jnp.bfloat16)
        self.exact = jnp.array(True)

    @staticmethod
    def memory(m: int, n: int) -> int:
        return 2 * m * n

    def between(self, start: Array, stop: Array) -> Self:
        decades = jnp.floor(jnp.log10(1 + jnp.stack([start, stop])))
        exact = (start == stop) | (decades[1] > decades[0])
        return eqx.tree_at(lambda drift: drift.exact, self, exact)

    def start(self, model: Model) -> Belief:
        belief = super().start(model)
        return _anchored(belief, jnp.zeros_like(self.patterns.signs))

    def stabilities(self, belief: Belief) -> Float[Array, " m"]:
        anchor, image = belief.messages.anchor
        return jax.lax.cond(
            self.exact,
            lambda move: image,
            lambda move: image + self.patterns.signs * bfloat16_product(move, self.rounded.T),
            belief.mean - anchor,
        )

    def pull(self, force: Float[Array, " m"]) -> Float[Array, " n"]:
        return jax.lax.cond(
            self.exact,
            lambda force: self.patterns.backward(force),
            lambda force: bfloat16_product(self.patterns.signs * force, self.rounded),
            force,
        )

    def step(self, model: Model, belief: Belief, tilt: Tilt, damping: Array) -> Belief:
        belief = jax.lax.cond(
            self.exact,
            lambda belief: _anchored(belief, self.patterns.forward(belief.mean)),
            lambda belief: belief,
            belief,
        )
        return super().step(model, belief, tilt, damping)


def _anchored(belief: Belief, image: Float[Array, " m"]) -> Belief:
    return belief._replace(messages=belief.messages._replace(anchor=(belief.mean, image)))
