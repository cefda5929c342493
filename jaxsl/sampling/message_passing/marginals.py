"""AMP on its own: the marginals and the Bethe free entropy of one instance."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxsl.models.factor import allows
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.parameters import cast, count, non_negative, positive
from jaxsl.models.prior import LOG_SPHERE_AREA
from jaxsl.numerics.compiling import compiled, is_traced
from jaxsl.numerics.fixed_point import iterate
from jaxsl.sampling.message_passing.amp import Amp
from jaxsl.sampling.message_passing.drift import (
    Belief,
    Tilt,
    check_damping,
    collapsed,
    condensed,
    denoise,
    diverged,
)
from jaxsl.sampling.message_passing.drifts import drift_kind
from jaxsl.sampling.message_passing.factor_table import with_fast_response
from jaxsl.sampling.options import Variances, check_problem
from jaxsl.sampling.patterns import Patterns
from jaxsl.status import Status, first_of, succeeded, words


class FixedPoint(eqx.Module):
    """Where AMP stopped. After a collapse or a divergence, the values are NaN.

    Attributes:
        mean: (N,), of each weight.
        variance: likewise.
        free_entropy: Bethe's, per weight. NaN unless converged.
        iterations: how many were done.
    """

    mean: Float[Array, " n"]
    variance: Float[Array, " n"]
    free_entropy: Float[Array, ""]
    converged: Bool[Array, ""]
    iterations: Int[Array, ""]
    _status: Int[Array, ""] = eqx.field(repr=False)
    _belief: Belief = eqx.field(repr=False)

    @property
    def reason(self) -> str | list[str]:
        """Why it stopped, in words; a list for a batch."""
        return words(np.asarray(self._status))


def bethe_free_entropy(model: Model, drift: Amp, belief: Belief, tilt: Tilt) -> Float[Array, ""]:
    """Per weight, at a fixed point. With λ the sphere's multiplier, N times it is

    Σ_μ [log Z + V g²/2] + Σ_i [log ζ(A + t + λ, B + y) − B m + (A + λ)(m² + v)/2],

    less the log of the sphere's area if the prior is on it.
    """
    variance = drift.cavity_variance(belief.variance)
    omega = drift.cavity_mean(belief, variance)
    factors = model.factor.log_partition(omega, variance) + variance * belief.messages.force**2 / 2
    zero = drift.patterns.shifted(jnp.zeros_like(omega))  # the stability of an all-zero row
    empty = jnp.where(allows(model.factor, zero), model.factor.log_weight(zero), -jnp.inf)
    factors = jnp.where(drift.patterns.present, factors, empty)

    field = belief.field + tilt.field
    precision = model.prior.total_precision(belief.precision + tilt.time, field)
    mean, spread = model.prior.moments(precision, field)
    sites = model.prior.log_partition(precision, field) - belief.field * mean
    sites += (precision - tilt.time) * (mean**2 + spread) / 2
    area = LOG_SPHERE_AREA if model.prior.on_sphere else 0.0
    return jnp.sum(factors) / mean.size + jnp.mean(sites) - area


@compiled
def _solve(
    model: Model,
    drift: Amp,
    tilt: Tilt,
    start: Belief | None,
    damping: Array,
    tolerance: Array,
    max_iterations: Array,
) -> FixedPoint:
    fast = with_fast_response(model, drift.patterns.norms)
    belief = drift.start(fast) if start is None else denoise(model.prior, start, tilt)

    def finished(belief: Belief, iterations: Array) -> Array:
        # Damping shortens each move, by as much as it slows the approach.
        settled = belief.change < tolerance * (1 - damping) ** 2
        return (iterations > 1) & (settled | collapsed(belief, tilt.time) | diverged(belief))

    belief, iterations, done = iterate(
        lambda belief: drift.step(fast, belief, tilt, damping), finished, belief, max_iterations
    )
    short = model.prior.on_sphere & condensed(belief)
    status = first_of(
        (collapsed(belief, tilt.time), Status.COLLAPSED),
        (diverged(belief), Status.DIVERGED),
        (short, Status.OFF_THE_SPHERE),
        (~done, Status.STILL_MOVING),
    )
    converged = succeeded(status)
    usable = converged | (status == int(Status.STILL_MOVING))
    field = belief.field + tilt.field
    precision = fast.prior.total_precision(belief.precision + tilt.time, field)
    mean, variance = (jnp.where(usable, x, jnp.nan) for x in fast.prior.moments(precision, field))
    free_entropy = jnp.where(
        converged,
        bethe_free_entropy(Model(fast.prior, model.factor), drift, belief, tilt),
        jnp.nan,
    )
    return FixedPoint(mean, variance, free_entropy, converged, iterations, status, belief)


def _tilt(tilt: tuple[ArrayLike, ArrayLike] | None, n: int) -> Tilt:
    field, time = (np.zeros(n), 0.0) if tilt is None else tilt
    if np.shape(field) != (n,):
        raise ValueError(f"tilt must be (y, t) with y of shape ({n},), not {np.shape(field)}.")
    if not is_traced(field) and not np.isfinite(field).all():
        raise ValueError("The tilt's field y holds NaN or infinity.")
    time = non_negative("the tilt's time", time)
    return Tilt(jnp.asarray(field, jnp.float32), jnp.asarray(time, jnp.float32))


def amp(
    model: Model,
    instance: Instance,
    *,
    tilt: tuple[ArrayLike, ArrayLike] | None = None,
    start: FixedPoint | None = None,
    damping: float | None = None,
    tolerance: float = 1e-8,
    max_iterations: int = 1000,
    variances: Variances = "scalar",
) -> FixedPoint:
    """Run AMP to a fixed point, in float32. It is pure, and assumes independent patterns.

    Args:
        tilt: (y, t), to weight the measure by exp(y·w − t‖w‖²/2).
        start: an earlier result on this instance, for a warm start.
        damping: the weight of the old messages in each iteration, in [0, 1). By default the
            prior's `amp_damping`: 0.2, or 0.5 for `Diluted`.
        tolerance: on an iteration's mean square move of the mean, over the variance.
        variances: "scalar", or "site" for the paper's variance for each weight.
    """
    check_problem(model, instance)
    damping = model.prior.amp_damping if damping is None else damping
    check_damping(damping)
    drift = drift_kind("amp", variances)(Patterns(instance))
    belief = None if start is None else start._belief
    if belief is not None and (
        belief.messages.force.shape,
        belief.mean.shape,
        belief.variance.shape,
    ) != ((instance.m,), (instance.n,), drift.initial_variance().shape):
        raise ValueError("start must come from an instance of this shape, with the same variances.")
    return _solve(
        cast(model, jnp.float32),
        drift,
        _tilt(tilt, instance.n),
        belief,
        jnp.asarray(damping, jnp.float32),
        jnp.asarray(positive("tolerance", tolerance), jnp.float32),
        jnp.int32(count("max_iterations", max_iterations)),
    )
