import numpy as np
import pandas as pd
import pytest
from jax.random import key
from scipy import sparse

import jaxsl
from tests.cases import sphere, warned


def cloud(rows=40, seed=0):
    """Two classes that a plane off the origin separates."""
    x = np.random.default_rng(seed).normal(size=(rows, 5)) + 3
    frame = pd.DataFrame(x, columns=list("abcde"))
    return frame.assign(kind=np.where(x[:, 0] - x[:, 1] + x[:, 2] > 3, "up", "down"))


def fit(source, *args, model=None, **options):
    instance = jaxsl.load_instance(source, *args, center=True, bias=True, **options)
    return jaxsl.sample(key(0), model or sphere(), instance, 32, method="vamp", refine=0)


def test_predictions_repeat_the_preparation_whatever_the_source(tmp_path):
    fit(cloud(), "kind", normalize=True).save(tmp_path / "run.npz")
    result, fresh = jaxsl.load_result(tmp_path / "run.npz"), cloud(200, seed=1)
    assert result.predict(cloud()).accuracy == 1
    vote = result.predict(fresh)
    assert vote.accuracy == np.mean(vote.classes == fresh.kind) > 0.85
    unsure = np.abs(vote.probability - 0.5)
    assert unsure[vote.classes != fresh.kind].mean() < unsure.mean()
    assert (vote.error > 0).all()

    features = fresh.drop(columns="kind")
    fresh[list("edcba")].to_csv(tmp_path / "reordered.csv")
    fresh.to_csv(tmp_path / "bare.csv", header=False, index=False)
    for source in (
        features.to_numpy(),
        sparse.csr_array(features),
        tmp_path / "reordered.csv",
        tmp_path / "bare.csv",
    ):
        np.testing.assert_array_equal(result.predict(source).probability, vote.probability)
    assert result.predict(fresh[fresh.kind == "up"]).accuracy > 0.8
    with pytest.raises(ValueError, match="lacks the training data's columns e"):
        result.predict(fresh.drop(columns="e"))
    with pytest.raises(ValueError, match="has 3 features"):
        result.predict(np.ones((2, 3)))


def test_a_later_libsvm_file_keeps_the_width_and_the_first_index(tmp_path):
    (tmp_path / "train").write_text("+1 0:1 2:0.5 # first\n-1 1:2 3:1\n")
    (tmp_path / "test").write_text("-1 1:1\n")
    instance = jaxsl.load_instance(tmp_path / "train")
    assert instance.patterns.tolist() == [[1, 0, 0.5, 0], [0, 2, 0, 1]]
    result = jaxsl.sample(key(0), sphere(), instance, 32, method="vamp", refine=0)
    assert result.predict(tmp_path / "test").probability == np.mean(result.weights[:, 1] > 0)


@pytest.mark.slow
def test_data_that_nothing_separates():
    frame = cloud().assign(kind=["up", "down"] * 20)
    result = fit(frame, "kind")
    assert not result.ok.any()
    for words in ("no weight vector separates", "ErrorCount", "CrossEntropy"):
        assert warned(result, words)
    for factor in (jaxsl.ErrorCount(2), jaxsl.CrossEntropy(2, 1)):
        soft = fit(frame, "kind", model=jaxsl.Model(jaxsl.Spherical(), factor))
        assert soft.ok.all()
        assert soft.errors.mean() < 19


def test_duplicates_and_constant_columns_work_and_faulty_rows_are_named():
    frame = cloud().assign(d=0.0, e=1.0)
    x, y = frame[list("abcde")].to_numpy().copy(), np.where(frame.kind == "up", 1, -1)
    x[5:10], y[5:10], x[20] = x[:5], y[:5], 0

    def run():
        return jaxsl.sample(key(0), sphere(), jaxsl.Instance(x, y), 32)

    assert run().ok.all()
    assert warned(run(), "All-zero patterns (rows from 0): 20.")
    assert not warned(run(), "Contradictory")
    x[30], y[30] = 2 * x[12], -y[12]
    assert warned(run(), "Contradictory patterns (rows from 0): 12 and 30.")


def test_standardizing_is_kept_and_makes_the_units_irrelevant(tmp_path):
    units = np.array([1e-3, 1, 1e6, 7, 1])

    def scaled(frame):
        return frame.assign(**(frame[list("abcde")].assign(e=0.1) * units))

    fit(scaled(cloud()), "kind", standardize=True).save(tmp_path / "run.npz")
    result, plain = jaxsl.load_result(tmp_path / "run.npz"), cloud().to_numpy()[:, :4].astype(float)
    expected = np.c_[(plain - plain.mean(0)) / plain.std(0), np.zeros(40), np.ones(40)]
    np.testing.assert_allclose(result.instance.patterns, expected, atol=1e-9)
    assert result.predict(scaled(cloud(200, seed=1))).accuracy > 0.85
    assert "columns standardized" in str(result.summary(theory=False))
