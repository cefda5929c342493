"""Running one batch of chains, in strides short enough to show progress and to notice Ctrl-C."""

import functools
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl.models.model import Model
from jaxsl.models.parameters import cast
from jaxsl.runs.devices import Placement
from jaxsl.runs.progress import Tick, part_of
from jaxsl.sampling.outcome import Arrays
from jaxsl.sampling.patterns import Patterns
from jaxsl.sampling.sampler import Sampler, Target, advance, begin, finish

_SECONDS_A_STRIDE = 0.5
_SHARED_STRIDES = 10


class Engine:
    """Samplers on their devices, with what all their batches share made once."""

    def __init__(
        self,
        samplers: Sequence[Sampler[Any]],
        model: Model,
        patterns: Patterns,
        placement: Placement,
    ) -> None:
        self.samplers, self.model, self.patterns = samplers, cast(model, jnp.float32), patterns
        self.placement = placement

    @functools.cached_property
    def _targets(self) -> list[Target]:
        return [sampler.prepare(self.model, self.patterns) for sampler in self.samplers]

    def _in_strides(
        self, sampler: Sampler[Any], target: Target, keys: PRNGKeyArray, state: Any, report: Tick
    ) -> Any:
        done, stride, total = 0, 1, sampler.length(target)
        while done < total:
            stop, began = min(done + stride, total), time.perf_counter()
            steps = np.int32(done), np.int32(stop)
            state = self.placement.call(len(keys), advance, sampler, target, keys, state, *steps)
            jax.block_until_ready(state)
            stride = min(
                8 * stride, int(stride * _SECONDS_A_STRIDE / (time.perf_counter() - began))
            )
            if self.placement.several_hosts:  # their clocks differ, and their strides must not
                stride = total // _SHARED_STRIDES
            done, stride = stop, max(stride, 1)
            report(done / total)
        return state

    def run(self, keys: PRNGKeyArray, report: Tick, start: np.ndarray | None = None) -> Arrays:
        """Take the chains of these keys through each sampler in turn."""
        call = functools.partial(self.placement.call, len(keys))
        arrays: Arrays = {}
        for index, (sampler, target) in enumerate(zip(self.samplers, self._targets, strict=True)):
            state = call(begin, sampler, target, keys, start)
            share = part_of(report, index, len(self.samplers))
            state = self._in_strides(sampler, target, keys, state, share)
            arrays |= self.placement.fetch(call(finish, sampler, target, state)).arrays()
            start = arrays["weights"]
        return arrays
