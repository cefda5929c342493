"""One batch from its start to its draws, in rounds, with a look at the chains after each."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxsl.sampling.mcmc.mixing import Mixing, mixing
from jaxsl.sampling.mcmc.rounds import Round
from jaxsl.sampling.mcmc.whitened.chains import Charted
from jaxsl.sampling.mcmc.whitened.chart import Chart, make_chart, only_walls
from jaxsl.sampling.mcmc.whitened.metric import Metric, corrected, lifted
from jaxsl.sampling.mcmc.whitened.table import Table, make_table
from jaxsl.sampling.message_passing.ep import Approximation, propagate
from jaxsl.sampling.sampler import Driver, Source

# The draws of a chain that mixing is judged on, and the moves before them that tune the step.
WINDOW, _TUNING = 32, 8
# Chains count as mixed once R-hat is below this, and each has accepted so many of its moves.
RHAT, _LEAST_ACCEPTED = 1.1, 4
# How many moves the chains get to find a solution: after EP converged or not, and collapsed.
_SEARCH, _HOPELESS_SEARCH = 24, 2


class Setup(NamedTuple):
    """What all batches start from."""

    table: Table
    approximation: Approximation
    metric: Metric
    chart: Chart


def set_up(source: Source) -> Setup:
    """Run EP, and whiten the patterns by it."""
    factor, table, n = source.model.factor, make_table(source.instance), source.instance.n
    # EP counts a row each time that it stands, and a second copy of a wall changes nothing.
    found = propagate(factor, table.distinct_rows() if only_walls(factor) else table.rows, n)
    metric = lifted(found, n)
    return Setup(table, found, metric, make_chart(factor, table, metric, source.patterns.shape[0]))


class Batch:
    """The chains of a batch, on the host between rounds.

    Attributes:
        thinning: the moves between two draws of the window.
        restarted: the chains that found no solution, and took another's.
        mixed: whether the window has passed the test.
    """

    def __init__(self, source: Source, setup: Setup, driver: Driver) -> None:
        self.source, self.setup, self.driver = source, setup, driver
        self.metric, self.chart, self.course = setup.metric, setup.chart, Round(0, 0)
        self.state: Any = driver.fetch(driver.begin(self.target))  # `Chains`, in NumPy
        self.restarted = np.zeros_like(self.state.valid)
        self.thinning, self.mixed, self.mixing = 1, False, Mixing(math.nan, math.nan)

    @property
    def target(self) -> Charted:
        return Charted(self.source.rounded_model, self.source.patterns, self.chart, self.course)

    def _move(self, moves: int, **others: int) -> None:
        self.course = Round(self.course.end, moves, **others)
        state = self.state._replace(accepted=np.zeros_like(self.state.accepted))
        self.state = self.driver.fetch(self.driver.advance(self.target, state))

    def _restart_invalid(self) -> None:
        valid = self.state.valid
        donors = np.where(
            valid, np.arange(len(valid)), np.resize(np.flatnonzero(valid), len(valid))
        )
        self.restarted = ~valid
        self.state = self.state._replace(weights=self.state.weights[donors], valid=valid[donors])

    def enter(self, moves: int) -> bool:
        """Bring every chain to a solution, and then make these moves. False if none was found."""
        patience = _HOPELESS_SEARCH if self.setup.approximation.collapsed else _SEARCH
        while not self.state.valid.any() and self.course.end < patience:
            self._move(2, skipped=2)
        if not self.state.valid.any():
            return False
        moves = max(moves - self.course.end, _TUNING)
        self._move(moves, tuning=moves, skipped=moves)
        self._restart_invalid()
        return True

    def _fill(self, draws: int, slot: int, tuning: int) -> None:
        """Keep this many draws from `slot` on, and judge all up to the last of them."""
        self._move(draws * self.thinning, tuning=tuning, thinning=self.thinning, slot=slot)
        self.mixing = mixing(self.state.draws[:, : slot + draws])

    def _carry_over(self, kept: slice) -> None:
        """Move these draws of the window to its front."""
        draws = np.array(self.state.draws)
        old = draws[:, :WINDOW][:, kept].copy()
        draws[:, : old.shape[1]] = old
        self.state = self.state._replace(draws=draws)

    def mix(self, budget: int) -> None:
        """Lengthen the window until the chains have mixed, correcting the metric on the way."""
        self._fill(WINDOW, 0, _TUNING)
        while True:
            self.mixed = self.mixing.rhat < RHAT and self.state.accepted.min() >= _LEAST_ACCEPTED
            longer = max(self.thinning, self.course.end // (4 * WINDOW))
            if self.mixed or self.course.end + WINDOW * longer > budget:
                return
            table, window = self.setup.table, self.state.draws[:, :WINDOW]
            metric = corrected(self.metric, table, window[:, WINDOW // 4 :])
            if metric is None:
                self._carry_over(slice(1, None, 2))
                self.thinning *= 2
                self._fill(WINDOW // 2, WINDOW // 2, _TUNING)
            else:
                sizes = self.source.patterns.shape[0], len(self.chart.rows)
                self.chart = make_chart(self.source.model.factor, table, metric, *sizes)
                self.metric, self.thinning = metric, longer
                self._fill(WINDOW, 0, _TUNING)

    def draw(self, draws: int) -> None:
        """Keep further draws, spaced so that together they span as many moves as the window."""
        span = WINDOW * self.thinning if self.mixed else 1
        self.thinning = min(self.thinning, math.ceil(span / draws))
        if draws < WINDOW:
            self._carry_over(slice(draws, None))
        self._fill(draws, max(WINDOW - draws, 0), 0)
