"""Expectation propagation, with a site for each pattern and the full covariance.

Each factor ψ(s) is replaced by exp(νs − τs²/2), and the prior by exp(−λ‖w‖²/2), with a site for
each weight too unless it is isotropic. The sites are fitted all at once, so that each stability has
the mean and the variance that its own factor would give it among the sites of the others (Minka,
arXiv 1301.2294). It runs once for all chains, on the host and in float64, because the widths of
real data can span ten orders of magnitude.

Under a smooth factor it starts from the Gaussian at the mode, and falls back on that.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float

from jaxsl.inference.laplace import sites_at_the_mode
from jaxsl.models.factor import Factor, is_hard
from jaxsl.models.outline import Outline, exact_moments
from jaxsl.models.parameters import cast
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.padding import padded

# The sites have settled once no stability would move by more than this, in standard deviations.
# The moves that use them are exact anyway, so more digits would buy nothing.
_TOLERANCE, _MOST_ITERATIONS = 0.05, 120
# A move of the mean along one axis counts for this share of one of a stability.
_JOINT_SHARE = 0.1
# The share of each update that is taken. It is cut while successive updates oppose each other.
_LONGEST_STEP, _SHORTEST_STEP = 0.6, 0.05
# Up to this trace, the precision matrix keeps enough digits. Past it, its root is used instead.
_WELL_SCALED = 1e10
# Sites this much weaker than the marginal that they act on are left out of the precision.
_IDLE = 1e-6
# A stability this narrow beside the terms of its sum is lost in float32. It happens where the
# constraints leave no room.
_COLLAPSED = 1e-8
# Off the sphere, λ is this over ⟨w²⟩ where the weights have sites, which may all be flat.
_LEAST_STIFFNESS = 0.05


class Approximation(NamedTuple):
    """A Gaussian, in the coordinates of the rows.

    Attributes:
        variances: along the `axes`, which are columns.
        free_variance: along each direction that the coordinates leave out.
        collapsed: the variance of a stability fell to nothing.
        stiffness: λ.
        sites: τ and ν of each row, and then of each weight that has a site.
    """

    mean: Float[np.ndarray, " r"]
    axes: Float[np.ndarray, "r r"]
    variances: Float[np.ndarray, " r"]
    free_variance: float
    iterations: int = 0
    converged: bool = False
    collapsed: bool = False
    stiffness: float = 0.0
    sites: Any = None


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
    least = np.exp(scipy.optimize.brentq(lambda x: surplus(x) - np.log(n), *ends))
    variances = 1 / (excess + least)
    stiffness = least - (0 if free else values.min())
    return Approximation(
        axes @ (field * variances), axes, variances, 1 / least, stiffness=stiffness
    )


def _off_sphere(root: np.ndarray, field: np.ndarray, stiffness: float) -> Approximation:
    values, axes = _spectrum(root)
    variances = 1 / (values + stiffness)
    return Approximation(
        axes @ (field @ axes * variances), axes, variances, 1 / stiffness, stiffness=stiffness
    )


@compiled
def _response(factor: Factor, mean: Any, variance: Any) -> tuple[Array, Array]:
    return factor.response(mean, variance)


def _factor_sites(
    factor: Factor, offsets: np.ndarray, mean: np.ndarray, variance: np.ndarray
) -> np.ndarray:
    """τ and ν for these cavities. Where ψ is not log-concave, τ stops at 0."""
    with jax.enable_x64(True):
        found = _response(cast(factor, jnp.float64), *padded(mean - offsets, variance))
        force, curvature = (np.asarray(x)[: len(mean)] for x in found)
    precision = np.maximum(-curvature / np.maximum(1 + variance * curvature, 1e-8), 0)
    return np.stack([precision, force + precision * (mean + variance * force)])


def _prior_sites(
    shape: Outline, stiffness: float, sites: np.ndarray, mean: np.ndarray, variance: np.ndarray
) -> np.ndarray:
    """Likewise, for weights with these marginals. `stiffness` is the part of λ that is theirs."""
    least = (1 / len(mean) if shape.prior.on_sphere else 1e-6) / shape.square
    precision = np.maximum(1 / variance - sites[0] - stiffness, least)
    field = mean * (precision + sites[0] + stiffness) - sites[1]
    mean, variance = exact_moments(shape.prior, precision, field)
    own = np.maximum(1 / variance - precision - stiffness, 0)
    return np.stack([own, mean * (precision + stiffness + own) - field])


def propagate(
    shape: Outline,
    factor: Factor,
    rows: Float[np.ndarray, "m r"],
    offsets: np.ndarray,
    n: int,
    tolerance: float = _TOLERANCE,
    most_iterations: int = _MOST_ITERATIONS,
) -> Approximation:
    """The Gaussian for stabilities rows·w − offsets, where w has n − r further coordinates.

    No row may be all zero, and only an isotropic prior may have further coordinates.
    """
    m, on_sphere = len(rows), shape.prior.on_sphere
    stiffness = 0 if on_sphere else shape.stiffness or _LEAST_STIFFNESS / shape.square
    rows = rows if shape.isotropic else np.vstack([rows, np.eye(n)])
    sites, last = np.zeros((2, len(rows))), np.zeros((2, len(rows)))
    if not shape.isotropic:
        alone = np.zeros(n), np.full(n, 1 / (stiffness or 1))
        sites[:, m:] = _prior_sites(shape, stiffness, sites[:, m:], *alone)

    def gaussian(sites: np.ndarray, active: np.ndarray) -> Approximation:
        given = np.sqrt(sites[0, active, None]) * rows[active], sites[1] @ rows
        found = _on_sphere(*given, n) if on_sphere else _off_sphere(*given, stiffness)
        return found._replace(sites=sites)

    def newton(own: np.ndarray) -> tuple[np.ndarray, Any]:
        found = gaussian(tried := np.hstack([own, sites[:, m:]]), tried[0] > 0)

        def log_prior(w: np.ndarray) -> float:
            weights = rows[m:] @ w
            return (
                weights @ (sites[1, m:] - sites[0, m:] * weights / 2) - found.stiffness * w @ w / 2
            )

        return found.mean, log_prior

    smooth = m > 0 and not (factor.piecewise_constant or is_hard(factor))
    if smooth:
        sites[:, :m] = sites_at_the_mode(factor, rows[:m], offsets, newton)
    step, active = _LONGEST_STEP, sites[0] > 0
    lengths = shape.square * np.einsum("mr,mr->m", rows, rows)
    for iteration in range(1, most_iterations + 1):
        precision, field = sites
        found = gaussian(sites, active)._replace(iterations=iteration)
        if iteration == 1:
            at_the_mode = found
        root = found.axes * np.sqrt(found.variances)
        whitened = rows @ root
        mean, variance = rows @ found.mean, np.einsum("mr,mr->m", whitened, whitened)
        terms = np.einsum("mr,mr,r->m", rows, rows, found.mean**2 + np.sum(root**2, axis=1))
        if np.any(variance < _COLLAPSED**2 * (terms + _COLLAPSED**2 * lengths)):
            found = found._replace(collapsed=True)
            break

        # No stability on the sphere can vary by more than n‖x‖².
        most = lengths * (n if on_sphere else 1 / _LEAST_STIFFNESS)
        cavity = variance / np.maximum(1 - precision * variance, variance / most)
        centre = mean + cavity * (precision * mean - field)
        fitted = _factor_sites(factor, offsets, centre[:m], cavity[:m])
        if not shape.isotropic:
            own = _prior_sites(shape, stiffness, sites[:, m:], mean[m:], variance[m:])
            fitted = np.hstack([fitted, own])
        update = np.where(np.isfinite(fitted).all(axis=0), fitted - sites, 0)
        move = np.stack([update[0] * variance, (update[1] - update[0] * mean) * np.sqrt(variance)])
        # Many weak sites may each barely move, and together move the Gaussian far along one axis.
        joint = (update[1] - update[0] * mean) @ whitened * _JOINT_SHARE
        if np.abs(np.append(move, joint)).max(initial=0) < tolerance and iteration > 1:
            return found._replace(converged=True)
        opposed = np.vdot(move, last) < -0.3 * np.linalg.norm(move) * np.linalg.norm(last)
        step = np.clip(step * (0.6 if opposed else 1.15), _SHORTEST_STEP, _LONGEST_STEP)
        sites, last = sites + step * update, move
        active = sites[0] * variance > _IDLE
    return at_the_mode._replace(iterations=iteration) if smooth else found
