"""What a channel from a field to a target has to provide, and what it gets for free."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxsl.models.declared import drop_stale_shortcuts
from jaxsl.models.parameters import Parameter, describe
from jaxsl.numerics.averages import Layer
from jaxsl.numerics.derivatives import slope_and_curvature

# From ω, V and y to g and ∂g/∂ω.
Response = Callable[[Array, Array, Array], tuple[Array, Array]]


class Outcomes(NamedTuple):
    """What a target can be. `values` lists the classes."""

    kind: Literal["real", "positive", "counts", "classes"]
    values: tuple[float, ...] = ()


class Channel(eqx.Module):
    """The probability ψ(y | z) of a pattern's target y, given its field z = x·w/√N − b.

    A subclass defines `log_weight`, and `draw` if it is to teach or to predict. The rest is
    optional. Each method is elementwise, and y may be one target for all of z.

    Attributes:
        log_concave: log ψ is concave in z, so that a concave prior leaves one mode.
        additive: ψ depends only on y − z, so that `fit` may centre the targets.
        mirror_symmetric: ψ(y | −z) = ψ(y | z). It is probed if it is not declared.
        needs_quadrature: its own `log_partition` is a costly sum, which the theory tabulates.
        self_described: a subclass that redefines ψ loses this class's closed forms and claims.
        target_shape: that of one row's target.
    """

    log_concave: ClassVar[bool] = False
    additive: ClassVar[bool] = False
    mirror_symmetric: ClassVar[bool] = False
    needs_quadrature: ClassVar[bool] = False
    self_described: ClassVar[bool] = False
    target_shape: ClassVar[tuple[int, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        forms = "log_partition", "breaks", "layers", "draw", "moments", "cdf"
        claims = "log_concave", "mirror_symmetric", "gaussian_noise", "only_walls", "outcomes"
        drop_stale_shortcuts(cls, ("log_weight", "support"), (*forms, *claims, "additive"))
        sources = "log_weight", "support", "log_partition", "response"
        drop_stale_shortcuts(cls, sources, ("response", "tabulated_response"))

    @abc.abstractmethod
    def log_weight(self, z: Array, y: Array) -> Array:
        """log ψ(y | z). It is only called on the support."""

    def draw(self, key: PRNGKeyArray, z: Array) -> Array:
        """A target for each field."""
        raise ValueError(f"{self!r} can neither teach nor predict: it has no draw(key, z).")

    def support(self, y: Any) -> tuple[Parameter, Parameter]:
        """The closed interval of z outside which ψ = 0. An end that is always open is ±math.inf."""
        return -math.inf, math.inf

    def breaks(self, y: Any) -> tuple[Parameter, ...]:
        """The z inside the support where ψ jumps or bends sharply, in increasing order.

        Without it, ψ is probed for those at z = 0 and at z = y.
        """
        return ()

    def log_partition(self, omega: Array, variance: Array, y: Array) -> Array:
        """log Z(y, ω, V) = log ∫ N(z; ω, V) ψ(y | z) dz. Without it, that is a quadrature."""
        raise NotImplementedError

    def response(self, omega: Array, variance: Array, y: Array) -> tuple[Array, Array]:
        """g = ∂ log Z/∂ω and ∂g/∂ω, for a channel that has `log_partition`."""
        return slope_and_curvature(lambda x: self.log_partition(x, variance, y), omega)

    def tabulated_response(self) -> Response | None:
        """Return a quicker form of `response` as an `equinox.Module`, if SL can repay its cost."""
        return None

    def layers(self, variance: Array, y: Array) -> list[Layer]:
        """Each ω near which log Z bends, with the width of the bend. Without it, the breaks."""
        raise NotImplementedError

    def target_layers(self) -> list[Layer]:
        """Each y near which ψ bends at every z, with the width of the bend."""
        return []

    def width(self, y: Any) -> Parameter | None:
        """How finely this target pins its field down, if that is known. SL has to get finer."""
        return None

    @property
    def gaussian_noise(self) -> Parameter | None:
        """σ, if ψ is N(y; z, σ²)."""
        return None

    @property
    def only_walls(self) -> bool:
        """Whether ψ is constant on its support."""
        return False

    @property
    def outcomes(self) -> Outcomes | None:
        """What a target can be. By default that is read off `draw`."""
        return None

    def check_targets(self, y: np.ndarray) -> None:
        """Refuse a target that it cannot have. None is NaN."""
        refuse_rows(y, ~np.isfinite(y), f"{self!r} needs finite targets")

    def moments(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance of y, in NumPy. Without this, predictions use `draw`."""
        raise NotImplementedError

    def cdf(self, z: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The probability of a target up to y, in NumPy. It goes with `moments`."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return describe(self)


def refuse_rows(y: np.ndarray, bad: np.ndarray, why: str) -> None:
    """Name the first of the targets that are bad, if there is one."""
    if bad.any():
        row = int(np.argwhere(bad)[0, 0])
        shown = ", ".join(f"{x:.12g}" for x in np.ravel(y[row])).replace("nan", "NaN")
        raise ValueError(f"targets[{row}] is {f'({shown})' if y.ndim > 1 else shown}, but {why}.")
