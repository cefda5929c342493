"""One run of a fit: the evidence chooses what is left open, and the posterior is sampled there."""

import dataclasses
import functools
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import PRNGKeyArray
from threadpoolctl import ThreadpoolController

from jaxsl.inference.peak import Regression, has_closed_form, has_one_peak
from jaxsl.io.memory import device_memory
from jaxsl.models.declared import has_atoms
from jaxsl.models.inferred import has_density, is_bounded, limits, usual_square
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model, with_targets
from jaxsl.models.prior import Prior
from jaxsl.models.priors import Gaussian
from jaxsl.report import fit as words
from jaxsl.runs.conclusion import result_of
from jaxsl.runs.fitting.choice import Choice, choose
from jaxsl.runs.fitting.design import WIDE, Design
from jaxsl.runs.fitting.scoring import AtThePeak, ByEp, Likelihood, bound
from jaxsl.runs.fitting.wide_prior import are_determined
from jaxsl.runs.plan import Plan
from jaxsl.runs.result import Result
from jaxsl.runs.sample import sample
from jaxsl.sampling.independent import Independent, Posterior
from jaxsl.sampling.judging import exact_stabilities
from jaxsl.sampling.mcmc.samplers import REFINE, geometries


class Run(NamedTuple):
    """Samples at what was chosen.

    Attributes:
        own: the choice was made under this very prior.
        mode: the weights at the posterior's peak, if it is nearly Gaussian.
    """

    design: Design
    choice: Choice
    instance: Instance
    result: Result
    own: bool = True
    mode: np.ndarray | None = None


@functools.cache
def _thread_pools() -> ThreadpoolController:
    """Return the controller of NumPy's and SciPy's BLAS. Finding them takes milliseconds."""
    import scipy.linalg  # noqa: F401  (only a library that is loaded can be found)

    return ThreadpoolController()


def _drawn_directly(
    key: PRNGKeyArray,
    design: Design,
    model: Model,
    scale: float | None,
    names: Sequence[str],
    **options: Any,
) -> Run | None:
    """Return a run that needs neither EP nor HMC, or None if too few of its proposals pass."""
    began, chains, draws = time.perf_counter(), options["chains"], options["draws"]
    stage = Independent("independent", 0, draws, 0)
    plan = Plan("auto", (stage.geometry,), (stage,), chains, chains, words.DIRECT, False)
    plan.check_host_memory(len(design.data.patterns), design.n)
    scorer = AtThePeak(design, model.prior, model.factor, scale)
    choice = choose(design, scorer, model.factor, scale, names)
    if scale is not None and scorer.basis is None:
        instance, posterior = scorer.instance, Posterior(scorer.peak_at(choice.likelihood, scale))
    else:
        instance, factor = design.instance(choice.scale), scorer.factor(choice.likelihood)
        posterior = Posterior.of(
            Model(model.prior, factor), Regression.of(instance, design.data.counts)
        )
    outcome, log_z = posterior.draw(key, chains, draws)
    arrays = outcome.arrays() | {"ok": np.ones(chains, bool), "errors": np.zeros(chains, int)}
    if not (arrays["converged"].all() or posterior.peak.factor.gaussian_noise is not None):
        return None
    if model.channel is None:
        wrong = model.factor.is_error(exact_stabilities(instance, arrays["weights"]))
        arrays["errors"] = np.sum(np.asarray(wrong), axis=1)
    result = result_of(plan, key, Model(model.prior, choice.likelihood), instance, arrays, began)
    mode = posterior.peak.mode if posterior.basis is None else None
    return Run(design, dataclasses.replace(choice, log_z=log_z), instance, result, mode=mode)


def _holds_an_intercept(prior: Prior) -> bool:
    """Whether EP can take it, and one of its weights can be anything from 0 upwards."""
    if prior.slab_precision is not None:
        return True
    return has_density(prior) and limits(prior)[0] <= 0 < limits(prior)[1]


def _settle(
    design: Design, prior: Prior, likelihood: Likelihood, scale: float | None, names: Sequence[str]
) -> tuple[Design, Choice, bool]:
    """The design with its intercept, the choice, and whether EP made that under this very prior."""

    def by_ep(design: Design, prior: Prior) -> Choice:
        return choose(design, ByEp(design, prior, likelihood, scale), likelihood, scale, names)

    usable = _holds_an_intercept(prior)
    if usable and not (design.constant and (has_atoms(prior) or is_bounded(prior))):
        return design, by_ep(design, prior), True
    first = by_ep(design, Gaussian(math.sqrt(usual_square(prior))))
    middle = first.intercept[0] if math.isfinite(first.intercept[0]) else design.origin
    if not usable:
        return dataclasses.replace(design, origin=middle, constant=None), first, False
    # The intercept's weight is kept far from the atom or the wall that the prior has at 0.
    design = dataclasses.replace(design, origin=middle - WIDE * design.unit / 2)
    return design, by_ep(design, prior), True


def _sampled(key: PRNGKeyArray, model: Model, instance: Instance, **options: Any) -> Result:
    """Sample the posterior by exact moves, or by SL alone if the model has no such moves."""
    found = geometries(with_targets(model, instance), instance)
    if "whitened" in found:
        return sample(key, model, instance, method="hmc", geometry="whitened", **options)
    options |= {"refine": REFINE} if found else {"draws": 0}
    return sample(key, model, instance, **options)


def choose_and_sample(
    key: PRNGKeyArray,
    design: Design,
    model: Model,
    scale: float | None,
    names: Sequence[str],
    **options: Any,
) -> Run:
    """Choose what is left open and sample, at a scale that is in the units of the field."""
    size, outcomes = math.sqrt(usual_square(model.prior)), design.data.outcomes
    if design.constant is not None:  # a scale that is wider still asks for a flat prior
        widest = max(design.constant, size * (scale or 0))
        design = dataclasses.replace(design, constant=widest / size)
    whole = with_targets(model, outcomes)
    direct = has_closed_form(whole, outcomes) or (
        has_one_peak(whole, outcomes) and are_determined(design)
    )
    if direct:
        # NumPy, SciPy and XLA take turns here, and the idle threads of one would spin while another
        # works. One thread takes less time on the clock too.
        with _thread_pools().limit(limits=1, user_api="blas"):
            if found := _drawn_directly(key, design, model, scale, names, **options):
                return found
    with device_memory():
        design, choice, own = _settle(design, model.prior, model.factor, scale, names)
    instance = design.instance(choice.scale)
    factor, sampled_on = bound(choice.likelihood, instance, design.data.counts)
    result = _sampled(key, Model(model.prior, factor), sampled_on, **options)
    return Run(design, choice, instance, result, own)
