"""`fit`: a generalized linear model of a raw table."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl.io.reading.answers import MOST_CLASSES
from jaxsl.models.channel import Channel
from jaxsl.models.channels import Linear
from jaxsl.models.checks import checked_problem
from jaxsl.models.factor import is_hard
from jaxsl.models.factors import Logistic
from jaxsl.models.inferred import is_likelihood
from jaxsl.models.instance import Instance
from jaxsl.models.intervals import Between, Ordinal
from jaxsl.models.mass import log_prior_mass
from jaxsl.models.model import Model
from jaxsl.models.parameters import count, positive
from jaxsl.models.prior import Prior
from jaxsl.models.priors import Gaussian
from jaxsl.report import fit as words
from jaxsl.report import model_checks
from jaxsl.runs.coefficients import in_own_units, sources_of
from jaxsl.runs.fitting.choice import Choice
from jaxsl.runs.fitting.data import Data, read_data
from jaxsl.runs.fitting.design import Design
from jaxsl.runs.fitting.fitted import Fit
from jaxsl.runs.fitting.run import Run, choose_and_sample
from jaxsl.runs.fitting.scoring import Likelihood
from jaxsl.runs.fitting.wide_prior import (
    are_determined,
    held_by_the_prior,
    is_separable,
    wide_scale,
    wider_scale,
)
from jaxsl.sampling.judging import exact_stabilities
from jaxsl.sampling.keys import as_key

CHAINS, DRAWS = 64, 32
Scale = float | Literal["evidence"] | None


def _scores(design: Design, prior: Prior, choice: Choice) -> tuple[float, float, float]:
    """The log evidence, and the two scores of leaving one row out."""
    targets, counts = design.data.outcomes.targets, design.data.counts
    log_evidence, error = choice.log_z - log_prior_mass(prior, design.n), math.nan
    if design.constant is not None and prior.slab_precision is not None:  # the intercept is on
        log_evidence -= math.log(prior.density)  # type: ignore[attr-defined]
    if targets is None:
        error = np.average(choice.cavity < 0, weights=counts)
        if not is_likelihood(Model(prior, choice.likelihood).factor):
            log_evidence = math.nan
    elif design.additive and targets.ndim == 1:
        error = np.average((targets - design.origin - choice.cavity) ** 2, weights=counts) ** 0.5
    return log_evidence, -float(np.average(choice.left_out, weights=counts)), float(error)


def _shifts(design: Design, instance: Instance, prior: Prior, choice: Choice) -> np.ndarray:
    """Under a prior with atoms or walls, shifts of the slopes would leave its support."""
    moved = choice.shifts if prior.gaussian_scale is not None else np.zeros((0, design.n))
    shifts = in_own_units(instance, moved)[1] - in_own_units(instance, 0 * moved)[1]
    if design.constant is None and design.centre is not None:
        return np.nan_to_num(choice.intercept[1]) * np.eye(design.columns + 1)[-1:]
    return shifts


def _mean_stabilities(run: Run) -> np.ndarray:
    """Return the stabilities of the posterior mean, in a run with a chain that is ok."""
    mean = run.result._by_chain.reshape(-1, run.instance.n).mean(axis=0, dtype=float)
    return np.asarray(exact_stabilities(run.instance, mean[None])[0])


def _as_fit(run: Run, prior: Prior, chosen: tuple[str, ...], shrunk: bool, held: Any = ()) -> Fit:
    """Return the run with its scores, its notes, and what the checks of its model have found.

    `held` are the indices of the slopes that even a wide prior matters to.
    """
    design, choice, instance, result, own, _ = run
    scores = _scores(design, prior, choice) if own and choice.converged else (math.nan,) * 3
    sources, counts = sources_of(instance.layout, design.columns), design.data.counts
    constant = [x[0] for x, size in zip(sources, design.deviation, strict=True) if math.isinf(size)]
    fixed_intercept = not own and design.centre is not None
    misfits = [*model_checks.repeated_columns(instance.patterns, sources)]
    if isinstance(channel := choice.likelihood, Channel) and result.ok.any():
        fields = _mean_stabilities(run)
        misfits += model_checks.misfits(
            channel, instance.targets, fields, counts, design.used, chosen
        )
    own_model: dict[str, Any] = {"model": Model(prior, choice.likelihood), "instance": instance}
    own_model["_fingerprint"] = None
    return Fit(
        **vars(result) | own_model,
        scale=choice.scale / design.unit,
        chosen=chosen,
        log_evidence=scores[0],
        leave_one_out=scores[1],
        leave_one_out_error=scores[2],
        settled=choice.converged or not chosen,
        notes=words.fit_notes(constant, choice.at_limit, not own, fixed_intercept, shrunk)
        + words.prior_notes([sources[k][0] for k in held]),
        misfits=tuple(misfits),
        row_weights=None if counts is None else tuple(counts.tolist()),
        _shifts=tuple(map(tuple, _shifts(design, instance, prior, choice).tolist())),
        _unit=design.unit,
        _degrees=choice.degrees if prior.gaussian_scale is not None else None,
    )


def fit_data(
    key: PRNGKeyArray,
    data: Data,
    model: Model,
    scale: Scale,
    names: Sequence[str],
    intercept: bool,
    **options: Any,
) -> Fit:
    """`fit`, once the table is read. The options are those of `sample`."""
    if model.prior.weight_count or (model.channel is None and model.factor.per_row):
        raise ValueError("fit takes no prior with a scale a weight, and no factor with row data.")
    whole = checked_problem(model, data.outcomes)
    if whole.factor.mirror_symmetric:
        raise ValueError(
            f"{model.factor!r} cannot tell w from −w, so no coefficient has a sign. Use sample."
        )
    if isinstance(scale, str) and scale != "evidence":
        raise ValueError(f'scale must be a number or "evidence", not {scale!r}.')
    options |= {name: count(name, options[name]) for name in ("chains", "draws")}
    design = Design.of(data, model.factor, intercept)

    def run_at(scale: float | None) -> Run:
        return choose_and_sample(
            key, design, model, scale and scale * design.unit, names, **options
        )

    if not (scale is None or isinstance(scale, str)):
        return _as_fit(run_at(float(positive("scale", scale))), model.prior, (*names,), False)
    if design.used == (design.centre is not None):  # there is no slope for a scale to act on
        return _as_fit(run_at(1.0), model.prior, (*names,), False)
    gaussian = model.prior.gaussian_scale is not None and not is_hard(whole.factor)
    if scale is None and gaussian and are_determined(design):
        run = run_at(wide_scale(design))
        if wider := wider_scale(design, run.result):
            run = run_at(wider)
        held = held_by_the_prior(design, run.result)
        if not (held.size and is_separable(run.instance)):
            found = _as_fit(run, model.prior, (*names,), False, held)
            centre = None if run.mode is None else in_own_units(run.instance, run.mode)[1]
            return dataclasses.replace(
                found, _centre=None if centre is None else (*centre.tolist(),)
            )
    return _as_fit(run_at(None), model.prior, ("scale", *names), scale is None and gaussian)


def usual_likelihood(data: Data) -> tuple[Likelihood, list[str]]:
    """Return the likelihood that suits an outcome, and the names of its numbers to choose."""
    targets = data.outcomes.targets
    if targets is None:
        return Logistic(), []
    if data.layout.order:
        return ordinal_for(data), ["cuts"]
    return Linear(1.0) if targets.ndim == 1 else Between(1.0), ["noise"]


def ordinal_for(data: Data) -> Ordinal:
    """Return an ordered probit with as many cuts as the classes need, to be chosen later."""
    top = len(data.layout.order) - 1 if data.layout.order else data.outcomes.targets.max()
    return Ordinal(np.arange(int(np.clip(top, 1, MOST_CLASSES))))


def fit(
    key: PRNGKeyArray,
    data: Any,
    likelihood: Likelihood | None = None,
    *,
    prior: Prior | None = None,
    scale: Scale = None,
    choose: str | Sequence[str] = (),
    intercept: bool = True,
    offset: Any = None,
    exposure: Any = None,
    weights: Any = None,
    chains: int = CHAINS,
    draws: int = DRAWS,
    budget: int | None = None,
    progress: bool | None = None,
    **reading: Any,
) -> Fit:
    """Bayesian regression on a raw table, with exact samples behind its coefficients.

    The columns are centred and standardized, and the intercept gets a wide prior. Everything is
    reported in the table's own units.

    Args:
        data: whatever `load_instance` takes, with its arguments as further keywords; or an
            `Instance` that is not prepared. `keep=[]` gives the model with only an intercept.
        likelihood: a factor or a channel. By default `Logistic` for two classes, `Ordinal` for an
            ordered category, and for numbers `Linear` with its noise chosen by the evidence.
        prior: that of a weight; by default a standard `Gaussian`.
        scale: a standardized coefficient is this times a weight, times the spread of the targets
            if they are numbers. "evidence" lets the evidence choose it. By default a Gaussian prior
            is wide, which gives the classical intervals, unless the rows do not determine the
            coefficients. The evidence then chooses, as it does for any other prior.
        choose: the numbers of the channel that the evidence chooses: "noise", "dispersion", "cuts".
        intercept: False for none. The columns are then not centred.
        offset: a column that is added to the linear predictor, or its numbers.
        exposure: likewise, one whose log is added.
        weights: likewise, how many times each row counts. With a mean below 1 they are rescaled.
        chains: of exact moves.
        draws: that each keeps.
        budget: the most exact moves, as for `sample`.
    """
    key = as_key(key)
    known: dict[str, Any] = {"targets": None}
    if likelihood is not None:
        channel = Model(Gaussian(), likelihood).channel
        known = {"targets": channel is not None, "ordinal": isinstance(channel, Ordinal)}
    roles = {"offset": offset, "exposure": exposure, "weights": weights}
    table = read_data(data, roles, reading, **known)
    names = [choose] if isinstance(choose, str) else [*choose]
    likelihood, usual = usual_likelihood(table) if likelihood is None else (likelihood, [])
    model = Model(Gaussian() if prior is None else prior, likelihood)
    options = {"chains": chains, "draws": draws, "budget": budget}
    names = [*dict.fromkeys([*usual, *names])]
    return fit_data(key, table, model, scale, names, bool(intercept), progress=progress, **options)
