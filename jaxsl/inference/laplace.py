"""The mode of a smooth measure, and the sites that match log ψ there to second order."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxsl.models.factor import Factor
from jaxsl.models.parameters import cast
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.derivatives import slope_and_curvature
from jaxsl.numerics.padding import padded

# Newton's method stops once a step would gain less than this, in the log. EP does the rest.
_GAIN, _MOST_STEPS, _MOST_HALVINGS = 0.1, 60, 40


@compiled
def _expansion(factor: Factor, s: Any) -> Array:
    log_weight = cast(factor, jnp.float64).log_weight
    return jnp.stack([log_weight(s), *slope_and_curvature(log_weight, s)])


def sites_at_the_mode(
    factor: Factor,
    rows: Float[np.ndarray, "m r"],
    offsets: np.ndarray,
    solve: Callable[[np.ndarray], tuple[np.ndarray, Callable[[np.ndarray], float]]],
) -> Float[np.ndarray, "2 m"]:
    """τ and ν of each row, by Newton's method with a line search, which cannot oscillate.

    `solve` takes sites to the mean of their Gaussian, and to the log of the prior's part in it.
    """

    def expansion(w: np.ndarray) -> np.ndarray:
        (s,) = padded(rows @ w - offsets)
        with jax.enable_x64(True):
            return np.asarray(_expansion(factor, s))[:, : len(rows)]

    w = np.zeros(rows.shape[1])
    here = expansion(w)
    for _ in range(_MOST_STEPS):
        slope, precision = np.nan_to_num([here[1], np.maximum(-here[2], 0)], posinf=0, neginf=0)
        sites = np.stack([precision, slope + precision * (rows @ w)])
        goal, log_prior = solve(sites)
        height, step = here[0].sum() + log_prior(w), goal - w
        for _ in range(_MOST_HALVINGS):
            here = expansion(w + step)
            if (gain := here[0].sum() + log_prior(w + step) - height) >= 0:
                break
            step /= 2
        if not gain > _GAIN * np.linalg.norm(step) / (np.linalg.norm(goal - w) + 1e-300):
            break
        w = w + step
    return sites
