import numpy as np
import pytest
from jax.random import PRNGKey, key
from scipy import stats

import jaxsl


def test_random_entries_have_the_law_asked_for():
    gaussian = jaxsl.random_instance(key(0), 101, 3.0)
    assert gaussian.patterns.shape == (303, 101)
    assert stats.kstest(np.ravel(gaussian.patterns), "norm").pvalue > 1e-3
    assert len(np.unique(gaussian.patterns, axis=0)) == 303
    binary = jaxsl.random_instance(key(0), 101, 3.0, entries="binary")
    assert np.unique(binary.patterns).tolist() == np.unique(binary.labels).tolist() == [-1, 1]


def test_old_style_keys_and_x64_give_the_same_instance(request):
    before = jaxsl.random_instance(PRNGKey(3), 20, 2.0, jaxsl.Teacher(0.5, 0.1))
    request.getfixturevalue("x64")
    after = jaxsl.random_instance(key(3), 20, 2.0, jaxsl.Teacher(0.5, 0.1))
    np.testing.assert_array_equal(before.patterns, after.patterns)
    np.testing.assert_array_equal(before.labels, after.labels)


@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_a_sparse_noisy_teacher(noise):
    instance = jaxsl.random_instance(key(0), 200, 50.0, jaxsl.Teacher(0.05, noise, binary=True))
    weights = np.asarray(instance.teacher_weights)
    np.testing.assert_allclose(np.abs(weights[weights != 0]), np.full(10, 20**0.5), rtol=1e-6)
    flipped = np.mean(np.asarray(instance.patterns) @ weights * np.asarray(instance.labels) < -1e-4)
    assert flipped == pytest.approx(np.arctan(noise) / np.pi, abs=0.04 * noise)


def test_patterns_are_kept_as_given():
    patterns = np.random.default_rng(0).normal(size=(4, 3))
    instance = jaxsl.Instance(patterns)
    assert instance.patterns is patterns
    assert instance.labels.tolist() == [1] * 4


@pytest.mark.parametrize(
    ("patterns", "labels", "message"),
    [
        ([[1, 2], [3, np.nan]], None, r"patterns\[1, 1\] is NaN"),
        ([[np.inf, 2]], None, r"patterns\[0, 0\] is inf"),
        ([1, 2], None, r"shape \(M, N\)"),
        ([[1, 2], [3]], None, "rectangular"),
        ([[1j]], None, "real numbers"),
        (np.zeros((0, 3)), None, "empty"),
        (np.ones((3, 2)), [1, -1], r"labels must have shape \(3,\)"),
        (np.ones((3, 2)), [0, 1, 2], "two classes.*0, 1, 2"),
        (np.ones((2, 2)), [0, 1], "numpy.where"),
        (np.ones((2, 2)), [1, np.nan], "nan"),
    ],
)
def test_bad_input_is_named(patterns, labels, message):
    with pytest.raises(ValueError, match=message):
        jaxsl.Instance(patterns, labels)
