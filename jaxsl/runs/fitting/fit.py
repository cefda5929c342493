"""`fit`: a generalized linear model of a raw table."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl.io.memory import device_memory
from jaxsl.io.reading.load import load_instance
from jaxsl.models.channels import Linear
from jaxsl.models.checks import checked_problem
from jaxsl.models.declared import has_atoms
from jaxsl.models.factors import Logistic
from jaxsl.models.inferred import has_density, is_bounded, is_likelihood, limits, usual_square
from jaxsl.models.instance import Instance, offsets_of
from jaxsl.models.mass import log_prior_mass
from jaxsl.models.model import Model, with_targets
from jaxsl.models.parameters import count, positive
from jaxsl.models.prior import Prior
from jaxsl.models.priors import Gaussian
from jaxsl.models.weighted import Weighted
from jaxsl.report import fit as words
from jaxsl.runs.coefficients import in_own_units, names_of
from jaxsl.runs.fitting.choice import Choice, Likelihood, choose
from jaxsl.runs.fitting.design import WIDE, Design
from jaxsl.runs.fitting.fitted import Fit
from jaxsl.runs.result import Result
from jaxsl.runs.sample import sample
from jaxsl.sampling.keys import as_key
from jaxsl.sampling.mcmc.samplers import REFINE, geometries

CHAINS, DRAWS = 64, 32


def _holds_an_intercept(prior: Prior) -> bool:
    """Whether EP can take it, and one of its weights can be anything from 0 upwards."""
    if prior.slab_precision is not None:
        return True
    return has_density(prior) and limits(prior)[0] <= 0 < limits(prior)[1]


def _settle(
    design: Design, prior: Prior, likelihood: Likelihood, scale: float | None, names: Sequence[str]
) -> tuple[Design, Choice, bool]:
    """The design with its intercept, the choice, and whether EP made that under this very prior."""
    size, usable = math.sqrt(usual_square(prior)), _holds_an_intercept(prior)
    if design.constant is not None:  # a scale that is wider still asks for a flat prior
        widest = max(design.constant, size * (scale or 0))
        design = dataclasses.replace(design, constant=widest / size)
    if usable and not (design.constant and (has_atoms(prior) or is_bounded(prior))):
        return design, choose(design, prior, likelihood, scale, names), True
    first = choose(design, Gaussian(size), likelihood, scale, names)
    middle = first.intercept[0] if math.isfinite(first.intercept[0]) else design.origin
    if not usable:
        return dataclasses.replace(design, origin=middle, constant=None), first, False
    # The intercept's weight is kept far from the atom or the wall that the prior has at 0.
    design = dataclasses.replace(design, origin=middle - WIDE * design.unit / 2)
    return design, choose(design, prior, likelihood, scale, names), True


def _sampled(key: PRNGKeyArray, model: Model, instance: Instance, **options: Any) -> Result:
    """By exact moves, wherever there are any."""
    found = geometries(with_targets(model, instance), instance)
    if "whitened" in found:
        return sample(key, model, instance, method="hmc", geometry="whitened", **options)
    options |= {"refine": REFINE} if found else {"draws": 0}
    return sample(key, model, instance, **options)


def _scores(design: Design, prior: Prior, choice: Choice) -> tuple[float, float, float]:
    """The log evidence, and the two scores of leaving one row out."""
    raw, log_evidence = design.raw, choice.log_z - log_prior_mass(prior, design.n)
    if design.constant is not None and prior.slab_precision is not None:  # the intercept is on
        log_evidence -= math.log(prior.density)  # type: ignore[attr-defined]
    error = math.nan
    if raw.targets is None:
        error = np.average(choice.cavity < 0, weights=design.counts)
        log_evidence = (
            log_evidence if is_likelihood(Model(prior, choice.likelihood).factor) else math.nan
        )
    elif design.additive and raw.targets.ndim == 1:
        misses = raw.targets - design.origin - choice.cavity
        error = np.average(misses**2, weights=design.counts) ** 0.5
    return log_evidence, -float(np.average(choice.left_out, weights=design.counts)), float(error)


def _shifts(design: Design, instance: Instance, prior: Prior, choice: Choice) -> np.ndarray:
    """Under a prior with atoms or walls, shifts of the slopes would leave its support."""
    moved = choice.shifts if prior.gaussian_scale is not None else np.zeros((0, design.n))
    shifts = in_own_units(instance, moved)[1] - in_own_units(instance, 0 * moved)[1]
    if design.constant is None and design.centre is not None:
        return np.nan_to_num(choice.intercept[1]) * np.eye(design.raw.n + 1)[-1:]
    return shifts


def fit_design(
    key: PRNGKeyArray,
    design: Design,
    model: Model,
    scale: float | None,
    names: Sequence[str],
    **options: Any,
) -> Fit:
    """`fit`, once the table is read. The options are those of `sample`."""
    bound = checked_problem(model, design.raw)
    if bound.factor.mirror_symmetric:
        raise ValueError(
            f"{model.factor!r} cannot tell w from −w, so no coefficient has a sign. Use sample."
        )
    if model.prior.weight_count or (model.channel is None and model.factor.per_row):
        raise ValueError("fit takes no prior with a scale a weight, and no factor with row data.")
    with device_memory():
        design, choice, own = _settle(design, model.prior, model.factor, scale, names)
    instance = sampled_on = design.instance(choice.scale)
    factor = choice.likelihood
    if design.counts is not None:
        targets = 0 * design.counts if instance.targets is None else instance.targets
        factor = Weighted(factor, design.counts, targets)
        parts = {"offsets": instance.offsets, "layout": instance.layout}
        sampled_on = Instance(instance.patterns, instance.labels, **parts)
    result = _sampled(key, Model(model.prior, factor), sampled_on, **options)
    chosen = (*(["scale"] if scale is None else []), *names)
    scores = _scores(design, model.prior, choice) if own and choice.converged else (math.nan,) * 3
    columns = names_of(design.raw.layout, design.raw.n)
    notes = words.fit_notes(
        [name for name, size in zip(columns, design.deviation, strict=True) if math.isinf(size)],
        choice.at_limit,
        stand_in=not own,
        fixed_intercept=not own and design.centre is not None,
    )
    return Fit(
        **vars(result),
        scale=choice.scale,
        chosen=chosen,
        log_evidence=scores[0],
        leave_one_out=scores[1],
        leave_one_out_error=scores[2],
        settled=choice.converged or not chosen,
        notes=notes,
        _shifts=tuple(map(tuple, _shifts(design, instance, model.prior, choice).tolist())),
    )


def _raw(data: Any, likelihood: Likelihood | None, reading: dict[str, Any]) -> Instance:
    if not isinstance(data, Instance):
        targets = None if likelihood is None else Model(Gaussian(), likelihood).channel is not None
        options: dict[str, Any] = {"targets": targets}
        options |= {} if reading.get("labels") is not None else {"labeled": "required"}
        data = load_instance(data, **options | reading)
    elif reading:
        raise TypeError(f"{', '.join(reading)} is for reading a table, and this is an Instance.")
    if data.layout and data.layout.preparation:
        raise ValueError("fit centres and scales the table itself. Give it as it is.")
    if not np.isfinite(offsets_of(data)).all():
        raise ValueError("fit needs finite offsets. Leave the other rows out.")
    if data.targets is None and np.ptp(np.asarray(data.labels)) == 0:
        raise ValueError("The labels hold only one class, and two are needed.")
    if data.targets is not None and data.targets.ndim == 1 and np.ptp(data.targets) == 0:
        raise ValueError(f"Every target is {data.targets[0]:g}, so there is nothing to fit.")
    return data


def fit(
    key: PRNGKeyArray,
    data: Any,
    likelihood: Likelihood | None = None,
    *,
    prior: Prior | None = None,
    scale: float | None = None,
    choose: str | Sequence[str] = (),
    intercept: bool = True,
    chains: int = CHAINS,
    draws: int = DRAWS,
    progress: bool | None = None,
    **reading: Any,
) -> Fit:
    """Bayesian regression on a raw table, with exact samples behind its coefficients.

    The columns are centred and standardized, and the intercept gets a wide prior. Everything is
    reported in the table's own units.

    Args:
        data: whatever `load_instance` takes, with its arguments as further keywords; or an
            `Instance` that is not prepared.
        likelihood: a factor or a channel. By default `Logistic` for two classes, and for numbers
            `Linear` with its noise chosen by the evidence.
        prior: that of a weight; by default a standard `Gaussian`.
        scale: a standardized coefficient is this times a weight. By default the evidence chooses.
        choose: the numbers of the channel that it chooses too, such as "noise" or "cuts".
        intercept: False for none. The columns are then not centred.
        chains: of exact moves.
        draws: that each keeps.
    """
    key, raw = as_key(key), _raw(data, likelihood, reading)
    names = [choose] if isinstance(choose, str) else list(dict.fromkeys(choose))
    if likelihood is None:
        likelihood, names = (Logistic(), names) if raw.targets is None else (Linear(1.0), ["noise"])
    model = Model(Gaussian() if prior is None else prior, likelihood)
    checked_problem(model, raw)
    options = {"chains": count("chains", chains), "draws": count("draws", draws)}
    scale = None if scale is None else float(positive("scale", scale))
    design = Design.of(raw, likelihood, None, bool(intercept), standardize=True)
    return fit_design(key, design, model, scale, names, progress=progress, **options)
