"""The plan of a run: its samplers, with every default resolved and every refusal made."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Any

from jaxsl.catalog import METHODS, check_choice, look_up
from jaxsl.io.memory import require_memory
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.parameters import count
from jaxsl.runs.bfloat16 import choose_precision
from jaxsl.runs.devices import Placement
from jaxsl.sampling.localization.sampler import Localization
from jaxsl.sampling.mcmc.hmc import REFINE, Hmc
from jaxsl.sampling.message_passing.independence import Spectrum
from jaxsl.sampling.options import DRIFTS, Options
from jaxsl.sampling.sampler import Sampler

# "auto" refines where the bias of SL can pass 0.005: below this N, or on correlated patterns.
# Fitted: `python -m benchmarks.constants small-n`.
_SMALL_N = 150
# It does so only while M(M + N), which sets the cost, is under this.
_AFFORDABLE = 4_000_000
# A batch holds about this many arrays of shape (chains, N + M). Its size does not depend on the
# memory that happens to be free, because the samples would then depend on that too.
_COPIES = 10
_BATCH_BYTES, _BATCH_CHAINS = {"cpu": 1e9}, {"cpu": 256}
_ACCELERATOR_BYTES, _ACCELERATOR_CHAINS = 8e9, 8192


def _kinds(method: str, refined: bool) -> list[type[Sampler[Any]]]:
    """The sampler of this name, after SL if it needs a start, and before HMC if that refines it."""
    named = look_up("method", method, METHODS)
    kinds = [Localization, named] if named.needs_start else [named]
    return [*kinds, Hmc] if refined and "draws" not in named.option_names() else kinds


@dataclasses.dataclass(frozen=True)
class Plan:
    """A run with no choice left to make.

    Attributes:
        samplers: each continues from the samples of the one before.
        reason: why this method, in words.
        independent: whether the patterns look as if their entries were independent.
    """

    method: str
    samplers: tuple[Sampler[Any], ...]
    chains: int
    batch: int
    reason: str
    independent: bool

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments with which `sample` does this run."""
        settings = {"chains": self.chains, "batch": self.batch, "method": self.method}
        for sampler in self.samplers:
            settings |= sampler.settings()
            if sampler.localizes:  # which says that no HMC follows, unless HMC then says otherwise
                settings |= {"refine": 0, "draws": 0}
        return settings

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any], reason: str, independent: bool) -> "Plan":
        """The plan that these `settings` were made from."""
        kinds = _kinds(settings["method"], bool(settings.get("refine") or settings.get("draws")))
        samplers = tuple(kind.from_settings(settings) for kind in kinds)
        sizes = settings["chains"], settings["batch"]
        return cls(settings["method"], samplers, *sizes, reason, independent)

    def check_memory(self, instance: Instance) -> None:
        """Refuse a run that cannot fit."""
        m, n = instance.m, instance.n
        size = 4 * (3 * self.chains + _COPIES * self.batch) * (m + n)
        size += sum(sampler.memory(m, n, self.chains) for sampler in self.samplers)
        require_memory(size, f"A run of {self.chains} chains with N = {n} and M = {m}")


def _batch(instance: Instance, chains: int, device: str) -> int:
    """The size of the fewest equal batches that keep to the limits."""
    fitting = _BATCH_BYTES.get(device, _ACCELERATOR_BYTES) // (
        4 * _COPIES * (instance.n + instance.m)
    )
    most = max(1, min(int(fitting), _BATCH_CHAINS.get(device, _ACCELERATOR_CHAINS)))
    return math.ceil(chains / math.ceil(chains / most))


def _drift(method: str, options: Options, spectrum: Spectrum) -> tuple[str, str]:
    """The drift that was asked for or that suits the patterns, and why."""
    if method in DRIFTS and options.drift not in (None, method):
        raise ValueError(f"The method {method!r} cannot have the drift {options.drift!r}.")
    asked = method if method in DRIFTS else options.drift
    if asked is not None:
        return asked, f"asked for; {spectrum}"
    if options.variances == "site":
        return "amp", f"per-site variances were asked for; {spectrum}"
    return "amp" if spectrum.independent else "vamp", str(spectrum)


def _wants_refining(model: Model, instance: Instance, spectrum: Spectrum) -> bool:
    cheap = instance.m * (instance.m + instance.n) <= _AFFORDABLE
    possible = model.prior.on_sphere and model.prior.uniform_on_support and instance.n > 1
    return cheap and possible and (instance.n < _SMALL_N or not spectrum.independent)


def _refuse_unheeded(method: str, kinds: list[type[Sampler[Any]]], options: Options) -> None:
    heeded = {name for kind in kinds for name in kind.option_names()}
    unheeded = [name for name in options.asked_for() if name not in heeded]
    if unheeded == ["drift"]:  # programs may pass it with any method, so it is not refused
        warnings.warn(f"The method {method!r} has no drift, so that is ignored.", stacklevel=4)
    elif unheeded:
        raise ValueError(f"The method {method!r} has no {' and no '.join(unheeded)}.")


def make_plan(
    model: Model,
    instance: Instance,
    spectrum: Spectrum,
    placement: Placement,
    method: str,
    chains: int,
    batch: int | None,
    options: Options,
) -> Plan:
    """Settle what the caller left open, and refuse what cannot be run."""
    check_choice("method", method, ("auto", *METHODS))
    chains = count("chains", chains)
    if batch is None:
        batch = _batch(instance, chains, placement.devices[0].platform)
    batch = min(chains, count("batch", batch))

    drift, reason = _drift(method, options, spectrum)
    refine, draws, precision = options.refine, options.draws, options.precision
    if method == "auto":
        method = drift
        if refine is None and _wants_refining(model, instance, spectrum):
            refine = REFINE
    if method != "hmc":
        draws = draws or 0
    if precision == "auto":
        plain = "precision" in _kinds(method, False)[0].option_names()
        plain &= drift == "amp" and options.variances == "scalar"
        precision = choose_precision(placement, plain * batch * instance.m * instance.n)

    kinds = _kinds(method, bool(refine or draws))
    _refuse_unheeded(method, kinds, options)
    options = dataclasses.replace(
        options, drift=drift, refine=refine, draws=draws, precision=precision
    )
    samplers = tuple(kind.planned(model, instance, options) for kind in kinds)
    plan = Plan(method, samplers, chains, batch, reason, spectrum.independent)
    plan.check_memory(instance)
    return plan
