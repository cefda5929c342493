"""What HMC has in common in either geometry: its settings, and its words."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp

from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.parameters import cast, count
from jaxsl.sampling.options import Options
from jaxsl.sampling.outcome import Findings
from jaxsl.sampling.sampler import Sampler, State

# By default: the moves before any is kept, and the draws that are kept.
REFINE, DRAWS = 20, 40
# The default budget of moves is this work over MN, within these limits, times the effort.
_WORK, _LEAST_BUDGET, _MOST_BUDGET = 2e9, 200, 5000


class ExactMoves(Sampler[State]):
    """At least `refine` moves, more up to `budget` while the chains have not mixed, and `draws`."""

    refine: int = eqx.field(static=True)
    draws: int = eqx.field(static=True)
    budget: int = eqx.field(static=True, default=0)
    geometry: ClassVar[str]

    @staticmethod
    def check(model: Model, instance: Instance) -> None:
        """Refuse a problem that has no great circles to move along."""
        if not model.prior.on_sphere or instance.n < 2:
            raise ValueError(
                "HMC, which refine and draws also ask for, needs a sphere of two or more weights. "
                'For binary ones, use the method "anneal" alone.'
            )

    @classmethod
    def option_names(cls) -> list[str]:
        return [*cls.setting_names(), "geometry", "effort"]

    @classmethod
    def planned(cls, model: Model, instance: Instance, options: Options) -> Self:
        cls.check(model, instance)
        cast(model.prior, jnp.float32).log_weight(jnp.ones(instance.n, jnp.float32))  # or it raises
        refine = REFINE if options.refine is None else options.refine
        draws = DRAWS if options.draws is None else options.draws
        usual = min(max(_WORK / (instance.m * instance.n), _LEAST_BUDGET), _MOST_BUDGET)
        budget = round(options.effort * usual) if options.budget is None else options.budget
        return cls(refine, count("draws", draws, least=int(not refine)), budget)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"geometry": self.geometry}

    def _moves(self, findings: Findings) -> int:
        return int(findings.figures.get("moves", self.refine + self.draws))

    def describe(self, findings: Findings) -> Iterator[tuple[str, str]]:
        ess, rhat, acceptance = (findings.figure(name) for name in ("ess", "rhat", "acceptance"))
        parts = [f"{self.geometry} geometry"]
        parts += [] if math.isnan(ess) else [f"ESS {ess:.0f}"]
        parts += [f"R-hat {rhat:.3f}"] if math.isfinite(rhat) else []
        parts += [] if math.isnan(acceptance) else [f"{acceptance:.0%} accepted"]
        yield "HMC", ", ".join(parts)

    def corrects(self, findings: Findings) -> bool:
        return not math.isnan(findings.figure("rhat")) and bool(findings.converged.any())

    def _unmixed(self, findings: Findings) -> str:
        rhat = findings.figure("rhat")
        sign = f"R-hat is {rhat:.3g}" if math.isfinite(rhat) else "no chain moved"
        return (
            f"HMC did not mix in {self._moves(findings)} moves: {sign}. The samples may be biased."
        )
