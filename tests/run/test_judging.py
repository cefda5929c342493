import numpy as np
import pytest

from jaxsl.judging import judge, mean_overlap
from tests.cases import sphere


def test_the_overlap_is_unbiased_and_its_error_bar_is_honest():
    rng = np.random.default_rng(0)
    found = np.array([mean_overlap(0.6 + 0.8 * rng.normal(size=(30, 50))) for _ in range(400)])
    assert found[:, 0].mean() == pytest.approx(0.36, abs=0.004)
    assert found[:, 1].mean() == pytest.approx(found[:, 0].std(), rel=0.15)


def test_ok_needs_the_sphere_the_constraints_and_no_nan():
    weights = np.array([[1.0, 1], [1, 1], [1, 1.001], [np.nan, 1]])
    stabilities = np.array([[0.0, 1], [-1e-12, 1], [1, 1], [np.nan, np.nan]])
    ok, errors = judge(sphere(), weights, stabilities)
    assert ok.tolist() == [True, False, False, False]
    assert errors.tolist() == [0, 1, 0, 2]
