"""One batch of whitened chains: from EP to a solution, with a metric that the chains correct."""

from typing import NamedTuple

import numpy as np

from jaxsl.inference.ep import Approximation
from jaxsl.inference.ep_estimates import fit
from jaxsl.inference.table import Table, make_table
from jaxsl.models.convexity import is_convex
from jaxsl.models.outline import outline
from jaxsl.sampling.mcmc.mixing import Mixing, mixing
from jaxsl.sampling.mcmc.whitened.chains import Charted
from jaxsl.sampling.mcmc.whitened.chart import Chart, make_chart
from jaxsl.sampling.mcmc.whitened.metric import Metric, corrected, lifted, unlifted
from jaxsl.sampling.mcmc.window import TUNING, WINDOW, Windowed
from jaxsl.sampling.sampler import Driver, Source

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


def set_up(source: Source, **options: float) -> Setup:
    """Run EP with these options, and whiten the patterns by it."""
    prior, factor, n = source.model.prior, source.model.factor, source.instance.n
    table = make_table(source.instance, outline(prior))
    found = fit(source.model, table, **options)
    metric = lifted(found, n) if prior.on_sphere else unlifted(found)
    return Setup(table, found, metric, make_chart(factor, table, metric, source.patterns.shape[0]))


def at_the_prior(source: Source, setup: Setup) -> Setup:
    """With a Gaussian about 0 that is as wide as the prior, in the place of EP's."""
    r, width = len(setup.metric.mean), setup.table.shape.square**0.5
    metric = Metric(np.zeros(r), np.eye(r), np.full(r, width), width)
    rows = source.patterns.shape[0]
    return setup._replace(
        metric=metric, chart=make_chart(source.model.factor, setup.table, metric, rows, 2**62)
    )


class Batch(Windowed):
    """The chains of a batch, on the host between rounds."""

    def __init__(self, source: Source, setup: Setup, driver: Driver) -> None:
        self.source, self.setup, self.metric, self.chart = source, setup, setup.metric, setup.chart
        self.convex = is_convex(source.model, source.instance)
        super().__init__(driver)

    @property
    def target(self) -> Charted:
        model, patterns = self.source.rounded_model, self.source.patterns
        return Charted(model, patterns, self.chart, self.course, self.convex)

    def enter(self, moves: int) -> bool:
        """Bring every chain to a solution, and then make these moves. False if none was found."""
        patience = _HOPELESS_SEARCH if self.setup.approximation.collapsed else _SEARCH
        while not self.state.valid.any() and self.course.end < patience:
            self.move(2, skipped=2)
        if not self.state.valid.any():
            return False
        moves = max(moves - self.course.end, TUNING)
        self.move(moves, tuning=moves, skipped=moves)
        # One that entered right at a steep wall has every move refused, and would stay there.
        moved = self.state.valid & (self.state.accepted > 0)
        if 2 * moved.sum() > self.state.valid.sum():
            self.state = self.state._replace(valid=moved)
        self.restart_invalid()
        return True

    def judge(self, draws: np.ndarray) -> Mixing:
        return mixing(draws)

    def passes(self) -> bool:
        return self.mixing.rhat < RHAT and self.state.accepted.min() >= _LEAST_ACCEPTED

    def retune(self) -> bool:
        table, walls = self.setup.table, self.chart.walls
        metric = corrected(self.metric, table, self.state.draws[:, WINDOW // 4 : WINDOW])
        if metric is not None:
            sizes = self.source.patterns.shape[0], 0 if walls is None else len(walls.rows)
            self.chart = make_chart(self.source.model.factor, table, metric, *sizes)
            self.metric = metric
        return metric is not None
