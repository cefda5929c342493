"""Whether a saddle point is the measure: its entropy, and the states that may outweigh it."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxsl.models.declared import has_atoms
from jaxsl.models.factor import allows, only_walls, panels
from jaxsl.models.inferred import atoms_of, hull_of
from jaxsl.models.prior import LOG_SPHERE_AREA
from jaxsl.numerics.averages import REACH, graded_rule
from jaxsl.numerics.convolution import NODES, log_convolution
from jaxsl.numerics.derivatives import slope
from jaxsl.numerics.tails import log_pdf
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.free_entropy import cavity_rule, replica_free_entropy
from jaxsl.theory.symmetric.order import FullOrder
from jaxsl.theory.symmetric.weights import field_rule, mean_over_modes


def _mean_log_factor(problem: Problem, alpha: Array, order: FullOrder) -> Array:
    def row(one: Problem, omega: Array) -> Array:
        factor, nodes = one.model.factor, one.nodes(NODES)
        if only_walls(factor):
            return factor.log_weight(jnp.clip(0 * omega, *factor.support))

        def log_z(power: Array) -> Array:
            return log_convolution(
                lambda s: power * factor.log_weight(s), panels(factor), omega, order.variance, nodes
            )

        return slope(log_z, jnp.ones(()))

    means = cavity_rule(problem, alpha, order)
    return means.average(problem.over_targets(row, means.nodes))


def entropy(problem: Problem, alpha: Array, order: FullOrder) -> Float[Array, ""]:
    """For discrete weights: φ less the mean logs of ψ and of the prior. NaN for unknown atoms."""
    prior = problem.model.prior
    atoms = atoms_of(prior, jnp.float64)

    def mean_log_prior(one: FullOrder) -> Array:
        fields = field_rule(problem, one)
        shares = jax.nn.softmax(atoms.exponents(one.total_precision, fields.nodes), axis=0)
        return fields.average(jnp.where(jnp.isinf(atoms.log_masses), 0, atoms.log_masses) @ shares)

    own = mean_over_modes(problem, order, mean_log_prior)
    phi = replica_free_entropy(problem, alpha, order) + prior.on_sphere * LOG_SPHERE_AREA
    return phi - own - alpha * _mean_log_factor(problem, alpha, order)


def _log_prior_of_teacher(problem: Problem) -> tuple[Array, Array]:
    """Each atom as the size of a copy of a binary teacher, and that copy's log prior per weight."""
    assert problem.teacher is not None
    (values, log_masses), density = (
        atoms_of(problem.model.prior, jnp.float64),
        problem.teacher.density,
    )

    def log_mass(w: Array) -> Array:
        return jnp.max(jnp.where(jnp.abs(values - w) < 1e-9, log_masses, -jnp.inf))

    spike = (1 - density) * jnp.where(density < 1, log_mass(jnp.zeros(())), 0)
    signs = (log_masses + jax.vmap(log_mass)(-values)) / 2
    held = (values > 0) & jnp.isfinite(signs + spike)
    return values * jnp.sqrt(density), jnp.where(
        held, density * jnp.where(held, signs, 0) + spike, -jnp.inf
    )


def teacher_is_a_solution(problem: Problem) -> Array:
    """Whether the prior and the factor both allow some multiple of the teacher's weights."""
    teacher, prior = problem.teacher, problem.model.prior
    lower, *_, upper = panels(problem.model.factor)
    if teacher is None or upper is not None or (prior.discrete and not teacher.binary):
        return jnp.array(False)
    if prior.discrete:
        in_prior = jnp.any(_log_prior_of_teacher(problem)[1] > -jnp.inf)
    else:
        hull = hull_of(prior)
        size = teacher.density**-0.5 if teacher.binary else jnp.inf
        room = jnp.minimum(-hull.lower, hull.upper)
        in_prior = hull.filled & ((room >= size) if prior.on_sphere else (room > 0))
    return in_prior & (True if lower is None else (teacher.noise == 0) & (lower <= 0))


def _energy_of_copy(problem: Problem, norm: Array) -> Array:
    """The mean log ψ of a channel, at this multiple of the teacher."""
    share, square = 1 - 1e-10, problem.power * norm**2
    order = FullOrder(share * square, None, None, share * square / norm, None, square)
    means = cavity_rule(problem, jnp.ones(()), order)
    return means.average(problem.log_z(means.nodes, order.variance))


def best_copy(problem: Problem, alpha: Array) -> tuple[Array, Array]:
    """The free entropy and the Q of the likeliest multiple of the teacher."""
    teacher, factor = problem.teacher, problem.model.factor
    if teacher is None or not (teacher.binary and problem.model.prior.discrete):
        return jnp.array(-jnp.inf), jnp.ones(())
    norms, log_priors = _log_prior_of_teacher(problem)
    if problem.targets is not None:
        sizes = jnp.where(norms > 0, norms, 1)
        values = log_priors + alpha * jax.vmap(lambda norm: _energy_of_copy(problem, norm))(sizes)
        return jnp.max(values), norms[jnp.argmax(values)] ** 2
    layers = [(jnp.zeros(()), jnp.array(1e-3)), *problem.factor_layers(jnp.ones(()))]
    x, weights = graded_rule(jnp.zeros(()), jnp.array(REACH), layers, problem.nodes())

    def energy(norm: Array) -> Array:
        """Its stabilities are norm·|x|, with x standard normal."""
        used = allows(factor, norm * x) & (weights > 0)
        logs = jnp.where(used, factor.log_weight(jnp.where(used, norm * x, REACH)), 0)
        return jnp.sum(2 * weights * jnp.exp(log_pdf(x)) * logs)

    values = log_priors + alpha * jax.vmap(energy)(
        problem.power**0.5 * jnp.where(norms > 0, norms, 1)
    )
    best, possible = jnp.argmax(values), teacher_is_a_solution(problem) & (teacher.noise == 0)
    return jnp.where(possible, values[best], -jnp.inf), norms[best] ** 2


def teacher_alone(problem: Problem, alpha: Array) -> Float[Array, ""]:
    """The free entropy of discrete weights that equal the teacher's; −∞ if none can."""
    return best_copy(problem, alpha)[0]


def zero_alone(problem: Problem, alpha: Array) -> Float[Array, ""]:
    """The free entropy of the single point w = 0; −∞ if it has no mass."""
    prior, factor, zero = problem.model.prior, problem.model.factor, jnp.zeros(1)
    free = not (prior.on_sphere or prior.fixed_square)
    if problem.targets or not (free and (prior.discrete or has_atoms(prior))):
        return jnp.array(-jnp.inf)
    values, log_masses = atoms_of(prior, jnp.float64)
    own = jnp.max(jnp.where(jnp.abs(values) < 1e-9, log_masses, -jnp.inf))
    return jnp.where(allows(factor, zero), own + alpha * factor.log_weight(zero), -jnp.inf)[0]
