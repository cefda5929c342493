"""Whether a saddle point is the measure: its entropy, and the single points that may outweigh
it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.models.declared import has_atoms
from jaxsl.models.factor import allows, holes, inner_point, integrate, is_hard, only_walls, panels
from jaxsl.models.inferred import atoms_of, hull_of
from jaxsl.models.prior import LOG_SPHERE_AREA
from jaxsl.numerics.averages import node_count
from jaxsl.numerics.convolution import NODES
from jaxsl.numerics.derivatives import slope
from jaxsl.theory.problem import Problem, State
from jaxsl.theory.sides.order import Conjugates, Overlaps
from jaxsl.theory.sides.patterns import Patterns

# A copy of the teacher is given this variance, in units of Q. It moves φ by about 1e-10.
_COPY_VARIANCE = 1e-20
# A wall that cuts through its fields then costs far more than this for each pattern.
_FORBIDDEN = -1e8


def entropy(problem: Problem, alpha: Array, state: State) -> Float[Array, ""]:
    """Return the entropy of discrete weights: φ, less the mean logs of ψ and of the prior.

    It is NaN if the prior's atoms are unknown.
    """
    (overlaps, given), weights = state.order, problem.weights
    atoms = atoms_of(problem.prior, jnp.float64)

    def mean_log_prior(mode: Conjugates) -> Array:
        fields = weights.fields(mode)[0]
        masses = jax.nn.softmax(atoms.exponents(mode.precision, fields.nodes), axis=0)
        return fields.average(jnp.where(jnp.isinf(atoms.log_masses), 0, atoms.log_masses) @ masses)

    def mean_log_factor(one: Patterns, omega: Array) -> Array:
        if only_walls(one.factor):
            return one.factor.log_weight(0 * omega + inner_point(one.factor))
        given = one.factor, omega, overlaps.variance, node_count(NODES, one.resolution), True
        return slope(lambda power: integrate(*given, power), jnp.ones(()))

    means = problem.patterns.cavity(overlaps)[0]
    energy = means.average(problem.patterns.over_targets(mean_log_factor, means.nodes))
    own = weights.modes.average(weights.each_mode(mean_log_prior, given))
    return state.free_entropy + problem.prior.on_sphere * LOG_SPHERE_AREA - own - alpha * energy


def _copies(problem: Problem) -> tuple[Array, Array]:
    """Return the norm of the copy of a binary teacher that each atom makes, and its log prior."""
    assert problem.teacher is not None
    (values, log_masses), density = atoms_of(problem.prior, jnp.float64), problem.teacher.density

    def log_mass(w: Array) -> Array:
        return jnp.max(jnp.where(jnp.abs(values - w) < 1e-9, log_masses, -jnp.inf))

    spike = (1 - density) * jnp.where(density < 1, log_mass(jnp.zeros(())), 0)
    signs, norms = (log_masses + jax.vmap(log_mass)(-values)) / 2, values * jnp.sqrt(density)
    held = (values > 0) & jnp.isfinite(signs + spike)
    held &= jnp.abs(norms - 1) < 1e-9 if problem.prior.on_sphere else True
    logs = density * jnp.where(held, signs, 0) + spike - problem.prior.on_sphere * LOG_SPHERE_AREA
    return jnp.where(held, norms, 1), jnp.where(held, logs, -jnp.inf)


def _allows_the_teacher(problem: Problem) -> Array:
    """Return whether the factor allows every stability that a multiple of the teacher has."""
    assert problem.teacher is not None
    lower, *_, upper = panels(problem.factor)
    least = jnp.where(problem.teacher.noise == 0, 0, -jnp.inf)
    below = [*([] if lower is None else [lower]), *(stop for _, stop in holes(problem.factor))]
    return jnp.all(jnp.array(below, float) <= least) & (upper is None)


def teacher_is_a_solution(problem: Problem) -> Array:
    """Return whether the prior and the factor both allow some multiple of the teacher's weights."""
    teacher, prior = problem.teacher, problem.prior
    if teacher is None or (prior.discrete and not teacher.binary):
        return jnp.array(False)
    if prior.discrete:
        return jnp.any(_copies(problem)[1] > -jnp.inf) & _allows_the_teacher(problem)
    hull = hull_of(prior)
    size = teacher.density**-0.5 if teacher.binary else jnp.inf
    room = jnp.minimum(-hull.lower, hull.upper)
    in_prior = hull.filled & ((room >= size) if prior.on_sphere else (room > 0))
    return in_prior & _allows_the_teacher(problem)


def has_copies(problem: Problem) -> bool:
    """Return whether the prior is of a kind that can give a multiple of the teacher some mass."""
    return problem.teacher is not None and problem.teacher.binary and problem.prior.discrete


def copy_of_teacher(problem: Problem, norm: Array) -> Overlaps:
    """Return the overlaps, through the covariance, of samples that all equal norm·w₀."""
    square = problem.weights.power * norm**2
    return Overlaps(square, _COPY_VARIANCE * square, square / norm)


def teacher_alone(problem: Problem, alpha: Array) -> tuple[Array, Overlaps]:
    """Return φ of the likeliest multiple of the teacher, −∞ if there is none, and its overlaps."""
    one = jnp.ones(())
    if not has_copies(problem):
        return -jnp.inf * one, Overlaps(one, 0 * one, one)

    # Its layer is so much thinner than any other that the usual rule is 2% off between the two.
    patterns = problem.patterns.scaled(4 if problem.model.channel is None else 1)

    def energy(norm: Array) -> Array:
        rule, log_z = patterns.site(copy_of_teacher(problem, norm))
        return rule.average(log_z(rule.nodes))

    norms, log_priors = _copies(problem)
    energies = jax.lax.map(energy, norms)
    allowed = energies > _FORBIDDEN
    if problem.model.channel is None and is_hard(problem.factor):
        allowed &= _allows_the_teacher(problem)
    values = jnp.where(allowed, log_priors + alpha * energies, -jnp.inf)
    norm = norms[jnp.argmax(values)]
    return jnp.max(values), Overlaps(norm**2, 0 * norm, norm)


def zero_alone(problem: Problem, alpha: Array) -> Float[Array, ""]:
    """Return the free entropy of the single point w = 0, which is −∞ if it has no mass."""
    prior, factor, zero = problem.prior, problem.factor, jnp.zeros(1)
    free = not (prior.on_sphere or prior.fixed_square)
    if problem.model.channel is not None or not (free and (prior.discrete or has_atoms(prior))):
        return jnp.array(-jnp.inf)
    values, log_masses = atoms_of(prior, jnp.float64)
    own = jnp.max(jnp.where(jnp.abs(values) < 1e-9, log_masses, -jnp.inf))
    return jnp.where(allows(factor, zero), own + alpha * factor.log_weight(zero), -jnp.inf)[0]
