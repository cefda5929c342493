"""A run's settings, with every default resolved, and whether it fits in memory."""

import math
from typing import Any

from jaxsl.models.instance import Instance
from jaxsl.models.memory import require_memory
from jaxsl.models.model import Model
from jaxsl.models.parameters import count, positive
from jaxsl.runs.choice import Choice
from jaxsl.runs.devices import Placement
from jaxsl.runs.precision import choose_precision
from jaxsl.sampling.billiard import GRAM_ENTRIES
from jaxsl.sampling.methods import check_choice, check_hmc, count_sweeps, make_schedule, split_moves
from jaxsl.sampling.schedule import Schedule

# Moves of HMC before any is kept, and the draws that method="hmc" keeps.
REFINE, _DRAWS = 20, 40
# "auto" refines where the bias of SL can pass 0.005: below this N, or on correlated patterns. It
# does so only while M(M + N), which sets the cost, is under this.
_SMALL_N, _AFFORDABLE = 150, 4_000_000
# A batch holds about this many arrays of shape (chains, N + M). Its size does not depend on the
# memory that happens to be free, because the samples would then depend on that too.
_COPIES = 10
_BATCH_BYTES, _BATCH_CHAINS = {"cpu": 1e9}, {"cpu": 256}
_ACCELERATOR_BYTES, _ACCELERATOR_CHAINS = 8e9, 8192


def _batch(instance: Instance, chains: int, device: str) -> int:
    """The size of the fewest equal batches that keep to the limits."""
    fitting = _BATCH_BYTES.get(device, _ACCELERATOR_BYTES) // (
        4 * _COPIES * (instance.n + instance.m)
    )
    most = max(1, min(int(fitting), _BATCH_CHAINS.get(device, _ACCELERATOR_CHAINS)))
    return math.ceil(chains / math.ceil(chains / most))


def _wants_refining(model: Model, instance: Instance, choice: Choice) -> bool:
    cheap = instance.m * (instance.m + instance.n) <= _AFFORDABLE
    possible = model.prior.on_sphere and model.prior._piecewise_flat and instance.n > 1
    return cheap and possible and (instance.n < _SMALL_N or not choice.independent)


def _check_memory(instance: Instance, settings: dict[str, Any]) -> None:
    m, n, rank = instance.m, instance.n, min(instance.m, instance.n)
    floats = settings["chains"] * (3 * n + 3 * m) + _COPIES * settings["batch"] * (n + m)
    if settings["method"] == "anneal" or settings["variances"] == "site":
        floats += m * n
    elif settings["drift"] == "vamp":
        floats += 2 * m * n + n * rank + 4 * rank**2
    elif settings["precision"] == "bfloat16":
        floats += m * n // 2
    if settings.get("refine") or settings.get("draws"):
        floats += 2 * settings["chains"] * split_moves(settings["refine"], settings["draws"])[1] * n
        floats += m * (m + n) if m**2 <= GRAM_ENTRIES else 0
    require_memory(4 * floats, f"A run of {settings['chains']} chains with N = {n} and M = {m}")


def plan(
    model: Model,
    instance: Instance,
    choice: Choice,
    placement: Placement,
    *,
    method: str,
    chains: int,
    batch: int | None,
    effort: float,
    schedule: Schedule | str,
    variances: str,
    precision: str,
    refine: int | None,
    draws: int | None,
) -> dict[str, Any]:
    """The keyword arguments with which `sample` does this run with no choice left to make."""
    chains = count("chains", chains)
    if batch is None:
        batch = _batch(instance, chains, placement.devices[0].platform)
    batch = min(chains, count("batch", batch))
    check_choice("precision", precision, ("auto", "float32", "bfloat16"))
    settings: dict[str, Any] = {"chains": chains, "batch": batch}
    if method == "anneal":
        if (
            schedule != "tuned"
            or variances != "scalar"
            or precision == "bfloat16"
            or refine
            or draws
        ):
            raise ValueError(
                'The method "anneal" has no schedule, variances, precision, refine or draws.'
            )
        count_sweeps(model, instance.n, effort)
        settings |= {"method": method, "effort": float(positive("effort", effort))}
    else:
        if refine is None:
            wanted = (
                method == "hmc"
                or draws
                or (method == "auto" and _wants_refining(model, instance, choice))
            )
            refine = REFINE if wanted else 0
        if draws is None:
            draws = _DRAWS if method == "hmc" else 0
        if refine or draws:
            check_hmc(model, instance)
        if precision == "auto":
            plain = choice.drift == "amp" and variances == "scalar"
            precision = choose_precision(placement, plain * batch * instance.m * instance.n)
        settings |= {
            "method": "hmc" if method == "hmc" else choice.drift,
            "drift": choice.drift,
            "schedule": make_schedule(schedule, choice.drift, model, effort),
            "variances": variances,
            "precision": precision,
            "refine": count("refine", refine, least=0),
            "draws": count("draws", draws, least=int(method == "hmc" and not refine)),
        }
    _check_memory(instance, settings)
    return settings
