"""One run of a peer, as a program for the peers' environment, which has no jaxsl.

Its arguments are a folder that holds problem.npz, the peer's name, and its settings in JSON. It
writes draws.npy, of shape (chains, draws, N) and any radius, and prints the seconds that it took.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np

# hopsy rounds only bounded polytopes. A standard normal leaves this box once in 10⁹ draws.
_BOX = 6.0


def _nuts(
    x: np.ndarray, bounds: np.ndarray, start: np.ndarray, warmup: int, draws: int
) -> tuple[np.ndarray, float]:
    """The logistic factor, with a dense mass matrix and a chain on each of two cores."""
    import numpyro

    numpyro.set_host_device_count(2)
    import jax
    import jax.numpy as jnp
    from numpyro.infer import MCMC, NUTS

    def energy(v: jax.Array) -> jax.Array:
        return v @ v / 2 + jnp.sum(jax.nn.softplus(bounds - x @ v / jnp.sqrt(jnp.mean(v**2))))

    @jax.pmap
    def chain(key: jax.Array) -> jax.Array:
        kernel = NUTS(potential_fn=energy, dense_mass=True)
        run = MCMC(kernel, num_warmup=warmup, num_samples=draws // 2, progress_bar=False)
        run.run(key, init_params=jnp.asarray(start, jnp.float32))
        return run.get_samples()

    for seed in (0, 1):  # the first compiles
        began = time.perf_counter()
        kept = np.asarray(chain(jax.random.split(jax.random.key(seed))))
    return kept, time.perf_counter() - began


def _hopsy(
    x: np.ndarray,
    bounds: np.ndarray,
    start: np.ndarray,
    proposal: str,
    rounded: bool,
    step: float,
    seconds: float,
) -> tuple[np.ndarray, float]:
    """A Gaussian on the polytope, from a solution that is given for free, as is the rounding."""
    import hopsy

    n, norms = x.shape[1], np.linalg.norm(x, axis=1)
    gaussian = hopsy.Gaussian(np.zeros(n), np.eye(n))
    problem = hopsy.Problem(-x / norms[:, None], -bounds / norms, gaussian, starting_point=start)
    if rounded:
        problem = hopsy.round(hopsy.add_box_constraints(problem, -_BOX, _BOX), simplify=False)
    settings = {"stepsize": step} if step else {}
    settings |= {"max_reflections": 100_000} if "Billiard" in proposal else {}
    chain = hopsy.MarkovChain(problem, getattr(hopsy, f"{proposal}Proposal")(problem, **settings))
    rng, began, kept, thinning = hopsy.RandomNumberGenerator(0), time.perf_counter(), [], 1
    while time.perf_counter() < began + seconds:
        kept.append(chain.draw(rng, thinning)[1])
        if len(kept) == 8000:
            kept, thinning = kept[1::2], 2 * thinning
    return np.array(kept)[None], time.perf_counter() - began


if __name__ == "__main__":
    folder, peer = Path(sys.argv[1]), {"nuts": _nuts, "hopsy": _hopsy}[sys.argv[2]]
    found, took = peer(**np.load(folder / "problem.npz"), **json.loads(sys.argv[3]))
    np.save(folder / "draws.npy", found)
    print(took)
