"""Running one batch of chains, in strides short enough to show progress and to notice Ctrl-C."""

import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxsl.models.model import Model
from jaxsl.models.parameters import cast
from jaxsl.sampling import annealing, hamiltonian, localization
from jaxsl.sampling.billiard import Table
from jaxsl.sampling.methods import chains_converged, count_sweeps, make_drift, split_moves
from jaxsl.sampling.patterns import Patterns
from jaxsl.sampling.tabulated import with_fast_response

_SECONDS_A_STRIDE = 0.5
_MOVES_TO_FORGET = 10
State = TypeVar("State")
Report = Callable[[float], None]
# What a batch leaves behind. Arrays named trajectory_* have one row, and the others one a chain.
Arrays = dict[str, np.ndarray]


def _in_strides(
    advance: Callable[[State, Array, Array], State], state: State, total: int, report: Report
) -> State:
    done, stride = 0, 1
    while done < total:
        stop, began = min(done + stride, total), time.perf_counter()
        state = jax.block_until_ready(advance(state, jnp.int32(done), jnp.int32(stop)))
        stride = max(
            1, min(8 * stride, int(stride * _SECONDS_A_STRIDE / (time.perf_counter() - began)))
        )
        done = stop
        report(done / total)
    return state


class Engine:
    """A model, its patterns and a run's settings, with what the batches share made once."""

    def __init__(self, model: Model, patterns: Patterns, settings: dict[str, Any]) -> None:
        self.model, self.patterns, self.settings = cast(model, jnp.float32), patterns, settings

    @functools.cached_property
    def _message_passing(self) -> tuple[Any, ...]:
        settings = self.settings
        drift = make_drift(settings["drift"], settings["variances"], self.patterns)
        return with_fast_response(self.model, self.patterns.norms), drift, settings["schedule"]

    @functools.cached_property
    def _table(self) -> Table:
        return Table(self.patterns)

    def _localize(self, keys: PRNGKeyArray, report: Report) -> localization.Outcome:
        model, drift, schedule = self._message_passing
        advance = functools.partial(localization.advance, model, drift, schedule, keys)
        state = localization.begin(model, drift, schedule, len(keys))
        state = _in_strides(advance, state, schedule.stages().stop.size, report)
        return localization.finish(model, self.patterns, schedule, state)

    def _anneal(self, keys: PRNGKeyArray, report: Report) -> localization.Outcome:
        n = self.patterns.matrix.shape[1]
        sweeps = count_sweeps(self.model, n, self.settings["effort"])
        advance = functools.partial(annealing.advance, self.model.factor, self.patterns, keys)
        return annealing.finish(
            _in_strides(advance, annealing.begin(keys, n, sweeps), sweeps, report)
        )

    def refine(self, keys: PRNGKeyArray, weights: np.ndarray, report: Report) -> Arrays:
        """HMC from these weights: the last state, the draws, and each chain's acceptance."""
        warmup, kept = split_moves(self.settings["refine"], self.settings["draws"])
        state = hamiltonian.begin(self.model, self._table, jnp.asarray(weights), kept)
        # A chain that SL failed on starts from another's sample, which its moves then forget.
        good = np.asarray(state.moving)
        restarted = ~good & (good.mean() >= 0.5) & (warmup + kept >= _MOVES_TO_FORGET)
        if restarted.any():
            weights = weights.copy()
            weights[restarted] = weights[good][: restarted.sum()]
            state = hamiltonian.begin(self.model, self._table, jnp.asarray(weights), kept)
        advance = functools.partial(
            hamiltonian.advance, self.model, self._table, keys, jnp.int32(warmup)
        )
        state = jax.device_get(_in_strides(advance, state, warmup + kept, report))
        return {
            "weights": np.array(state.weights),
            "repaired": restarted,
            "draws": np.array(state.draws),
            "acceptance": np.array(state.accepted) / kept,
        }

    def run(self, keys: PRNGKeyArray, report: Report) -> Arrays:
        """Sample the chains of these keys."""
        refined = bool(self.settings.get("refine") or self.settings.get("draws"))
        share = 0.3 if refined else 1.0
        draw = self._anneal if self.settings["method"] == "anneal" else self._localize
        outcome = jax.device_get(draw(keys, lambda done: report(share * done)))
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
