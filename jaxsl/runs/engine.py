"""Running one batch of chains, in strides short enough to show progress and to notice Ctrl-C."""

import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl.models.model import Model
from jaxsl.models.parameters import cast
from jaxsl.runs.devices import Placement
from jaxsl.runs.progress import Tick
from jaxsl.sampling import annealing, hamiltonian, localization
from jaxsl.sampling.billiard import Table
from jaxsl.sampling.methods import chains_converged, count_sweeps, make_drift, split_moves
from jaxsl.sampling.patterns import Patterns
from jaxsl.sampling.tabulated import with_fast_response

_SECONDS_A_STRIDE = 0.5
_SHARED_STRIDES = 10
_MOVES_TO_FORGET = 10
State = TypeVar("State")
# What a batch leaves behind. Arrays named trajectory_* have one row, and the others one a chain.
Arrays = dict[str, np.ndarray]


class Engine:
    """A model, its patterns and a run's settings, with what the batches share made once."""

    def __init__(
        self, model: Model, patterns: Patterns, settings: dict[str, Any], placement: Placement
    ) -> None:
        self.model, self.patterns, self.settings = cast(model, jnp.float32), patterns, settings
        self.placement = placement
        self._call = functools.partial(placement.call, settings["batch"])

    @functools.cached_property
    def _message_passing(self) -> tuple[Any, ...]:
        method, variances, precision, schedule = (
            self.settings[name] for name in ("drift", "variances", "precision", "schedule")
        )
        drift = make_drift(method, variances, self.patterns, precision)
        return with_fast_response(self.model, self.patterns.norms), drift, schedule

    @functools.cached_property
    def _table(self) -> Table:
        return Table(self.patterns)

    def _in_strides(
        self,
        advance: Callable[..., State],
        shared: tuple[Any, ...],
        state: State,
        total: int,
        report: Tick,
    ) -> State:
        done, stride = 0, 1
        while done < total:
            stop, began = min(done + stride, total), time.perf_counter()
            state = self._call(advance, *shared, state, np.int32(done), np.int32(stop))
            jax.block_until_ready(state)
            stride = min(
                8 * stride, int(stride * _SECONDS_A_STRIDE / (time.perf_counter() - began))
            )
            if self.placement.several_hosts:  # their clocks differ, and their strides must not
                stride = total // _SHARED_STRIDES
            done, stride = stop, max(stride, 1)
            report(done / total)
        return state

    def _localize(self, keys: PRNGKeyArray, report: Tick) -> localization.Outcome:
        model, _, schedule = shared = self._message_passing
        state = self._call(localization.begin, *shared, len(keys))
        stages = schedule.stages().stop.size
        state = self._in_strides(localization.advance, (*shared, keys), state, stages, report)
        return self._call(localization.finish, model, self.patterns, schedule, state)

    def _anneal(self, keys: PRNGKeyArray, report: Tick) -> localization.Outcome:
        n, shared = self.patterns.shape[1], (self.model.factor, self.patterns, keys)
        sweeps = count_sweeps(self.model, n, self.settings["effort"])
        state = self._call(annealing.begin, keys, n, sweeps)
        state = self._in_strides(annealing.advance, shared, state, sweeps, report)
        return self._call(annealing.finish, state)

    def refine(self, keys: PRNGKeyArray, weights: np.ndarray, report: Tick) -> Arrays:
        """HMC from these weights: the last state, the draws, and each chain's acceptance."""
        warmup, kept = split_moves(self.settings["refine"], self.settings["draws"])
        state = self._call(hamiltonian.begin, self.model, self._table, weights, kept)
        # A chain that SL failed on starts from another's sample, which its moves then forget.
        good = np.asarray(self.placement.fetch(state.moving))
        restarted = ~good & (good.mean() >= 0.5) & (warmup + kept >= _MOVES_TO_FORGET)
        if restarted.any():
            weights = weights.copy()
            weights[restarted] = weights[good][: restarted.sum()]
            state = self._call(hamiltonian.begin, self.model, self._table, weights, kept)
        shared = self.model, self._table, keys, np.int32(warmup)
        state = self._in_strides(hamiltonian.advance, shared, state, warmup + kept, report)
        state = self.placement.fetch(state)
        return {
            "weights": np.array(state.weights),
            "repaired": restarted,
            "draws": np.array(state.draws),
            "acceptance": np.array(state.accepted) / kept,
        }

    def run(self, keys: PRNGKeyArray, report: Tick) -> Arrays:
        """Sample the chains of these keys."""
        refined = bool(self.settings.get("refine") or self.settings.get("draws"))
        share = 0.3 if refined else 1.0
        draw = self._anneal if self.settings["method"] == "anneal" else self._localize
        outcome = self.placement.fetch(draw(keys, lambda done: report(share * done)))
        arrays = {
            name: np.array(getattr(outcome, name))
            for name in ("weights", "collapsed", "held", "repaired")
        }
        arrays["converged"] = np.asarray(chains_converged(outcome))
        arrays |= {
            f"trajectory_{k}": np.asarray(x)[None] for k, x in outcome.trajectory._asdict().items()
        }
        if refined:
            arrays |= self.refine(
                keys, arrays["weights"], lambda done: report(share + (1 - share) * done)
            )
        return arrays
