"""`sample`: the eager way to draw samples."""

import time
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl._version import __version__
from jaxsl.models.checks import check_factor
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.parameters import cast, count, is_traced
from jaxsl.models.random import as_key
from jaxsl.runs.choice import choose_method
from jaxsl.runs.progress import progress_bar
from jaxsl.runs.result import Report, Result
from jaxsl.sampling import localization
from jaxsl.sampling.diagnostics import exact_stabilities, judge
from jaxsl.sampling.drift import Drift
from jaxsl.sampling.methods import (
    Variances,
    chains_converged,
    check_choice,
    check_problem,
    make_drift,
    make_schedule,
)
from jaxsl.sampling.patterns import Patterns
from jaxsl.sampling.schedule import Schedule
from jaxsl.sampling.tabulated import with_fast_response

# The compiled loop returns to Python about this often, to show progress and to notice Ctrl-C.
_SECONDS_A_CALL = 0.5


def _run_batch(
    model: Model,
    drift: Drift,
    schedule: Schedule,
    keys: PRNGKeyArray,
    report: Callable[[float], None],
) -> localization.Outcome:
    run = localization.begin(model, drift, schedule, len(keys))
    done, stride, total = 0, 1, schedule.stages().stop.size
    while done < total:
        stop, began = min(done + stride, total), time.perf_counter()
        run = localization.advance(
            model, drift, schedule, keys, run, jnp.int32(done), jnp.int32(stop)
        )
        jax.block_until_ready(run)
        stride = max(
            1, min(8 * stride, int(stride * _SECONDS_A_CALL / (time.perf_counter() - began)))
        )
        done = stop
        report(done / total)
    return jax.device_get(localization.finish(model, run))


def sample(
    key: PRNGKeyArray,
    model: Model,
    instance: Instance,
    chains: int = 128,
    *,
    method: Literal["auto", "amp", "vamp"] = "auto",
    effort: float = 1.0,
    schedule: Schedule | str = "tuned",
    variances: Variances = "scalar",
    progress: bool | None = None,
) -> Result:
    """Draw one independent sample a chain, by stochastic localization.

    Args:
        key: a JAX random key. The same key and settings give the same samples.
        method: the drift. "amp" is the fastest, and needs patterns with independent entries.
            "vamp" handles correlated ones. "auto" tests the patterns and chooses.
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
    check_choice("method", method, ("auto", "amp", "vamp"))
    check_factor(model.factor)

    patterns = Patterns(instance)
    choice = choose_method(method, variances, patterns)
    schedule = make_schedule(schedule, choice.method, model, effort)
    drift = make_drift(choice.method, variances, patterns)
    fast = with_fast_response(cast(model, jnp.float32), patterns.norms)
    keys = localization.chain_keys(key, jnp.arange(chains, dtype=jnp.uint32))
    with progress_bar(f"Sampling {chains} chains", progress) as report:
        outcome = _run_batch(fast, drift, schedule, keys, report)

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
        settings={
            "chains": chains,
            "method": choice.method,
            "schedule": schedule,
            "variances": variances,
        },
        _report=Report(
            reason=choice.reason,
            independent=choice.independent,
            collapsed=int(outcome.collapsed.sum()),
            held=int(outcome.held.sum()),
            seconds=time.perf_counter() - began,
            versions={
                "jax": jax.__version__,
                "jaxsl": __version__,
                "device": jax.default_backend(),
            },
        ),
    )
