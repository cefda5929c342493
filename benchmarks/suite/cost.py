"""The cost of an AMP iteration and of a sample, in pairs of bare float32 matrix products."""

import argparse
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

import jaxsl
from benchmarks.timing import alternate, bare_pairs, machine, spread
from jaxsl.models.parameters import cast
from jaxsl.sampling import localization
from jaxsl.sampling.amp import Amp
from jaxsl.sampling.drift import Belief, Tilt
from jaxsl.sampling.methods import make_schedule
from jaxsl.sampling.patterns import Patterns
from jaxsl.sampling.tabulated import with_fast_response

POINTS = ((-2.1, 5.0), (-2.1, 20.0), (0.0, 1.0), (-0.5, 2.0))
REPEATS = 10


@eqx.filter_jit
def _iterate(model: jaxsl.Model, drift: Amp, belief: Belief, field: jax.Array) -> Belief:
    def step(belief: Belief, y: jax.Array) -> Belief:
        return drift.step(model, belief, Tilt(y, jnp.float32(1)), damping)

    damping = 0 * jnp.sum(field)  # not a constant, so that its arithmetic is counted
    return jax.lax.fori_loop(0, REPEATS, lambda _, belief: jax.vmap(step)(belief, field), belief)


def iterations(model: jaxsl.Model, instance: jaxsl.Instance, chains: int) -> Callable[[], Any]:
    """A call that does `REPEATS` AMP iterations on a batch, under a tilt."""
    drift = Amp(Patterns(instance))
    model = with_fast_response(cast(model, jnp.float32), drift.patterns.norms)
    run = localization.begin(model, drift, make_schedule("tuned", "amp", model, 1.0), chains)
    field = jax.random.normal(jax.random.key(0), (chains, instance.n))
    return lambda: _iterate(model, drift, run.chains.belief, field)


def pairs(instance: jaxsl.Instance, chains: int) -> Callable[[], Any]:
    """A call that does `REPEATS` bare pairs. Zeros keep the repeated products finite."""
    patterns, weights = jnp.asarray(instance.patterns), jnp.zeros((chains, instance.n))
    return lambda: bare_pairs(patterns, weights, REPEATS)


def measure(kappa: float, alpha: float, n: int, chains: int, rounds: int) -> str:
    """One row of the table."""
    model = jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(kappa))
    instance = jaxsl.random_instance(jax.random.key(0), n, alpha)
    seconds = alternate(
        {
            "pairs": pairs(instance, chains),
            "iterations": iterations(model, instance, chains),
            "sample": lambda: jaxsl.sample(jax.random.key(1), model, instance, chains).weights,
        },
        rounds,
    )
    bare, iterated, sampled = (values[1:] for values in seconds.values())
    cells = iterated / bare, REPEATS * sampled / bare, 1e3 * sampled / chains
    return f"| {kappa:g} | {alpha:g} | {' | '.join(map(spread, cells))} |"


def tabulated(n: int, chains: int, rounds: int) -> str:
    """An iteration with a tabulated factor, over one with `Margin`."""
    instance = jaxsl.random_instance(jax.random.key(0), n, 0.55)
    models = [jaxsl.Model(jaxsl.Binary(), f) for f in (jaxsl.LogBarrier(2), jaxsl.Margin(0))]
    seconds = alternate({repr(m): iterations(m, instance, chains) for m in models}, 3 * rounds)
    table, closed = (values[1:] for values in seconds.values())
    return (
        f"Binary weights, α = 0.55: LogBarrier over Margin, an iteration: {spread(table / closed)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=1001)
    parser.add_argument("--chains", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(machine())
    print("| κ | α | iteration, in pairs | sample, in pairs | ms a sample |\n|---|---|---|---|---|")
    for kappa, alpha in POINTS:
        print(measure(kappa, alpha, args.n, args.chains, args.rounds), flush=True)
    print(tabulated(args.n, args.chains, args.rounds))


if __name__ == "__main__":
    main()
