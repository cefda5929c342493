"""HMC in the sphere's own geometry as a `Sampler`, and as the pure function `hmc`."""

import math
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxsl.inference.patterns import Patterns
from jaxsl.models.checks import check_problem
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.parameters import count
from jaxsl.numerics.compiling import is_traced
from jaxsl.numerics.loop_derivatives import without_derivative
from jaxsl.sampling import pure
from jaxsl.sampling.mcmc import hamiltonian
from jaxsl.sampling.mcmc.billiard import Walls
from jaxsl.sampling.mcmc.exact_moves import DRAWS, REFINE, ExactMoves
from jaxsl.sampling.mcmc.hamiltonian import Hamiltonian
from jaxsl.sampling.mcmc.mixing import greatest_rhat, mixing
from jaxsl.sampling.mcmc.rounds import Round
from jaxsl.sampling.outcome import Arrays, Findings, Outcome, Verdict
from jaxsl.sampling.sampler import Driver, Source, Target

# A chain may start from another's sample only if it has this many moves to forget it in.
_MOVES_TO_FORGET = 10
# The chains are short, so draws that are merely correlated over a few moves raise R-hat. They
# start near equilibrium, and count as mixed below this.
_RHAT = 1.2


class _Target(Target):
    walls: Walls
    course: Round


class Hmc(ExactMoves[Hamiltonian]):
    """With a velocity that is alike in all directions, which suits independent patterns.

    With `restarts`, the chains that did not get a valid start take those of others.
    """

    restarts: bool = eqx.field(static=True, default=True)
    geometry: ClassVar[str] = "sphere"
    needs_start: ClassVar[bool] = True

    @property
    def _warmup(self) -> int:
        """Without `draws` most moves are still kept, because the diagnostics need some."""
        return self.refine if self.draws else self.refine // 5

    @property
    def _kept(self) -> int:
        return self.refine + self.draws - self._warmup

    def memory(self, m: int, n: int, chains: int) -> int:
        return 8 * chains * self._kept * n + Walls.memory(m, n)

    def prepare(self, model: Model, patterns: Patterns) -> _Target:
        course = Round(0, self.refine + self.draws, self._warmup, self._warmup)
        return _Target(model, patterns, Walls(patterns), course)

    def length(self, target: _Target) -> int:
        return int(target.course.moves)

    def begin(self, target: _Target, keys: PRNGKeyArray, start: Array) -> Hamiltonian:
        restarts = self.restarts and self.refine + self.draws >= _MOVES_TO_FORGET
        return hamiltonian.begin(target.model, target.walls, start, self._kept, restarts)

    def step(
        self, target: _Target, keys: PRNGKeyArray, state: Hamiltonian, index: Array
    ) -> Hamiltonian:
        return hamiltonian.move(target.model, target.walls, keys, state, target.course, index)

    def finish(self, target: _Target, state: Hamiltonian) -> Outcome:
        course = target.course
        records = {
            "draws": state.draws,
            "acceptance": state.accepted / (course.moves - course.skipped).astype(jnp.float32),
            "repaired": state.restarted,
            "moving": state.moving,
            "moves": jnp.full(state.moving.shape, course.done + course.moves),
        }
        return Outcome(state.weights, records=records)

    def run(self, source: Source, driver: Driver) -> Outcome:
        """While the chains have not mixed, go on with a round that is twice as long."""
        target = source.target(self)
        state = driver.advance(target, driver.begin(target))
        while True:
            done, thinning = target.course.end, 2 * int(target.course.thinning)
            course = Round(done, self._kept * thinning, thinning=thinning)
            draws, moving = driver.fetch((state.draws, state.moving))
            if course.end > self.budget or not self._too_high(draws[moving]):
                return driver.finish(target, state)
            target = eqx.tree_at(lambda old: old.course, target, course)
            state = driver.advance(target, state._replace(accepted=np.zeros(len(draws), "f4")))

    def _too_high(self, draws: np.ndarray) -> bool:
        return mixing(draws).rhat > greatest_rhat(max(len(draws), 1), self._kept, _RHAT)

    def report(self, arrays: Arrays, ok: np.ndarray) -> Verdict:
        converged, figures = arrays["converged"], {"repaired": int(arrays["repaired"].sum())}
        if "moves" in arrays:
            figures["moves"] = int(arrays["moves"].max())
        if not ok.any():
            return Verdict(converged, figures)
        ess, rhat = mixing(arrays["draws"][ok])
        if not math.isnan(rhat):  # once HMC has mixed, it no longer matters how SL fared
            mixed = rhat <= greatest_rhat(int(ok.sum()), self._kept, _RHAT)
            converged = ok & mixed & (arrays["acceptance"] > 0)
        acceptance = float(arrays["acceptance"][ok].mean())
        return Verdict(converged, {**figures, "ess": ess, "rhat": rhat, "acceptance": acceptance})

    def warnings(self, findings: Findings) -> Iterator[str]:
        advice = 'Use geometry="whitened" (--geometry whitened).'
        stuck = int((findings.ok & ~findings.converged).sum())
        if self.corrects(findings):
            if stuck:
                yield f"In {stuck} chains HMC accepted no move. {advice}"
        elif not math.isnan(findings.figure("rhat")):
            yield f"{self._unmixed(findings)} {advice}"


class Draws(NamedTuple):
    """The states of HMC chains after each kept move, and the share of moves that each accepted."""

    draws: Float[Array, "chains draws n"]
    acceptance: Float[Array, " chains"]


def hmc(
    key: PRNGKeyArray,
    model: Model,
    instance: Instance,
    start: ArrayLike,
    draws: int = DRAWS,
    *,
    warmup: int = REFINE,
) -> Draws:
    """Exact HMC on the sphere, as a pure function of `key`, `model`, `instance` and `start`.

    `start` is (chains, N). A chain that does not start on the sphere, with every hard constraint
    met, gives NaN.
    """
    check_problem(model, instance)
    if not is_traced(model.prior):
        with jax.ensure_compile_time_eval():
            Hmc.check(model, instance)
    elif not model.prior.on_sphere or instance.offsets is not None:
        raise ValueError("HMC needs a sphere here, and no offsets. Use jaxsl.sample.")
    if jnp.shape(start)[1:] != (instance.n,):
        raise ValueError(f"start must have shape (chains, {instance.n}), not {jnp.shape(start)}.")
    why = "HMC bounces and rejects, so its samples have no derivative. Those of localize have."
    model, instance, start = without_derivative((model, instance, start), why)
    sampler = Hmc(count("warmup", warmup, least=0), count("draws", draws), restarts=False)
    target, weights = pure.prepared(sampler, model, instance), jnp.asarray(start, jnp.float32)
    records = pure.run_through(sampler, target, key, len(weights), weights).records
    assert records is not None
    kept = jnp.where(records["moving"][:, None, None], records["draws"], jnp.nan)
    return Draws(kept, records["acceptance"])
