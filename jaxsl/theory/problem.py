"""A model with its source of labels, as the theory's pure functions take it."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.models.checks import check_factor, check_prior, refuse_what_needs_ep
from jaxsl.models.declared import defines
from jaxsl.models.factor import has_closed_form, integrate
from jaxsl.models.inferred import is_log_concave
from jaxsl.models.instance import Teacher
from jaxsl.models.integrals import integrate as integrate_prior
from jaxsl.models.model import Model, check_model
from jaxsl.models.parameters import cast, positive
from jaxsl.models.prior import Prior
from jaxsl.numerics import tilting
from jaxsl.numerics.averages import Layer
from jaxsl.numerics.compiling import compiled, is_traced
from jaxsl.numerics.convolution import NODES

# Nodes in each panel of a Gaussian average. Doubling them moves thresholds by about 1e-8.
_PANEL_NODES = 48


class Problem(eqx.Module):
    """A model and a teacher in float64, with the size of the quadrature.

    Attributes:
        one_branch: the symmetric solution is known to be unique, as it is for a quadratic log ζ
            and a log-concave factor.
    """

    model: Model
    teacher: Teacher | None
    resolution: float = eqx.field(static=True)
    one_branch: bool = eqx.field(static=True, default=False)

    def nodes(self, usual: int = _PANEL_NODES) -> int:
        """A number of nodes, scaled to this resolution."""
        return max(16, round(usual * self.resolution))

    def scaled(self, factor: float) -> "Problem":
        """The same problem with `factor` times the nodes."""
        resolution = factor * self.resolution
        model = Model(self.model.prior.with_resolution(resolution), self.model.factor)
        return Problem(model, self.teacher, resolution, self.one_branch)

    def deformed(self, strength: Array) -> "Problem":
        """The same problem, with its prior deformed by this much."""
        model = Model(self.model.prior.with_sphere_deformation(strength), self.model.factor)
        return Problem(model, self.teacher, self.resolution)

    @property
    def free_norm(self) -> bool:
        """Whether Q = ‖w‖²/N is an order parameter."""
        return not (self.model.prior.on_sphere or self.model.prior.fixed_square)

    def log_zeta(self, precision: Array, field: Array) -> Array:
        """The prior's log ζ(A, B)."""
        prior = self.model.prior
        if defines(type(prior), "log_partition"):
            return prior.log_partition(precision, field)
        return integrate_prior(prior, precision, field, self.nodes(tilting.NODES))

    def log_z(self, omega: Array, variance: Array) -> Array:
        """The factor's log Z(ω, V)."""
        factor = self.model.factor
        if has_closed_form(factor):
            return factor.log_partition(omega, variance)
        return integrate(factor, omega, variance, self.nodes(NODES))

    def factor_layers(self, variance: Array) -> list[Layer]:
        """Where log Z(·, V) bends."""
        return self.model.factor.convolution_layers(variance)

    def factor_nodes(self, layers: list[Layer]) -> int:
        """Nodes in a panel. Without layers there is one panel, and features may lie anywhere."""
        return self.nodes() if layers else 2 * self.nodes()


@compiled
def _has_layers(prior: Prior) -> bool:
    return bool(prior.layers(jnp.ones(())))


def _has_one_branch(model: Model) -> bool:
    prior, factor = model.prior, model.factor
    if not defines(type(prior), "layers") or _has_layers(prior):
        return False
    return is_log_concave(factor)


def make_problem(
    model: Model, teacher: Teacher | None, resolution: float, limit: bool = False
) -> Problem:
    """Check the arguments of a public function, and convert them. `limit` admits h = ∞."""
    check_model(model)
    if teacher is not None and not isinstance(teacher, Teacher):
        raise TypeError(f"teacher must be a jaxsl.Teacher or None, not {teacher!r}.")
    check_prior(model.prior)
    refuse_what_needs_ep(model, "The theory")
    if model.prior.weight_count:
        raise ValueError("The theory needs one prior for all weights, and not a scale for each.")
    if not (is_traced(model.factor) or has_closed_form(model.factor)):
        check_factor(model.factor)
    if model.prior.threshold_jump is not None and not limit:
        raise ValueError("h = inf is only available in theory.solve. Give a finite h.")
    resolution = float(positive("resolution", resolution))
    wide = cast(model, jnp.float64)
    return Problem(wide, cast(teacher, jnp.float64), 1.0, _has_one_branch(wide)).scaled(resolution)
