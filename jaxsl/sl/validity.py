"""Checks of whether SL alone can be trusted, on patterns with independent entries.

**Size and capacity.** Message passing needs a large N, and fails close to capacity. `SMALL_N`,
`weights_on` and `is_near_capacity` say where it is known to be accurate.

**Unexplained rows.** A channel with heavy tails can set many rows aside as outliers. If there are
far more of those than the channel itself would give, other weights may fit them, and that mode may
be the heavier one. SL may then have found only one of several modes.

**Detailed balance.** At equilibrium, the moves from w to w′ that Metropolis would accept are as
frequent as those back. So over proposals with the change Δ in log density, min(1, e^Δ)·f has the
mean 0 for any f that changes its sign when the move is reversed. That needs only `log_weight` and
the stabilities, and so shares no quadrature and no approximation with SL. `imbalance` takes two
such sums:

- Steps of single weights have f = sign Δ. They show samples that are too hot or too cold for the
  stiffest directions, and a jump of the factor that was ignored.
- A stretch away from the other chains' mean and its inverse have f = ±1. They show an error in the
  variance, averaged over all directions, and resolve far smaller ones.

Neither sum can see a mode that no chain is in.
"""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from jaxsl.backend.compiling import compiled
from jaxsl.backend.hardware import float64_on_host
from jaxsl.inference.modes import needs_search
from jaxsl.inference.outputs import has_few_units, rule_error
from jaxsl.keys import BALANCE_TEST
from jaxsl.mcmc.single import Proposals
from jaxsl.models.component import defines
from jaxsl.models.instance import Instance, offsets_of
from jaxsl.models.likelihood import Channel, allows, is_hard, nearest_allowed, only_walls
from jaxsl.models.mass import share_at_zero
from jaxsl.models.model import Model, is_convex
from jaxsl.models.parameters import cast
from jaxsl.models.prior import Prior, bounds, has_atoms, mean_square
from jaxsl.models.traits import prior_traits, simulated, usual_square
from jaxsl.numerics.derivatives import slope_and_curvature
from jaxsl.patterns.fields import field_map
from jaxsl.patterns.linear_map import Patterns
from jaxsl.stage import Trajectory

# Message passing is exact as N → ∞. Below the first N its error in the overlap can pass 0.005, and
# below the second 0.02.
# Fitted: `python -m benchmarks.constants small-n`.
SMALL_N, TINY_N = 150, 50
# Each unit of a network needs so many weights, and its quadrature may be this far off. A kink
# leaves 0.03, and a jump 0.2.
_SMALL_BLOCK, _RULE_ERROR = 25, 0.05
# Near capacity, or near the end of replica symmetry, a few patterns bind much harder than the rest,
# and one variance no longer serves for all. The drift then converges slowly at t = 0. Each pair is
# an overlap, and the most iterations that the drift may take up to that overlap.
# Fitted: `python -m benchmarks.constants near-capacity`.
_QUICK_CONVERGENCE = (0.72, 30), (0.9, 18)
# A noisy channel takes more iterations than this only if some direction is barely pinned down, as
# at α = 1 with little noise. SL can leave that direction half of its variance.
_SLOW = 60

# The test for outliers looks at so many rows, and simulates so many targets for each.
_ROWS, _DRAWS = 512, 8
# A row is unexplained if it is less likely than all but this fraction of the simulated ones.
_RARE = 0.02
# If more than this fraction of the rows is unexplained, there may be another mode.
_MANY = 0.15

# In the test of balance, a batch proposes about this many steps of single weights, and each chain
# at least so many.
_STEPS, _LEAST_STEPS = 4096, 16
# A step is this many conditional standard deviations long. A stretch changes the log of the volume
# by this many standard deviations of that log.
_STEP, _STRETCH = 1.5, 0.3
# The test fails at so many standard errors beyond the imbalance that SL is allowed. For steps that
# is a fraction of the accepted moves, and for the stretch a relative error of the variance.
# Fitted: `python -m benchmarks.constants balance`.
_ERRORS, _STEP_SLACK, _VARIANCE_SLACK = 4.0, 0.04, 0.015


def weights_on(prior: Prior, n: int) -> float:
    """Return how many of N weights are expected to differ from 0, which without atoms is all."""
    return n * (1 - share_at_zero(prior)) if has_atoms(prior) else n


def is_rough(model: Model, n: int) -> bool:
    """Return whether a network's units are too few, too small or too sharp for its AMP."""
    if (network := model.network) is None:
        return False
    square = np.array(usual_square(model.prior))
    sharp = network.votes is None and rule_error(network, square) > _RULE_ERROR
    return bool(sharp) or has_few_units(model) or n < _SMALL_BLOCK * network.units


def is_unforeseen(model: Model, instance: Instance) -> bool:
    """Return whether a tilt takes the model out of the reach of the SL threshold's theory.

    A tilt may split a measure that had one mode, unless that measure is log-concave.
    """
    return model.tilt is not None and not is_convex(model, instance)


def is_near_capacity(model: Model, trajectory: Trajectory, overlap: float | None = None) -> bool:
    """Return whether the drift at t = 0 shows that continuous weights have too little room.

    With a covariance Σ, give the `overlap` wΣw′/wΣw, which is what the patterns feel. The weak
    modes would hide it in w·w′.
    """
    if (prior := model.prior).discrete or not len(trajectory.times):
        return False
    if model.network is not None:  # Its SL threshold lies far below its capacity.
        return not trajectory.converged[0]
    if model.channel is not None and not is_hard(model.factor):  # Noise always leaves some room.
        slow = (
            trajectory.iterations[0] > _SLOW
            and prior_traits(prior).has_density
            and model.factor.log_concave
        )
        return bool(slow or not trajectory.converged[0])
    if overlap is None:
        overlap = float(trajectory.overlap[0] / usual_square(prior))
    iterations = trajectory.iterations[0]
    quick = trajectory.converged[0] and any(
        overlap <= q and iterations <= k for q, k in _QUICK_CONVERGENCE
    )
    return not quick


@compiled
def _log_weights(channel: Channel, z: np.ndarray, targets: np.ndarray) -> Array:
    """Return the channel's log likelihood of each column of targets, in float64."""
    return jax.vmap(cast(channel, jnp.float64).log_weight, (None, 1), 1)(
        *map(jnp.asarray, (z, targets))
    )


def leaves_many_rows_unexplained(
    model: Model, instance: Instance, weights: np.ndarray
) -> bool | None:
    """Return whether one sample treats far more rows as outliers than its channel would give.

    This is asked only of a channel that may give the measure several modes. One that cannot tell z
    from −z is left to the theory, which knows its branches. The answer is None if the channel has
    no `draw`, without which nothing says how many outliers it would give.
    """
    channel = model.channel
    if channel is None or channel.log_concave or channel.target_shape:
        return False
    if model.factor.mirror_symmetric or not needs_search(model):
        return False
    if not defines(type(channel), "draw"):
        return None
    rows = np.arange(_ROWS) * instance.m // _ROWS
    z = np.asarray(instance.patterns)[rows] @ weights.astype(float) / instance.n**0.5
    z -= offsets_of(instance)[rows]
    targets = np.c_[instance.targets[rows], simulated(channel, z, _DRAWS)]
    with float64_on_host():
        logs = np.asarray(_log_weights(channel, z, targets))
    return bool(np.mean(logs[:, 0] < np.quantile(logs[:, 1:], _RARE)) > _MANY)


class Imbalance(NamedTuple):
    """The amounts by which the two sums exceed what SL is allowed, in standard errors."""

    steps: Float[Array, ""]
    stretch: Float[Array, ""]

    @property
    def fails(self) -> Bool[Array, ""]:
        """Whether either sum is too large for samples of the measure."""
        return jnp.maximum(self.steps, self.stretch) > _ERRORS


class Balance(eqx.Module):
    """The test of detailed balance for one model.

    Attributes:
        smooth: whether the log density has no wall and no jump. SL leaves those blurred on the
            scale of a stretch, so the stretch is tested only on smooth models.
    """

    model: Model
    smooth: bool = eqx.field(static=True)

    @classmethod
    def of(cls, model: Model, rounded: Model) -> "Balance | None":
        """Return the test, or None if the model has only walls, or a prior with no `log_weight`.

        `rounded` is the same model in float32, for padded patterns.
        """
        prior, factor = model.prior, model.factor
        if only_walls(factor) or not (prior_traits(prior).has_density or has_atoms(prior)):
            return None
        if prior.on_sphere and has_atoms(prior):
            return None
        rough = is_hard(factor) or factor.piecewise_constant or prior.discrete or model.network
        return cls(rounded, not (rough or prior_traits(prior).bounded))


def _log_factors(model: Model, patterns: Patterns, s: Float[Array, " m"]) -> Float[Array, " m"]:
    """Return log ψ of each row, with −∞ for a broken constraint and 0 for an absent row."""
    logs = model.factor.log_weight(nearest_allowed(model.factor, s))
    return jnp.where(patterns.present, jnp.where(allows(model.factor, s), logs, -jnp.inf), 0)


def _log_prior(model: Model, w: Array) -> Array:
    """Return the log density of each weight, with −∞ outside the prior's bounds."""
    held = jnp.clip(w, *bounds(model.prior))
    return jnp.where(held == w, model.prior.log_weight(held), -jnp.inf)


def _accepted(gain: Array) -> Array:
    """Return the probability min(1, e^Δ) with which Metropolis accepts, and 0 for NaN."""
    return jnp.where(jnp.isnan(gain), 0, jnp.exp(jnp.minimum(gain, 0)))


def _excess(net: Array, variances: Array, allowed: Array, counted: Array) -> Float[Array, ""]:
    """Return by how many standard errors the sum of the chains' `net` flows is beyond `allowed`.

    The variance is that between the chains, but at least the sum of their own `variances`.
    """
    net, variances, allowed = (jnp.where(counted, x, 0) for x in (net, variances, allowed))
    count = jnp.maximum(jnp.sum(counted, dtype=net.dtype), 1)
    scatter = jnp.sum((net - net.sum() / count) ** 2, where=counted)
    return (jnp.abs(net.sum()) - allowed.sum()) / jnp.sqrt(
        jnp.maximum(scatter, variances.sum()) + 1
    )


def _step_length(model: Model, patterns: Patterns, s: Array, counted: Array) -> Float[Array, ""]:
    """Return a length of steps that suits the conditional law of one weight.

    At equilibrium the mean square of the forces equals the curvature. The curvature misses any
    kink, and the forces of samples that are far too wide would ask for steps too short to show
    that. So this takes the forces, but at most twice the curvature.
    """

    def of_one(s: Array) -> Array:
        forces, curvatures = slope_and_curvature(lambda x: _log_factors(model, patterns, x), s)
        both = jnp.stack([forces**2, jnp.abs(curvatures)])
        squares, bends = jnp.sum(jnp.nan_to_num(both) * patterns.norms[None], axis=1)
        return jnp.where(bends > 0, jnp.minimum(squares, 2 * bends), squares)

    precision = jnp.nanmedian(jnp.where(counted, jax.vmap(of_one)(s), jnp.nan)) / patterns.shape[1]
    return _STEP * jax.lax.rsqrt(precision + 1 / mean_square(model.prior, jnp.float32))


def _step_imbalance(
    model: Model, patterns: Patterns, keys: PRNGKeyArray, weights: Array, s: Array, counted: Array
) -> Float[Array, ""]:
    """Return the excess of the steps of single weights. On the sphere, a step rotates a pair."""
    prior, (chains, n) = model.prior, weights.shape
    count = min(max(_STEPS // chains, _LEAST_STEPS), n)
    length, moved = _step_length(model, patterns, s, counted), 2 if prior.on_sphere else 1
    first = jnp.arange(count) * n // count
    size = n if model.network is None else n // model.network.units  # A pair shares its sphere.
    sites = jnp.stack([first, first // size * size + (first + size // 2) % size][:moved], axis=1)

    def proposed(key: PRNGKeyArray, old: Float[Array, "count moved"]) -> tuple[Array, Array]:
        """Return the new values, and what the prior adds to Δ."""
        if has_atoms(prior):  # These proposals are reversible under the prior.
            proposals = Proposals(prior)
            reach = 2 * jnp.sqrt(proposals.atoms.grain) if prior.discrete else length
            new = proposals.nearby(key, old[:, 0], jnp.full(count, reach))
            return new[:, None], jnp.zeros_like(new)
        step = length * jax.random.normal(key, (count, 1), jnp.float32)
        new = old + step
        if prior.on_sphere:
            across = jnp.stack([-old[:, 1], old[:, 0]], axis=1)
            new = jnp.cos(step / 2**0.5) * old + jnp.sin(step / 2**0.5) * across
        return new, jnp.sum(_log_prior(model, new) - _log_prior(model, old), axis=1)

    new, own = jax.vmap(proposed)(keys, weights[:, sites])
    if (tilt := model.tilt) is not None:
        at_sites = tilt._replace(field=tilt.field[sites])
        own += jax.vmap(at_sites.gains)(weights[:, sites], new).sum(axis=2)
    logs = jax.vmap(lambda s: _log_factors(model, patterns, s))(s)
    fields = field_map(model, patterns)

    def of_factors(proposal: tuple[Array, Float[Array, "chains moved"]]) -> Float[Array, " chains"]:
        site, change = proposal
        columns = patterns.signs[:, None] * patterns.matrix[:, site]
        then = s + sum(change[:, k, None] * columns[None, :, k] for k in range(moved))
        if model.network is not None:
            then = jax.vmap(fields.stabilities)(weights.at[:, site].add(change))
        return jnp.sum(jax.vmap(lambda s: _log_factors(model, patterns, s))(then) - logs, axis=1)

    changes = new - weights[:, sites]
    gains = own + jax.lax.map(of_factors, (sites, changes.swapaxes(0, 1))).T
    accepted = jnp.where(jnp.any(changes != 0, axis=2), _accepted(gains), 0)
    flows = accepted * jnp.sign(jnp.nan_to_num(gains))
    allowed = _STEP_SLACK * jnp.abs(flows).sum(axis=1)
    return _excess(flows.sum(axis=1), jnp.sum(flows**2, axis=1), allowed, counted)


def _stretch_imbalance(
    model: Model, patterns: Patterns, weights: Array, s: Array, counted: Array
) -> Float[Array, ""]:
    """Return the excess of the stretch. It leaves a weight that is on an atom where it is.

    On the sphere it is the conformal map that flows towards the other chains' mean.
    """
    prior, n = model.prior, weights.shape[1]
    others = jnp.maximum(jnp.sum(counted, dtype=jnp.float32) - 1, 1)
    centres = (jnp.sum(weights, axis=0, where=counted[:, None])[None] - weights) / others

    def one(w: Array, s: Array, centre: Array) -> tuple[Array, Array]:
        free = jnp.ones(n, bool)
        if has_atoms(prior):
            free = Proposals(prior).atoms.nearest(w) != w
        size = jnp.maximum(jnp.sum(free, dtype=jnp.float32), 1)
        step = _STRETCH / size**0.5
        own, logs = _log_prior(model, w), _log_factors(model, patterns, s)
        if prior.on_sphere:
            towards = centre * jax.lax.rsqrt(jnp.mean(centre**2))
            cosine = jnp.mean(w * towards)
        direction = towards - cosine * w if prior.on_sphere else jnp.where(free, w - centre, 0)
        images, shift = patterns.forward(direction), s - patterns.shifted(0 * s)

        def accepted(step: Array) -> Array:
            """Return the acceptance of the move w′ = w + along·direction + growth·w."""
            along, growth, log_volume = jnp.expm1(step), 0 * step, size * step
            if prior.on_sphere:
                bend = 2 * jnp.sinh(step / 2) ** 2  # cosh − 1
                rise = bend + cosine * jnp.sinh(step)
                along = (bend * cosine + jnp.sinh(step)) / (1 + rise)
                growth, log_volume = bend * (cosine**2 - 1) / (1 + rise), (1 - n) * jnp.log1p(rise)
            new = w + along * direction + growth * w
            gain = jnp.sum(_log_prior(model, new) - own, where=free)
            if (tilt := model.tilt) is not None:
                gain += jnp.sum((tilt.for_the_sphere() if prior.on_sphere else tilt).gains(w, new))
            then = s + (along * images + growth * shift)
            return _accepted(
                gain + jnp.sum(_log_factors(model, patterns, then) - logs) + log_volume
            )

        # An error δ in the variance changes the difference of the two by about δ·size·step.
        return accepted(step) - accepted(-step), _VARIANCE_SLACK * size * step

    net, allowed = jax.vmap(one)(weights, s, centres)
    return _excess(net, 0 * net, allowed, counted)


@functools.partial(compiled, hot=True)
def imbalance(
    balance: Balance, patterns: Patterns, keys: PRNGKeyArray, weights: Array
) -> Imbalance:
    """Test a batch for detailed balance, with a key for each chain. Invalid samples are skipped."""
    model, s = balance.model, jax.vmap(field_map(balance.model, patterns).stabilities)(weights)
    totals = jax.vmap(lambda s: jnp.sum(_log_factors(model, patterns, s)))(s)
    counted = jnp.isfinite(totals) & model.prior.contains(weights)
    keys = jax.vmap(lambda key: jax.random.fold_in(key, BALANCE_TEST))(keys)
    steps = _step_imbalance(model, patterns, keys, weights, s, counted)
    if not balance.smooth or len(weights) < 2:
        return Imbalance(steps, jnp.zeros_like(steps))
    return Imbalance(steps, _stretch_imbalance(model, patterns, weights, s, counted))
