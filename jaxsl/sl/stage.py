"""Stochastic localization as a `Sampler`, and as the pure function `localize`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from jaxsl import pure
from jaxsl.backend.compiling import compiled
from jaxsl.catalog import check_choice
from jaxsl.inference.drift import Belief, Drift, Tilt, site_moments
from jaxsl.inference.fixed_point import DRIFTS, Variances, drift_kind
from jaxsl.inference.tabulation import with_channel_table, with_fast_response
from jaxsl.models.checks import checked_problem, refuse_what_needs_ep
from jaxsl.models.covariance import has_stiff_modes
from jaxsl.models.declared import has_atoms
from jaxsl.models.factor import is_hard
from jaxsl.models.inferred import atoms_of, is_rotation_invariant
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model, is_mirrored
from jaxsl.models.prior import Prior
from jaxsl.numerics.derivatives import applied, constant, without_derivative
from jaxsl.patterns.linear_map import Modes, Patterns, product
from jaxsl.pure import Samples
from jaxsl.sl import algorithm as loop
from jaxsl.sl.rounding import mend
from jaxsl.sl.schedule import (
    STIFF_MODES,
    Schedule,
    fineness,
    for_targets,
    make_schedule,
    with_defaults,
)
from jaxsl.sl.validity import Balance, Imbalance, imbalance
from jaxsl.stage import Arrays, Driver, Figures, Options, Outcome, Sampler, Source, Target

# The chains that a run counts for its report.
_COUNTED = "collapsed", "held", "repaired", "moving", "unbalanced"
# With less than this share of the default steps, a run has not converged, whatever its drift did.
TOO_COARSE = 0.45
# Nor if the variance that it leaves to a field is over this share of the noise's.
_UNRESOLVED = 0.05
_ROUNDING = 3e-7  # of a mean in float32
# Products in bfloat16 move the mean for ever by a few times 10⁻⁵ of its variance, in mean square.
_BFLOAT16_TOLERANCE = 1e-4


class _Target(Target):
    drift: Drift
    origin: loop.SlRun
    balance: Balance | None
    axes: Array | None = None  # of the basis that the drift works in


def _on_atoms(prior: Prior, belief: Belief, tilt: Tilt, weights: Array) -> Array:
    """Put each weight on its nearest atom if that is within one deviation, and so the likelier."""
    mean, variance = site_moments(prior, belief, tilt)
    atom = atoms_of(prior, mean.dtype).nearest(mean)
    return jnp.where((mean - atom) ** 2 <= variance + (_ROUNDING * atom) ** 2, atom, weights)


class Localization(Sampler[loop.SlRun]):
    """SL, with one step for each stage of its schedule."""

    drift: str = eqx.field(static=True)
    schedule: Schedule
    variances: Variances = eqx.field(static=True)
    precision: str = eqx.field(static=True)
    family: ClassVar[str] = "localization"

    def __check_init__(self) -> None:
        self._drift_kind()

    def _drift_kind(self) -> Any:
        return drift_kind(self.drift, self.variances, self.precision)

    @classmethod
    def option_names(cls) -> list[str]:
        return [*cls.setting_names(), "effort"]  # which ends up in the schedule

    @classmethod
    def planned(cls, model: Model, instance: Instance, options: Options) -> Self:
        assert options.drift is not None
        refuse_what_needs_ep(model, "SL")
        if options.precision == "bfloat16" and model.channel is not None:
            raise ValueError(
                'With a channel, AMP does not settle in bfloat16. Use precision="float32".'
            )
        schedule = for_targets(options.schedule, options.drift, model)
        if instance.covariance is not None and (
            has_stiff_modes(instance.covariance) or not is_rotation_invariant(model.prior)
        ):
            schedule = with_defaults(schedule, STIFF_MODES, model.prior)
        schedule = make_schedule(schedule, options.drift, model.prior, options.effort)
        return cls(options.drift, schedule, options.variances, options.precision)

    def can_round(self, model: Model) -> bool:
        """Whether it would settle with its products in bfloat16.

        With a channel the variance can fall far faster than the anchor is renewed.
        """
        is_plain = self.drift == "amp" and self.variances == "scalar" and model.channel is None
        return is_plain and self.schedule.least_tolerance() >= _BFLOAT16_TOLERANCE

    def memory(self, m: int, n: int, chains: int) -> int:
        return self._drift_kind().memory(m, n)

    def prepare(self, source: Source) -> _Target:
        patterns = source.patterns
        model = dataclasses.replace(source, model=with_channel_table(source.model)).rounded_model
        fast = with_fast_response(model, patterns.norms)
        modes = source.modes if self._drift_kind().needs_independence else None
        drift, origin = _drift_and_origin(self._drift_kind(), fast, patterns, self.schedule, modes)
        drift = jax.tree.map(lambda x: patterns if x is Patterns else x, drift)
        balance = Balance.of(source.model, source.rounded_model)
        return _Target(
            fast, patterns, drift, origin, balance, None if modes is None else modes.axes
        )

    def length(self, target: _Target) -> int:
        return target.origin.trajectory.times.shape[0] - 1

    def begin(self, target: _Target, keys: PRNGKeyArray, start: None) -> loop.SlRun:
        return loop.begin(target.origin, len(keys))

    def step(
        self, target: _Target, keys: PRNGKeyArray, state: loop.SlRun, index: Array
    ) -> loop.SlRun:
        def stage(state: loop.SlRun) -> loop.SlRun:
            return loop.do_stage(target.model, target.drift, self.schedule, keys, state, index)

        # A gradient then keeps only the state between stages, and does each stage again.
        return jax.checkpoint(stage, prevent_cse=False)(state)

    def finish(self, target: _Target, state: loop.SlRun) -> Outcome:
        """Round each chain's mean onto the prior's support."""
        model, chains, flips = target.model, state.chains, self.schedule.last_flips()
        means = chains.belief.mean
        means = means if target.axes is None else product(means, target.axes.T)
        weights = jax.vmap(model.prior.project)(means)
        if has_atoms(model.prior) and not model.prior.discrete:
            time = state.trajectory.times[-1]
            weights = jax.vmap(lambda b, y, w: _on_atoms(model.prior, b, Tilt(y, time), w))(
                chains.belief, chains.field, weights
            )
        repaired = jnp.zeros_like(chains.held)
        if model.prior.discrete and is_hard(model.factor) and flips:
            weights, repaired = mend(model, target.patterns, weights, flips)
        settled = chains.settled
        if (finest := model.factor.finest) is not None and not model.prior.discrete:
            left = jax.vmap(jnp.mean)(chains.belief.variance) * jnp.mean(target.patterns.norms)
            settled &= left < _UNRESOLVED * finest**2
        flags = chains.collapsed, chains.held, repaired, ~settled, jnp.zeros_like(settled)
        # The last flips find a solution, but not a fair one.
        converged = settled & ~repaired & state.trajectory.converged.all()
        converged &= fineness(self.schedule, self.drift, model.prior) >= TOO_COARSE
        return Outcome(
            weights, converged, state.trajectory, dict(zip(_COUNTED, flags, strict=True))
        )

    def run(self, target: _Target, driver: Driver) -> Outcome:  # type: ignore[override]
        """Run SL, and test its samples against the model.

        All chains start in one of two mirror states, so each is then given a random sign.
        """
        outcome = super().run(target, driver)
        if target.balance is not None:
            given = constant((target.balance, target.patterns, driver.keys, outcome.weights))
            outcome = driver.call(_with_verdict, outcome, driver.call(imbalance, *given))
        if not is_mirrored(target.model, target.patterns.offsets):
            return outcome
        return outcome._replace(weights=driver.call(_either_sign, driver.keys, outcome.weights))

    def figures(self, arrays: Arrays) -> Figures:
        """Count the chains of each kind. A checkpoint of an earlier release lacks some kinds."""
        flags = {name: arrays[name] == 1 for name in _COUNTED if name in arrays}
        if "moving" in flags:
            flags["moving"] &= arrays["ok"]
        return {name: int(x.sum()) for name, x in flags.items()}


@compiled
def _with_verdict(outcome: Outcome, found: Imbalance) -> Outcome:
    assert outcome.converged is not None
    records = (outcome.records or {}) | {"unbalanced": jnp.full(len(outcome.weights), found.fails)}
    return outcome._replace(converged=outcome.converged & ~found.fails, records=records)


@compiled
def _either_sign(keys: PRNGKeyArray, weights: Array) -> Array:
    turned = jax.vmap(lambda key: jax.random.bernoulli(jax.random.fold_in(key, 2**31 + 2)))(keys)
    return jnp.where(turned[:, None], -weights, weights)


@compiled
def _drift_and_origin(
    kind: Callable[..., Drift],
    model: Model,
    patterns: Patterns,
    schedule: Schedule,
    modes: Modes | None,
) -> tuple[Drift, loop.SlRun]:
    """A program would copy the patterns to return them, so their class stands in their place."""
    drift = kind(patterns) if modes is None else kind(modes.rotated(patterns), modes.shares)
    bare = jax.tree.map(
        lambda x: Patterns if x is patterns else x, drift, is_leaf=lambda x: x is patterns
    )
    return bare, loop.origin(model, drift, schedule)


def localize(
    key: PRNGKeyArray,
    model: Model,
    instance: Instance,
    chains: int = 128,
    *,
    method: Literal["amp", "vamp"] = "amp",
    effort: float = 1.0,
    schedule: Schedule | str = "tuned",
    variances: Variances = "scalar",
    precision: Literal["float32", "bfloat16"] = "float32",
) -> Samples:
    """Stochastic localization as a pure function of `key`, `model` and `instance`.

    The other arguments are those of `sample`, and are static. This does not test the patterns
    for independence, so choose `method="vamp"` for real data.

    Each sample is a smooth function of the model and the patterns at a fixed key, and derivatives
    follow it along its path. A prior with atoms has none.
    """
    model = checked_problem(model, instance)
    check_choice("method", method, DRIFTS)
    if model.prior.discrete or has_atoms(model.prior):
        model, instance = without_derivative(
            (model, instance),
            f"Samples of {type(model.prior).__name__} weights jump between its atoms, so they have "
            "no derivative. The results of jaxsl.amp have, and so has the theory.",
        )
    options = Options(
        effort, drift=method, schedule=schedule, variances=variances, precision=precision
    )
    sampler = Localization.planned(model, instance, options)
    return applied(functools.partial(pure.draw, sampler, chains=chains), key, model, instance)
