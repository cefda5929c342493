"""The cost of an AMP iteration with each prior, in pairs of bare float32 matrix products."""

import argparse

import jax

import jaxsl
from benchmarks.suite.cost import iterations, pairs
from benchmarks.timing import alternate, machine, spread

PRIORS = (
    jaxsl.Spherical(),
    jaxsl.Gaussian(),
    jaxsl.NonNegative(),
    jaxsl.Sparse(0.2),
    jaxsl.Discrete([-1, 0, 1]),
    jaxsl.Binary(),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alphas", nargs="+", type=float, default=(0.5, 1, 5))
    print(machine())
    for alpha in parser.parse_args().alphas:
        instance = jaxsl.random_instance(jax.random.key(0), 1001, alpha)
        factor = jaxsl.Margin(0 if alpha < 1 else -2.1)
        calls = {repr(x): iterations(jaxsl.Model(x, factor), instance, 128) for x in PRIORS}
        seconds = alternate({"pairs": pairs(instance, 128)} | calls, 9)
        for name in calls:
            print(f"α = {alpha:g}, {name}: {spread((seconds[name] / seconds['pairs'])[1:])}")


if __name__ == "__main__":
    main()
