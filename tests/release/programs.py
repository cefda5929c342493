"""What the user of a release might have written. Only an upgrade step may change it."""

import inspect
import math
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.random import key

import jaxsl
from jaxsl import theory


class Spins(jaxsl.Prior):
    """±1, with the weight exp(strength·w)."""

    strength: jax.Array
    on_sphere: ClassVar[bool] = False
    discrete: ClassVar[bool] = True

    def log_partition(self, precision, field):
        return jnp.logaddexp(field + self.strength, -field - self.strength) - precision / 2

    def project(self, mean):
        return jnp.where(mean < 0, -1.0, 1.0).astype(mean.dtype)

    def contains(self, weights):
        return (abs(weights) == 1).all(axis=-1)


class Leaning(jaxsl.Prior):
    """On the sphere, with the weight exp(lean·w)."""

    lean: jax.Array
    on_sphere: ClassVar[bool] = True  # the upgrade step of CHANGELOG.md

    def log_partition(self, precision, field):
        return (field + self.lean) ** 2 / (2 * precision) + jnp.log(2 * jnp.pi / precision) / 2

    def log_weight(self, w):
        return self.lean * w


class Network(jaxsl.Factor):
    """Its fields have names that a base class might be tempted to take."""

    layers: tuple
    flat: bool = eqx.field(static=True, default=False)

    def log_weight(self, s):
        return -self.layers[0] * jnp.tanh(self.layers[1] * s)

    @property
    def support(self):
        return 0.0, math.inf


class Power(eqx.Module):
    beta: jax.Array

    def __call__(self, s):
        return -self.beta * jnp.log(s)


def instance(alpha=1.0, teacher=None):
    """Return an instance drawn by NumPy, whose generator is stable between versions."""
    rng = np.random.default_rng(0)
    x = rng.integers(-8, 9, (round(60 * alpha), 60)).astype(np.float32) / 5
    if teacher is None:
        return jaxsl.Instance(x, rng.choice([-1, 1], len(x)))
    truth = rng.choice([-1.0, 1.0], 60)
    return jaxsl.Instance(x, np.where(x @ truth < 0, -1, 1), teacher=teacher, teacher_weights=truth)


TABLE = """id;length;width;kind
a;5,1;3,5;short
b;4,9;3,0;short
c;4,7;3,2;short
d;7,0;3,2;tall
e;6,4;3,3;tall
f;6,9;3,1;tall
"""
SPHERE = jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(-0.2))
BARRIER = jaxsl.Model(jaxsl.Binary(), jaxsl.LogBarrier(2))
# The model, the instance and the options of each stored run, of 16 chains from key(1).
RUNS = {
    "amp": (SPHERE, instance(), {"method": "amp"}),
    "vamp": (SPHERE, instance(teacher=jaxsl.Teacher(binary=True)), {"method": "vamp"}),
    "hmc": (SPHERE, instance(), {"method": "hmc", "refine": 0, "draws": 4, "effort": 1}),
    "anneal": (BARRIER, instance(0.4), {"method": "anneal", "effort": 0.2}),
    "flips": (BARRIER, instance(0.4), {}),
    "paper": (
        SPHERE,
        instance(),
        {"method": "amp", "variances": "site", "schedule": jaxsl.UniformSchedule(1.0, 300.0)},
    ),
    "bfloat16": (SPHERE, instance(), {"method": "amp", "precision": "bfloat16"}),
    "diluted": (jaxsl.Model(jaxsl.Diluted(1.5), jaxsl.Margin(0)), instance(), {}),
    "own-spins": (jaxsl.Model(Spins(np.array(0.0)), jaxsl.LogBarrier(2)), instance(0.4), {}),
    "own-sphere": (
        jaxsl.Model(Leaning(np.array(0.5)), Network((np.array(1.0), np.array(0.5)))),
        instance(),
        {"method": "amp"},
    ),
}


class Exponential(jaxsl.Prior):
    support = 0.0, math.inf

    def log_weight(self, w):
        return -w


def table(offsets=False):
    """Return an instance whose columns are correlated and in different units."""
    rng = np.random.default_rng(0)
    x = (rng.integers(-8, 9, (30, 6)) + 3) * np.array([0.125, 0.25, 1, 1, 4, 16])
    labels = np.where(x @ np.array([8, -4, 1, -1, 0.25, 0.01]) < 0, -1, 1)
    return jaxsl.Instance(x, labels, **({"offsets": np.linspace(-1, 0, 30)} if offsets else {}))


if hasattr(jaxsl, "Gaussian"):  # since 882f5e6
    RUNS |= {
        "table": (jaxsl.Model(jaxsl.Gaussian(2), jaxsl.Logistic()), table(), {}),
        "draws": (SPHERE, table(), {"method": "hmc", "draws": 3}),
        "polytope": (jaxsl.Model(jaxsl.Gaussian(), jaxsl.Margin(0)), table(offsets=True), {}),
        "ternary": (jaxsl.Model(jaxsl.Discrete([-1, 0, 1]), jaxsl.Probit()), instance(0.3), {}),
        "own-density": (jaxsl.Model(Exponential(), jaxsl.Probit(4)), table(), {}),
    }
if hasattr(jaxsl, "Linear"):  # since f90a270
    _MEASURED = jaxsl.Instance(table().patterns, targets=np.linspace(-3, 4, 30))
    RUNS |= {
        "targets": (jaxsl.Model(jaxsl.Gaussian(), jaxsl.Linear(2.0)), _MEASURED, {}),
        "slab": (jaxsl.Model(jaxsl.Sparse(0.5), jaxsl.Logistic()), table(), {}),
    }
# Runs of 40 chains in batches of 16, each stopped after its first batch.
CHECKPOINTS = {"auto": (SPHERE, instance(), {})} | {
    name: RUNS[name]
    for name in ("amp", "anneal", "vamp", "table", "ternary", "targets", "slab")
    if name in RUNS
}


def vote(result):
    """Return the predictions at the sums of consecutive training patterns.

    The run named "file" prepares its input itself, so it is given only the two raw columns.
    """
    x = np.asarray(result.instance.patterns)[:9, : 2 if result.instance.layout else None]
    shifted = getattr(result.instance, "offsets", None) is not None
    takes_offsets = "offsets" in inspect.signature(result.predict).parameters
    found = result.predict(x[1:] + x[:-1], **({"offsets": 0} if shifted and takes_offsets else {}))
    names = "labels", "probability", "error", "predictive", "mean", "sd"
    return {name: getattr(found, name).tolist() for name in names if hasattr(found, name)}


def run(name):
    model, data, options = RUNS[name]
    return jaxsl.sample(key(1), model, data, 16, **options)


def resume(name, path):
    model, data, options = CHECKPOINTS[name]
    return jaxsl.sample(key(1), model, data, 40, batch=16, checkpoint=path, resume=True, **options)


def _sphere(kappa):
    return jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(kappa))


def _point(*arguments):
    point = theory.solve(*arguments)
    return [point.overlap, point.free_entropy, point.replicon]


_BINARY, _DILUTED = jaxsl.Model(jaxsl.Binary(), jaxsl.Margin(0)), RUNS["diluted"][0]
THEORY = {
    "saddle": lambda: _point(_sphere(-2.1), 20.0),
    "sl": lambda: theory.threshold(_sphere(-2.5), "sl").alpha,
    "capacity": lambda: theory.threshold(_sphere(-2.5), "capacity").alpha,
    "dat": lambda: theory.threshold(_sphere(-2.5), "dat").alpha,
    "dynamical": lambda: theory.threshold(_sphere(-2.5), "dynamical").alpha,
    "kauzmann": lambda: theory.threshold(_sphere(-2.5), "kauzmann").alpha,
    "binary kauzmann": lambda: theory.threshold(_BINARY, "kauzmann").alpha,
    "barrier": lambda: theory.threshold(BARRIER, "sl").alpha,
    "recovery": lambda: theory.threshold(_BINARY, "recovery", jaxsl.Teacher(binary=True)).alpha,
    "spinodal": lambda: theory.threshold(_BINARY, "spinodal", jaxsl.Teacher(binary=True)).alpha,
    "overlap in time": lambda: theory.sl_overlap(_sphere(-2.1), 20.0, [0.1, 1.0, 10.0]).overlap,
    "height": lambda: theory.sl_free_entropy(_sphere(-2.5), 278.0, 0.03, [0.3, 0.6]),
    "diluted": lambda: _point(_DILUTED, 0.5, jaxsl.Teacher(0.05)),
    "diluted dat": lambda: (
        theory.threshold(jaxsl.Model(jaxsl.Diluted(3), _BINARY.factor), "dat").alpha
    ),
    "sparse limit": lambda: (
        theory.solve(jaxsl.Model(jaxsl.Diluted(math.inf), jaxsl.Margin(0)), 1.0).nonzero_fraction
    ),
    "own spins": lambda: _point(jaxsl.Model(Spins(np.array(0.4)), jaxsl.Margin(0)), 0.3),
    "own sphere": lambda: _point(RUNS["own-sphere"][0], 0.5),
}
