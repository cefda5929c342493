"""The planner, which turns a `Request` into a `Plan`.

`gather_facts` tests the patterns, reads the model, and runs the drift at t = 0 where that matters.
`decide` is the table that maps those facts to exact moves. `make_plan` combines its decision with
what the caller asked for, and makes every refusal before any sampling starts.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.backend.compiling import compiled
from jaxsl.backend.hardware import cpu_features
from jaxsl.catalog import FOR_ATOMS, GEOMETRIES, METHODS
from jaxsl.devices import Placement
from jaxsl.inference.fixed_point import DRIFTS
from jaxsl.inference.peak import has_closed_form
from jaxsl.mcmc.collision import is_curved
from jaxsl.mcmc.sphere import GRAM_ENTRIES
from jaxsl.mcmc.stages import ONLY_HMC, geometries
from jaxsl.models.instance import effective_size
from jaxsl.models.likelihood import is_hard, only_walls
from jaxsl.models.model import needs_ep
from jaxsl.models.parameters import count
from jaxsl.models.prior import has_atoms
from jaxsl.patterns.independence import (
    Spectrum,
    Survey,
    Twins,
    extremes,
    has_twin_columns,
    outlier,
    probe,
)
from jaxsl.patterns.linear_map import Modes, Patterns
from jaxsl.run.plan import Job, Plan, Request, stage_kind
from jaxsl.sl.schedule import UNDAMPED_VAMP, with_defaults
from jaxsl.sl.stage import Localization
from jaxsl.sl.validity import (
    SMALL_N,
    TINY_N,
    is_near_capacity,
    is_rough,
    is_unforeseen,
    leaves_many_rows_unexplained,
    weights_on,
)
from jaxsl.stage import COPIES, Arrays, Options, Source, Stage, Trajectory
from jaxsl.theory.tilted import never_safe

# bfloat16 pays only from this many multiplications in a product. Below that, the rest of an
# iteration takes most of the time.
# Fitted: `python -m benchmarks.constants bfloat16`.
_LEAST_WORK = 5e7

# A whitened bounce off a curved wall costs MN operations, and one on the sphere costs M. On
# independent patterns, fewer bounces no longer make up for that once MN² is past this.
_MOST_CURVED_WORK = 1e9
# Moves between atoms follow SL unasked if the patterns have at most this many entries, and Gibbs
# sweeps do if there are at most this many weights.
_MOST_FLIPPED, _MOST_REDRAWN = 1_000_000, 4000
# On independent patterns, a closed form takes the place of SL up to this MN·min(M, N).
_MOST_FACTORED = 1e11
# Gibbs sweeps mix quickly while there are so many rows for each weight that is on in a slab.
_ROWS_A_WEIGHT = 2

# A batch has at most so many bytes and chains. These do not depend on the memory that happens to be
# free, because the samples would then depend on that too.
_CPU_BYTES, _CPU_CHAINS = 1e9, 256
_ACCELERATOR_BYTES, _ACCELERATOR_CHAINS = 8e9, 8192
# A small problem takes more chains on a CPU too, up to this many entries of weights and fields.
_CPU_ENTRIES = 2**19


def has_bfloat16(device: jax.Device) -> bool:
    """Return whether a device multiplies in bfloat16: TPUs, GPUs from Ampere on, and some CPUs."""
    if device.platform == "cpu":
        return not {"amx_bf16", "avx512_bf16"}.isdisjoint(cpu_features())
    capability = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return device.platform == "tpu" or (capability.isdigit() and int(capability) >= 8)


def choose_precision(placement: Placement, work: float) -> str:
    """Return the precision for AMP's products, each of which has `work` multiplications."""
    device = placement.devices[0]
    if placement.several_hosts and device.platform == "cpu":  # The hosts' CPUs may differ.
        return "float32"
    return "bfloat16" if work >= _LEAST_WORK and has_bfloat16(device) else "float32"


class Facts(NamedTuple):
    """The facts about a problem that `decide` goes by. Each is true or false.

    Attributes:
        atoms: moves of single weights can sample the problem.
        slab: moves that integrate a Gaussian slab out can sample it.
        gibbs: Gibbs sweeps can sample it, and would be quick.
        density: HMC can sample it.
        closed_form: the measure is a Gaussian, and its covariance is affordable.
        irregular: the problem lies outside the theory of message passing.
        small: N, or its effective value under a covariance, is too small for message passing. Or a
            network's units are too few, too small or too sharp.
        few_on: too few weights differ from 0 for message passing, and the moves are affordable.
        tilted: a tilt may make SL fail where its theory would not say so, and the moves are
            affordable.
        sl_fails: the SL threshold is 0 or SL is known to be biased, and the moves are affordable.
        rejected: SL alone was tried and failed its checks, and the moves are affordable.
        near_capacity: the drift at t = 0 shows that the patterns leave little room.
        plain_sphere: HMC on the sphere can sample it, with a Gram matrix of the patterns.
        costly_walls: whitened HMC would bounce far more slowly than HMC on the sphere.
        blocks: billiards in the blocks of a network can sample it.
        mirrored: the channel cannot tell w from −w, so EP may not find where the measure lies.
    """

    atoms: bool
    slab: bool
    gibbs: bool
    density: bool
    closed_form: bool
    irregular: bool
    small: bool
    few_on: bool
    tilted: bool
    sl_fails: bool
    rejected: bool
    near_capacity: bool
    plain_sphere: bool
    costly_walls: bool
    mirrored: bool
    blocks: bool

    @property
    def need_fixed_point(self) -> bool:
        """Whether `near_capacity` could change the decision, and so has to be found out."""
        return self.density and not (self.irregular or self.closed_form)


class Decision(NamedTuple):
    """The exact moves that suit a problem.

    Attributes:
        geometry: the name of the moves.
        needed: whether the method "auto" makes them unasked.
        from_sl: whether SL's samples are a better start than any that the moves could find.
    """

    geometry: str
    needed: bool
    from_sl: bool = False


def decide(facts: Facts) -> Decision:
    """Return the moves that suit the facts. docs/sampler.md shows this function as a table."""
    doubted = facts.small or facts.rejected or facts.tilted
    if facts.atoms:
        needed = doubted or facts.irregular or facts.few_on or facts.sl_fails
        geometry = "gibbs" if facts.gibbs else "slab" if facts.slab else "single"
        return Decision(geometry, needed, from_sl=not facts.irregular)
    if facts.blocks:
        return Decision("blocks", doubted or facts.irregular, from_sl=not facts.irregular)
    if not facts.density:
        return Decision("whitened", needed=False)  # If it is asked for, it says why it cannot run.
    if facts.closed_form:
        return Decision("independent", needed=True)
    if facts.irregular or ((facts.near_capacity or facts.rejected) and not facts.costly_walls):
        return Decision("whitened", needed=True, from_sl=facts.mirrored)
    if facts.plain_sphere:
        return Decision("sphere", needed=doubted or facts.near_capacity)
    return Decision("whitened", needed=doubted, from_sl=facts.mirrored)


@compiled
def _surveyed(patterns: Patterns) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
    """Return the spectrum's statistics and, if it looks random, the extreme rows and column."""
    variance, edge, independent = probe(patterns)
    unseen = jnp.zeros(3, jnp.int32), jnp.zeros(2, jnp.float32)
    odd = jax.lax.cond(independent, lambda: extremes(patterns), lambda: unseen)
    return (variance, edge, independent), odd


def survey(source: Source, modes: Modes | None = None) -> Survey:
    """Test the patterns' spectrum, and then their single rows and columns."""
    patterns = source.patterns if modes is None else modes.whitened(source.patterns)
    statistics, odd = source.placement.fetch(_surveyed(patterns))
    found = Spectrum._make(x.item() for x in statistics)
    return Survey(
        found, outlier(source.instance, *odd) if found.independent else None, modes is not None
    )


def _facts(source: Source, independent: bool, rejected: bool = False) -> Facts:
    """Return the facts that need no message passing. `near_capacity` is left false."""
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
        small=effective_size(instance.covariance, n) < SMALL_N or is_rough(model, n),
        blocks="blocks" in possible,
        tilted=affordable and is_unforeseen(model, instance),
        sl_fails=discrete and affordable and (gibbs or never_safe(model)),
        near_capacity=False,
        plain_sphere="sphere" in possible and m**2 <= GRAM_ENTRIES and instance.covariance is None,
        costly_walls="sphere" in possible
        and is_curved(model.factor)
        and m * n * n > _MOST_CURVED_WORK,
    )


def _stage_names(request: Request, drift: str, decision: Decision | None) -> tuple[str, ...]:
    """Return the stages that the request asks for, or the decision where it leaves them open."""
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


def _batch(request: Request, source: Source) -> int:
    """Return the batch size that was asked for, or that of the fewest equal batches that fit."""
    if request.batch is not None:
        return min(request.chains, count("batch", request.batch))
    instance, network = source.instance, source.model.network
    entries = instance.n + instance.m * (1 if network is None else network.units)
    room, most = _ACCELERATOR_BYTES, _ACCELERATOR_CHAINS
    if source.placement.devices[0].platform == "cpu":
        room, most = _CPU_BYTES, min(max(_CPU_CHAINS, _CPU_ENTRIES // entries), 4 * _CPU_CHAINS)
    most = max(1, min(int(room // (4 * COPIES * entries)), most))
    return math.ceil(request.chains / math.ceil(request.chains / most))


def _drift(source: Source, request: Request, independent: bool) -> str:
    """Return the drift that was asked for, or else the one that suits the patterns."""
    asked = request.method if request.method in DRIFTS else request.options.drift
    only_amp = request.options.variances == "site" or source.model.network is not None
    return asked or ("amp" if independent or only_amp else "vamp")


def _refuse_unheeded(request: Request, stages: tuple[str, ...]) -> None:
    """Raise ValueError for an option that none of these stages would use."""
    heeded = {name for stage in stages for name in stage_kind(stage).option_names()}
    if request.method == "auto":  # These would have served exact moves, had any been needed.
        heeded |= {"geometry", "budget"}
    if unheeded := [name for name in request.options.asked_for() if name not in heeded]:
        raise ValueError(f"The method {request.method!r} has no {' and no '.join(unheeded)}.")


def _describe_patterns(survey: Survey) -> str:
    """Return the verdict on the patterns' independence, with its evidence, in words."""
    (variance, edge, _), odd, whitened = survey
    if isinstance(odd, Twins):
        sign = f"rows {odd.first} and {odd.second} have a correlation of {odd.correlation:.2f}"
    elif odd:
        sign = f"column {odd.column} has {odd.square:.2g} times the mean square of the others"
    else:
        sign = (
            f"their spectrum has {variance:.3g} times the variance and {edge:.3g} times the reach "
            "of a random one"
        )
    subject = "apart from their covariance, the patterns" if whitened else "the patterns"
    return f"{subject} {'look independent' if survey.independent else 'are correlated'}: {sign}"


def _localization(source: Source, request: Request, independent: bool) -> Localization:
    """Return the stage of SL, with the drift, the schedule and the precision that suit the run."""
    model, instance, options = source.model, source.instance, request.options
    drift, schedule = _drift(source, request, independent), options.schedule
    if drift == "vamp" and independent and model.channel is None:
        schedule = with_defaults(schedule, UNDAMPED_VAMP, model.prior)
    precision = "float32" if options.precision == "auto" else options.precision
    settled = dataclasses.replace(options, drift=drift, precision=precision, schedule=schedule)
    stage = Localization.planned(model, instance, settled)
    if options.precision == "auto" and stage.can_round(model):
        precision = choose_precision(
            source.placement, _batch(request, source) * instance.m * instance.n
        )
    return dataclasses.replace(stage, precision=precision)


class Inspection(NamedTuple):
    """What has been found out about a problem, for `make_plan` to read.

    Attributes:
        survey: the tests of whether the patterns have independent entries.
        facts: what `decide` goes by, or None if the request leaves it nothing to decide.
        localization: the stage of SL, if its fixed point at t = 0 has been computed. A run that
            goes on with this stage starts from that fixed point, which therefore costs nothing.
    """

    survey: Survey
    facts: Facts | None = None
    localization: Localization | None = None


def gather_facts(source: Source, request: Request, rejected: bool = False) -> Inspection:
    """Test the patterns, read the model, and run the drift at t = 0 if that could decide.

    `rejected` says that SL alone has been tried, and that its samples failed their checks.
    """
    modes = None if "vamp" in (request.method, request.options.drift) else source.modes
    found = survey(source, modes)
    if (
        source.model.field_count > 1
        or request.moves is False
        or (request.moves and request.options.geometry)
    ):
        return Inspection(found)
    facts = _facts(source, found.independent, rejected)
    if not facts.need_fixed_point:
        return Inspection(found, facts)
    stage, fetch = _localization(source, request, found.independent), source.placement.fetch
    origin, overlap = source.target(stage).origin, None
    if modes is not None:
        overlap = modes.overlap(*fetch((origin.chains.belief.mean, origin.chains.belief.variance)))
    near_capacity = is_near_capacity(source.model, fetch(origin.trajectory), overlap)
    return Inspection(found, facts._replace(near_capacity=near_capacity), stage)


def _reason(request: Request, found: Inspection, names: tuple[str, ...]) -> str:
    """Return why the run takes these stages, in words."""
    words, options = _describe_patterns(found.survey), request.options
    if request.method in DRIFTS or options.drift is not None or options.variances == "site":
        words = f"asked for; {words}"
    if found.facts and found.facts.rejected:
        return f"{words}, but the samples of SL alone did not pass their checks"
    if found.facts and found.facts.tilted and names[-1] not in DRIFTS:
        return f"{words}, but under this tilt SL alone is not known to be accurate"
    if found.facts and found.facts.near_capacity and names[-1] not in DRIFTS:
        return f"{words}, but they leave too little room for SL alone"
    return words


def make_plan(source: Source, request: Request, found: Inspection) -> Plan:
    """Look the facts up in `decide`, resolve every default, and refuse what cannot be run."""
    options, independent, batch = request.options, found.survey.independent, _batch(request, source)
    decision = None if found.facts is None else decide(found.facts)
    names = _stage_names(request, _drift(source, request, independent), decision)
    if source.model.field_count > 1:
        if request.moves is False or request.method not in ("auto", "hmc"):
            raise ValueError(ONLY_HMC)
        names = (options.geometry or "softmax",)
    _refuse_unheeded(request, names)
    draws = options.draws if request.method == "hmc" else options.draws or 0
    geometry = names[-1] if names[-1] in GEOMETRIES else None
    options = dataclasses.replace(options, draws=draws, geometry=geometry)
    stages: dict[str, Stage] = {}
    for name in names:
        if name in DRIFTS:
            stages[name] = found.localization or _localization(source, request, independent)
        else:
            stages[name] = stage_kind(name).planned(source.model, source.instance, options)
    method = names[0] if names[0] in METHODS else "auto"
    if request.method == "hmc" or names[0] in ("whitened", "blocks", "softmax"):
        method = "hmc"
    plan = Plan(method, stages, request.chains, batch, _reason(request, found, names), independent)
    plan.check_memory(source.instance, source.placement)
    return plan


def corrected_plan(job: Job, arrays: Arrays) -> Plan | None:
    """Return a plan with exact moves, if "auto" has run SL alone and that has failed a check.

    If the factor has only walls, SL is left to say why it failed. Moves are slow there, and
    `decide` has already sent to them the problems that they can mend.
    """
    source, request = job.source, job.request
    alone = request.moves is None and [*job.plan.stages][-1] in DRIFTS
    if not alone or only_walls(source.model.factor):
        return None
    if arrays["converged"].all():
        if has_atoms(source.model.prior):  # Its moves would not search for another mode.
            return None
        outliers = leaves_many_rows_unexplained(source.model, source.instance, arrays["weights"][0])
        if outliers is False:
            return None
    try:
        plan = make_plan(source, request, gather_facts(source, request, rejected=True))
    except MemoryError:  # The summary will say that the samples of SL are not to be trusted.
        return None
    if plan.stages.keys() == job.plan.stages.keys():
        return None
    return dataclasses.replace(plan, corrects=True)


def refined_plan(source: Source, plan: Plan, options: Options, trajectory: Trajectory) -> Plan:
    """Return the plan of a finished run with exact moves added. `trajectory` is that run's."""
    facts = _facts(source, plan.independent)
    if facts.need_fixed_point:
        facts = facts._replace(near_capacity=is_near_capacity(source.model, trajectory))
    geometry = decide(facts).geometry
    options = dataclasses.replace(options, geometry=geometry)
    moves = stage_kind(geometry).planned(source.model, source.instance, options)
    plan = dataclasses.replace(plan, stages={**plan.stages, geometry: moves})
    plan.check_memory(source.instance, source.placement)
    return plan


def evidence_plan(source: Source, size: int, options: Options) -> Plan:
    """Return a plan of one stage, whose kernel moves populations of this many particles."""
    geometry = options.geometry or (*geometries(source.model, source.instance), "whitened")[0]
    if geometry in ("sphere", "independent"):
        raise ValueError('evidence starts from EP, so it needs the geometry "whitened".')
    if geometry == "gibbs":
        raise ValueError('evidence has no Gibbs sweeps. Use the geometry "single" or "slab".')
    settled = dataclasses.replace(options, geometry=geometry, draws=0)
    stage = stage_kind(geometry).planned(source.model, source.instance, settled)
    plan = Plan("smc", {geometry: stage}, size, size, "", survey(source).independent)
    plan.check_memory(source.instance, source.placement)
    return plan
