"""Instances from tables that are hard in different ways. Each is separable unless it says not."""

import numpy as np
from scipy import linalg, optimize
from sklearn import datasets

import jaxsl
from tests.oracles.exact import signed


def taught(x, rng):
    return jaxsl.Instance(x, np.where(x @ rng.standard_normal(x.shape[1]) < 0, -1, 1))


def wine():
    x, y = datasets.load_wine(return_X_y=True)
    return jaxsl.load_instance(x[y < 2], labels=y[y < 2])


def cancer(**preparation):
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return jaxsl.load_instance(x, labels=y, **preparation)


def cancer_standardized():
    return cancer(center=True, standardize=True, bias=True)


def identifier():
    """Return a table in which one column is 10⁹ times the others, and carries no information."""
    rng = np.random.default_rng(1)
    x = rng.standard_normal((100, 5))
    return jaxsl.Instance(np.c_[x, rng.integers(10**8, 10**9, 100)], np.sign(x[:, 0]))


def _many_rows(spoil):
    rng = np.random.default_rng(1)
    x = rng.standard_normal((2100, 60))
    spoil(x, rng)
    return taught(x, rng)


def one_hot():
    def spoil(x, rng):
        x[:, :12] = np.eye(4)[rng.integers(0, 4, (len(x), 3))].reshape(-1, 12)

    return _many_rows(spoil)


def zero_columns():
    return _many_rows(lambda x, rng: x[:, :10].fill(0))


def rare_features():
    return _many_rows(lambda x, rng: np.copyto(x[:, 30:], rng.random((len(x), 30)) < 0.002))


def repeated_rows(m=200, pairs=5):
    x = np.random.default_rng(1).standard_normal((m, 200))
    x[m - pairs :] = x[:pairs]
    return jaxsl.Instance(x)


def near_capacity():
    return jaxsl.Instance(np.random.default_rng(3).standard_normal((360, 200)))


def wide(span=1e6):
    """Return a table with far fewer rows than columns, whose scales span orders of magnitude."""
    rng = np.random.default_rng(1)
    return taught((rng.standard_normal((20, 90)) + 1) * np.geomspace(1, span, 90), rng)


def noisy():
    """Return a table that is not separable, since a tenth of its labels are wrong."""
    rng = np.random.default_rng(1)
    clean = taught(rng.standard_normal((130, 13)) * np.geomspace(0.2, 5, 13) + 0.5, rng)
    return jaxsl.Instance(clean.patterns, clean.labels * np.where(rng.random(130) < 0.1, -1, 1))


def image_sized():
    """Return a table of 12,000 by 784, with a falling spectrum, a large mean and blank columns."""
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.standard_normal((784, 784)))[0]
    fall = 17 * np.arange(1, 785) ** -0.75
    x = np.maximum(rng.standard_normal((12000, 784)) * fall @ basis, 0)
    x[:, :60] = 0
    teacher, mean = rng.standard_normal(784), x.mean(axis=0)
    teacher -= mean * (teacher @ mean) / (mean @ mean)
    return jaxsl.Instance(x, np.where(x @ teacher < 0, -1, 1))


def spoilt(seed, m=None, n=None):
    """Return a small table with a random choice of faults.

    The faults are bad scales, a mean, collinear columns, rare columns and repeated rows.

    Half have a teacher. The others have random labels and a load near capacity, so some are not
    separable.
    """
    rng = np.random.default_rng(seed)
    n, random = n or int(rng.choice([3, 6, 12, 24, 60])), rng.random() < 0.5
    m = m or max(2, round(n * (rng.choice([1.5, 1.8]) if random else rng.choice([0.4, 2, 8]))))
    x, some = rng.standard_normal((m, n)), lambda share: rng.random(n) < share
    if rng.random() < 0.4:
        x += rng.uniform(0, 10) * rng.standard_normal(n)
    if rng.random() < 0.4:
        x[:, some(0.2)] *= rng.random((m, 1)) < 0.05
    if rng.random() < 0.4:
        x[:, 0] = x[:, 1] - x[:, 2] + rng.choice([0, 1e-3, 0.1]) * rng.standard_normal(m)
    if rng.random() < 0.6:
        x *= 10 ** (rng.choice([1, 2, 4]) * rng.uniform(-1, 1, n))
    x[~x.any(axis=1), 0] = 1
    x *= rng.choice([-1, 1], (m, 1)) if random else taught(x, rng).labels[:, None]
    if rng.random() < 0.4:
        copies = rng.random(m) < rng.choice([0.05, 0.5])
        noise = rng.choice([0, 1e-6]) * rng.standard_normal((copies.sum(), n))
        x[copies] = x[rng.integers(0, 1 + m // 10, copies.sum())] * (1 + noise)
    return jaxsl.Instance(x)


def raw_and_standardized(seed):
    """Return a model, a table with large means, and the same table standardized.

    The means reach 1,000 standard deviations.
    """
    rng = np.random.default_rng(seed)
    m, n = rng.integers(130, 257), rng.choice([1, 2, 3, 5, 8, 13, 20, 30])
    z, spreads = rng.standard_normal((m, n)), 10 ** rng.uniform(-2, 2, n)
    x = spreads * (z + rng.choice([-1, 1], n) * 10 ** rng.uniform(0, 3, n))
    y = np.where(z @ rng.normal(0, 2 / n**0.5, n) + rng.logistic(size=m) > 0, 1, -1)
    model = jaxsl.Model(
        jaxsl.Gaussian((n + 1) ** 0.5), (jaxsl.Logistic(), jaxsl.Probit())[seed % 2]
    )
    return model, *(jaxsl.Instance(np.c_[table, np.ones(m)], y) for table in (x, z))


def separable(instance):
    """Return whether an instance is separable, by a linear program in an orthonormal basis."""
    x = signed(instance)[:, np.any(instance.patterns, axis=0)]
    x = linalg.orth(x / np.abs(x).max(axis=0), rcond=1e-12)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    return optimize.linprog(np.zeros(x.shape[1]), -x, -np.ones(len(x)), bounds=(None, None)).success
