"""Whether products in bfloat16 are worth it on this hardware.

What the choice of a method needs to know: of the model, of the patterns, and of AMP at t = 0.

From what a caller asks for, and the facts, to a `Plan`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.backend.compiling import compiled
from jaxsl.backend.hardware import cpu_features
from jaxsl.catalog import FOR_ATOMS, GEOMETRIES, METHODS, check_choice
from jaxsl.inference.fixed_point import DRIFTS
from jaxsl.inference.peak import has_closed_form
from jaxsl.mcmc.collision import is_curved
from jaxsl.mcmc.sphere import GRAM_ENTRIES
from jaxsl.mcmc.stages import geometries
from jaxsl.models.checks import needs_ep
from jaxsl.models.covariance import effective_size
from jaxsl.models.factor import is_hard, only_walls
from jaxsl.models.instance import Instance
from jaxsl.models.parameters import count
from jaxsl.patterns.independence import Spectrum, Survey, extremes, has_twin_columns, outlier, probe
from jaxsl.patterns.linear_map import Modes, Patterns
from jaxsl.run.devices import Placement
from jaxsl.run.plan import Plan, stage_kind
from jaxsl.run.report.summary import method_reason
from jaxsl.sl.schedule import UNDAMPED_VAMP, with_defaults
from jaxsl.sl.stage import Localization
from jaxsl.sl.validity import (
    SMALL_N,
    TINY_N,
    is_near_capacity,
    leaves_many_rows_unexplained,
    weights_on,
)
from jaxsl.stage import COPIES, Arrays, Options, Source
from jaxsl.theory.tilted import never_safe

# Below this many multiplications in a product, the rest of an iteration takes most of the time.
# Fitted: `python -m benchmarks.constants bfloat16`.
_LEAST_WORK = 5e7


def has_bfloat16(device: Any) -> bool:
    """Whether it multiplies in bfloat16: a TPU, a GPU from Ampere on, or a CPU that says so."""
    if device.platform == "cpu":
        return not {"amx_bf16", "avx512_bf16"}.isdisjoint(cpu_features())
    capability = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform == "tpu" or (capability.isdigit() and int(capability) >= 8)


def choose_precision(placement: Placement, work: float) -> str:
    """The precision for AMP's products, each of which has `work` multiplications."""
    device = placement.devices[0]
    if placement.several_hosts and device.platform == "cpu":  # theirs may differ, and must agree
        return "float32"
    return "bfloat16" if work >= _LEAST_WORK and has_bfloat16(device) else "float32"


# A whitened bounce off a curved wall costs MN, and one on the sphere M. On independent patterns,
# fewer bounces no longer make up for that once MN² is past this.
_MOST_CURVED_WORK = 1e9
# Moves between atoms follow SL unasked on up to this many entries of the patterns, and Gibbs sweeps
# on up to this many weights.
_MOST_FLIPPED, _MOST_REDRAWN = 1_000_000, 4000
# On independent patterns, a closed form takes the place of SL up to this MN·min(M, N).
_MOST_FACTORED = 1e11
# Gibbs sweeps mix quickly while there are so many rows for each weight that is on in a slab.
_ROWS_A_WEIGHT = 2


class Facts(NamedTuple):
    """All that `decide` goes by.

    Attributes:
        atoms: moves of single weights can sample the problem.
        slab: so can those that integrate a Gaussian slab out.
        gibbs: so can Gibbs sweeps, which would be quick.
        density: HMC can.
        closed_form: the measure is a Gaussian, and its covariance is affordable.
        irregular: it lies outside the theory of message passing.
        small: N, or what a covariance leaves of it, is too small for message passing.
        few_on: so is the number of weights that are on, and the moves are affordable.
        sl_fails: the SL threshold is 0 or SL is known to be biased, and the moves are affordable.
        rejected: SL alone was tried and did not converge, and the moves are affordable.
        near_capacity: the drift at t = 0 shows that the patterns leave little room.
        plain_sphere: HMC on the sphere can sample it, with a Gram matrix.
        costly_walls: whitened HMC would bounce far more slowly than that.
        mirrored: its channel cannot tell w from −w, so EP may not find where the measure lies.
    """

    atoms: bool
    slab: bool
    gibbs: bool
    density: bool
    closed_form: bool
    irregular: bool
    small: bool
    few_on: bool
    sl_fails: bool
    rejected: bool
    near_capacity: bool
    plain_sphere: bool
    costly_walls: bool
    mirrored: bool


@compiled
def _surveyed(patterns: Patterns) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
    variance, edge, independent = probe(patterns)
    unseen = jnp.zeros(3, jnp.int32), jnp.zeros(2, jnp.float32)
    odd = jax.lax.cond(independent, lambda: extremes(patterns), lambda: unseen)
    return (variance, edge, independent), odd


def survey(source: Source, placement: Placement, modes: Modes | None = None) -> Survey:
    """Test the patterns' spectrum, and then their single rows and columns."""
    patterns = source.patterns if modes is None else modes.whitened(source.patterns)
    statistics, odd = placement.fetch(_surveyed(patterns))
    found = Spectrum._make(x.item() for x in statistics)
    return Survey(
        found, outlier(source.instance, *odd) if found.independent else None, modes is not None
    )


def gather_facts(
    source: Source, independent: bool, near_capacity: Callable[[], bool], rejected: bool = False
) -> Facts:
    """`near_capacity` needs SL's drift at t = 0, so it is asked only if that could decide."""
    model, instance, (m, n) = source.model, source.instance, source.instance.patterns.shape
    possible, unlike = geometries(model, instance), model.prior.weight_count or needs_ep(model)
    density = "whitened" in possible
    irregular = not independent or n < TINY_N or instance.offsets is not None or bool(unlike)
    closed_form = has_closed_form(model, instance) and (
        irregular or m * n * min(m, n) <= _MOST_FACTORED
    )
    discrete, on = model.prior.discrete, weights_on(model.prior, n)
    gibbs = "gibbs" in possible and not irregular and n <= _MOST_REDRAWN
    gibbs = gibbs and (discrete or _ROWS_A_WEIGHT * on <= m)
    if "single" in possible and not is_hard(model.factor) and n <= _MOST_REDRAWN:
        # Twin columns can trade their weights, and so split the measure into modes.
        irregular = irregular or has_twin_columns(instance)
    affordable = density or gibbs or m * n <= _MOST_FLIPPED
    return Facts(
        gibbs=gibbs,
        few_on=on < n and affordable and on < (SMALL_N if gibbs else TINY_N),
        # Where SL fails between walls, no moves of discrete weights would mix.
        rejected=rejected and affordable and not (discrete and is_hard(model.factor)),
        atoms="single" in possible,
        slab="slab" in possible,
        density=density,
        closed_form=closed_form,
        mirrored=model.factor.mirror_symmetric and not needs_ep(model),
        irregular=irregular,
        small=effective_size(instance.covariance, n) < SMALL_N,
        sl_fails=discrete and affordable and (gibbs or never_safe(model)),
        near_capacity=density and not (irregular or closed_form) and near_capacity(),
        plain_sphere="sphere" in possible and m**2 <= GRAM_ENTRIES and instance.covariance is None,
        costly_walls="sphere" in possible
        and is_curved(model.factor)
        and m * n * n > _MOST_CURVED_WORK,
    )


# The size of a batch does not depend on the memory that happens to be free, because the samples
# would then depend on that too.
_CPU_BYTES, _CPU_CHAINS = 1e9, 256
_ACCELERATOR_BYTES, _ACCELERATOR_CHAINS = 8e9, 8192
# A small problem takes more chains on a CPU too, up to this many entries of weights and fields.
_CPU_ENTRIES = 2**19


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `sample` that decide its samples. "auto" and None leave a choice open."""

    method: str
    chains: int
    batch: int | None
    options: Options

    def __post_init__(self) -> None:
        check_choice("method", self.method, ("auto", *METHODS))
        if self.method == "hmc" and self.options.geometry in FOR_ATOMS:
            raise ValueError(
                'The method "hmc" has the geometries "whitened" and "sphere". For moves of single '
                "weights, which need a prior with atoms, leave the method out and give refine=20."
            )
        if self.method in DRIFTS and self.options.drift not in (None, self.method):
            raise ValueError(
                f"The method {self.method!r} cannot have the drift {self.options.drift!r}."
            )
        object.__setattr__(self, "chains", count("chains", self.chains))

    @property
    def moves(self) -> bool | None:
        """Whether it asks for exact moves; None if it leaves that open."""
        if self.method == "hmc" or self.options.refine or self.options.draws:
            return True
        return None if self.method == "auto" and self.options.refine is None else False

    def settled_as(self, settings: dict[str, Any]) -> "Request":
        """With its open choices made as in the settings of an earlier run."""
        names = "refine", "draws", "drift", "geometry", "budget", "precision"
        unset = [x for x in names if x in settings and getattr(self.options, x) in (None, "auto")]
        options = dataclasses.replace(self.options, **{name: settings[name] for name in unset})
        method = settings["method"] if self.method == "auto" else self.method
        return Request(method, self.chains, self.batch or settings["batch"], options)


class Decision(NamedTuple):
    """The exact moves that suit a problem, and whether "auto" takes them unasked.

    They start `from_sl` where its samples are better than any start that they could make.
    """

    geometry: str
    needed: bool
    from_sl: bool = False


def decide(facts: Facts) -> Decision:
    """The table of docs/sampler.md. Its first row that holds decides."""
    if facts.atoms:
        needed = facts.irregular or facts.small or facts.few_on or facts.sl_fails or facts.rejected
        geometry = "gibbs" if facts.gibbs else "slab" if facts.slab else "single"
        return Decision(geometry, needed, from_sl=not facts.irregular)
    if not facts.density:
        return Decision("whitened", needed=False)  # which says why it cannot, if it is asked for
    if facts.closed_form:
        return Decision("independent", needed=True)
    if facts.irregular or ((facts.near_capacity or facts.rejected) and not facts.costly_walls):
        return Decision("whitened", needed=True, from_sl=facts.mirrored)
    if facts.plain_sphere:
        return Decision("sphere", needed=facts.near_capacity or facts.small or facts.rejected)
    return Decision("whitened", needed=facts.small or facts.rejected, from_sl=facts.mirrored)


def _stages(request: Request, drift: str, decision: Decision | None) -> tuple[str, ...]:
    """What the request asks for, and the decision where it leaves that open."""
    method, options = request.method, request.options
    first = drift if method in ("auto", "hmc") else method
    if not (request.moves or (request.moves is None and decision and decision.needed)):
        return (first,)
    geometry = options.geometry or (decision.geometry if decision else "whitened")
    if method == "hmc" and geometry in (*FOR_ATOMS, "independent") and not options.geometry:
        geometry = "whitened"
    for_sl = set(Localization.setting_names()).intersection(options.asked_for())
    started = stage_kind(geometry).needs_start or (decision and decision.from_sl)
    alone = method in ("auto", "hmc") and not (started or for_sl)
    return (geometry,) if alone else (first, geometry)


def _batch(request: Request, instance: Instance, device: str) -> int:
    """The size that was asked for, or that of the fewest equal batches that keep to the limits."""
    if request.batch is not None:
        return min(request.chains, count("batch", request.batch))
    entries, room, most = instance.n + instance.m, _ACCELERATOR_BYTES, _ACCELERATOR_CHAINS
    if device == "cpu":
        room, most = _CPU_BYTES, min(max(_CPU_CHAINS, _CPU_ENTRIES // entries), 4 * _CPU_CHAINS)
    most = max(1, min(int(room // (4 * COPIES * entries)), most))
    return math.ceil(request.chains / math.ceil(request.chains / most))


def _drift(request: Request, independent: bool) -> str:
    """The one that was asked for, or that suits the patterns."""
    asked = request.method if request.method in DRIFTS else request.options.drift
    return asked or ("amp" if independent or request.options.variances == "site" else "vamp")


def _refuse_unheeded(request: Request, stages: tuple[str, ...]) -> None:
    heeded = {name for stage in stages for name in stage_kind(stage).option_names()}
    if request.method == "auto":  # they were for exact moves, had those been needed
        heeded |= {"geometry", "budget"}
    if unheeded := [name for name in request.options.asked_for() if name not in heeded]:
        raise ValueError(f"The method {request.method!r} has no {' and no '.join(unheeded)}.")


def plan_evidence(source: Source, placement: Placement, size: int, options: Options) -> Plan:
    """One stage, whose kernel moves batches of this many particles."""
    geometry = options.geometry or (*geometries(source.model, source.instance), "whitened")[0]
    if geometry in ("sphere", "independent"):
        raise ValueError('evidence starts from EP, so it needs the geometry "whitened".')
    if geometry == "gibbs":
        raise ValueError('evidence has no Gibbs sweeps. Use the geometry "single" or "slab".')
    settled = dataclasses.replace(options, geometry=geometry, draws=0)
    stage = stage_kind(geometry).planned(source.model, source.instance, settled)
    plan = Plan("smc", (geometry,), (stage,), size, size, "", survey(source, placement).independent)
    plan.check_memory(source.instance, placement)
    return plan


def make_plan(
    source: Source, placement: Placement, request: Request, rejected: bool = False
) -> Plan:
    """Settle what the caller left open, and refuse what cannot be run.

    `rejected` says that SL alone has been tried, and that its samples did not converge.
    """
    model, instance, options = source.model, source.instance, request.options
    modes = None if "vamp" in (request.method, options.drift) else source.modes
    found = survey(source, placement, modes)
    batch = _batch(request, instance, placement.devices[0].platform)
    drift = _drift(request, found.independent)

    @functools.cache
    def localization() -> Localization:
        """A run that goes on with SL starts from its fixed point, so that fact costs nothing."""
        schedule, left_open = options.schedule, options.precision == "auto"
        if drift == "vamp" and found.independent and model.channel is None:
            schedule = with_defaults(schedule, UNDAMPED_VAMP, model.prior)
        precision = "float32" if left_open else options.precision
        settled = dataclasses.replace(options, drift=drift, precision=precision, schedule=schedule)
        sampler = Localization.planned(model, instance, settled)
        if left_open and sampler.can_round(model):
            precision = choose_precision(placement, batch * instance.m * instance.n)
        return dataclasses.replace(sampler, precision=precision)

    def near_capacity() -> bool:
        origin, overlap = source.target(localization()).origin, None
        if modes is not None:
            belief = origin.chains.belief
            overlap = modes.overlap(*placement.fetch((belief.mean, belief.variance)))
        return is_near_capacity(model, placement.fetch(origin.trajectory), overlap)

    is_open = request.moves is None or (request.moves and options.geometry is None)
    facts = gather_facts(source, found.independent, near_capacity, rejected) if is_open else None
    stages = _stages(request, drift, None if facts is None else decide(facts))
    _refuse_unheeded(request, stages)
    draws = options.draws if request.method == "hmc" else options.draws or 0
    settled = dataclasses.replace(
        options, draws=draws, geometry=stages[-1] if stages[-1] in GEOMETRIES else None
    )
    samplers = tuple(
        localization() if name in DRIFTS else stage_kind(name).planned(model, instance, settled)
        for name in stages
    )
    method = stages[0] if stages[0] in METHODS else "hmc" if stages[0] == "whitened" else "auto"
    method = "hmc" if request.method == "hmc" else method
    asked = request.method in DRIFTS or options.drift is not None or options.variances == "site"
    crowded = bool(facts and facts.near_capacity) and stages != (drift,)
    reason = method_reason(found, asked, crowded, rejected)
    plan = Plan(method, stages, samplers, request.chains, batch, reason, found.independent)
    plan.check_memory(instance, placement)
    return plan


def corrected_plan(
    source: Source, placement: Placement, request: Request, plan: Plan, arrays: Arrays
) -> Plan | None:
    """Return a plan with exact moves, if "auto" has run SL alone and that failed a check.

    Between bare walls SL is left to say why it failed, since moves there are slow and the
    facts have already sent to them what they can mend.
    """
    alone = request.moves is None and plan.stages[-1] in DRIFTS
    if not alone or only_walls(source.model.factor):
        return None
    if arrays["converged"].all() and not leaves_many_rows_unexplained(
        source.model, source.instance, arrays["weights"][0]
    ):
        return None
    try:
        corrected = make_plan(source, placement, request, rejected=True)
    except MemoryError:  # the summary says that the samples of SL are not to be trusted
        return None
    return None if corrected.stages == plan.stages else corrected
