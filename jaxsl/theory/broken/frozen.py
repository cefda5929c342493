"""The frozen phase of discrete weights, in which the last overlap is Q.

With one step of size m, φ is then 1/m times the symmetric φ of the measure to the power m. Its
minimum is at the m where the entropy of that measure is 0.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array

from jaxsl.models.factor import Factor
from jaxsl.models.inferred import atoms_of
from jaxsl.models.model import Model
from jaxsl.models.prior import Prior
from jaxsl.numerics.implicit import implicit
from jaxsl.numerics.newton import Vector
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.saddle import solve_problem


class _PoweredFactor(Factor):
    base: Factor
    power: Array

    def log_weight(self, s: Array) -> Array:
        return self.power * self.base.log_weight(s)

    @property
    def support(self) -> Any:
        return self.base.support

    @property
    def breaks(self) -> Any:
        return self.base.breaks


class _PoweredPrior(Prior):
    atoms: Array
    masses: Array

    def atom_log_weights(self, atoms: Array) -> Array:
        return self.masses


def powered(problem: Problem, power: Any) -> Problem:
    """The problem whose measure is this power of the given one."""
    power, prior = jnp.asarray(power, jnp.float64), problem.prior
    values, masses = atoms_of(prior, jnp.float64)
    model = Model(_PoweredPrior(values, power * masses), _PoweredFactor(problem.factor, power))
    return problem.with_model(model)


def _entropy(parameters: tuple[Problem, Array], power: Vector) -> Vector:
    problem, alpha = parameters
    return solve_problem(powered(problem, power[0]), alpha, None).entropy[None]


def find_size(problem: Problem, alpha: Array) -> float | None:
    """m. None if the entropy is negative however small m is, so that there is no solution."""

    def entropy(power: float) -> float:
        value = float(_entropy((problem, alpha), jnp.array([power]))[0])
        return value if np.isfinite(value) else -1.0

    bracketed = entropy(1e-4) > 0 > entropy(1.0)
    return scipy.optimize.brentq(entropy, 1e-4, 1.0, xtol=1e-11) if bracketed else None


def with_derivatives(problem: Problem, alpha: Array, size: float) -> Array:
    """That m, as a function of the problem."""
    return implicit(_entropy, (problem, alpha), jnp.array([size]))[0]
