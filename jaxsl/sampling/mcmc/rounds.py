"""A stretch of HMC moves, between two looks at the chains."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

_GOLDEN_ANGLE = 2.39996


class Round(eqx.Module):
    """Its numbers are arrays, so that one compiled program serves every round.

    Attributes:
        done: the moves before it.
        tuning: its first moves, which tune the leapfrog step.
        skipped: its first moves, which are not kept.
        thinning: of the others, it keeps one in this many.
        slot: where the first of those goes, among a chain's draws.
    """

    done: np.ndarray
    moves: np.ndarray
    tuning: np.ndarray
    skipped: np.ndarray
    thinning: np.ndarray
    slot: np.ndarray

    def __init__(
        self,
        done: int,
        moves: int,
        tuning: int = 0,
        skipped: int = 0,
        thinning: int = 1,
        slot: int = 0,
    ) -> None:
        self.done, self.moves, self.tuning, self.skipped, self.thinning, self.slot = (
            np.array(x, np.int32) for x in (done, moves, tuning, skipped, thinning, slot)
        )

    @property
    def end(self) -> int:
        """The moves up to its last."""
        return int(self.done + self.moves)

    def keys(self, keys: PRNGKeyArray, index: Array) -> PRNGKeyArray:
        """Each chain's key for a move. SL counts its steps up from 0, so the moves count down."""
        label = ~(index + self.done).astype(jnp.uint32)
        return jax.vmap(lambda key: jax.random.fold_in(key, label))(keys)

    def swing(self, index: Array) -> Float[Array, ""]:
        """A number in [−1, 1] that never repeats, to vary the moves against resonance."""
        return jnp.cos(_GOLDEN_ANGLE * (index + self.done).astype(jnp.float32))

    def keep(self, draws: Array, weights: Array, index: Array) -> Array:
        """The draws, with the weights in their place. Later moves overwrite those not kept."""
        place = self.slot + jnp.maximum(index - self.skipped, 0) // self.thinning
        return draws.at[:, place].set(weights)
