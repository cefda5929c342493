"""One peer at its best settings, as a program for the peers' environment, which has no jaxsl.

Its arguments are the peer's name and a folder that holds problem.npz. For each line of input, a
number of seconds, it continues its chains for about that long and writes draws.npy.
"""

import importlib.metadata
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

# Each peer gives a function that makes the next draw of its chains, (chains, N), at any radius.
Draw = Callable[[], np.ndarray]


def _hopsy(x: np.ndarray, kappa: float, starts: np.ndarray) -> Draw:
    """A Gaussian on the cone. At this step its radius is wrong, but its direction is right."""
    import hopsy

    m, n = x.shape
    problem = hopsy.Problem(-x, np.zeros(m), hopsy.Gaussian(np.zeros(n), np.eye(n)))
    proposal = hopsy.BilliardMALAProposal(
        problem, starting_point=starts[0], stepsize=1.2 * n**0.5, max_reflections=100_000
    )
    chain, rng = hopsy.MarkovChain(problem, proposal), hopsy.RandomNumberGenerator(0)
    return lambda: chain.draw(rng, 1)[1][None]


def _tmg_hmc(x: np.ndarray, kappa: float, starts: np.ndarray) -> Draw:
    from tmg_hmc import TMGSampler

    sampler = TMGSampler(Sigma_half=np.eye(x.shape[1]), T=np.pi / 2)
    for row in x:
        sampler.add_constraint(f=row[:, None], sparse=False)
    state = starts[:1].copy()

    def draw() -> np.ndarray:
        state[:] = sampler.sample(state.T.copy(), n_samples=1, burn_in=0)
        return state.copy()

    return draw


def _botorch(x: np.ndarray, kappa: float, starts: np.ndarray) -> Draw:
    """In float64, because float32 leaves some draws outside the cone."""
    import torch
    from botorch.utils.probability.lin_ess import LinearEllipticalSliceSampler

    walls = torch.tensor(-x), torch.zeros(len(x), 1, dtype=torch.float64)
    sampler = LinearEllipticalSliceSampler(
        walls, interior_point=torch.tensor(starts[0])[:, None], num_chains=64, thinning=19
    )
    return lambda: sampler.draw(1).numpy()


def _geosss(x: np.ndarray, kappa: float, starts: np.ndarray) -> Draw:
    """Metropolis, which mixes faster here than its slice samplers do."""
    from geosss import MetropolisHastings

    n, x = x.shape[1], x.astype(np.float32)

    class Solutions:
        def log_prob(self, w: np.ndarray) -> float:
            if w is sampler.state:  # it asks again about the state that it holds
                return 0.0
            return 0.0 if (x @ w.astype(np.float32)).min() * n**0.5 >= kappa else -np.inf

    sampler = MetropolisHastings(Solutions(), starts[0] / n**0.5, seed=0, stepsize=4 / n)
    sampler.sample(2, burnin=1500)  # it tunes its step while it burns in
    return lambda: sampler.sample(100)[-1:]


PEERS = {"hopsy": _hopsy, "tmg-hmc": _tmg_hmc, "botorch": _botorch, "geosss": _geosss}


def main() -> None:
    name, folder = sys.argv[1], Path(sys.argv[2])
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what the peers print is not an answer
    problem = np.load(folder / "problem.npz")
    draw = PEERS[name](problem["x"], float(problem["kappa"]), problem["starts"])
    print(importlib.metadata.version(name), file=answers)
    for line in sys.stdin:
        began, draws = time.perf_counter(), []
        while not draws or time.perf_counter() - began < float(line):
            draws.append(np.array(draw(), np.float32))
        seconds = time.perf_counter() - began
        np.save(folder / "draws.npy", np.stack(draws, axis=1))
        print(seconds, file=answers)


if __name__ == "__main__":
    main()
