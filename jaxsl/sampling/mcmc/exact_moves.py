"""What the exact moves have in common, in any geometry: their settings, and their words."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import equinox as eqx

from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.parameters import count
from jaxsl.sampling.advice import geometries
from jaxsl.sampling.options import Options
from jaxsl.sampling.outcome import Findings
from jaxsl.sampling.sampler import Sampler, State

# By default: the moves before any is kept, and the draws that are kept.
REFINE, DRAWS = 20, 40
_NEEDS = {
    "sphere": "HMC needs a sphere there, with no bounds on its weights and no offsets.",
    "whitened": "HMC needs a sphere or a density, with no atoms.",
    "single": "Single weights move between atoms.",
}


class ExactMoves(Sampler[State]):
    """At least `refine` moves, more up to `budget` while the chains have not mixed, and `draws`."""

    refine: int = eqx.field(static=True)
    draws: int = eqx.field(static=True)
    budget: int = eqx.field(static=True, default=0)
    geometry: ClassVar[str]
    title: ClassVar[str] = "HMC"
    # The default budget of moves is this work over MN, within these limits, times the effort.
    usual_budget: ClassVar[tuple[float, int, int]] = 2e9, 200, 5000

    @classmethod
    def check(cls, model: Model, instance: Instance) -> None:
        """Refuse a problem that these moves cannot sample."""
        prior, found = model.prior, geometries(model, instance)
        if found and cls.geometry not in found:
            ask = "refine=20" if "single" in found else f'method="hmc" with geometry="{found[0]}"'
            raise ValueError(
                f"The geometry {cls.geometry!r} cannot sample {prior!r}"
                f"{'' if instance.offsets is None else ' with offsets'}. {_NEEDS[cls.geometry]} "
                f"Use jaxsl.sample with {ask}."
            )
        if not found:
            raise ValueError(
                f"HMC needs {type(prior).__name__} to define log_weight(w) as its whole measure, "
                "and on a sphere two or more weights. Moves of single weights need it to list its "
                "`atoms`, off the sphere. So there are no exact moves, which refine and draws ask "
                'for. Weights of ±1 also have the method "anneal".'
            )

    @classmethod
    def option_names(cls) -> list[str]:
        return [*cls.setting_names(), "geometry", "effort"]

    @classmethod
    def planned(cls, model: Model, instance: Instance, options: Options) -> Self:
        cls.check(model, instance)
        refine = REFINE if options.refine is None else options.refine
        draws = DRAWS if options.draws is None else options.draws
        work, least, most = cls.usual_budget
        usual = min(max(work / (instance.m * instance.n), least), most)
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
        yield self.title, ", ".join(parts)

    def corrects(self, findings: Findings) -> bool:
        return not math.isnan(findings.figure("rhat")) and bool(findings.converged.any())

    def _unmixed(self, findings: Findings) -> str:
        rhat = findings.figure("rhat")
        sign = f"R-hat is {rhat:.3g}" if math.isfinite(rhat) else "no chain moved"
        moves = self._moves(findings)
        return f"{self.title} did not mix in {moves} moves: {sign}. The samples may be biased."
