"""Roots of equations under `jit`: finding them, their derivatives, and their stability.

`drive` is the package's one Newton loop on the device. `newton` runs it for a square system, and
`rising_root` for one variable in a bracket. `bisect` needs no derivative. JAX cannot reverse these
loops, so `implicit` gives a root its derivatives afterwards.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.flatten_util import ravel_pytree
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from jaxsl.backend.compiling import compiled, flattened
from jaxsl.backend.loops import iterate, select

Vector = Float[Array, " n"]
# Equations map a point to the residual and to any other tree, which `Linearized.extra` keeps.
Equations = Callable[[Vector], tuple[Array, PyTree]]
Linearizer = Callable[[Equations, Vector], "Linearized"]
# A residual maps the parameters and a point to a vector that is 0 at the root.
Residual = Callable[[PyTree, Vector], Vector]
# A slope maps a root, its parameters and their tangents (None for 0) to the tangent of the root.
Slope = Callable[[Array, list[Array], list[Array | None]], Array]

# This is the tolerance on Newton's last step for a root that is reported. The error that is left
# is about its square.
EXACT = 1e-7
# By default no step changes a coordinate by more. Coordinates are logarithms, or of order one.
_LONGEST_STEP = 2.0
# A relaxation starts with steps over this time, which are nearly Newton's, and shortens them at
# need.
_FIRST_TIME = 1e3
# Each order of finite difference has the step at which rounding is as large as the error of
# truncation, and the weights of the changes over one step and two.
_DIFFERENCES = {1: (1e-6, (1.0,)), 2: (1e-5, (2.0, -0.5))}
# For up to this many parameters, the Jacobian of an implicit root is taken in forward mode.
_MOST_FORWARD = 16
# A rate of growth below this is rounding, and not an instability.
_NEUTRAL = 1e-6


def bisect(below: Callable[[Array], Array], lower: Array, upper: Array, steps: int) -> Array:
    """Return the point at which `below` turns false, elementwise, by a fixed number of halvings.

    The error is at most (upper − lower)/2^steps. If `below` does not change between the bounds, the
    result is the nearer bound.
    """

    def halve(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        x, move = carry
        return jnp.where(below(x), x + move, x - move), move / 2

    lower, upper = jax.lax.stop_gradient((lower, upper))
    return jax.lax.fori_loop(0, steps, halve, ((lower + upper) / 2, (upper - lower) / 4))[0]


class Linearized(NamedTuple):
    """The residual and the Jacobian at a point, and whatever else the equations gave there."""

    residual: Array
    jacobian: Array
    extra: PyTree = None


def _size(x: Array) -> Array:
    """Return the maximum norm of x."""
    return jnp.max(jnp.abs(x))


class Halving(eqx.Module):
    """A safeguard that halves Newton's step while it lands on NaN, or further from the root.

    Distance is measured by the old Jacobian's next step (Deuflhard's natural monotonicity test),
    which unlike the residual does not depend on how the equations are scaled.

    Attributes:
        base: the last point that was an improvement.
        jacobian: the Jacobian at `base`.
        direction: the full Newton step from `base`.
        fraction: the fraction of that step that is being tried.
        longest: the most by which one step may change a coordinate.
    """

    base: Vector
    jacobian: Float[Array, "n n"]
    direction: Vector
    fraction: Float[Array, ""]
    longest: float = eqx.field(static=True)

    @classmethod
    def at(cls, guess: Vector, longest: float = _LONGEST_STEP) -> Self:
        """Return the safeguard with which a search from `guess` starts."""
        identity, unknown = jnp.eye(guess.size, dtype=guess.dtype), jnp.full_like(guess, jnp.inf)
        return cls(guess, identity, unknown, jnp.ones((), guess.dtype), longest)

    @property
    def size(self) -> Array:
        """The length of the full Newton step, to which the tolerance applies."""
        return _size(self.direction)

    def step(self, x: Array, here: Linearized) -> tuple[Array, Self]:
        """Return the next point to try and the new safeguard, given the equations at x."""
        jacobians, residuals = jnp.stack([here.jacobian, self.jacobian]), jnp.stack([here[0]] * 2)
        new, old = -jnp.linalg.solve(jacobians, residuals[..., None])[..., 0]
        better = jnp.isfinite(new).all() & (_size(old) < self.size)
        fraction = jnp.minimum(1, self.longest / _size(new))
        accepted = type(self)(x, here.jacobian, new, fraction, self.longest)
        shortened = eqx.tree_at(lambda guard: guard.fraction, self, self.fraction / 2)
        guard = select(better, accepted, shortened)
        return guard.base + guard.fraction * guard.direction, guard


class Bracket(eqx.Module):
    """A safeguard for a rising function of one variable, whose root lies between two bounds.

    It bisects if Newton's step leaves the bracket, or is not clearly shorter than the step before.
    `size` is the length of the latest step.
    """

    lower: Float[Array, ""]
    upper: Float[Array, ""]
    size: Float[Array, ""]

    def step(self, x: Array, here: Linearized) -> tuple[Array, Self]:
        """Return the next point to try and the new bracket, given the function at x."""
        below = here.residual < 0
        lower, upper = jnp.where(below, x, self.lower), jnp.where(below, self.upper, x)
        new = x - here.residual / here.jacobian
        trusted = (new >= lower) & (new <= upper) & (jnp.abs(new - x) < 0.8 * self.size)
        new = jnp.where(trusted, new, (lower + upper) / 2)
        # The product with 0 passes a NaN on to the size, which stops the search.
        return new, type(self)(lower, upper, jnp.abs(new - x) + 0 * here.residual)


# A safeguard remembers the search so far, and turns Newton's step into the step to take.
class Relaxation(eqx.Module):
    """Implicit Euler steps of dx/dt = residual, whose length grows until they are Newton's.

    This is pseudo-transient continuation (Kelley and Keyes, SIAM J. Numer. Anal. 35, 508). It finds
    a stable root from afar, also across regions where the Jacobian is singular.
    """

    base: Vector  # the last point that was accepted
    there: Linearized
    move: Vector  # the step from there that is now being tried
    time: Float[Array, ""]

    @property
    def size(self) -> Array:
        """The length of Newton's own step from the base."""
        return jnp.nan_to_num(_size(_euler(self.there, jnp.inf)), nan=jnp.inf)

    def step(self, x: Array, here: Linearized) -> tuple[Array, Self]:
        """Accept x if the equations were nearly linear on the way, and return the next point."""
        here, (residual, jacobian, _) = here._replace(extra=None), self.there
        # The error is measured as a step, so that it does not depend on the equations' scales.
        surprise = Linearized(here.residual - residual - jacobian @ self.move, jacobian)
        error, first = (
            _size(_euler(surprise, self.time)) / _size(self.move),
            jnp.isnan(residual).any(),
        )
        accepted = jnp.isfinite(here.jacobian + here.residual[None]).all() & (first | (error < 1))
        base, there = select(accepted, (x, here), (self.base, self.there))
        # The time grows while the linear model holds, until the steps are as long as they may be.
        growth = jnp.where((error < 0.3) & (_size(self.move) < 0.99 * _LONGEST_STEP), 4, 1)
        shorter = jnp.minimum(self.time, _size(self.move) / _size(residual)) / 4
        time = jnp.where(first, self.time, jnp.where(accepted, growth * self.time, shorter))
        # Over a long time, an implicit step runs backwards along a direction that is unstable.
        backwards = jnp.linalg.det(jnp.eye(x.size) / time - there.jacobian) < 0
        time = jnp.where(backwards, 0.5 / jnp.abs(there.jacobian).sum(axis=1).max(), time)
        time = jnp.where(accepted & (_size(_euler(there, jnp.inf)) < 0.5), 1e20, time)
        move = _euler(there, time)
        move *= jnp.minimum(1, _LONGEST_STEP / _size(move))
        return base + move, type(self)(base, there, move, time)


def _euler(at: Linearized, time: ArrayLike) -> Vector:
    """Return the implicit Euler step over this time. Over an infinite time it is Newton's step."""
    return jnp.linalg.solve(jnp.eye(at.residual.size) / time - at.jacobian, at.residual)


Safeguard = Halving | Bracket | Relaxation


class Root(NamedTuple):
    """The point at which Newton's method stopped. `last` has the equations one step before it."""

    value: Array
    last: Linearized
    converged: Bool[Array, ""]


def drive(
    linearize: Callable[[Array], Linearized],
    guess: Array,
    safeguard: Safeguard,
    tolerance: ArrayLike,
    max_steps: ArrayLike,
) -> Root:
    """Run Newton's method from `guess`, with each step corrected by the safeguard.

    It has converged when a step is shorter than `tolerance`. That step is still taken, so the error
    that is left is about its square.
    """

    def step(state: tuple[Array, Safeguard, Linearized]) -> tuple[Array, Safeguard, Linearized]:
        x, guard, _ = state
        here = linearize(x)
        x, guard = guard.step(x, here)
        return x, guard, here

    def finished(state: tuple[Array, Safeguard, Linearized], _: Array) -> Array:
        return ~((state[1].size >= tolerance) & jnp.isfinite(state[0]).all())

    linearize = jax.jit(linearize)  # so that `eval_shape` and the loop share one trace
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(linearize, guess))
    value, safeguard, last = iterate(step, finished, (guess, safeguard, blank), max_steps).state
    return Root(value, last, safeguard.size < tolerance)


def by_autodiff(equations: Equations, x: Vector) -> Linearized:
    """Return the residual, its exact Jacobian, and whatever else `equations` gives."""
    jacobian, (residual, extra) = jax.jacfwd(lambda x: ((y := equations(x))[0], y), has_aux=True)(x)
    return Linearized(residual, jacobian, extra)


def by_differences(equations: Equations, x: Vector, order: int = 2) -> Linearized:
    """Return what `by_autodiff` does, in a program that is far quicker to compile.

    The Jacobian comes from forward differences, which never step below the start of a range. They
    are good to about 1e-6 at the first `order`, and to 1e-10 at the second.
    """
    step, weights = _DIFFERENCES[order]
    moves = np.vstack([np.zeros(x.size), *(k * step * np.eye(x.size) for k in range(1, order + 1))])
    values, extra = jax.vmap(equations)(x[None] + moves)
    changes = jnp.split(values[1:] - values[:1], order)
    jacobian = sum(weight / step * one for weight, one in zip(weights, changes, strict=True))
    return Linearized(values[0], jnp.transpose(jacobian), jax.tree.map(lambda y: y[0], extra))


def newton(
    equations: Equations,
    guess: Vector,
    tolerance: ArrayLike,
    max_steps: ArrayLike,
    linearize: Linearizer = by_differences,
) -> Root:
    """Return a root of a square system in float64. `implicit` gives its derivatives."""
    at = functools.partial(linearize, equations)
    return drive(at, guess, Halving.at(guess), tolerance, max_steps)


def relax(equations: Equations, guess: Vector, tolerance: ArrayLike, max_steps: ArrayLike) -> Root:
    """Return a root at which dx/dt = residual comes to rest, from a guess that may be far off."""
    unknown = Linearized(guess * jnp.nan, jnp.eye(guess.size))
    guard = Relaxation(guess, unknown, 0 * guess, jnp.full((), _FIRST_TIME))
    return drive(functools.partial(by_autodiff, equations), guess, guard, tolerance, max_steps)


def rising_root(
    f: Callable[[Array], Array],
    lower: Array,
    upper: Array,
    guess: Array,
    tolerance: float = 1e-8,
    wanted: ArrayLike = True,
) -> Root:
    """Return the zero of a rising f between two bounds, or the nearer bound if there is none.

    If the root is not `wanted`, no step is taken and the result is the guess.
    """
    size = jnp.where(wanted, jnp.inf, 0)
    bracket = Bracket(*(jnp.asarray(x, guess.dtype) for x in (lower, upper, size)))
    return drive(
        lambda x: Linearized(*jax.jvp(f, (x,), (jnp.ones_like(x),))), guess, bracket, tolerance, 80
    )


# The derivative of a root belongs to a primitive of its own. JAX drops a `custom_jvp` when it
# hoists constants out of a `scan`, and a second derivative through that loop is then wrong,
# with no error.
_root = Primitive("implicit_root")
_root.def_impl(lambda root, *_, slope: root)
_root.def_abstract_eval(lambda root, *_, slope: root)
mlir.register_lowering(_root, lambda _, root, *leaves, slope: [root])


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, slope: Slope
) -> tuple[Array, Array]:
    root = _root.bind(*primals, slope=slope)
    moves = [None if isinstance(one, ad.Zero) else one for one in tangents[1:]]
    if all(move is None for move in moves):
        return root, jnp.zeros_like(root)
    return root, slope(root, list(primals[1:]), moves)


def _batch(
    arguments: Sequence[Array], axes: Sequence[int | None], *, slope: Slope
) -> tuple[Array, int]:
    size = next(x.shape[axis] for x, axis in zip(arguments, axes, strict=True) if axis is not None)
    mapped = [batching.bdim_at_front(*pair, size) for pair in zip(arguments, axes, strict=True)]
    return _root.bind(*mapped, slope=jax.vmap(slope)), 0


ad.primitive_jvps[_root] = _jvp
batching.primitive_batchers[_root] = _batch


@compiled
def _sensitivity(residual: Residual, moving: PyTree, fixed: PyTree, root: Vector) -> Array:
    """Return the Jacobian of a root in the parameters `moving`, with those in `fixed` held."""
    flat, unravel = ravel_pytree(moving)

    def at(x: Array) -> Array:
        parameters = eqx.combine(unravel(x[root.size :].astype(flat.dtype)), fixed)
        return residual(parameters, x[: root.size])

    jacobian = jax.jacfwd if flat.size <= _MOST_FORWARD else jax.jacrev
    rows = jacobian(at)(jnp.concatenate([root, flat.astype(root.dtype)]))
    return -jnp.linalg.solve(rows[:, : root.size], rows[:, root.size :])


def implicit(residual: Residual, parameters: PyTree, root: Vector) -> Vector:
    """Return a known root x of F = `residual(parameters, x)`, with its derivatives of any order.

    By the implicit function theorem, dx = −(∂F/∂x)⁻¹ (∂F/∂parameters) d(parameters). `residual`
    must not close over traced values. It is only traced if a derivative is asked for.
    """
    template, arrays = flattened(parameters)

    def slope(root: Array, leaves: list[Array], moves: list[Array | None]) -> Array:
        flags = template.filled([move is not None for move in moves])
        whole = template.filled(list(map(jnp.asarray, leaves)))
        flags = jax.tree.map(lambda x, flag: eqx.is_array(x) and flag, whole, flags)
        changes = [move.ravel().astype(root.dtype) for move in moves if move is not None]
        sensitivity = _sensitivity(residual, *eqx.partition(whole, flags), root)
        return jnp.matmul(sensitivity, jnp.concatenate(changes), precision="highest")

    return _root.bind(jax.lax.stop_gradient(root), *arrays, slope=slope)


def without_last(jacobian: Array) -> Array:
    """Return the Jacobian of the other unknowns, when the last one always solves its equation.

    It is the Schur complement of the last diagonal entry.
    """
    return jacobian[:-1, :-1] - jacobian[:-1, -1:] * jacobian[-1:, :-1] / jacobian[-1, -1]


def is_stable(jacobian: Array) -> Array:
    """Return whether no small deviation grows under dx/dt = residual, which has this Jacobian.

    The test is that every coefficient of the characteristic polynomial is positive, so that no real
    eigenvalue is. The coefficients come from the recursion of Faddeev and LeVerrier.
    """
    identity = jnp.eye(len(jacobian))
    matrix, product, stable = jacobian - _NEUTRAL * identity, identity, jnp.array(True)
    for k in range(1, len(jacobian) + 1):
        product = jnp.sum(matrix[:, :, None] * product[None], axis=1)
        coefficient = -jnp.trace(product) / k
        product, stable = product + coefficient * identity, stable & (coefficient > 0)
    return stable


def eigenvalues_of_two(matrix: Array) -> Array:
    """Return the real parts of a 2 × 2 matrix's eigenvalues, in increasing order."""
    (a, b), (c, d) = matrix
    square = (a - d) ** 2 / 4 + b * c
    half_gap = jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0)
    return (a + d) / 2 + jnp.array([-1.0, 1.0]) * half_gap
