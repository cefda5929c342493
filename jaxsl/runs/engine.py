"""Running one batch of chains, in strides short enough to show progress and to notice Ctrl-C."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl.runs.devices import Placement
from jaxsl.runs.progress import Tick, part_of
from jaxsl.runs.verdicts import verdicts
from jaxsl.sampling.outcome import Arrays, Outcome
from jaxsl.sampling.sampler import Sampler, Source, advance, begin, finish

_SECONDS_A_STRIDE = 1.0
# The first steps may be the cheapest, so a stride is at most this many times the one before.
_MOST_GROWTH = 64
_SHARED_STRIDES = 10


@dataclasses.dataclass(frozen=True)
class Strides:
    """The `Driver` of one sampler, for the chains of these keys."""

    sampler: Sampler[Any]
    placement: Placement
    keys: PRNGKeyArray
    start: Any
    report: Tick

    @property
    def chains(self) -> int:
        return len(self.keys)

    def _call(self, function: Any, *arguments: Any) -> Any:
        return self.placement.call(self.chains, function, self.sampler, *arguments)

    def begin(self, target: Any) -> Any:
        return self._call(begin, target, self.keys, self.start)

    def advance(self, target: Any, state: Any) -> Any:
        done, stride, total = 0, 1, self.sampler.length(target)
        while done < total:
            stop, began = min(done + stride, total), time.perf_counter()
            state = self._call(advance, target, self.keys, state, np.int32(done), np.int32(stop))
            if stop == total:  # whoever reads the state waits for it
                return state
            jax.block_until_ready(jax.tree.leaves(state)[0])
            growth = _SECONDS_A_STRIDE / (time.perf_counter() - began)
            stride = int(stride * min(growth, _MOST_GROWTH))
            if self.placement.several_hosts:  # their clocks differ, and their strides must not
                stride = total // _SHARED_STRIDES
            done, stride = stop, max(stride, 1)
            self.report(done / total)
        return state

    def fetch(self, tree: Any) -> Any:
        return self.placement.fetch(tree)

    def finish(self, target: Any, state: Any) -> Outcome:
        return self._call(finish, target, state)


@dataclasses.dataclass(frozen=True)
class Engine:
    """Samplers on their devices."""

    samplers: Sequence[Sampler[Any]]
    source: Source
    placement: Placement

    def run(self, keys: PRNGKeyArray, report: Tick, start: np.ndarray | None = None) -> Arrays:
        """Take these chains through each sampler, and judge them. The trajectory is the first's."""
        outcomes = []
        weights: Any = start
        for index, sampler in enumerate(self.samplers):
            share = part_of(report, index, len(self.samplers))
            outcome = sampler.run(
                self.source, Strides(sampler, self.placement, keys, weights, share)
            )
            outcomes.append(outcome._replace(trajectory=None) if index else outcome)
            weights = outcome.weights
        arrays = self.judge(weights)
        for outcome in self.placement.fetch(outcomes):
            arrays |= outcome.arrays()
        report(1.0)
        return arrays

    def judge(self, weights: Any) -> Arrays:
        """`ok` and `errors` for one batch."""
        return verdicts(self.source, self.placement, weights)
