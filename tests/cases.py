"""Models and instances that several tests share. Shared shapes also share compilations."""

from functools import cache

import numpy as np
from jax.random import key
from sklearn.datasets import load_digits

import jaxsl


def sphere(kappa=0.0):
    return jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(kappa))


def binary(kappa=0.0):
    return jaxsl.Model(jaxsl.Binary(), jaxsl.Margin(kappa))


def diluted(h, p=1.0):
    return jaxsl.Model(jaxsl.Diluted(h, p), jaxsl.Margin(0))


def small_instance(seed=0, **options):
    return jaxsl.random_instance(key(seed), 60, 1.0, **options)


@cache
def small_run():
    return jaxsl.sample(key(1), sphere(), small_instance(), 16, refine=0)


def digits(first=3, second=8, centred=False, scaled=True):
    x, y = load_digits(return_X_y=True)
    kept = np.isin(y, (first, second))
    x, y = x[kept], y[kept]
    if centred:
        x = x - x.mean(0)
    if scaled:
        x = 8 * x / np.linalg.norm(x, axis=1, keepdims=True)
    return jaxsl.Instance(x, np.where(y == second, 1, -1))


def warned(result, words, theory=False):
    return any(words in warning for warning in result.summary(theory).warnings)
