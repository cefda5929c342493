"""HMC as a `Sampler`, and as the pure function `hmc`."""

import math
from collections.abc import Iterator
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.parameters import cast, count
from jaxsl.sampling import pure
from jaxsl.sampling.mcmc import hamiltonian
from jaxsl.sampling.mcmc.billiard import Walls
from jaxsl.sampling.mcmc.hamiltonian import Hamiltonian
from jaxsl.sampling.mcmc.mixing import greatest_rhat, mixing
from jaxsl.sampling.options import Options, check_problem
from jaxsl.sampling.outcome import Arrays, Findings, Outcome, Verdict
from jaxsl.sampling.patterns import Patterns
from jaxsl.sampling.sampler import Sampler, Target

# By default: the moves before any is kept, and the draws that are kept.
REFINE, _DRAWS = 20, 40
# A chain may start from another's sample only if it has this many moves to forget it in.
_MOVES_TO_FORGET = 10


class _Target(Target):
    walls: Walls


class Hmc(Sampler[Hamiltonian]):
    """`refine` moves, and then `draws` more that are kept.

    With `restarts`, the chains that did not get a valid start take those of others.
    """

    refine: int = eqx.field(static=True)
    draws: int = eqx.field(static=True)
    restarts: bool = eqx.field(static=True, default=True)
    needs_start: ClassVar[bool] = True

    @staticmethod
    def check(model: Model, instance: Instance) -> None:
        """Refuse a problem that has no great circles to move along."""
        if not model.prior.on_sphere or instance.n < 2:
            raise ValueError(
                "HMC, which refine and draws also ask for, needs a sphere of two or more weights. "
                'For binary ones, use the method "anneal" alone.'
            )

    @classmethod
    def planned(cls, model: Model, instance: Instance, options: Options) -> Self:
        cls.check(model, instance)
        cast(model.prior, jnp.float32).log_weight(jnp.ones(instance.n, jnp.float32))  # or it raises
        refine = REFINE if options.refine is None else options.refine
        draws = _DRAWS if options.draws is None else options.draws
        return cls(refine, count("draws", draws, least=int(not refine)))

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
        return _Target(model, patterns, Walls(patterns))

    def length(self, target: _Target) -> int:
        return self.refine + self.draws

    def begin(self, target: _Target, keys: PRNGKeyArray, start: Array) -> Hamiltonian:
        restarts = self.restarts and self.length(target) >= _MOVES_TO_FORGET
        return hamiltonian.begin(target.model, target.walls, start, self._kept, restarts)

    def step(
        self, target: _Target, keys: PRNGKeyArray, state: Hamiltonian, index: Array
    ) -> Hamiltonian:
        return hamiltonian.move(target.model, target.walls, keys, state, index, self._warmup)

    def finish(self, target: _Target, state: Hamiltonian) -> Outcome:
        records = {
            "draws": state.draws,
            "acceptance": state.accepted / self._kept,
            "repaired": state.restarted,
            "moving": state.moving,
        }
        return Outcome(state.weights, records=records)

    def report(self, arrays: Arrays, ok: np.ndarray) -> Verdict:
        converged, figures = arrays["converged"], {"repaired": int(arrays["repaired"].sum())}
        if not ok.any():
            return Verdict(converged, figures)
        ess, rhat = mixing(arrays["draws"][ok])
        if not math.isnan(rhat):  # once HMC has mixed, it no longer matters how SL fared
            converged = ok & (rhat < greatest_rhat(int(ok.sum()), self._kept))
        acceptance = float(arrays["acceptance"][ok].mean())
        return Verdict(converged, {**figures, "ess": ess, "rhat": rhat, "acceptance": acceptance})

    def describe(self, findings: Findings) -> Iterator[tuple[str, str]]:
        ess, rhat, acceptance = (findings.figure(name) for name in ("ess", "rhat", "acceptance"))
        moves = f"{self.refine + self.draws} moves after SL"
        yield "HMC", f"{moves}: ESS {ess:.0f}, R-hat {rhat:.3f}, {acceptance:.0%} accepted"

    def corrects(self, findings: Findings) -> bool:
        return not math.isnan(findings.figure("rhat")) and bool(findings.converged.any())

    def warnings(self, findings: Findings) -> Iterator[str]:
        rhat = findings.figure("rhat")
        if not (math.isnan(rhat) or self.corrects(findings)):
            yield f"HMC did not mix: R-hat is {rhat:.3g}. SL's bias may remain; raise refine."


class Draws(NamedTuple):
    """The states of HMC chains after each kept move, and the share of moves that each accepted."""

    draws: Float[Array, "chains draws n"]
    acceptance: Float[Array, " chains"]


def hmc(
    key: PRNGKeyArray,
    model: Model,
    instance: Instance,
    start: ArrayLike,
    draws: int = _DRAWS,
    *,
    warmup: int = REFINE,
) -> Draws:
    """Exact HMC on the sphere, as a pure function of `key`, `model`, `instance` and `start`.

    `start` is (chains, N). A chain that does not start on the sphere, with every hard constraint
    met, gives NaN.
    """
    check_problem(model, instance)
    Hmc.check(model, instance)
    if jnp.shape(start)[1:] != (instance.n,):
        raise ValueError(f"start must have shape (chains, {instance.n}), not {jnp.shape(start)}.")
    sampler = Hmc(count("warmup", warmup, least=0), count("draws", draws), restarts=False)
    target, weights = pure.prepared(sampler, model, instance), jnp.asarray(start, jnp.float32)
    records = pure.run_through(sampler, target, key, len(weights), weights).records
    assert records is not None
    kept = jnp.where(records["moving"][:, None, None], records["draws"], jnp.nan)
    return Draws(kept, records["acceptance"])
