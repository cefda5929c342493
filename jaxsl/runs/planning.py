"""From what a caller asks for to a `Plan`."""

import dataclasses
import math
import warnings
from typing import Any

from jaxsl.catalog import METHODS, check_choice
from jaxsl.inference.drifts import DRIFTS
from jaxsl.models.instance import Instance
from jaxsl.models.parameters import count
from jaxsl.runs.bfloat16 import choose_precision
from jaxsl.runs.devices import Placement
from jaxsl.runs.plan import COPIES, WITHOUT_SL, Plan, sampler_kinds
from jaxsl.runs.survey import Survey, geometry_for, survey
from jaxsl.sampling.advice import geometries
from jaxsl.sampling.localization.ground import SMALL_N, TINY_N, is_tight
from jaxsl.sampling.localization.schedule import UNDAMPED_VAMP, with_defaults
from jaxsl.sampling.mcmc.billiard import GRAM_ENTRIES
from jaxsl.sampling.mcmc.exact_moves import REFINE
from jaxsl.sampling.options import Options
from jaxsl.sampling.sampler import Sampler, Source
from jaxsl.theory.tilted.edge_peak import never_safe

# The size of a batch does not depend on the memory that happens to be free, because the samples
# would then depend on that too.
_BATCH_BYTES, _BATCH_CHAINS = {"cpu": 1e9}, {"cpu": 256}
_ACCELERATOR_BYTES, _ACCELERATOR_CHAINS = 8e9, 8192
# Where SL is known to fail, single weights follow it on up to this many entries of the patterns.
_MOST_FLIPPED = 1_000_000


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `sample` that decide its samples. "auto" and None leave a choice open."""

    method: str
    chains: int
    batch: int | None
    options: Options

    def __post_init__(self) -> None:
        check_choice("method", self.method, ("auto", *METHODS))
        if self.method == "hmc" and self.options.geometry == "single":
            raise ValueError(
                'The method "hmc" has the geometries "whitened" and "sphere". For moves of single '
                "weights, which need a prior with atoms, leave the method out and give refine=20."
            )
        object.__setattr__(self, "chains", count("chains", self.chains))

    def but(self, method: str | None = None, **options: Any) -> "Request":
        """The same with another method, or other options."""
        changed = dataclasses.replace(self.options, **options)
        return Request(method or self.method, self.chains, self.batch, changed)

    def settled_as(self, settings: dict[str, Any]) -> "Request":
        """With its open choices made as in the settings of an earlier run."""
        names = "refine", "draws", "drift", "geometry", "budget", "precision"
        unset = [x for x in names if x in settings and getattr(self.options, x) in (None, "auto")]
        method = settings["method"] if self.method == "auto" else None
        settled = self.but(method, **{name: settings[name] for name in unset})
        return dataclasses.replace(settled, batch=self.batch or settings["batch"])


def _batch(request: Request, instance: Instance, device: str) -> int:
    """The size that was asked for, or that of the fewest equal batches that keep to the limits."""
    if request.batch is not None:
        return min(request.chains, count("batch", request.batch))
    room = _BATCH_BYTES.get(device, _ACCELERATOR_BYTES) // (4 * COPIES * (instance.n + instance.m))
    most = max(1, min(int(room), _BATCH_CHAINS.get(device, _ACCELERATOR_CHAINS)))
    return math.ceil(request.chains / math.ceil(request.chains / most))


def _drift(request: Request, found: Survey) -> tuple[str, str]:
    """The drift that was asked for or that suits the patterns, and why."""
    method, options = request.method, request.options
    if method in DRIFTS and options.drift not in (None, method):
        raise ValueError(f"The method {method!r} cannot have the drift {options.drift!r}.")
    asked = method if method in DRIFTS else options.drift
    if asked is not None:
        return asked, f"asked for; {found.words}"
    if options.variances == "site":
        return "amp", f"per-site variances were asked for; {found.words}"
    return "amp" if found.independent else "vamp", found.words


def _refuse_unheeded(method: str, kinds: list[type[Sampler[Any]]], options: Options) -> None:
    heeded = {name for kind in kinds for name in kind.option_names()}
    unheeded = [name for name in options.asked_for() if name not in heeded]
    if unheeded == ["drift"]:  # programs may pass it with any method, so it is not refused
        warnings.warn(f"The method {method!r} has no drift, so that is ignored.", stacklevel=5)
    elif unheeded:
        raise ValueError(f"The method {method!r} has no {' and no '.join(unheeded)}.")


def _settled(source: Source, placement: Placement, found: Survey, request: Request) -> Plan:
    """The plan of a request that has no choice of exact moves left open."""
    model, instance, method, options = (
        source.model,
        source.instance,
        request.method,
        request.options,
    )
    batch = _batch(request, instance, placement.devices[0].platform)
    drift, reason = _drift(request, found)
    with_sl = options.geometry != "whitened" or not WITHOUT_SL.keys().isdisjoint(
        options.asked_for()
    )
    if method == "auto":
        method = drift if with_sl or not options.moves() else "hmc"
    settings: dict[str, Any] = vars(options) | {"method": method}
    settings["drift"] = drift if with_sl or method != "hmc" else None
    settings["draws"] = options.draws if request.method == "hmc" else options.draws or 0
    kinds = sampler_kinds(settings)
    if options.precision == "auto":
        plain = "precision" in kinds[0].option_names()
        plain &= drift == "amp" and options.variances == "scalar"
        settings["precision"] = choose_precision(placement, plain * batch * instance.m * instance.n)
    if request.method == "auto" and not options.moves():  # they were for HMC, had it been needed
        options = dataclasses.replace(options, geometry=None, budget=None)
    _refuse_unheeded(method, kinds, options)
    if settings["drift"] == "vamp" and found.independent:
        settings["schedule"] = with_defaults(options.schedule, UNDAMPED_VAMP, model.prior)
    options = Options(**{name: settings[name] for name in vars(options)})
    samplers = tuple(kind.planned(model, instance, options) for kind in kinds)
    plan = Plan(method, samplers, request.chains, batch, reason, found.independent)
    plan.check_memory(instance, placement)
    return plan


def make_plan(source: Source, placement: Placement, request: Request) -> Plan:
    """Settle what the caller left open, and refuse what cannot be run.

    On independent patterns, the choice of moves waits for the drift's fixed point at t = 0. A run
    that goes on with SL starts from that, so it costs nothing more.
    """
    found, options, n = survey(source, placement), request.options, source.instance.n
    possible = geometries(source.model, source.instance)
    if request.method == "hmc":
        possible = tuple(name for name in possible if name != "single")
    may_add = request.method == "auto" and options.refine is None and bool(possible)
    if not (may_add or options.moves() or request.method == "hmc"):
        return _settled(source, placement, found, request)
    refined = request.but(refine=REFINE) if may_add else request
    unusual = not found.independent or n < TINY_N or source.instance.offsets is not None
    if may_add and source.model.prior.discrete and source.instance.m * n <= _MOST_FLIPPED:
        unusual = unusual or never_safe(source.model)
    if unusual or ("sphere" not in possible and not may_add):
        geometry = options.geometry or (*possible, "whitened")[0]
        return _settled(source, placement, found, refined.but(geometry=geometry))
    if options.geometry is not None and not may_add:
        return _settled(source, placement, found, request)

    trial = request.but(geometry=None, refine=0, draws=0, budget=None)
    first = _settled(source, placement, found, trial if may_add else request.but(geometry="sphere"))
    if not first.samplers[0].localizes:
        return first
    trajectory = placement.fetch(source.target(first.samplers[0]).origin.trajectory)
    suited, tight = geometry_for(source, True, trajectory), is_tight(source.model.prior, trajectory)
    # Without the Gram matrix, the moves would take a thousand times as long as SL.
    # Single weights would never mix where N is large and there is little room.
    affordable = {"sphere": source.instance.m**2 <= GRAM_ENTRIES, "single": n < SMALL_N}.get(
        suited, True
    )
    if may_add and not (options.moves() or (affordable and (tight or n < SMALL_N))):
        return first  # whose summary says so, if it is unchecked
    if tight:
        found = Survey(True, f"{found.words}, but they leave too little room for SL alone")
    plan = _settled(source, placement, found, refined.but(geometry=options.geometry or suited))
    if plan.samplers[0].localizes:  # the same SL, whose fixed point is known
        return dataclasses.replace(plan, samplers=(first.samplers[0], *plan.samplers[1:]))
    return plan
