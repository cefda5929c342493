"""`sample`: the eager way to draw samples."""

import functools
import time
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxsl._version import __version__
from jaxsl.models.checks import check_factor
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.parameters import cast, count, is_traced, positive
from jaxsl.models.random import as_key
from jaxsl.runs.choice import choose_method
from jaxsl.runs.progress import progress_bar
from jaxsl.runs.result import Report, Result
from jaxsl.sampling import annealing, localization
from jaxsl.sampling.diagnostics import exact_stabilities, judge
from jaxsl.sampling.methods import (
    Variances,
    chains_converged,
    check_choice,
    check_problem,
    count_sweeps,
    make_drift,
    make_schedule,
)
from jaxsl.sampling.patterns import Patterns
from jaxsl.sampling.schedule import Schedule
from jaxsl.sampling.tabulated import with_fast_response

# The compiled loop returns to Python about this often, to show progress and to notice Ctrl-C.
_SECONDS_A_CALL = 0.5
State = TypeVar("State")
# Runs the chains of these keys, and reports the share done as it goes.
Runner = Callable[[PRNGKeyArray, Callable[[float], None]], localization.Outcome]


def _in_strides(
    advance: Callable[[State, Array, Array], State],
    state: State,
    total: int,
    report: Callable[[float], None],
) -> State:
    done, stride = 0, 1
    while done < total:
        stop, began = min(done + stride, total), time.perf_counter()
        state = jax.block_until_ready(advance(state, jnp.int32(done), jnp.int32(stop)))
        stride = max(
            1, min(8 * stride, int(stride * _SECONDS_A_CALL / (time.perf_counter() - began)))
        )
        done = stop
        report(done / total)
    return state


def _localizer(model: Model, patterns: Patterns, settings: dict[str, Any]) -> Runner:
    schedule, drift = (
        settings["schedule"],
        make_drift(settings["method"], settings["variances"], patterns),
    )
    model = with_fast_response(model, patterns.norms)

    def run(keys: PRNGKeyArray, report: Callable[[float], None]) -> localization.Outcome:
        advance = functools.partial(localization.advance, model, drift, schedule, keys)
        state = localization.begin(model, drift, schedule, len(keys))
        state = _in_strides(advance, state, schedule.stages().stop.size, report)
        return localization.finish(model, patterns, schedule, state)

    return run


def _annealer(model: Model, patterns: Patterns, settings: dict[str, Any]) -> Runner:
    n = patterns.matrix.shape[1]
    sweeps = count_sweeps(model, n, settings["effort"])

    def run(keys: PRNGKeyArray, report: Callable[[float], None]) -> localization.Outcome:
        advance = functools.partial(annealing.advance, model.factor, patterns, keys)
        return annealing.finish(
            _in_strides(advance, annealing.begin(keys, n, sweeps), sweeps, report)
        )

    return run


def sample(
    key: PRNGKeyArray,
    model: Model,
    instance: Instance,
    chains: int = 128,
    *,
    method: Literal["auto", "amp", "vamp", "anneal"] = "auto",
    effort: float = 1.0,
    schedule: Schedule | str = "tuned",
    variances: Variances = "scalar",
    progress: bool | None = None,
) -> Result:
    """Draw one independent sample a chain, by stochastic localization.

    Args:
        key: a JAX random key. The same key and settings give the same samples.
        method: the drift. "amp" is the fastest, and needs patterns with independent entries.
            "vamp" handles correlated ones. "auto" tests the patterns and chooses between them.
            "anneal" is not SL but annealed MCMC, for binary weights.
        effort: multiplies the number of steps. The bias of the steps falls about as 1/effort.
        schedule: "tuned", the paper's "uniform", or a `TunedSchedule` or `UniformSchedule`.
        variances: "scalar", or "site" for the paper's AMP with a variance for each weight.
        progress: whether to show a bar. By default, for a long run in a terminal or a notebook.
    """
    began = time.perf_counter()
    check_problem(model, instance)
    if is_traced(key, model, instance):
        raise TypeError(
            "jaxsl.sample reads its input to choose a method, so it cannot run under jit, vmap or "
            "grad. Use jaxsl.localize, which is pure."
        )
    key, chains = as_key(key), count("chains", chains)
    check_choice("method", method, ("auto", "amp", "vamp", "anneal"))
    check_factor(model.factor)

    patterns = Patterns(instance)
    choice = choose_method(method, variances, patterns)
    settings: dict[str, Any] = {"chains": chains, "method": choice.method}
    if choice.method == "anneal":
        if schedule != "tuned" or variances != "scalar":
            raise ValueError('The method "anneal" has no schedule or variances; use effort.')
        settings |= {"effort": float(positive("effort", effort))}
    else:
        settings |= {
            "schedule": make_schedule(schedule, choice.method, model, effort),
            "variances": variances,
        }
    run = (_annealer if choice.method == "anneal" else _localizer)(
        cast(model, jnp.float32), patterns, settings
    )
    keys = localization.chain_keys(key, jnp.arange(chains, dtype=jnp.uint32))
    with progress_bar(f"Sampling {chains} chains", progress) as report:
        outcome = jax.device_get(run(keys, report))

    weights = np.array(outcome.weights)
    stabilities = exact_stabilities(instance, weights)
    ok, errors = judge(jax.device_get(model), weights.astype(float), stabilities)
    return Result(
        weights=weights,
        stabilities=stabilities,
        ok=ok,
        errors=errors,
        converged=np.asarray(chains_converged(outcome)),
        trajectory=outcome.trajectory,
        key=key,
        model=model,
        instance=instance,
        settings=settings,
        _report=Report(
            reason=choice.reason,
            independent=choice.independent,
            collapsed=int(outcome.collapsed.sum()),
            held=int(outcome.held.sum()),
            repaired=int(outcome.repaired.sum()),
            seconds=time.perf_counter() - began,
            versions={
                "jax": jax.__version__,
                "jaxsl": __version__,
                "device": jax.default_backend(),
            },
        ),
    )
