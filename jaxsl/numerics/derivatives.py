"""Derivatives of elementwise functions.

Derivatives, forward and in reverse, of loops that stop when they have converged.

JAX cannot reverse such a loop. So it is run on constants, and these functions give its result the
derivative afterwards. Without a derivative they cost nothing.

Reverse derivatives in a few numbers, by forward mode, which keeps nothing of a long path.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from jaxsl.backend.compiling import is_traced
from jaxsl.backend.loops import iterate


def slope(f: Callable[[Array], Array], x: Array) -> Array:
    """f′(x), for an f that acts on each element of x alone."""
    return jax.jvp(f, (x,), (jnp.ones_like(x),))[1]


def slope_and_curvature(f: Callable[[Array], Array], x: Array) -> tuple[Array, Array]:
    """f′(x) and f″(x), for an f that acts on each element of x alone."""
    return jax.jvp(lambda x: slope(f, x), (x,), (jnp.ones_like(x),))


def value_and_slopes(f: Callable[[Array], Array], x: Array) -> tuple[Array, Array, Array]:
    """Return f(x), f′(x) and f″(x), for an f that acts on each element of x alone."""
    ones = jnp.ones_like(x)
    (value, first), (_, second) = jax.jvp(lambda x: jax.jvp(f, (x,), (ones,)), (x,), (ones,))
    return value, first, second


@jax.custom_jvp
def softplus(x: Array) -> Array:
    """log(1 + eˣ). Unlike that of `jax.nn.softplus`, its slope does not need its value."""
    if x.dtype != jnp.float32:
        return jax.nn.softplus(x)
    # log(1 + e) = 2 atanh(e/(2 + e)). This series is as accurate as XLA's log1p, and twice as fast.
    small = jnp.exp(-jnp.abs(x))
    z, series = small / (2 + small), jnp.zeros_like(x)
    for power in range(13, 0, -2):
        series = series * (z * z) + 2 / power
    return jnp.maximum(x, 0) + z * series


softplus.defjvps(lambda tangent, _, x: jax.nn.sigmoid(x) * tangent)


Tree = TypeVar("Tree")
Step = Callable[[Any, Any], Any]  # from the parameters and a state to the next state
# A reverse derivative keeps so many states of a loop, and retraces the others from them.
_KEPT = 8
# The derivative of a fixed point is iterated to this relative change in mean square.
_TOLERANCES, _MOST_ITERATIONS = {"float32": 1e-9, "float64": 1e-16}, 2000


def constant(tree: Tree) -> Tree:
    """The tree with no derivatives."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, tree)


@eqx.filter_custom_jvp
def _refusing(tree: Any, *, why: str) -> Any:
    return tree


@_refusing.def_jvp
def _refuse(primals: Any, tangents: Any, *, why: str) -> Any:
    if jax.tree.leaves(tangents):
        raise TypeError(why)
    return primals[0], tangents[0]


def without_derivative(tree: Tree, why: str) -> Tree:
    """The same tree. A derivative that is taken through it raises TypeError, with this message."""
    return _refusing(tree, why=why) if is_traced(tree) else tree


def _linear(
    forward: Callable[[Any], Any], backward: Callable[[Any], Any], x: Any, like: Any
) -> Any:
    """`forward(x)`, which is shaped `like` this, and has the transpose `backward`.

    JAX's one public way to give a transpose that also has a rule for `vmap` is a linear solve. That
    must be square, so it takes (x, 0) to (0, y).
    """
    no_x, no_y = jax.tree.map(jnp.zeros_like, (x, like))
    solve, transposed = lambda _, b: (no_x, forward(b[0])), lambda _, b: (backward(b[1]), no_y)
    # JAX transposes it only if every entry depends on x, so each is given a zero that does.
    zero = sum(jnp.where(False, leaf.ravel()[0], 0) for leaf in jax.tree.leaves(x) if leaf.size)
    given = jax.tree.map(lambda leaf: leaf + jnp.asarray(zero, leaf.dtype), (x, no_y))
    return jax.lax.custom_linear_solve(lambda b: b, given, solve, transposed)[1]


class _Linearized:
    """A step as a function of what has tangents: some of its parameters, and the state's floats."""

    def __init__(self, step: Step, primals: Any, moves: Any) -> None:
        why = "The sampler and message passing have first derivatives only."
        parameters, start, self.end = without_derivative(primals, why)
        moved = jax.tree.map(lambda _, move: move is not None, parameters, moves, is_leaf=_is_none)
        self.moving, self.fixed = eqx.partition(parameters, moved, is_leaf=_is_none)
        self.step, self.start, self.floats = step, start, eqx.filter(self.end, eqx.is_inexact_array)

    def at(self, state: Any) -> tuple[Callable[[Any, Any], Any], tuple[Any, Any]]:
        floats, rest = eqx.partition(state, eqx.is_inexact_array)

        def function(moving: Any, floats: Any) -> Any:
            new = self.step(eqx.combine(moving, self.fixed), eqx.combine(floats, rest))
            return eqx.filter(new, eqx.is_inexact_array)

        return function, (self.moving, floats)

    def advanced(self, state: Any, steps: Array | int) -> Any:
        """Return the state after so many further steps."""
        parameters = eqx.combine(self.moving, self.fixed)
        return jax.lax.fori_loop(0, steps, lambda _, x: self.step(parameters, x), state)

    def retracer(self, count: Array) -> Callable[[Array], Any]:
        """Return a function from each of `count` iterations to the state that it started from."""
        stride = jnp.maximum(-(-count // _KEPT), 1)

        def keep(slot: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            state = self.advanced(carry[0], stride)
            return state, jax.tree.map(lambda kept, x: kept.at[slot].set(x), carry[1], state)

        first = jax.tree.map(lambda x: jnp.broadcast_to(x, (_KEPT, *jnp.shape(x))), self.start)
        kept = jax.lax.fori_loop(1, -(-count // stride), keep, (self.start, first))[1]
        return lambda index: self.advanced(
            jax.tree.map(lambda x: x[index // stride], kept), index % stride
        )


def _is_none(x: Any) -> bool:
    return x is None


def _added(a: Any, b: Any) -> Any:
    return jax.tree.map(jnp.add, a, b)


@eqx.filter_custom_jvp
def _iterated(given: tuple[Any, Any, Any], count: Array, *, step: Step) -> Any:
    return given[2]


@_iterated.def_jvp
def _iterated_jvp(primals: Any, tangents: Any, *, step: Step) -> Any:
    (given, count), ((moves, first, _), _) = primals, tangents
    line = _Linearized(step, given, moves)
    first = eqx.combine(first, jax.tree.map(jnp.zeros_like, line.floats))

    def forward(x: Any) -> Any:
        def one(_: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
            change = jax.jvp(*line.at(carry[0]), (x[0], carry[1]))[1]
            return line.advanced(carry[0], 1), change

        return jax.lax.fori_loop(0, count, one, (line.start, x[1]))[1]

    def backward(weights: Any) -> Any:
        before = line.retracer(count)

        def one(index: Array, carry: Any) -> Any:
            function, point = line.at(before(count - 1 - index))
            own, earlier = jax.vjp(function, *point)[1](carry[1])
            return _added(carry[0], own), earlier

        return jax.lax.fori_loop(
            0, count, one, (jax.tree.map(jnp.zeros_like, line.moving), weights)
        )

    return given[2], _linear(forward, backward, (moves, first), line.floats)


def iterated(step: Step, parameters: Any, start: Tree, count: Array, end: Tree) -> Tree:
    """`end`, which `count` steps made of `start`. `step` must not close over traced values."""
    return _iterated((parameters, start, end), count, step=step)


def _series(term: Callable[[Any], Any], first: Any) -> Any:
    """Return first + term(first) + term(term(first)) + ..., or NaN if that does not converge."""
    largest = jnp.max(jnp.stack([jnp.abs(x).max(initial=0) for x in jax.tree.leaves(first)]))
    unit = jnp.where(largest > 0, largest, 1)  # or the squares could leave float32's range

    def size(tree: Any) -> Array:
        return jnp.sum(jnp.stack([jnp.sum((x / unit) ** 2) for x in jax.tree.leaves(tree)]))

    def more(carry: Any) -> Any:
        latest = term(carry[1])
        return _added(carry[0], latest), latest

    def enough(carry: Any, _: Array) -> Array:
        total = size(carry[0])
        return ~(size(carry[1]) > _TOLERANCES[total.dtype.name] * total)

    (total, _), _, finished = iterate(more, enough, (first, first), _MOST_ITERATIONS)
    return jax.tree.map(lambda x: jnp.where(finished & (size(total) < jnp.inf), x, jnp.nan), total)


@eqx.filter_custom_jvp
def _settled(given: tuple[Any, Any, Any], *, step: Step) -> Any:
    return given[2]


@_settled.def_jvp
def _settled_jvp(primals: Any, tangents: Any, *, step: Step) -> Any:
    (given,), ((moves, _, _),) = primals, tangents
    line = _Linearized(step, given, moves)
    function, (moving, floats) = line.at(line.end)
    push = jax.jvp(lambda moving: function(moving, floats), (moving,), (moves,))[1]
    term = jax.linearize(lambda floats: function(moving, floats), floats)[1]
    back = jax.linear_transpose(term, floats)
    forward, backward = lambda x: _series(term, x), lambda y: _series(lambda z: back(z)[0], y)
    return given[2], _linear(forward, backward, push, floats)


def settled(step: Step, parameters: Any, point: Tree) -> Tree:
    """A stable fixed point of `step`, with its implicit derivative in the parameters."""
    return _settled((parameters, None, point), step=step)


@jax.custom_jvp
def derivative_only_if(converged: Array, value: Array) -> Array:
    """Return `value`, whose derivative is NaN along each leading index that has not `converged`.

    In reverse mode, an entry that the result does not depend on spoils nothing.
    """
    return value


@derivative_only_if.defjvp
def _derivative_only_if_jvp(primals: Any, tangents: Any) -> Any:
    (converged, value), (_, change) = primals, tangents
    good = converged.reshape(converged.shape + (1,) * (value.ndim - converged.ndim))
    forward, backward = (
        lambda x: jnp.where(good, x, jnp.nan),
        lambda y: jnp.where(good | (y == 0), y, jnp.nan),
    )
    return value, _linear(forward, backward, change, value)


# Each number costs about one more run. Past so many, going back along the path is faster.
_FEW = 2


@eqx.filter_custom_jvp
def _applied(given: tuple[Any, ...], *, function: Callable[..., Any]) -> Any:
    return function(*given)


@_applied.def_jvp
def _applied_jvp(primals: Any, tangents: Any, *, function: Callable[..., Any]) -> Any:
    pushed = functools.partial(eqx.filter_jvp, lambda given: function(*given), primals)
    if sum(jnp.size(x) for x in jax.tree.leaves(tangents)) > _FEW:
        return pushed(tangents)
    flat, unravel = ravel_pytree(tangents)
    units = jnp.eye(flat.size, dtype=flat.dtype)
    value, slopes = jax.vmap(lambda unit: pushed(unravel(unit)), out_axes=(None, -1))(units)
    along = functools.partial(jnp.matmul, precision="highest")
    return value, jax.tree.map(lambda x: along(x, flat.astype(x.dtype)), slopes)


def applied(function: Callable[..., Any], *given: Any) -> Any:
    """`function(*given)`. It must not close over traced values."""
    return _applied(given, function=function) if is_traced(given) else function(*given)
