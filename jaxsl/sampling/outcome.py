"""What a sampler leaves behind, and what is known of it once its samples are judged."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

# Outcomes on the host, by name. Each has a row a chain, but trajectory_* a row a batch.
Arrays = dict[str, np.ndarray]
# What samplers note about a whole run, as JSON values. They are saved with it.
Figures = dict[str, Any]


class Trajectory(NamedTuple):
    """A run along its sampler's own time: t for SL, and sweeps for annealing.

    Attributes:
        overlap: of two chains. For SL it is ‖m‖²/N, averaged over the chains still alive.
        error: the standard error of the overlap.
        iterations: how many it took to get to each time from the one before.
        converged: whether they reached their goal there.
    """

    times: Float[Array, " stages"]
    overlap: Float[Array, " stages"]
    error: Float[Array, " stages"]
    iterations: Int[Array, " stages"]
    converged: Bool[Array, " stages"]


class Outcome(NamedTuple):
    """The end of a batch, before its weights are checked against the patterns.

    A sampler that follows another leaves as None what it has nothing to add to.
    """

    weights: Float[Array, "chains n"]
    converged: Bool[Array, " chains"] | None = None  # whether each sample should be unbiased
    trajectory: Trajectory | None = None
    records: dict[str, Array] | None = None  # with a row a chain, for the sampler's own report

    def arrays(self) -> Arrays:
        """Everything that it holds, in NumPy."""
        named = {"weights": self.weights, "converged": self.converged, **(self.records or {})}
        if self.trajectory is not None:
            named |= {f"trajectory_{k}": x[None] for k, x in self.trajectory._asdict().items()}
        return {name: np.asarray(x) for name, x in named.items() if x is not None}
