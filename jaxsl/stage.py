"""What a caller asks of the samplers, checked before any of them sees it.

What a sampler leaves behind, and what is known of it once its samples are judged.

The protocol of every sampler. `sample` and the pure functions drive the same objects.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxsl.backend.compiling import compiled, is_traced
from jaxsl.catalog import GEOMETRIES, check_choice
from jaxsl.inference.fixed_point import DRIFTS, Variances
from jaxsl.models.by_row import over_rows
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.parameters import cast, count, positive
from jaxsl.patterns.linear_map import Modes, Patterns, modes_of

_EFFORT_RANGE = 1000


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `sample` that belong to its samplers. None is a choice that is left open."""

    effort: float = 1.0
    refine: int | None = None
    draws: int | None = None
    drift: str | None = None
    schedule: Any = "tuned"  # a name, or a `Schedule`
    variances: Variances = "scalar"
    precision: str = "auto"
    geometry: str | None = None
    budget: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "effort", float(positive("effort", self.effort)))
        if not 1 / _EFFORT_RANGE <= self.effort <= _EFFORT_RANGE:
            raise ValueError(
                f"effort must be within the limits of {1 / _EFFORT_RANGE:g} and {_EFFORT_RANGE}, "
                f"not {self.effort:g}."
            )
        for name in ("refine", "draws", "budget"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, count(name, getattr(self, name), least=0))
        if self.drift is not None:
            check_choice("drift", self.drift, DRIFTS)
        if self.geometry is not None:
            check_choice("geometry", self.geometry, GEOMETRIES)
        check_choice("variances", self.variances, ("scalar", "site"))
        check_choice("precision", self.precision, ("auto", "float32", "bfloat16"))

    def asked_for(self) -> list[str]:
        """The names of those that would change a run."""
        idle = {"refine": 0, "draws": 0, "precision": "float32"}
        return [
            field.name
            for field in dataclasses.fields(self)
            if getattr(self, field.name) not in (field.default, idle.get(field.name, field.default))
        ]


# Outcomes on the host, by name. Each has a row a chain, but trajectory_* a row a batch.
Arrays = dict[str, np.ndarray]
# What samplers note about a whole run, as JSON values. They are saved with it.
Figures = dict[str, Any]


class Trajectory(NamedTuple):
    """A run along its sampler's own time: t for SL, and sweeps for annealing.

    Attributes:
        overlap: of two chains. For SL it is ‖m‖²/N, averaged over the chains still alive.
        error: the standard error of the overlap.
        iterations: how many it took to get to each time from the one before.
        converged: whether they reached their goal there.
    """

    times: Float[Array, " stages"]
    overlap: Float[Array, " stages"]
    error: Float[Array, " stages"]
    iterations: Int[Array, " stages"]
    converged: Bool[Array, " stages"]


class Outcome(NamedTuple):
    """The end of a batch, before its weights are checked against the patterns.

    A sampler that follows another leaves as None what it has nothing to add to.
    """

    weights: Float[Array, "chains n"]
    converged: Bool[Array, " chains"] | None = None  # whether each sample should be unbiased
    trajectory: Trajectory | None = None
    records: dict[str, Array] | None = None  # with a row a chain, for the sampler's own report

    def arrays(self) -> Arrays:
        """Everything that it holds, in NumPy."""
        named = {"weights": self.weights, "converged": self.converged, **(self.records or {})}
        if self.trajectory is not None:
            named |= {f"trajectory_{k}": x[None] for k, x in self.trajectory._asdict().items()}
        return {name: np.asarray(x) for name, x in named.items() if x is not None}


State = TypeVar("State")
Value = TypeVar("Value")

# A batch holds about this many arrays of shape (chains, N + M).
COPIES = 10
_MOST_CHAINS = 10_000_000


def check_chains(chains: int) -> None:
    """Refuse more chains than one run may have."""
    if chains > _MOST_CHAINS:
        raise ValueError(f"{chains:,} chains are past the limit of {_MOST_CHAINS:,}.")


class Target(eqx.Module):
    """The measure to sample, in float32. A subclass adds what else all batches share."""

    model: Model
    patterns: Patterns


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """The problem of a run, with whatever its stages have prepared for all batches.

    Attributes:
        given: the caller's instance.
        instance: the one that is sampled, which has the same solutions, perhaps in other units.
        traced: the run is under a caller's `jit` or `vmap`.
        absent: its rows that are all zero in float32.
        fingerprint: of the caller's arrays, as they were sampled.
    """

    model: Model
    given: Instance
    instance: Instance
    patterns: Patterns
    traced: bool = False
    absent: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, bool))
    fingerprint: tuple[int, ...] = ()
    _made: dict[int, tuple["Stage", Any]] = dataclasses.field(default_factory=dict, init=False)

    @functools.cached_property
    def modes(self) -> Modes | None:
        """Those of the instance's covariance, where AMP can use them."""
        return modes_of(self.model.prior, self.instance)

    def target(self, stage: "Stage") -> Any:
        """What the stage prepares. It is made once."""
        if id(stage) not in self._made:
            self._made[id(stage)] = stage, stage.prepare(self)
        return self._made[id(stage)][1]

    @functools.cached_property
    def rounded_model(self) -> Model:
        """In float32, with any data of its factor padded as the patterns are."""
        factor = over_rows(self.model.factor, self.patterns.shape[0])
        return cast(Model(self.model.prior, factor), jnp.float32)


class Stepper(Protocol):
    """Three pure methods, which whoever drives them compiles."""

    def begin(self, target: Any, keys: PRNGKeyArray, start: Any) -> Any: ...

    def step(self, target: Any, keys: PRNGKeyArray, state: Any, index: Array, /) -> Any: ...

    def finish(self, target: Any, state: Any, /) -> Outcome: ...


@compiled
def begin(stepper: Stepper, target: Target, keys: PRNGKeyArray, start: ArrayLike | None) -> Any:
    return stepper.begin(target, keys, start)


def _advance(
    stepper: Stepper, target: Target, keys: PRNGKeyArray, state: State, first: Any, stop: Any
) -> State:
    """The steps from `first` up to `stop`. The result is the same however a run is cut up."""
    return jax.lax.fori_loop(first, stop, lambda k, now: stepper.step(target, keys, now, k), state)


# The state that it is given cannot be used again.
advance = compiled(_advance, hot=True, donated=3)


@compiled
def finish(stepper: Stepper, target: Target, state: Any) -> Outcome:
    return stepper.finish(target, state)


@dataclasses.dataclass(frozen=True)
class Driver:
    """It runs the programs of one batch, as a pure function. `sample` has one that does more.

    Attributes:
        keys: one a chain.
        start: the weights that an earlier stage left, if any.
    """

    keys: PRNGKeyArray
    start: ArrayLike | None = None

    @property
    def chains(self) -> int:
        return len(self.keys)

    def call(self, function: Callable[..., Value], *arguments: Any) -> Value:
        """Run a compiled function."""
        return function(*arguments)

    def read(self, flag: Array) -> Any:
        """A number that all chains share, on the host unless it is traced."""
        return flag if is_traced(flag) else np.asarray(flag)

    def advance(self, stepper: Stepper, target: Target, state: State, steps: Array | int) -> State:
        """The state after this many steps."""
        ends: tuple[Any, Any] = 0, steps  # a loop can be reversed only if its length is known
        if not isinstance(steps, int):
            ends = np.int32(0), steps if is_traced(steps) else np.int32(steps)
        elif not is_traced(target):
            ends = np.int32(0), np.int32(steps)
        return self.call(advance, stepper, target, self.keys, state, *ends)


class Stage(eqx.Module):
    """One way to move a batch of chains. Its fields are its settings, and cannot be changed.

    A field that is named like one of `Options` is that argument of `sample`, and is saved with a
    run.

    Attributes:
        family: under which `report` has words for it.
        needs_start: it continues from the samples of SL.
        keeps_off_zero: it leaves out a w = 0 that lies apart, whose share is added afterwards.
    """

    family: ClassVar[str] = ""
    needs_start: ClassVar[bool] = False
    keeps_off_zero: ClassVar[bool] = False

    @classmethod
    def setting_names(cls) -> list[str]:
        """Its fields that are arguments of `sample`."""
        known = {field.name for field in dataclasses.fields(Options)}
        return [field.name for field in dataclasses.fields(cls) if field.name in known]

    @classmethod
    def option_names(cls) -> list[str]:
        """The arguments of `sample` that it heeds."""
        return cls.setting_names()

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """The stage of a run that is already planned."""
        return cls(**{name: settings[name] for name in cls.setting_names()})

    @classmethod
    def planned(cls, model: Model, instance: Instance, options: Options) -> Self:
        """The stage with nothing left open. It raises ValueError for what it cannot sample."""
        return cls.from_settings(vars(options))

    def settings(self) -> dict[str, Any]:
        """The arguments of `sample` that give this stage again."""
        return {name: getattr(self, name) for name in self.setting_names()}

    def memory(self, m: int, n: int, chains: int) -> int:
        """The bytes that it needs beyond the patterns and a few arrays of (chains, M + N)."""
        return 0

    def host_memory(self, m: int, n: int, chains: int) -> int:
        """The bytes that a run on an accelerator needs on the host, beyond its final weights."""
        return 0

    def prepare(self, source: Source) -> Any:
        """What all batches share."""
        return Target(source.rounded_model, source.patterns)

    @abc.abstractmethod
    def run(self, prepared: Any, driver: Driver, /) -> Outcome:
        """One batch. It is pure, so `sample` and the pure functions both call it."""

    def figures(self, arrays: Arrays) -> Figures:
        """What the report is to know, from the records of all batches."""
        return {}


class Sampler(Stage, Generic[State]):
    """A stage that makes a fixed number of steps."""

    @abc.abstractmethod
    def length(self, target: Any) -> int:
        """The number of steps."""

    @abc.abstractmethod
    def begin(self, target: Any, keys: PRNGKeyArray, start: Any) -> State:
        """The state of a batch with a key a chain. `start` is the weights so far, if any."""

    @abc.abstractmethod
    def step(self, target: Any, keys: PRNGKeyArray, state: State, index: Int[Array, ""]) -> State:
        """One step of every chain. Its noise has to come from the keys and the index."""

    @abc.abstractmethod
    def finish(self, target: Any, state: State) -> Outcome:
        """The samples of a batch."""

    def run(self, target: Target, driver: Driver) -> Outcome:
        state = driver.call(begin, self, target, driver.keys, driver.start)
        state = driver.advance(self, target, state, self.length(target))
        return driver.call(finish, self, target, state)
