"""The replica-symmetric free entropy, for any prior, factor and teacher.

    φ = AQ/2 − q̂V/2 − m m̂ + E log ζ(A, B) + α E[2Φ(u) log Z(ω, V)] − ½ log 2πe

with V = Q − q, B = m̂w₀ + √q̂ z, ω = √q x, u = mω/(q√D) and D = 1 + σ² − m²/q. Random labels have
m = m̂ = 0. On the sphere Q = 1, and off it the last term is absent. This is eq. 6 of
Lage-Castellanos et al., arXiv 1209.5941, with the prior and the factor left general.

With a channel, the weight 2Φ(u) becomes the teacher's Z₀(y, mω/q, D), and log Z that of the target
y, over which the average then sums too.

With a covariance, the 1 in D is its mean eigenvalue, and log ζ is averaged over its modes. Q is
then free on the sphere too, and φ has the further term μ/2.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.models.factor import panels
from jaxsl.models.prior import LOG_SPHERE_AREA
from jaxsl.numerics.averages import REACH, Rule, gaussian_rule, graded_rule, windowed_rule
from jaxsl.numerics.tails import log_cdf, log_pdf
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.order import FullOrder
from jaxsl.theory.symmetric.weights import prior_site
from jaxsl.theory.targets import log_marginals, log_z, teachers_factor

# m/q is 0/0 for a symmetric factor. It is sent smoothly to 0 for q under this, times α.
_LEAST_OVERLAP = 1e-7
# A target with little noise leaves a narrow window to ω, which takes this many zooms to find.
_TAUGHT_ZOOMS = 4


def label_gain(problem: Problem, alpha: Array, order: FullOrder) -> Array | None:
    """u/ω, or None for random labels."""
    if problem.teacher is None:
        return None
    q, m = order.overlap, order.teacher_overlap
    ratio = m * q / (q**2 + (_LEAST_OVERLAP * order.square * jnp.clip(alpha, 1e-20, 1)) ** 2)
    return ratio / jnp.sqrt(problem.teacher_variance - m * ratio)


def _taught_rule(problem: Problem, order: FullOrder) -> Rule:
    """`cavity_rule` with a row for each target, whose weights add up to its probability."""
    teacher, targets, deviation = problem.source, problem.targets, jnp.sqrt(order.overlap)
    assert targets is not None
    cosine = order.teacher_overlap / deviation
    left, sides = teacher.variance - cosine**2, (1,) if all(targets.even) else (-1, 1)
    gain = jnp.where(jnp.abs(cosine) < 1e-12, 1e-12, cosine)

    def row(one: Problem, y: Array) -> Rule:
        source = teachers_factor(teacher, targets.teacher, y)

        def log_density(x: Array) -> Array:
            return log_pdf(x) + log_z(source, cosine * x, left, problem.resolution)

        layers = [(x / deviation, w / deviation) for x, w in one.factor_layers(order.variance)]
        layers += [(x / gain, w / jnp.abs(gain)) for x, w in source.convolution_layers(left)]
        layers = [(jnp.clip(x, -2 * REACH, 2 * REACH), w) for x, w in layers]
        cut, nodes = jnp.zeros(()) if any(targets.even) else None, one.factor_nodes(layers)
        x, weights = windowed_rule(log_density, layers, nodes, cut, sides, _TAUGHT_ZOOMS)
        logs = log_density(x)
        weights *= jnp.exp(logs - jax.lax.stop_gradient(logs.max()))
        return Rule(deviation * x, weights / weights.sum())

    rule, logs = (
        problem.over_targets(row, targets.nodes),
        log_marginals(teacher, targets.teacher, targets.nodes, problem.resolution),
    )
    shares = targets.weights * jnp.exp(logs - jax.lax.stop_gradient(logs.max()))
    return Rule(rule.nodes, rule.weights * (shares / shares.sum())[:, None])


def cavity_rule(problem: Problem, alpha: Array, order: FullOrder) -> Rule:
    """The law of the cavity mean ω of one stability, with the weight 2Φ(u) of its label."""
    if problem.targets is not None:
        return _taught_rule(problem, order)
    q, variance = order.overlap, order.variance
    layers, gain = problem.factor_layers(variance), label_gain(problem, alpha, order)
    if gain is None:
        return gaussian_rule(0.0, q, layers, jnp.sqrt(variance), problem.factor_nodes(layers))
    width = 1 / jnp.sqrt(1 / order.square + gain**2)
    layers.append((jnp.zeros(()), width))
    rule = gaussian_rule(0.0, q, layers, jnp.minimum(jnp.sqrt(variance), width), problem.nodes())
    return Rule(rule.nodes, rule.weights * 2 * jnp.exp(log_cdf(gain * rule.nodes)))


def replica_free_entropy(problem: Problem, alpha: Array, order: FullOrder) -> Float[Array, ""]:
    """φ, per weight."""
    prior, precision, variance = problem.model.prior, order.total_precision, order.variance
    (fields, log_zeta), means = prior_site(problem, order), cavity_rule(problem, alpha, order)
    phi = fields.average(log_zeta(fields.nodes))
    phi += alpha * means.average(problem.log_z(means.nodes, variance))
    phi -= order.conjugate * variance / 2
    phi += precision * order.square / 2 - (LOG_SPHERE_AREA if prior.on_sphere else 0)
    if order.multiplier is not None:
        phi += order.multiplier / 2
    if problem.teacher is not None:
        phi -= order.teacher_overlap * order.teacher_conjugate
    return phi


def hard_limit(problem: Problem, x: Array, norm: Any = 1.0) -> tuple[Array, Array]:
    """E[2Φ(u) d²] and E[2Φ(u) Θ(d > 0)] at q = Q = norm² and m = norm·√⟨λ⟩·tanh x.

    d is the distance from ω to the factor's support, over the norm: as V → 0, log Z tends to
    −Qd²/2V.
    """
    lower, *_, upper = (None if end is None else end / norm for end in panels(problem.model.factor))
    # Further out than this, an edge has all of the mass on one side.
    ends = [jnp.clip(end, -2 * REACH, 2 * REACH) for end in (lower, upper) if end is not None]
    layers, gain = [(end, jnp.ones(())) for end in ends or [jnp.zeros(())]], jnp.zeros(())
    if problem.teacher is not None:
        gain = jnp.tanh(x) / jnp.sqrt(
            1 / jnp.cosh(x) ** 2 + problem.teacher.noise**2 / problem.power
        )
    layers.append((jnp.zeros(()), 1 / (1 + jnp.abs(gain))))
    reach = jnp.asarray(REACH + sum(jnp.abs(position) for position, _ in layers))
    omega, weights = graded_rule(-reach, reach, layers, problem.nodes())
    omega += layers[0][0] - jax.lax.stop_gradient(layers[0][0])  # the panels move with the edge
    distance = omega - jnp.clip(omega, lower, upper)
    weights *= 2 * jnp.exp(log_pdf(omega) + log_cdf(gain * omega))
    return jnp.sum(weights * distance**2), jnp.sum(jnp.where(distance != 0, weights, 0))
