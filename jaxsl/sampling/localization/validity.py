"""Where SL alone is known to be accurate, given patterns with independent entries."""

from jaxsl.models.declared import has_atoms
from jaxsl.models.factor import is_hard
from jaxsl.models.inferred import has_density, share_at_zero, usual_square
from jaxsl.models.model import Model
from jaxsl.models.prior import Prior
from jaxsl.sampling.outcome import Trajectory

# Message passing is exact as N → ∞. Below this N its error in the overlap can pass 0.005, and
# below the second 0.02. Fitted: `python -m benchmarks.constants small-n`.
SMALL_N, TINY_N = 150, 50
# Near capacity, or near the end of replica symmetry, a few patterns bind much harder than the rest,
# and one variance no longer serves for all. The drift then takes long to settle at t = 0. These
# are the most iterations that it may take, up to each overlap.
# Fitted: `python -m benchmarks.constants near-capacity`.
_ROOMY = (0.72, 30), (0.9, 18)
# A noisy channel takes more iterations than this only if some direction is barely pinned down, as
# at α = 1 with little noise. SL can leave that direction half of its variance.
_SLOW = 60


def weights_on(prior: Prior, n: int) -> float:
    """Return how many of N weights a prior leaves off its atom at 0. That is all without one."""
    return n * (1 - share_at_zero(prior)) if has_atoms(prior) else n


def is_near_capacity(model: Model, trajectory: Trajectory, overlap: float | None = None) -> bool:
    """Whether the patterns leave continuous weights too little room, by the drift at t = 0.

    With a covariance Σ, they feel the `overlap` wΣw′/wΣw. Weak modes would hide that in w·w′.
    """
    if (prior := model.prior).discrete or not len(trajectory.times):
        return False
    if model.channel is not None and not is_hard(model.factor):  # noise always leaves some
        slow = trajectory.iterations[0] > _SLOW and has_density(prior) and model.factor.log_concave
        return bool(slow or not trajectory.converged[0])
    if overlap is None:
        overlap = float(trajectory.overlap[0] / usual_square(prior))
    iterations = trajectory.iterations[0]
    roomy = trajectory.converged[0] and any(overlap <= q and iterations <= k for q, k in _ROOMY)
    return not roomy
