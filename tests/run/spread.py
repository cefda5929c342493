"""Runs on several devices, beside the same on one. `test_devices.py` starts this as a program."""

import json
import sys

import jax
import numpy as np
from jax.random import key

import jaxsl
from jaxsl import devices
from jaxsl.stage import Driver

SPHERE = jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(0.2))
BINARY = jaxsl.Model(jaxsl.Binary(), jaxsl.LogBarrier(2))
SPARSE = jaxsl.Model(jaxsl.Sparse(0.3), jaxsl.Logistic())
# M = 31 divides by nothing, and a row of zeros would break each of these margins.
INSTANCE = jaxsl.random_instance(key(0), 62, 0.5)
CASES = {
    "chains": (SPHERE, 8, 1, {"method": "amp"}),
    "uneven": (SPHERE, 7, 2, {"method": "amp"}),
    "hmc": (SPHERE, 7, 2, {"method": "vamp", "refine": 1}),
    "whitened": (SPHERE, 34, 2, {"method": "hmc", "geometry": "whitened"}),
    "slab": (SPARSE, 128, 1, {"refine": 20, "geometry": "slab"}),
    "patterns": (SPHERE, 3, None, {"method": "amp", "variances": "site"}),
    "few": (SPHERE, 2, 1, {"method": "amp"}),
    "binary": (BINARY, 7, 2, {"method": "amp"}),
    "anneal": (BINARY, 7, 2, {"method": "anneal", "effort": 0.02}),
}


def compare(name):
    model, chains, shards, options = CASES[name]
    one = jaxsl.sample(key(1), model, INSTANCE, chains, devices=1, **options)
    held, original = {}, Driver.advance

    def watched(self, loop, state, steps, *constants):
        state = original(self, loop, state, steps, *constants)
        for part in constants:
            if hasattr(part, "patterns"):
                held["patterns"] = part.patterns.matrix.addressable_shards[0].data.shape[0]
        held["chains"] = jax.tree.leaves(state)[0].addressable_shards[0].data.shape[0]
        return state

    Driver.advance = watched
    devices.room_for_patterns = lambda device: INSTANCE.patterns.nbytes / 3 if not shards else 1e9
    many = jaxsl.sample(key(1), model, INSTANCE, chains, pattern_shards=shards, **options)
    Driver.advance = original
    devices.room_for_patterns = lambda device: 1e9
    gaps = np.abs(many.weights - one.weights).max(axis=1)
    return held | {"gaps": gaps.tolist(), "ok": many.ok.tolist(), "ok on one": one.ok.tolist()}


def evidence():
    """log Z and its error: on one device, and then on all with the patterns cut in two."""
    ways = {"devices": 1}, {"pattern_shards": 2}
    found = [jaxsl.evidence(key(1), SPHERE, INSTANCE, batch=128, **way) for way in ways]
    return [[x.log_z, x.error] for x in found]


if __name__ == "__main__":
    print(
        json.dumps({name: compare(name) if name in CASES else evidence() for name in sys.argv[1:]})
    )
