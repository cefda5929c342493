"""A batch of exact chains on the host: its rounds, and the window that mixing is judged on."""

import abc
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl.sampling.mcmc.mixing import Mixing
from jaxsl.sampling.mcmc.rounds import Round
from jaxsl.sampling.sampler import Driver

# The draws of a chain that mixing is judged on, and the moves before them that may tune the step.
WINDOW, TUNING = 32, 8
# The diagnostics need this many chains. A smaller batch is filled up.
LEAST_CHAINS = 32


def filled_up(keys: PRNGKeyArray) -> PRNGKeyArray:
    """The keys, and more if they are too few."""
    missing = LEAST_CHAINS - len(keys)
    if missing <= 0:
        return keys
    return jnp.concatenate([keys, jax.random.split(jax.random.fold_in(keys[0], 2**31), missing)])


class Windowed(abc.ABC):
    """Its `state` is in NumPy, and has `weights`, `valid`, `accepted` and `draws`.

    Attributes:
        thinning: the moves between two draws of the window.
        restarted: the chains that found no solution, and took another's.
        mixed: whether the window has passed the test.
    """

    def __init__(self, driver: Driver) -> None:
        self.driver, self.course = driver, Round(0, 0)
        self.state: Any = driver.fetch(driver.begin(self.target))
        self.restarted = np.zeros_like(self.state.valid)
        self.thinning, self.mixed, self.mixing = 1, False, Mixing(math.nan, math.nan)

    @property
    @abc.abstractmethod
    def target(self) -> Any:
        """With the round that is to be run."""

    @abc.abstractmethod
    def judge(self, draws: np.ndarray) -> Mixing:
        """The diagnostics of these draws."""

    @abc.abstractmethod
    def passes(self) -> bool:
        """Whether the chains count as mixed."""

    def retune(self) -> bool:
        """Change the moves if the window asks for that, and say so."""
        return False

    def move(self, moves: int, **others: int) -> None:
        """One `Round`."""
        self.course = Round(self.course.end, moves, **others)
        state = self.state._replace(accepted=np.zeros_like(self.state.accepted))
        self.state = self.driver.fetch(self.driver.advance(self.target, state))

    def restart_invalid(self) -> None:
        """Put the chains that have no solution at those of the others."""
        valid = self.state.valid
        donors = np.arange(len(valid))
        donors[~valid] = np.resize(np.flatnonzero(valid), np.sum(~valid))
        self.restarted = ~valid
        self.state = self.state._replace(weights=self.state.weights[donors], valid=valid[donors])

    def _fill(self, draws: int, slot: int, tuning: int) -> None:
        """Keep this many draws from `slot` on, and judge all up to the last of them."""
        self.move(draws * self.thinning, tuning=tuning, thinning=self.thinning, slot=slot)
        self.mixing = self.judge(self.state.draws[:, : slot + draws])

    def _carry_over(self, kept: slice) -> None:
        """Move these draws of the window to its front."""
        draws = np.array(self.state.draws)
        old = draws[:, :WINDOW][:, kept].copy()
        draws[:, : old.shape[1]] = old
        self.state = self.state._replace(draws=draws)

    def mix(self, budget: int) -> None:
        """Lengthen the window until the chains have mixed."""
        self._fill(WINDOW, 0, TUNING)
        while True:
            self.mixed = self.passes()
            longer = max(self.thinning, self.course.end // (4 * WINDOW))
            if self.mixed or self.course.end + WINDOW * longer > budget:
                return
            if self.retune():
                self.thinning = longer
                self._fill(WINDOW, 0, TUNING)
            else:
                self._carry_over(slice(1, None, 2))
                self.thinning *= 2
                self._fill(WINDOW // 2, WINDOW // 2, TUNING)

    def draw(self, draws: int) -> None:
        """Keep further draws, spaced so that together they span as many moves as the window."""
        span = WINDOW * self.thinning if self.mixed else 1
        self.thinning = min(self.thinning, math.ceil(span / draws))
        if draws < WINDOW:
            self._carry_over(slice(draws, None))
        self._fill(draws, max(WINDOW - draws, 0), 0)

    def records(self, **figures: float) -> dict[str, Any]:
        """What the batch's report needs, with a row for each chain that was asked for."""
        state, (ess, rhat) = self.state, self.mixing
        figures |= {"ess": ess / max(state.valid.sum(), 1), "rhat": rhat, "moves": self.course.end}
        by_chain = {name: np.full(len(state.valid), x) for name, x in figures.items()}
        acceptance = state.accepted / self.course.moves.astype(np.float32)
        by_chain |= {"repaired": self.restarted, "draws": state.draws, "acceptance": acceptance}
        return {name: x[: self.driver.chains] for name, x in by_chain.items()}


def gathered(arrays: dict[str, np.ndarray], ok: np.ndarray) -> dict[str, Any]:
    """The figures of a whole run, from the `records` of its batches."""
    figures = {"repaired": int(arrays["repaired"].sum()), "moves": int(arrays["moves"].max())}
    judged = ok & ~np.isnan(arrays["rhat"])
    if judged.any():
        for name, gather in (("ess", np.sum), ("rhat", np.max), ("acceptance", np.mean)):
            figures[name] = gather(arrays[name][judged]).item()
    return figures
