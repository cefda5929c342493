"""The protocol of every sampler. `sample` and the pure functions drive the same objects."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxsl.inference.patterns import Patterns
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.parameters import cast
from jaxsl.numerics.compiling import compiled
from jaxsl.sampling.options import Options
from jaxsl.sampling.outcome import Arrays, Findings, Outcome, Verdict

State = TypeVar("State")
Value = TypeVar("Value")


class Target(eqx.Module):
    """The measure to sample, in float32. A subclass adds what else all batches share."""

    model: Model
    patterns: Patterns


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """The problem of a run, with whatever its samplers have worked out for all batches.

    Attributes:
        given: the caller's instance.
        instance: the one that is sampled, which has the same solutions, perhaps in other units.
        absent: its rows that are all zero in float32.
        fingerprint: of the caller's arrays, as they were sampled.
    """

    model: Model
    given: Instance
    instance: Instance
    patterns: Patterns
    absent: np.ndarray
    fingerprint: tuple[int, ...]
    _made: dict[int, tuple[Any, Any]] = dataclasses.field(default_factory=dict, init=False)

    def once(self, owner: object, make: Callable[[], Value]) -> Value:
        """What `make` returned the first time that this owner asked."""
        if id(owner) not in self._made:
            self._made[id(owner)] = owner, make()
        return self._made[id(owner)][1]

    def target(self, sampler: "Sampler[Any]") -> Any:
        """What the sampler prepares."""
        return self.once(sampler, lambda: sampler.prepare(self.rounded_model, self.patterns))

    @property
    def rounded_model(self) -> Model:
        """In float32."""
        return self.once(self.model, lambda: cast(self.model, jnp.float32))


class Driver(Protocol):
    """A sampler's pure methods for one batch, compiled and on their devices."""

    @property
    def chains(self) -> int:
        """The size of the batch."""

    def begin(self, target: Any) -> Any:
        """The first state."""

    def advance(self, target: Any, state: Any) -> Any:
        """The state after `length(target)` steps."""

    def fetch(self, tree: Value) -> Value:
        """Arrays of the devices, in NumPy."""

    def finish(self, target: Any, state: Any) -> Outcome:
        """The outcome, which stays on the devices."""


class Sampler(eqx.Module, Generic[State]):
    """One way to move a batch of chains. Its fields are its settings, and cannot be changed.

    A field that is named like one of `Options` is that argument of `sample`, and is saved with a
    run. `begin`, `step` and `finish` are pure, and are compiled by whoever drives them.

    Attributes:
        needs_start: it continues from the samples of SL.
        localizes: its trajectory is in the time t of SL, and the SL threshold bounds it.
        keeps_off_zero: it leaves out a w = 0 that lies apart, whose share is added afterwards.
    """

    needs_start: ClassVar[bool] = False
    localizes: ClassVar[bool] = False
    keeps_off_zero: ClassVar[bool] = False

    # Planning, before any work is done.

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
        """The sampler of a run that is already planned."""
        return cls(**{name: settings[name] for name in cls.setting_names()})

    @classmethod
    def planned(cls, model: Model, instance: Instance, options: Options) -> Self:
        """The sampler with nothing left open. It raises ValueError for what it cannot sample."""
        return cls.from_settings(vars(options))

    def settings(self) -> dict[str, Any]:
        """The arguments of `sample` that give this sampler again."""
        return {name: getattr(self, name) for name in self.setting_names()}

    def memory(self, m: int, n: int, chains: int) -> int:
        """The bytes that it needs beyond the patterns and a few arrays of (chains, M + N)."""
        return 0

    # Sampling.

    def prepare(self, model: Model, patterns: Patterns) -> Target:
        """What all batches share. It is made once."""
        return Target(model, patterns)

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

    def run(self, source: Source, driver: Driver) -> Outcome:
        """One batch of `sample`. A sampler that looks at its chains between rounds overrides it."""
        target = source.target(self)
        return driver.finish(target, driver.advance(target, driver.begin(target)))

    # Reporting, once the samples of all batches are judged.

    def report(self, arrays: Arrays, ok: np.ndarray) -> Verdict:
        """Which samples should be fair, and the figures that its words will need."""
        return Verdict(arrays["converged"], {})

    def describe(self, findings: Findings) -> Iterator[tuple[str, str]]:
        """Its own rows of the summary, each with a title."""
        yield from ()

    def corrects(self, findings: Findings) -> bool:
        """Whether it has removed any bias of the samplers before it."""
        return False

    def warnings(self, findings: Findings) -> Iterator[str]:
        """Each reason not to trust its samples, the gravest first."""
        if not findings.ok.all():
            yield f"{findings.failed}."
        if not (findings.corrected or findings.converged[findings.ok].all()):
            yield "Not every chain converged. The ok samples are valid, but may be biased."


@compiled
def begin(
    sampler: Sampler[State],
    target: Target,
    keys: PRNGKeyArray,
    start: Float[Array | np.ndarray, "chains n"] | None,
) -> State:
    """`Sampler.begin`, compiled."""
    return sampler.begin(target, keys, start)


def _advance(
    sampler: Sampler[State], target: Target, keys: PRNGKeyArray, state: State, first: Any, stop: Any
) -> State:
    """The steps from `first` up to `stop`. The result is the same however a run is cut up."""
    return jax.lax.fori_loop(first, stop, lambda k, now: sampler.step(target, keys, now, k), state)


# The state that it is given cannot be used again.
advance = compiled(_advance, hot=True, donated=3)


@compiled
def finish(sampler: Sampler[State], target: Target, state: State) -> Outcome:
    """`Sampler.finish`, compiled."""
    return sampler.finish(target, state)
