"""Teachers with a prior or a factor: their instances against SciPy's laws, and their refusals."""

import json

import jax
import numpy as np
import pytest
from jax.random import key
from scipy import special, stats

import jaxsl
from jaxsl import Teacher
from jaxsl.io.records import from_record, to_record
from tests import own_priors


def fields(instance):
    return np.asarray(instance.patterns, float) @ instance.teacher_weights / instance.n**0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "law"),
    [
        (jaxsl.Gaussian(1e-4), stats.norm(0, 1e-4)),
        (jaxsl.NonNegative(), stats.halfnorm()),
        (own_priors.Laplace(300.0), stats.laplace(0, 300)),
        (own_priors.Interval(np.array([1.0, 3.0])), stats.uniform(1, 2)),
    ],
)
def test_the_weights_follow_a_density_in_its_own_units(prior, law):
    instance = jaxsl.random_instance(key(0), 20_000, 1e-4, Teacher(prior=prior))
    weights = np.asarray(instance.teacher_weights)
    assert stats.kstest(weights, law.cdf).pvalue > 1e-3
    assert len(np.unique(weights)) > 19_000
    assert not prior.on_sphere or np.mean(weights**2) == pytest.approx(1, abs=1e-5)


def test_the_weights_keep_a_priors_atoms():
    def drawn(prior):
        instance = jaxsl.random_instance(key(1), 20_000, 1e-4, Teacher(prior=prior))
        return np.asarray(instance.teacher_weights)

    values, counts = np.unique(drawn(jaxsl.Discrete([2, 0], [0.3, 0.7])), return_counts=True)
    assert values.tolist() == [0, 2] and counts[1] == pytest.approx(6000, abs=250)
    for prior, fraction, law in [
        (jaxsl.Sparse(0.25, 3.0), 0.25, stats.norm(0, 6)),
        (own_priors.SpikeAndExponential(), 0.5, stats.expon()),
    ]:
        weights = drawn(prior)
        assert np.mean(weights != 0) == pytest.approx(fraction, abs=0.012)
        assert stats.kstest(weights[weights != 0], law.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("factor", "chance"),
    [
        (jaxsl.Logistic(2.0), lambda z: special.expit(2 * z)),
        (jaxsl.Margin(-0.5), lambda z: np.where(abs(z) < 0.5, 0.5, z > 0)),
    ],
)
def test_a_label_has_the_factors_odds(factor, chance):
    instance = jaxsl.random_instance(key(0), 20, 2000, Teacher(factor=factor))
    z, plus = fields(instance), np.asarray(instance.labels) > 0
    assert stats.kstest(z, "norm").pvalue > 1e-3
    for inside in (z < -0.5, abs(z + 0.25) < 0.25, abs(z - 0.25) < 0.25, z > 0.5):
        assert plus[inside].mean() == pytest.approx(chance(z[inside]).mean(), abs=0.02)


@pytest.mark.parametrize("entries", ["gaussian", "binary"])
def test_a_planted_teacher_is_a_solution(entries):
    teacher = Teacher(prior=jaxsl.Spherical(), factor=jaxsl.Window(0.3))
    instance = jaxsl.random_instance(key(0), 50, 40, teacher, entries)
    assert stats.kstest(fields(instance), stats.truncnorm(-0.3, 0.3).cdf).pvalue > 1e-3
    assert abs(np.mean(instance.labels)) < 0.08
    assert (np.abs(instance.patterns) == 1).all() == (entries == "binary")
    fewer = jaxsl.random_instance(key(0), 50, 39.9, teacher, entries)
    np.testing.assert_array_equal(fewer.patterns, instance.patterns[: fewer.m])


def test_a_factor_that_allows_no_pattern_is_refused():
    with pytest.raises(ValueError, match="rules out nearly every pattern"):
        jaxsl.random_instance(key(0), 5, 2, Teacher(factor=jaxsl.Outside(8.0)))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"prior": own_priors.Cauchy(1.0)}, "no finite variance"),
        ({"prior": own_priors.Listed(np.zeros(1))}, "every weight is 0"),
        ({"prior": own_priors.Normal()}, "no `log_weight` or `atoms`"),
        ({"prior": jaxsl.Diluted(3.0)}, "condense"),
        ({"prior": jaxsl.Gaussian([1.0, 2.0])}, "one finite scale"),
        ({"prior": jaxsl.Binary(), "density": 0.5}, "not both"),
        ({"prior": jaxsl.Gaussian(), "binary": True}, "not both"),
        ({"factor": jaxsl.Logistic(), "channel": jaxsl.Linear(1.0)}, "not both"),
        ({"factor": jaxsl.Linear(1.0)}, "as channel="),
        ({"prior": "gaussian"}, "must be a Prior"),
    ],
)
def test_a_teacher_that_cannot_teach_is_refused(given, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Teacher(**given)


def test_a_teacher_survives_its_record():
    assert to_record(Teacher()) == {"class": "Teacher", "density": 1, "noise": 0, "binary": False}
    teacher = Teacher(noise=0.1, prior=jaxsl.Discrete([0, 2]), factor=jaxsl.ErrorCount(2.0))
    again = from_record(json.loads(json.dumps(to_record(teacher))))
    assert jax.tree.structure(again) == jax.tree.structure(teacher)
    assert repr(again) == repr(teacher) and "ErrorCount(beta=2" in repr(again)
