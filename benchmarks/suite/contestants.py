"""The samplers in a race, and what each one's independent sample costs."""

import abc
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxsl
from benchmarks.suite.correlation import correlation_time
from benchmarks.timing import timed
from jaxsl.devices import place
from jaxsl.execution import execute
from jaxsl.keys import chain_keys
from jaxsl.mcmc.stages import OnSphere
from jaxsl.stage import Driver, source_of
from tests.oracles import exact

_REFERENCE_DRAWS, _COMPILED_DRAWS = 600, 60
_HMC = OnSphere("sphere", refine=0, draws=4, budget=0, bare=True)


class Unavailable(Exception):
    """Why a contestant cannot run."""


class Arena:
    """One instance, with solutions to start from and the exact draws that samples are judged by."""

    def __init__(self, kappa: float, alpha: float, n: int, chains: int) -> None:
        self.kappa, self.chains = kappa, chains
        self.model = jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(kappa))
        self.instance = jaxsl.random_instance(jax.random.key(0), n, alpha)
        self.source = source_of(self.model, self.instance, place(self.instance, 1, None))
        target, self.gram_seconds = timed(lambda: self.source.target(_HMC))
        self.x = exact.signed(self.instance).astype(np.float32)
        self.gram = np.asarray(target.gram.matrix)[: self.instance.m, : self.instance.m].copy()

    @functools.cached_property
    def starts(self) -> np.ndarray:
        result = jaxsl.sample(jax.random.key(0), self.model, self.instance, self.chains)
        return result.weights[result.ok]

    def exact_chain(self, start: np.ndarray, draws: int, seed: int, angle: float) -> np.ndarray:
        rng = np.random.default_rng(seed)
        return exact.chain(self.x, self.gram, self.kappa, start, draws, rng, angle)

    @functools.cached_property
    def reference(self) -> np.ndarray:
        return self.exact_chain(self.starts[0], _REFERENCE_DRAWS + 20, 0, 1.5)[20:]

    @functools.cached_property
    def overlap(self) -> float:
        return float(exact.chain_overlap(self.reference))


class Score(NamedTuple):
    """Seconds for an independent sample in each round, and such samples, if there are any."""

    seconds: np.ndarray
    samples: np.ndarray | None
    lower_bound: bool = False


class Contestant(abc.ABC):
    """Its constructor does all that is done once, such as compiling."""

    settings = ""
    cores: int | None = None  # all of them

    @abc.abstractmethod
    def run(self) -> float:
        """Do one round, and return its seconds."""

    @abc.abstractmethod
    def score(self, seconds: np.ndarray) -> Score:
        """The result of all the rounds."""

    def close(self) -> None:  # noqa: B027
        """Give back what it holds."""


class Localization(Contestant):
    """The whole of `jaxsl.sample`, with its test of the patterns and its check in float64."""

    def __init__(self, arena: Arena, **options: Any) -> None:
        self.draw = functools.partial(
            jaxsl.sample, model=arena.model, instance=arena.instance, chains=arena.chains, **options
        )
        first, self.parts = self.draw(jax.random.key(0)), []
        iterations = first.summary(theory=False).iterations
        self.settings = f"{iterations} iterations, {first.settings['precision']}"

    def run(self) -> float:
        key = jax.random.key(1 + len(self.parts))
        weights, seconds = timed(lambda: self.draw(key).weights)
        self.parts.append(weights)
        return seconds

    def score(self, seconds: np.ndarray) -> Score:
        return Score(seconds / len(self.parts[0]), np.concatenate(self.parts))


class Chain(Contestant):
    """Markov chains, which each round continues. `parts` are of shape (chains, draws, N)."""

    def __init__(self, arena: Arena) -> None:
        self.arena, self.parts = arena, []

    def score(self, seconds: np.ndarray) -> Score:
        draws = np.concatenate(self.parts, axis=1)
        lag, mixed = correlation_time(draws, self.arena.overlap)
        counts = np.array([part.shape[0] * part.shape[1] for part in self.parts])
        apart = draws[:, :: -math.ceil(2 * lag)].reshape(-1, draws.shape[2]) if mixed else None
        return Score(seconds / counts * lag, apart, lower_bound=not mixed)


class Hmc(Chain):
    """jaxsl's HMC from SL samples, on a Gram matrix that is already made."""

    def __init__(self, arena: Arena) -> None:
        super().__init__(arena)
        self.state = jnp.asarray(arena.starts)
        self.key = jax.random.key(1)
        self.run()
        self.parts.clear()
        self.settings = f"after {arena.gram_seconds:.2g} s for the Gram matrix"

    def run(self) -> float:
        self.key, key = jax.random.split(self.key)
        driver = Driver(chain_keys(key, np.arange(len(self.state), dtype=np.uint32)), self.state)
        draws, seconds = timed(lambda: execute([_HMC], self.arena.source, driver).records["draws"])
        self.state = draws[:, -1]
        self.parts.append(np.asarray(draws))
        return seconds


class CompiledHmc(Chain):
    """One chain of the same algorithm in Numba, in float32, with moves of the same length."""

    cores, settings = 1, "float32"

    def __init__(self, arena: Arena) -> None:
        super().__init__(arena)
        self.state, self.angle = arena.reference[-1], min(2 * math.sqrt(1 - arena.overlap), 1.5)

    def run(self) -> float:
        options = _COMPILED_DRAWS, 1 + len(self.parts), self.angle
        draws, seconds = timed(lambda: self.arena.exact_chain(self.state, *options))
        self.state = draws[-1]
        self.parts.append(draws[None])
        return seconds
