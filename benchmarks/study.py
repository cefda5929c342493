"""`study` from an empty cache: beside a loop over `sample`, and as it grows."""

import argparse
import tempfile

from benchmarks.jobs.commands import run
from benchmarks.timing import machine

_GRID = """
import resource, sys, jax, jaxsl, numpy as np
model, instances = jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(0)), int(sys.argv[1])
sizes, loads = [100, 200, 400], np.linspace(0.15, 1.2, 8)
"""
_STUDY = """
frame = jaxsl.study(jax.random.key(0), model, sizes, loads, instances=instances, chains=32)
assert (frame.error == "").all()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)
"""
_LOOP = """
for n in sizes:
    for alpha in loads:
        for key in jax.random.split(jax.random.key(0), instances):
            jaxsl.sample(key, model, jaxsl.random_instance(key, n, alpha), 32).summary()
"""


def cold(code: str, instances: int) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as cache:
        return run(["-c", _GRID + code, str(instances)], cache)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instances", type=int, default=16)
    parser.add_argument("--growth", action="store_true", help="also run ten times the instances")
    args = parser.parse_args()
    print(machine())
    seconds, memory = cold(_STUDY, args.instances)
    print(f"study: {seconds:.0f} s, {float(memory):.0f} MB", flush=True)
    loop = cold(_LOOP, args.instances)[0]
    print(f"loop: {loop:.0f} s, and the study takes {seconds / loop:.2f} of that", flush=True)
    if args.growth:
        longer, more = cold(_STUDY, 10 * args.instances)
        print(f"ten times: time {longer / seconds:.1f}, memory {float(more) / float(memory):.2f}")


if __name__ == "__main__":
    main()
