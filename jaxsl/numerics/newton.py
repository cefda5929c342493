"""The one Newton driver, and derivatives of the roots that it finds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
from jaxtyping import Array, ArrayLike, Bool, Float

Vector = Float[Array, " n"]
# No step changes a coordinate by more than this. Coordinates are logarithms, or of order one.
_LONGEST_STEP = 2.0


class Root(NamedTuple):
    """Where Newton's method stopped, with the Jacobian at its last good point."""

    value: Vector
    jacobian: Float[Array, "n n"]
    converged: Bool[Array, ""]


class _State(eqx.Module):
    base: Vector  # the last point that was an improvement
    jacobian: Float[Array, "n n"]
    direction: Vector  # the full Newton step from there
    share: Float[Array, ""]  # of that step, now being tried


def _size(x: Array) -> Array:
    return jnp.max(jnp.abs(x))


class _ShorteningNewton(optx.AbstractRootFinder):
    """Newton steps that are halved while they land on NaN, or further from the root.

    Distance is measured by the old Jacobian's next step (Deuflhard's natural monotonicity test),
    which unlike the residual does not depend on how the equations are scaled.
    """

    rtol: float = 0.0
    atol: float = 0.0
    norm: Callable[[Any], Array] = _size

    def init(self, fn: Any, y: Vector, *_: Any, **__: Any) -> _State:  # type: ignore[override]
        return _State(y, jnp.eye(y.size, dtype=y.dtype), jnp.full_like(y, jnp.inf), jnp.ones(()))

    def step(  # type: ignore[override]
        self, fn: Any, y: Vector, args: Any, options: Any, state: _State, tags: Any
    ) -> tuple[Vector, _State, None]:
        jacobian, residual = jax.jacfwd(lambda y: (fn(y, args)[0],) * 2, has_aux=True)(y)
        steps = -jnp.linalg.solve(
            jnp.stack([jacobian, state.jacobian]), jnp.stack([residual, residual])[..., None]
        )[..., 0]
        better = jnp.isfinite(steps[0]).all() & (_size(steps[1]) < _size(state.direction))
        accepted = _State(y, jacobian, steps[0], jnp.minimum(1, _LONGEST_STEP / _size(steps[0])))
        shortened = _State(state.base, state.jacobian, state.direction, state.share / 2)
        state = jax.tree.map(lambda a, b: jnp.where(better, a, b), accepted, shortened)
        return state.base + state.share * state.direction, state, None

    def terminate(  # type: ignore[override]
        self, fn: Any, y: Vector, args: Any, options: Any, state: _State, tags: Any
    ) -> tuple[Array, Any]:
        hopeless = ~jnp.isfinite(y).all()  # the very first point gave NaN
        return (_size(state.direction) < options["tolerance"]) | hopeless, optx.RESULTS.successful

    def postprocess(  # type: ignore[override]
        self, fn: Any, y: Vector, aux: Any, *_: Any, **__: Any
    ) -> tuple[Vector, Any, dict[str, Any]]:
        return y, aux, {}


def newton(
    residual: Callable[[Vector], Vector], guess: Vector, tolerance: ArrayLike, max_steps: int
) -> Root:
    """Find a root with Jacobians from autodiff. Pass the result to `implicit` for derivatives.

    It converges when a step is within `tolerance`. That step is still taken, so the error left is
    about its square.
    """
    solution: Any = optx.root_find(
        lambda y, _: residual(y),
        _ShorteningNewton(),
        guess,
        options={"tolerance": jnp.asarray(tolerance)},
        max_steps=max_steps,
        throw=False,
    )
    state = solution.state
    return Root(solution.value, state.jacobian, _size(state.direction) < tolerance)


@eqx.filter_custom_jvp
def _root(inputs: tuple[Any, Vector], *, residual: Callable[[Any, Vector], Vector]) -> Vector:
    return inputs[1]


@_root.def_jvp
def _root_jvp(primals: Any, tangents: Any, *, residual: Callable[[Any, Vector], Vector]) -> Any:
    (parameters, _), (moves, _) = primals[0], tangents[0]
    root = _root(primals[0], residual=residual)
    if not jax.tree.leaves(moves):
        return root, jnp.zeros_like(root)
    _, shift = eqx.filter_jvp(lambda p: residual(p, root), (parameters,), (moves,))
    return root, -jnp.linalg.solve(jax.jacfwd(lambda x: residual(parameters, x))(root), shift)


def implicit(residual: Callable[[Any, Vector], Vector], parameters: Any, root: Vector) -> Vector:
    """A known root of `residual(parameters, ·)`, with its derivatives of any order in `parameters`.

    `residual` must not close over traced values. It is only traced if a derivative is asked for.
    """
    return _root((parameters, jax.lax.stop_gradient(root)), residual=residual)
