"""Bisection with a fixed number of steps, elementwise.

The one Newton driver, and the safeguards that keep its steps sound.

Derivatives of a root, by the implicit function theorem.

The rule belongs to a primitive of its own. JAX drops a `custom_jvp` when it hoists constants out of
a `scan`, and a second derivative through that loop is then silently wrong.

The linear stability of a fixed point, from a small Jacobian.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.flatten_util import ravel_pytree
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxsl.backend.compiling import compiled, flattened, is_traced
from jaxsl.backend.loops import iterate


def bisect(below: Callable[[Array], Array], lower: Array, upper: Array, steps: int) -> Array:
    """Where `below` turns false, elementwise, to (upper − lower)/2^steps; or the nearer end."""

    def halve(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        x, move = carry
        return jnp.where(below(x), x + move, x - move), move / 2

    lower, upper = jax.lax.stop_gradient((lower, upper))
    return jax.lax.fori_loop(0, steps, halve, ((lower + upper) / 2, (upper - lower) / 4))[0]


Vector = Float[Array, " n"]
# By default no step changes a coordinate by more. Coordinates are logarithms, or of order one.
_LONGEST_STEP = 2.0
# For each order of difference: the step at which rounding is as large as its error, and its
# weights.
_DIFFERENCES = {1: (1e-6, (1.0,)), 2: (1e-5, (2.0, -0.5))}
# Newton's last step at a root that is reported. The error left is about its square.
EXACT = 1e-7


class Linearized(NamedTuple):
    """The equations at a point, and anything else that came with their derivatives."""

    residual: Array
    jacobian: Array
    extra: Any = None


# From a point to the residual, and anything else, which a search keeps in `Linearized.extra`.
Equations = Callable[[Vector], tuple[Array, Any]]
Linearizer = Callable[[Equations, Vector], Linearized]


def _size(x: Array) -> Array:
    return jnp.max(jnp.abs(x))


class Safeguard(eqx.Module):
    """What a search remembers, and how it turns Newton's step into the step to take."""

    @property
    @abc.abstractmethod
    def size(self) -> Array:
        """Of the latest step. The tolerance applies to it."""

    @abc.abstractmethod
    def step(self, x: Array, here: Linearized) -> tuple[Array, Self]:
        """The next point to try."""


class Halving(Safeguard):
    """Steps are halved while they land on NaN, or further from the root.

    Distance is measured by the old Jacobian's next step (Deuflhard's natural monotonicity test),
    which unlike the residual does not depend on how the equations are scaled.
    """

    base: Vector  # the last point that was an improvement
    jacobian: Float[Array, "n n"]
    direction: Vector  # the full Newton step from there
    share: Float[Array, ""]  # of that step, now being tried
    longest: float = eqx.field(static=True)

    @classmethod
    def at(cls, guess: Vector, longest: float = _LONGEST_STEP) -> Self:
        identity, unknown = jnp.eye(guess.size, dtype=guess.dtype), jnp.full_like(guess, jnp.inf)
        return cls(guess, identity, unknown, jnp.ones((), guess.dtype), longest)

    @property
    def size(self) -> Array:
        return _size(self.direction)

    def step(self, x: Array, here: Linearized) -> tuple[Array, Self]:
        jacobians, residuals = jnp.stack([here.jacobian, self.jacobian]), jnp.stack([here[0]] * 2)
        new, old = -jnp.linalg.solve(jacobians, residuals[..., None])[..., 0]
        better = jnp.isfinite(new).all() & (_size(old) < self.size)
        share = jnp.minimum(1, self.longest / _size(new))
        accepted = type(self)(x, here.jacobian, new, share, self.longest)
        shortened = eqx.tree_at(lambda guard: guard.share, self, self.share / 2)
        guard = jax.tree.map(lambda a, b: jnp.where(better, a, b), accepted, shortened)
        return guard.base + guard.share * guard.direction, guard


class Bracket(Safeguard):
    """For a rising function of one variable: bisect if a step leaves the bracket or is too long."""

    lower: Float[Array, ""]
    upper: Float[Array, ""]
    last: Float[Array, ""]  # the length of the latest step

    @property
    def size(self) -> Array:
        return self.last

    def step(self, x: Array, here: Linearized) -> tuple[Array, Self]:
        below = here.residual < 0
        lower, upper = jnp.where(below, x, self.lower), jnp.where(below, self.upper, x)
        new = x - here.residual / here.jacobian
        trusted = (new >= lower) & (new <= upper) & (jnp.abs(new - x) < 0.8 * self.size)
        new = jnp.where(trusted, new, (lower + upper) / 2)
        return new, type(self)(lower, upper, jnp.abs(new - x) + 0 * here.residual)


class Root(NamedTuple):
    """Where Newton's method stopped, and the equations at the point before."""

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
    """Newton's method. It converges when a step is within `tolerance`.

    That step is still taken, so the error left is about its square.
    """

    def step(state: tuple[Array, Safeguard, Linearized]) -> tuple[Array, Safeguard, Linearized]:
        here = linearize(state[0])
        return *state[1].step(state[0], here), here

    def finished(state: tuple[Array, Safeguard, Linearized], _: Array) -> Array:
        return ~((state[1].size >= tolerance) & jnp.isfinite(state[0]).all())

    linearize = jax.jit(linearize)  # which is then traced once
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
    jacobian: Any = sum(weight / step * one for weight, one in zip(weights, changes, strict=True))
    return Linearized(values[0], jacobian.T, jax.tree.map(lambda y: y[0], extra))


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


def rising_root(
    f: Callable[[Array], Array],
    lower: Array,
    upper: Array,
    guess: Array,
    tolerance: float = 1e-8,
    wanted: ArrayLike = True,
) -> Root:
    """The zero of a rising f, or the nearer end if f keeps its sign. If not `wanted`, the guess."""
    size = jnp.where(wanted, jnp.inf, 0)
    bracket = Bracket(*(jnp.asarray(x, guess.dtype) for x in (lower, upper, size)))
    return drive(
        lambda x: Linearized(*jax.jvp(f, (x,), (jnp.ones_like(x),))), guess, bracket, tolerance, 80
    )


Residual = Callable[[Any, Vector], Vector]
# From a root, the parameters, and their tangents (None for 0), to the tangent of the root.
Slope = Callable[[Array, list[Array], list[Any]], Array]
# For up to this many parameters, one forward pass gives the whole Jacobian.
_MOST_FORWARD = 16

_root = Primitive("implicit_root")
_root.def_impl(lambda root, *_, slope: root)
_root.def_abstract_eval(lambda root, *_, slope: root)
mlir.register_lowering(_root, lambda _, root, *leaves, slope: [root])


def _jvp(primals: Any, tangents: Any, *, slope: Slope) -> tuple[Array, Array]:
    root = _root.bind(*primals, slope=slope)
    moves = [None if isinstance(one, ad.Zero) else one for one in tangents[1:]]
    if all(move is None for move in moves):
        return root, jnp.zeros_like(root)
    return root, slope(root, list(primals[1:]), moves)


def _batch(arguments: Any, axes: Any, *, slope: Slope) -> tuple[Array, int]:
    size = next(x.shape[axis] for x, axis in zip(arguments, axes, strict=True) if axis is not None)
    mapped = [batching.bdim_at_front(*pair, size) for pair in zip(arguments, axes, strict=True)]
    return _root.bind(*mapped, slope=jax.vmap(slope)), 0


ad.primitive_jvps[_root] = _jvp
batching.primitive_batchers[_root] = _batch


@compiled
def _sensitivity(residual: Residual, moving: Any, fixed: Any, root: Vector) -> Array:
    """Return the derivatives of a root in the numbers of `moving`, which `fixed` completes."""
    flat, unravel = ravel_pytree(moving)

    def at(x: Array) -> Array:
        return residual(
            eqx.combine(unravel(x[root.size :].astype(flat.dtype)), fixed), x[: root.size]
        )

    jacobian = jax.jacfwd if flat.size <= _MOST_FORWARD else jax.jacrev
    rows = jacobian(at)(jnp.concatenate([root, flat.astype(root.dtype)]))
    return -jnp.linalg.solve(rows[:, : root.size], rows[:, root.size :])


def implicit(residual: Residual, parameters: Any, root: Vector) -> Vector:
    """Return a known root of `residual(parameters, ·)`, with its derivatives of any order.

    `residual` must not close over traced values. It is only traced if a derivative is asked for.
    """
    template, arrays = flattened(parameters)

    def slope(root: Array, leaves: list[Array], moves: list[Any]) -> Array:
        flags = template.filled([move is not None for move in moves])
        whole = template.filled(list(map(jnp.asarray, leaves)))
        flags = jax.tree.map(lambda x, flag: eqx.is_array(x) and flag, whole, flags)
        change = jnp.concatenate(
            [move.ravel().astype(root.dtype) for move in moves if move is not None]
        )
        return jnp.matmul(
            _sensitivity(residual, *eqx.partition(whole, flags), root), change, precision="highest"
        )

    if not is_traced(arrays):
        return jax.lax.stop_gradient(root)
    return _root.bind(jax.lax.stop_gradient(root), *arrays, slope=slope)


# A rate of growth below this is rounding, and not an instability.
_NEUTRAL = 1e-6


def without_last(jacobian: Array) -> Array:
    """Return the Jacobian of the other unknowns, when the last one follows them at once."""
    return jacobian[:-1, :-1] - jacobian[:-1, -1:] * jacobian[-1:, :-1] / jacobian[-1, -1]


def is_stable(jacobian: Array) -> Array:
    """Return whether no small deviation grows under dx/dt = residual, which has this Jacobian.

    If every coefficient of the characteristic polynomial is positive, no eigenvalue is. They come
    from the recursion of Faddeev and LeVerrier.
    """
    identity = jnp.eye(len(jacobian))
    matrix, product, stable = jacobian - _NEUTRAL * identity, identity, jnp.array(True)
    for k in range(1, len(jacobian) + 1):
        product = jnp.sum(matrix[:, :, None] * product[None], axis=1)
        coefficient = -jnp.trace(product) / k
        product, stable = product + coefficient * identity, stable & (coefficient > 0)
    return stable


def eigenvalues_of_two(matrix: Array) -> Array:
    """Return a 2 × 2 matrix's eigenvalues in increasing order. A complex pair gives its real
    part."""
    (a, b), (c, d) = matrix
    square = (a - d) ** 2 / 4 + b * c
    half_gap = jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0)
    return (a + d) / 2 + jnp.array([-1.0, 1.0]) * half_gap
