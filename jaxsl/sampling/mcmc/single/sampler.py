"""Moves of single weights as a `Sampler`."""

import math
from collections.abc import Iterator
from typing import ClassVar

import equinox as eqx
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxsl.inference.patterns import Patterns
from jaxsl.models.model import Model
from jaxsl.sampling.advice import ALLOW_ERRORS
from jaxsl.sampling.mcmc.exact_moves import ExactMoves
from jaxsl.sampling.mcmc.mixing import Mixing, greatest_rhat, mixing
from jaxsl.sampling.mcmc.single import move
from jaxsl.sampling.mcmc.single.move import CYCLE, Chains, Terrain
from jaxsl.sampling.mcmc.window import LEAST_CHAINS, WINDOW, Windowed, gathered
from jaxsl.sampling.outcome import Arrays, Findings, Outcome, Verdict
from jaxsl.sampling.sampler import Driver, Source
from jaxsl.sampling.zero import log_mass_of_zero

# Chains count as mixed below this R-hat, and draws that follow may be this much worse by chance.
# It is stricter than for HMC, since a few chains may sit at a solution that is hard to leave.
_RHAT, _RHAT_SLACK = 1.04, 0.1
# For the same reason, the chains first make this work over MN in moves, up to a limit.
_FIRST_WORK, _MOST_FIRST = 4e4, 256
# Chains that all hold a weight at one atom agree on it. So each draw is blurred by this share of
# the weight's least reach before it is judged.
_DITHER = 0.1
# The search for solutions may take this share of the budget. R-hat needs so many chains with one.
_SEARCH_SHARE, _LEAST_VALID = 0.25, 8


class _Batch(Windowed):
    def __init__(self, terrain: Terrain, driver: Driver) -> None:
        self.terrain, self.dither = terrain, _DITHER * driver.fetch(terrain.reaches)[0]
        super().__init__(driver)

    @property
    def target(self) -> Terrain:
        return eqx.tree_at(lambda terrain: terrain.course, self.terrain, self.course)

    def enter(self, moves: int, patience: float) -> bool:
        """Make these moves, and more to find solutions. False if too few chains have one.

        If most have, the others take theirs. Copies of a few would pass for chains that agree.
        """
        if moves > 0:
            self.move(moves, skipped=moves)
        while not self.state.valid.all() and self.course.end < patience:
            self.move(CYCLE, skipped=CYCLE)
        if self.state.valid.mean() >= 0.5:
            self.restart_invalid()
        return bool(self.state.valid.any())

    def judge(self, draws: np.ndarray) -> Mixing:
        draws = draws[self.state.valid]
        if len(draws) < _LEAST_VALID:
            return Mixing(math.nan, math.nan)
        noise = np.random.default_rng(0).standard_normal(draws.shape, np.float32)
        return mixing(draws + self.dither * noise)

    def passes(self) -> bool:
        return self.mixing.rhat < greatest_rhat(self.state.valid.sum(), 2 * WINDOW, _RHAT)


class SingleWeights(ExactMoves[Chains]):
    """It continues from SL's samples, and looks for a solution where they are none."""

    geometry: ClassVar[str] = "single"
    title: ClassVar[str] = "MCMC"
    usual_budget: ClassVar[tuple[float, int, int]] = 3e7, 64, 3000
    needs_start: ClassVar[bool] = True
    keeps_off_zero: ClassVar[bool] = True

    @property
    def _kept(self) -> int:
        return max(WINDOW, self.draws)

    def memory(self, m: int, n: int, chains: int) -> int:
        return 4 * m * n + 24 * max(chains, LEAST_CHAINS) * self._kept * n

    def prepare(self, model: Model, patterns: Patterns) -> Terrain:
        return move.make_terrain(model, patterns)

    def length(self, target: Terrain) -> int:
        return int(target.course.moves)

    def begin(self, target: Terrain, keys: PRNGKeyArray, start: Array | None) -> Chains:
        return move.begin(target, keys, start, self._kept)

    def step(self, target: Terrain, keys: PRNGKeyArray, state: Chains, index: Array) -> Chains:
        return move.move(target, keys, state, index)

    def finish(self, target: Terrain, state: Chains) -> Outcome:
        return Outcome(state.weights)

    def run(self, source: Source, driver: Driver) -> Outcome:
        off_zero = np.array(log_mass_of_zero(source.model, source.instance) > -math.inf)
        terrain = eqx.tree_at(lambda terrain: terrain.off_zero, source.target(self), off_zero)
        batch, size = _Batch(terrain, driver), source.instance.m * source.instance.n
        first = int(min(_FIRST_WORK / size, _MOST_FIRST, self.budget / 2))
        if batch.enter(max(self.refine - WINDOW, first, 1), _SEARCH_SHARE * self.budget):
            batch.mix(self.budget if batch.state.valid.sum() >= _LEAST_VALID else 0)
            if self.draws:
                batch.draw(self.draws)
        fair = np.full(driver.chains, batch.mixed and batch.mixing.rhat < _RHAT + 2 * _RHAT_SLACK)
        return Outcome(batch.state.weights[: driver.chains], fair, records=batch.records())  # type: ignore[arg-type]

    def report(self, arrays: Arrays, ok: np.ndarray) -> Verdict:
        return Verdict(arrays["converged"] & ok, gathered(arrays, ok))

    def _of_zero(self, findings: Findings) -> Iterator[str]:
        """w = 0 may meet every constraint, outweigh all other solutions, and lie far from them."""
        zeros = ~findings.weights[findings.ok].any(axis=1)
        apart = log_mass_of_zero(findings.model, findings.instance) > -math.inf
        if apart and 2 * zeros.sum() > len(zeros):
            yield (
                f"{zeros.sum()} of the samples are w = 0, which meets every constraint and "
                "classifies nothing. To leave it out, give a positive margin or use Logistic() "
                "(--factor logistic)."
            )

    def warnings(self, findings: Findings) -> Iterator[str]:
        if not findings.ok.all() and findings.separable is not False:
            yield (
                f"{findings.failed}: moves of single weights found no solution for them. The "
                f"patterns may be beyond capacity. {ALLOW_ERRORS}"
            )
        yield from self._of_zero(findings)
        if not findings.converged[findings.ok].all():
            unmixed, budget = self._unmixed(findings), 8 * max(self.budget, self._moves(findings))
            if math.isnan(findings.figure("rhat")):
                unmixed = "Too few chains have a solution to tell whether they have mixed."
            yield (
                f"{unmixed} Give it longer, with budget={budget} (--budget {budget}). If R-hat "
                "does not fall, single weights cannot move between the solutions."
            )
