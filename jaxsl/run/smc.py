"""log Z by SMC: which routes are taken, and how many populations follow each."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsl.backend.padding import padded_rows
from jaxsl.keys import chain_keys
from jaxsl.mcmc.single import single_target
from jaxsl.mcmc.slab import slab_target
from jaxsl.mcmc.whitening import COARSE, Setup, at_the_prior
from jaxsl.models.factor import allows, is_hard
from jaxsl.models.inferred import usual_square
from jaxsl.models.instance import Instance, offsets_of
from jaxsl.models.model import is_convex
from jaxsl.models.zero import log_mass_of_zero, log_weight_at_zero
from jaxsl.patterns.separation import only_zero
from jaxsl.run.devices import Placement
from jaxsl.run.engine import Strides
from jaxsl.smc import from_ep, from_prior
from jaxsl.smc.population import Count, Doubt, ExtinctError, Route, Tally, exceeds, reconciled
from jaxsl.stage import Driver, Source

# Populations are run until the error is within this share of 0.1 + 0.001·|log Z|, at effort 1.
_AIM = 0.7
# A population has this work over N(M + N) particles, within these limits.
_WORK, _SIZES = 3e7, (128, 1024)
# A term that is this far below another, in the log, is not missed however badly it is measured.
_NEGLIGIBLE = 15.0
# The cross-checks of a prior with atoms start under exp(−A‖w‖²/2), with A⟨w²⟩ at these. Those of a
# prior with a density start from Gaussians that are so many times as wide as it.
_SQUEEZES, _WIDTHS = (300.0, 30.0), (1.0, 0.7)
# A small problem whose particles stay correlated is counted again, with so many moves a step.
_MORE_MOVES = 8
Path = Callable[[Driver, int], Tally]


def population_size(instance: Instance) -> int:
    """The usual number of particles."""
    m, n = padded_rows(instance.m, instance.n), instance.n
    return int(np.clip(2 ** np.floor(np.log2(_WORK / (n * (m + n)))), *_SIZES))


@dataclasses.dataclass(frozen=True)
class Smc:
    """Each population is a batch of `size` chains. Its methods may raise ExtinctError."""

    key: PRNGKeyArray
    source: Source
    placement: Placement
    effort: float
    size: int

    def aim(self, log_z: float) -> float:
        """The error that is good enough."""
        return _AIM * (0.1 + 0.001 * abs(log_z)) / math.sqrt(self.effort)

    def _count(self, path: Path, enough: Callable[[Count], bool], first_chain: int = 0) -> Count:
        def lead(first: int, moves: int, index: int) -> Tally:
            chains = first + index * self.size + np.arange(self.size, dtype=np.uint32)
            return path(Strides(chain_keys(self.key, chains), placement=self.placement), moves)

        found = Route(functools.partial(lead, first_chain, 1), self.size).count(enough, self.effort)
        if found.doubt != Doubt.CORRELATED or population_size(self.source.instance) < _SIZES[1]:
            return found
        again = functools.partial(lead, first_chain + 2**30, _MORE_MOVES)
        return Route(again, self.size).count(enough, self.effort)

    def _checked_by(self, checks: Callable[[int], Path], first: Count, lighter: bool) -> Count:
        """Return a count, once routes from other starts have been set against it.

        A second check is made if the first disputes it. `lighter` says that the first count has
        all modes that matter, and that there are lighter ones in which a check may well end.
        """

        def enough(found: Count) -> bool:
            """As a check it may be rougher than the answer, unless it has found more."""
            leads = first.doubt or exceeds(found, first)
            return found.error <= self.aim(found.log_z) * (1 if leads else 3)

        counts, found = [first], first._replace(doubt=first.doubt or Doubt.UNCHECKED)
        for index in range(2):
            try:
                counts.append(self._count(checks(index), enough, 2**31 + index * 2**29))
            except ExtinctError:  # its start is too far away for its path to end
                continue
            found = reconciled(counts)
            if found.doubt != Doubt.DISPUTED:
                break
            if lighter and all(exceeds(first, check) for check in counts[1:]):
                return first
        return found

    def with_density(self, kernel: str, setup: Setup) -> Count:
        """From EP's Gaussian, and from the prior too if the measure may have several modes.

        It leaves out the rows that are all zero.
        """
        path = functools.partial(from_ep.run, kernel, setup.target)
        found = self._count(path, lambda found: found.error <= self.aim(found.log_z))
        if not float(setup.target.coarseness) < COARSE:
            return found._replace(doubt=found.doubt or Doubt.THIN)
        if not is_hard(self.source.model.factor):  # rounding shifts each row's stability a little
            rounding = float(setup.target.coarseness) * math.sqrt(self.source.instance.m) / 2
            found = found._replace(error=math.hypot(found.error, rounding))
        if is_convex(self.source.model, self.source.instance):
            return found

        def from_the_prior(index: int) -> Path:
            return functools.partial(from_ep.run, kernel, at_the_prior(setup, _WIDTHS[index]))

        modes = jax.device_get(setup.modes)
        lighter = (
            modes is not None
            and modes.complete
            and (modes.lighter or modes.log_shares[1] > -np.inf)
        )
        return self._checked_by(from_the_prior, found, bool(lighter))

    def with_atoms(self, kernel: str = "single") -> Count:
        """The whole of log Z, from the prior."""
        source, model, instance = self.source, self.source.model, self.source.instance
        zero = log_mass_of_zero(model, instance)
        if zero > -math.inf and only_zero(model, instance):
            return Count(zero, 0.0, None, 0)
        constant = log_weight_at_zero(model.factor, instance, source.absent)
        target = (
            slab_target(source)
            if kernel == "slab"
            else single_target(source.rounded_model, source.patterns, zero > -math.inf)
        )
        path = functools.partial(from_prior.run, target, zero - constant - _NEGLIGIBLE)

        def whole(rest: Count) -> Count:
            log_rest = rest.log_z + constant
            log_z = float(np.logaddexp(zero, log_rest))
            matters = log_rest + 5 * rest.error > zero - _NEGLIGIBLE / 2
            # Where w = 0 has most of the mass, the error is the rest's at the top of its range.
            share = math.exp(min(log_rest + 2 * rest.error - log_z, 0))
            doubt = rest.doubt if matters else None
            return rest._replace(log_z=log_z, error=share * rest.error, doubt=doubt)

        def enough(rest: Count) -> bool:
            return whole(rest).error <= self.aim(whole(rest).log_z)

        try:
            found = self._count(functools.partial(path, 0.0), enough)
        except ExtinctError as extinct:
            if not extinct.most + constant < zero - _NEGLIGIBLE / 3:
                raise
            return Count(zero, math.exp(extinct.most + constant - zero), None, 1)
        small_fits = allows(model.factor, -offsets_of(instance)).all() and zero == -math.inf
        if small_fits and not model.prior.fixed_square:
            squeezes = [squeeze / usual_square(model.prior) for squeeze in _SQUEEZES]
            found = self._checked_by(lambda k: functools.partial(path, squeezes[k]), found, False)
        return whole(found)
