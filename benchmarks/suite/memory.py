"""Time, solved share and peak memory of one run, in a process that has done nothing else."""

import argparse
import json
import resource
import sys

import jax

import jaxsl


def peak_megabytes() -> float:
    """The most resident memory that this process has held."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kappa", type=float, default=-2.1)
    parser.add_argument("--alpha", type=float, default=80.0)
    parser.add_argument("--n", type=int, default=1001)
    parser.add_argument("--chains", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    model = jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(args.kappa))
    jaxsl.sample(jax.random.key(0), model, jaxsl.random_instance(jax.random.key(0), 50, 1.0), 4)
    idle = peak_megabytes()  # Python, JAX and the compiler
    instance = jaxsl.random_instance(jax.random.key(args.seed), args.n, args.alpha)
    result = jaxsl.sample(jax.random.key(1), model, instance, args.chains)
    peak, patterns = peak_megabytes(), instance.patterns.nbytes / 1e6
    state = 4 * args.chains * (instance.n + instance.m) / 1e6
    memory = {
        "peak_mb": peak,
        "idle_mb": idle,
        "patterns_mb": patterns,
        "copies_of_the_state": (peak - idle - patterns) / state,
    }
    print(json.dumps(memory | result.summary().as_dict(), indent=1, ensure_ascii=False))


if __name__ == "__main__":
    main()
