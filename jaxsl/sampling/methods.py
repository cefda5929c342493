"""The pure samplers, which callers can `jit` and `vmap`."""

from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxsl.models.instance import Instance
from jaxsl.models.model import Model, check_model
from jaxsl.models.parameters import cast, count, positive
from jaxsl.models.random import as_key
from jaxsl.sampling import annealing, hamiltonian
from jaxsl.sampling.amp import Amp, SiteAmp
from jaxsl.sampling.billiard import Table
from jaxsl.sampling.coarse import CoarseAmp
from jaxsl.sampling.diagnostics import judge
from jaxsl.sampling.drift import Drift
from jaxsl.sampling.localization import Outcome, Trajectory, advance, begin, finish
from jaxsl.sampling.noise import chain_keys
from jaxsl.sampling.patterns import Patterns
from jaxsl.sampling.schedule import Schedule, TunedSchedule, UniformSchedule
from jaxsl.sampling.tabulated import with_fast_response
from jaxsl.sampling.vamp import Vamp

Variances = Literal["scalar", "site"]
SCHEDULES = {"tuned": TunedSchedule, "uniform": UniformSchedule}


class Samples(NamedTuple):
    """One sample a chain, judged in float32. The fields are those of `Result`."""

    weights: Float[Array, "chains n"]
    stabilities: Float[Array, "chains m"]
    ok: Bool[Array, " chains"]
    errors: Int[Array, " chains"]
    converged: Bool[Array, " chains"]
    trajectory: Trajectory


def check_choice(name: str, value: object, options: tuple[str, ...]) -> None:
    """Refuse a value that is not among the options, and list them."""
    if not (isinstance(value, str) and value in options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}.")


def check_problem(model: Model, instance: Instance) -> None:
    """Refuse arguments that are of the wrong kind, or in the wrong order."""
    check_model(model)
    if not isinstance(instance, Instance):
        raise TypeError(
            f"instance must be a jaxsl.Instance(patterns, labels), not {type(instance).__name__}."
        )
    if model.prior._infinite is not None:
        raise ValueError("h = inf is a limit of the theory. To sample, give a finite h.")


def make_drift(
    method: str, variances: Variances, patterns: Patterns, precision: str = "float32"
) -> Drift:
    """The drift of the given name on these patterns."""
    check_choice("method", method, ("amp", "vamp"))
    check_choice("variances", variances, ("scalar", "site"))
    check_choice("precision", precision, ("float32", "bfloat16"))
    if precision == "bfloat16":
        if (method, variances) != ("amp", "scalar"):
            raise ValueError("Only AMP with scalar variances can take its products in bfloat16.")
        return CoarseAmp(patterns)
    if method == "amp":
        return Amp(patterns) if variances == "scalar" else SiteAmp(patterns)
    if variances == "site":
        raise ValueError('VAMP has scalar variances only. Use variances="site" with method="amp".')
    return Vamp(patterns)


def make_schedule(schedule: Schedule | str, method: str, model: Model, effort: float) -> Schedule:
    """The schedule, or the one of that name, completed for this drift and prior."""
    if not isinstance(schedule, Schedule):
        check_choice("schedule", schedule, tuple(SCHEDULES))
    chosen: Schedule = SCHEDULES[schedule]() if isinstance(schedule, str) else schedule
    return chosen.completed(method, model.prior.discrete, float(positive("effort", effort)))


def chains_converged(outcome: Outcome) -> Bool[Array, " chains"]:
    """Whether the drift converged at every stage, and each chain settled at the end."""
    return outcome.settled & outcome.trajectory.converged.all()


def _judged(model: Model, patterns: Patterns, outcome: Outcome) -> Samples:
    stabilities = jax.vmap(patterns.forward)(outcome.weights)
    ok, errors = judge(model, outcome.weights, stabilities)
    return Samples(
        outcome.weights, stabilities, ok, errors, chains_converged(outcome), outcome.trajectory
    )


@eqx.filter_jit
def _localize(
    key: PRNGKeyArray,
    model: Model,
    drift: Drift,
    patterns: Patterns,
    schedule: Schedule,
    chains: int,
) -> Samples:
    fast = with_fast_response(model, patterns.norms)
    keys = chain_keys(key, jnp.arange(chains, dtype=jnp.uint32))
    stages = jnp.int32(0), jnp.int32(schedule.stages().stop.size)
    run = advance(fast, drift, schedule, keys, begin(fast, drift, schedule, chains), *stages)
    return _judged(model, patterns, finish(fast, patterns, schedule, run))


def localize(
    key: PRNGKeyArray,
    model: Model,
    instance: Instance,
    chains: int = 128,
    *,
    method: Literal["amp", "vamp"] = "amp",
    effort: float = 1.0,
    schedule: Schedule | str = "tuned",
    variances: Variances = "scalar",
    precision: Literal["float32", "bfloat16"] = "float32",
) -> Samples:
    """Stochastic localization as a pure function of `key`, `model` and `instance`.

    The other arguments are those of `sample`, and are static. This does not test the patterns
    for independence, so choose `method="vamp"` for real data.
    """
    check_problem(model, instance)
    patterns = Patterns(instance)
    drift = make_drift(method, variances, patterns, precision)
    schedule = make_schedule(schedule, method, model, effort)
    model = cast(model, jnp.float32)
    return _localize(as_key(key), model, drift, patterns, schedule, count("chains", chains))


def count_sweeps(model: Model, n: int, effort: float) -> int:
    """The sweeps of an annealed run. A prior that it cannot sample is refused."""
    if not model.prior.discrete:
        raise ValueError(
            f'The method "anneal" flips binary weights, so it cannot sample {model.prior!r}.'
        )
    return annealing.default_sweeps(n, float(positive("effort", effort)))


@eqx.filter_jit
def _anneal(
    key: PRNGKeyArray, model: Model, patterns: Patterns, chains: int, sweeps: int
) -> Samples:
    keys = chain_keys(key, jnp.arange(chains, dtype=jnp.uint32))
    state = annealing.begin(keys, patterns.shape[1], sweeps)
    state = annealing.advance(model.factor, patterns, keys, state, jnp.int32(0), jnp.int32(sweeps))
    return _judged(model, patterns, annealing.finish(state))


def anneal(
    key: PRNGKeyArray, model: Model, instance: Instance, chains: int = 128, *, effort: float = 1.0
) -> Samples:
    """Annealed MCMC for binary weights, as a pure function of `key`, `model` and `instance`."""
    check_problem(model, instance)
    sweeps = count_sweeps(model, instance.n, effort)
    return _anneal(
        as_key(key), cast(model, jnp.float32), Patterns(instance), count("chains", chains), sweeps
    )


class Draws(NamedTuple):
    """The states of HMC chains after each kept move, and the share of moves that each accepted."""

    draws: Float[Array, "chains draws n"]
    acceptance: Float[Array, " chains"]


def check_hmc(model: Model, instance: Instance) -> None:
    """Refuse a problem that has no great circles to move along."""
    if not model.prior.on_sphere or instance.n < 2:
        raise ValueError(
            'HMC needs a sphere of two or more weights. For binary ones, use the method "anneal".'
        )


def split_moves(refine: int, draws: int) -> tuple[int, int]:
    """The moves that warm up, and those that are kept. Diagnostics always need some."""
    return (refine, draws) if draws else (refine // 5, refine - refine // 5)


@eqx.filter_jit
def hmc_on_table(
    key: PRNGKeyArray, model: Model, table: Table, start: Array, warmup: int, draws: int
) -> Draws:
    """`hmc`, for a float32 model and a Gram matrix that is already made."""
    keys = chain_keys(key, jnp.arange(len(start), dtype=jnp.uint32))
    state = hamiltonian.begin(model, table, start, draws)
    moves = jnp.int32(0), jnp.int32(warmup + draws)
    state = hamiltonian.advance(model, table, keys, jnp.int32(warmup), state, *moves)
    return Draws(
        jnp.where(state.moving[:, None, None], state.draws, jnp.nan), state.accepted / draws
    )


def hmc(
    key: PRNGKeyArray,
    model: Model,
    instance: Instance,
    start: ArrayLike,
    draws: int = 40,
    *,
    warmup: int = 20,
) -> Draws:
    """Exact HMC on the sphere, as a pure function of `key`, `model`, `instance` and `start`.

    `start` is (chains, N). A chain that does not start on the sphere, with every hard constraint
    met, gives NaN.
    """
    check_problem(model, instance)
    check_hmc(model, instance)
    if jnp.shape(start)[1:] != (instance.n,):
        raise ValueError(f"start must have shape (chains, {instance.n}), not {jnp.shape(start)}.")
    moves = count("warmup", warmup, least=0), count("draws", draws)
    table, weights = Table(Patterns(instance)), jnp.asarray(start, jnp.float32)
    return hmc_on_table(as_key(key), cast(model, jnp.float32), table, weights, *moves)
