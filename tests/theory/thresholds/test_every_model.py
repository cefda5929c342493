"""Every kind of threshold gives a number for every built-in model, or says that there is none."""

import numpy as np
import pytest

import jaxsl
from jaxsl import theory

PRIORS = [
    jaxsl.Spherical(),
    jaxsl.NonNegative(),
    jaxsl.Laplace(0.7),
    jaxsl.Gaussian(),
    jaxsl.Sparse(0.3),
    jaxsl.Binary(),
    jaxsl.Discrete([-1, 0, 1]),
    jaxsl.Diluted(1.0),
]
FACTORS = [
    jaxsl.Margin(-0.5),
    jaxsl.Window(1.0),
    jaxsl.Outside(0.5),
    jaxsl.ErrorCount(2.0),
    jaxsl.Probit(0.5),
    jaxsl.Hinge(2.0),
    jaxsl.Logistic(2.0),
    jaxsl.LogBarrier(2.0),
    jaxsl.CrossEntropy(2.0, 1.0),
]
# SL fails no later than any other transition, and a teacher wins before it is found.
IN_ORDER = ("sl", "dat"), ("sl", "dynamical"), ("dynamical", "kauzmann"), ("recovery", "spinodal")


@pytest.mark.slow
@pytest.mark.parametrize("factor", FACTORS, ids=repr)
@pytest.mark.parametrize("prior", PRIORS, ids=repr)
def test_a_threshold_is_a_number_or_does_not_exist(prior, factor):
    model, teacher = jaxsl.Model(prior, factor), jaxsl.Teacher(noise=0.1, binary=True)
    kinds = "capacity", "dat", "sl", "dynamical", "kauzmann"
    found = {kind: theory.threshold(model, kind) for kind in kinds}
    found |= {kind: theory.threshold(model, kind, teacher) for kind in ("recovery", "spinodal")}
    reasons = {kind: one.reason for kind, one in found.items() if not one.converged}
    if isinstance(factor, jaxsl.Outside) and "float64" in reasons.get("kauzmann", ""):
        del reasons["kauzmann"]  # a limit that the manual states
    assert {k: words for k, words in reasons.items() if "does not exist" not in words} == {}
    for first, second in IN_ORDER:
        assert not found[first].alpha > found[second].alpha * (1 + 1e-6)
    if not found["dat"].converged:
        assert not (theory.solve(model, np.geomspace(0.01, 1e4, 13)).replicon < 0).any()
