"""Expectation propagation on the sphere, with a site for each pattern and the full covariance.

Each factor ψ(s) is replaced by exp(νs − τs²/2), and the sphere by exp(−λ‖w‖²/2). The sites are
fitted all at once, so that each stability has the mean and the variance that its own factor would
give it among the sites of the others (Minka, arXiv 1301.2294). It runs once for all chains, on the
host and in float64, because the widths of real data can span ten orders of magnitude.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import optimize

from jaxsl.models.factor import Factor
from jaxsl.models.parameters import cast

# The sites have settled once no stability would move by more than this, in standard deviations.
# The moves that use them are exact anyway, so more digits would buy nothing.
_TOLERANCE, _MOST_ITERATIONS = 0.05, 120
# The share of each update that is taken. It is cut while successive updates oppose each other.
_LONGEST_STEP, _SHORTEST_STEP = 0.6, 0.05
# Up to this trace, the precision matrix keeps enough digits. Past it, its root is used instead.
_WELL_SCALED = 1e10
# Sites this much weaker than the marginal that they act on are left out of the precision.
_IDLE = 1e-6
# A stability this narrow beside the terms of its sum is lost in float32. It happens where the
# constraints leave no room.
_COLLAPSED = 1e-8


class Approximation(NamedTuple):
    """A Gaussian, in the coordinates of the rows.

    Attributes:
        variances: along the `axes`, which are columns.
        free_variance: along each direction that the coordinates leave out.
        collapsed: the variance of a stability fell to nothing.
    """

    mean: Float[np.ndarray, " r"]
    axes: Float[np.ndarray, "r r"]
    variances: Float[np.ndarray, " r"]
    free_variance: float
    iterations: int = 0
    converged: bool = False
    collapsed: bool = False


def _spectrum(root: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues and eigenvectors of rootᵀ·root."""
    if np.vdot(root, root) < _WELL_SCALED:
        values, axes = np.linalg.eigh(root.T @ root)
        return np.maximum(values, 0), axes
    _, values, axes = np.linalg.svd(np.linalg.qr(root, mode="r"))
    return np.pad(values**2, (0, len(axes) - len(values))), axes.T


def _on_sphere(root: np.ndarray, field: np.ndarray, n: int) -> Approximation:
    """The Gaussian of these sites, with the λ that makes the mean of ‖w‖² equal to n."""
    values, axes = _spectrum(root)
    field, free = field @ axes, n - len(field)
    excess = values if free else values - values.min()  # λ may be negative

    def surplus(log_least: float) -> float:
        variances = 1 / (excess + np.exp(log_least))
        return np.log(np.sum((field * variances) ** 2 + variances) + free / np.exp(log_least))

    ends = np.log([0.5 / n, 2 + 2 * np.linalg.norm(field)])
    least = np.exp(optimize.brentq(lambda x: surplus(x) - np.log(n), *ends))
    variances = 1 / (excess + least)
    return Approximation(axes @ (field * variances), axes, variances, 1 / least)


@eqx.filter_jit
def _response(factor: Factor, mean: Any, variance: Any) -> tuple[Array, Array]:
    return factor.response(mean, variance)


def _fitted_sites(factor: Factor, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """τ and ν for these cavities. Where ψ is not log-concave, τ stops at 0."""
    with jax.enable_x64(True):
        force, curvature = map(np.asarray, _response(*cast((factor, mean, variance), jnp.float64)))
    precision = np.maximum(-curvature / np.maximum(1 + variance * curvature, 1e-8), 0)
    return np.stack([precision, force + precision * (mean + variance * force)])


def propagate(factor: Factor, rows: Float[np.ndarray, "m r"], n: int) -> Approximation:
    """The Gaussian for stabilities rows·w, where w has n − r further coordinates.

    No row may be all zero.
    """
    sites, last = np.zeros((2, len(rows))), np.zeros((2, len(rows)))
    step, active = _LONGEST_STEP, sites[0] > 0
    lengths = np.einsum("mr,mr->m", rows, rows)
    for iteration in range(1, _MOST_ITERATIONS + 1):
        precision, field = sites
        found = _on_sphere(np.sqrt(precision[active, None]) * rows[active], field @ rows, n)
        found = found._replace(iterations=iteration)
        root = found.axes * np.sqrt(found.variances)
        whitened = rows @ root
        mean, variance = rows @ found.mean, np.einsum("mr,mr->m", whitened, whitened)
        terms = np.einsum("mr,mr,r->m", rows, rows, found.mean**2 + np.sum(root**2, axis=1))
        if np.any(variance < _COLLAPSED**2 * (terms + _COLLAPSED**2 * lengths)):
            return found._replace(collapsed=True)

        # No stability on the sphere can vary by more than n‖x‖².
        cavity = variance / np.maximum(1 - precision * variance, variance / (n * lengths))
        update = _fitted_sites(factor, mean + cavity * (precision * mean - field), cavity) - sites
        update = np.where(np.isfinite(update).all(axis=0), update, 0)
        move = np.stack([update[0] * variance, (update[1] - update[0] * mean) * np.sqrt(variance)])
        if np.abs(move).max(initial=0) < _TOLERANCE and iteration > 1:
            return found._replace(converged=True)
        opposed = np.vdot(move, last) < -0.3 * np.linalg.norm(move) * np.linalg.norm(last)
        step = np.clip(step * (0.6 if opposed else 1.15), _SHORTEST_STEP, _LONGEST_STEP)
        sites, last = sites + step * update, move
        active = sites[0] * variance > _IDLE
    return found
