"""The time and the memory of a gradient, over those of the run, at N = 1001 and α = 2."""

import functools
import itertools

import jax
import jax.numpy as jnp

import jaxsl
from benchmarks.timing import alternate, machine, spread


def entropy(kappa: float, instance: jaxsl.Instance) -> jax.Array:
    return jaxsl.amp(jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(kappa)), instance).free_entropy


def overlap(kappa: float, instance: jaxsl.Instance) -> jax.Array:
    model = jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(kappa))
    weights = jaxsl.localize(jax.random.key(1), model, instance).weights
    return jnp.mean(weights[::2] * weights[1::2])


def main() -> None:
    print(machine())
    given = -0.5, jaxsl.random_instance(jax.random.key(0), 1001, 2.0)
    for value, (index, name) in itertools.product((entropy, overlap), enumerate(("κ", "patterns"))):
        programs = [jax.jit(f).lower(*given).compile() for f in (value, jax.grad(value, index))]
        calls = {str(k): functools.partial(x, *given) for k, x in enumerate(programs)}
        plain, reverse = alternate(calls, 5).values()
        uses = [x.memory_analysis() for x in programs]
        sizes = [(x.temp_size_in_bytes + x.argument_size_in_bytes) / 1e6 for x in uses]
        print(f"{value.__name__} in {name}: time {spread((reverse / plain)[1:])};", end=" ")
        print(f"buffers {sizes[1]:.0f} MB over {sizes[0]:.0f}")


if __name__ == "__main__":
    main()
