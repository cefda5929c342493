"""`hmc` with no start, under transformations, and on models that only it can take."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.random import key
from scipy import integrate, stats

import jaxsl
from tests import own_priors, tables
from tests.cases import sphere
from tests.oracles.fairness import LIMIT, reference, unfairness

slow = pytest.mark.slow


@slow
@pytest.mark.parametrize("wide", [False, True])
def test_jit_of_vmap_over_three_sets_of_labels_is_unbiased(wide):
    wine = tables.wine()
    x = np.asarray(wine.patterns)
    centred = (x - x.mean(0)) / x.std(0)
    rules = np.linalg.lstsq(x, centred[:, [1, 10]], rcond=None)[0]
    labels = np.vstack([wine.labels, np.sign(x @ rules).T]).astype(np.float32)

    def draw(labels):
        return jaxsl.hmc(key(0), sphere(), jaxsl.Instance(x, labels), chains=512, draws=1)

    with jax.enable_x64(wide):
        found = jax.tree.map(np.asarray, jax.jit(jax.vmap(draw))(labels))
    assert found.converged.all()
    for weights, own in zip(found.draws[:, :, 0], labels, strict=True):
        instance = jaxsl.Instance(x, own)
        assert unfairness(instance, weights, reference(instance, weights)) < LIMIT


def apart(n):
    """Each stability is one weight."""
    return jaxsl.Instance(n**0.5 * np.eye(n))


def test_a_scale_for_each_weight():
    scales = np.array([1e-3, 1, 30, 1e4])
    model = jaxsl.Model(jaxsl.Gaussian(scales), jaxsl.Margin(0))
    result = jaxsl.sample(key(0), model, apart(4), 1024)
    assert result.converged.all()
    assert stats.kstest(result.weights / scales[None], stats.halfnorm.cdf).pvalue.min() > 1e-3
    found = jaxsl.evidence(key(0), model, apart(4))
    assert found.log_evidence == pytest.approx(-4 * math.log(2), abs=4 * found.error)


@slow
@pytest.mark.parametrize("scale", [1e-4, 1e5])
def test_a_prior_is_not_refused_for_its_units(scale):
    model = jaxsl.Model(own_priors.Laplace(scale), jaxsl.Margin(0))
    result = jaxsl.sample(key(0), model, apart(4), 1024)
    assert result.converged.all()
    assert stats.kstest(result.weights / scale, stats.expon.cdf).pvalue.min() > 1e-3


class Measured(jaxsl.Factor):
    """Each stability was seen at its own value, with unit noise."""

    seen: jax.Array
    per_row = ("seen",)

    def log_weight(self, s):
        return -((s - self.seen) ** 2) / 2


@slow
def test_data_for_each_row_under_a_cauchy_prior():
    seen = np.array([0.0, 2.0, -6.0, 30.0])
    model = jaxsl.Model(own_priors.Cauchy(1.0), Measured(jnp.asarray(seen)))
    result = jaxsl.sample(key(0), model, apart(4), 1024)
    assert result.converged.all()
    for weights, centre in zip(result.weights.T, seen, strict=True):
        w = np.linspace(centre - 9, centre + 9, 4001)
        mass = integrate.cumulative_trapezoid(
            stats.cauchy.pdf(w) * stats.norm.pdf(w - centre), w, initial=0
        )
        assert stats.kstest(np.interp(weights, w, mass / mass[-1]), "uniform").pvalue > 1e-3
    with pytest.raises(ValueError, match="no finite variance"):
        jaxsl.localize(key(0), model, apart(4))


@pytest.mark.slow
def test_tails_that_no_pattern_holds_in_are_sampled_until_they_mix():
    result = jaxsl.sample(
        key(0), jaxsl.Model(own_priors.Cauchy(1.0), jaxsl.Margin(0)), apart(4), 1024
    )
    assert result.converged.all()
    assert stats.kstest(result.weights, stats.halfcauchy.cdf).pvalue.min() > 1e-3
