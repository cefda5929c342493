"""How a solver says what happened."""

from enum import IntEnum
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

Tree = TypeVar("Tree")


class Status(IntEnum):
    """Outcomes of a solver. Those below `FAILED` have a value."""

    CONVERGED = 0
    UNSTABLE = 1
    UPPER_BOUND = 2
    ALWAYS_PEAKED = 3
    CONTINUOUS = 4
    FAILED = 10
    NO_ROOM = 11
    TURNED_BACK = 12
    CONDENSED = 13
    QUADRATURE = 14
    NOT_BEFORE_CAPACITY = 15
    NEVER = 16
    DAT_COMES_FIRST = 17
    NO_CAPACITY = 18
    NO_RECOVERY = 19
    AT_THE_EDGE = 20
    UNSTABLE_UNDILUTED = 21


_REASONS = {
    Status.CONVERGED: "converged",
    Status.UNSTABLE: (
        "converged, but replica symmetry is unstable here, so the values are only an estimate"
    ),
    Status.UPPER_BOUND: (
        "converged, but the problem is not convex, so the replica-symmetric capacity is only an "
        "upper bound"
    ),
    Status.ALWAYS_PEAKED: (
        "converged: the threshold is exactly 0, because the factor is too abrupt at its edge, and "
        "φ_t has a peak at q = 1 at every α > 0"
    ),
    Status.CONTINUOUS: "converged: the transition is continuous, so this is the dAT point",
    Status.FAILED: "did not converge: Newton's method found no saddle point",
    Status.NO_ROOM: (
        "no saddle point: the overlap reaches 1 first, so α is at or beyond the replica-symmetric "
        "capacity"
    ),
    Status.TURNED_BACK: (
        "no saddle point: the branch turns back at a spinodal point before it gets here; with a "
        "teacher that the prior can match, only perfect recovery remains"
    ),
    Status.CONDENSED: (
        "no saddle point: the branch ends where the sphere's multiplier reaches 0, and beyond it "
        "the norm condenses on a few weights"
    ),
    Status.QUADRATURE: (
        "did not converge: the quadrature is not accurate here. Raise `resolution`, and if the "
        "factor has a kink or a jump, list it in `breaks`"
    ),
    Status.NOT_BEFORE_CAPACITY: (
        "this threshold does not exist: the overlap reaches 1, at capacity, before it is met"
    ),
    Status.NEVER: "this threshold does not exist: it is not met anywhere along the branch",
    Status.DAT_COMES_FIRST: (
        "this threshold does not exist: replica symmetry breaks continuously, at the dAT point, "
        "before it is met"
    ),
    Status.NO_CAPACITY: (
        "this threshold does not exist: the factor is soft, or the teacher is a solution, so there "
        "are samples at every α"
    ),
    Status.NO_RECOVERY: (
        "this threshold does not exist: perfect recovery needs discrete weights, and a noiseless "
        "teacher that is itself a solution"
    ),
    Status.UNSTABLE_UNDILUTED: "this threshold does not exist: the replicon is unstable at h = 0",
    Status.AT_THE_EDGE: (
        "did not converge: the threshold is set closer to q = 1 than float64 can resolve"
    ),
}


def words(status: Any) -> Any:
    """The reason for a status, or nested lists of them for an array."""
    return np.vectorize(lambda code: _REASONS[Status(code)], otypes=[object])(status).tolist()


def first_of(*cases: tuple[Any, Any], otherwise: Any = Status.CONVERGED) -> Int[Array, ""]:
    """The status of the first case whose condition holds."""
    status = jnp.asarray(otherwise, jnp.int32)
    for condition, code in reversed(cases):
        status = jnp.where(condition, jnp.asarray(code, jnp.int32), status)
    return status


def succeeded(status: Any) -> Any:
    """Whether there is a value."""
    return status < int(Status.FAILED)


def or_nan(status: Array, values: Tree) -> Tree:
    """The values, or NaN after a failure. It is a product, so that derivatives are NaN too."""
    mask = jnp.where(succeeded(status), 1.0, jnp.nan)
    return jax.tree.map(lambda x: x * mask, values)


class Solved(eqx.Module):
    """The base of every solver's result. Where there is no solution, its values are NaN."""

    _status: Any = eqx.field(repr=False)

    @property
    def converged(self) -> Any:
        """Whether the values are a solution."""
        return succeeded(self._status)

    @property
    def reason(self) -> Any:
        """What happened, in words; a list for a batch. Not available under a transformation."""
        return words(self._status)

    def __repr__(self) -> str:
        if not isinstance(self._status, np.generic | np.ndarray):
            return f"{type(self).__name__}(...)"
        shown = {name: value for name, value in vars(self).items() if name[0] != "_"}
        shown |= {"converged": self.converged, "reason": repr(self.reason)}
        rows = "".join(f"  {name}={value},\n" for name, value in shown.items() if value is not None)
        return f"{type(self).__name__}(\n{rows})"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.__repr__ = Solved.__repr__  # type: ignore[method-assign]
