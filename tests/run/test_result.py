import dataclasses
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxsl
from tests.cases import small_run, sphere


def test_a_saved_run_opens_whole_and_repeats(tmp_path):
    small_run().save(tmp_path / "run.npz")
    with np.load(tmp_path / "run.npz", allow_pickle=False) as plain:
        assert plain["format_version"] == 4
        np.testing.assert_array_equal(plain["weights"], small_run().weights)
        assert plain["ok"].all()
    loaded = jaxsl.load_result(tmp_path / "run.npz")
    assert loaded.summary().as_dict() == small_run().summary().as_dict()
    np.testing.assert_array_equal(loaded.stabilities, small_run().stabilities)
    again = jaxsl.sample(loaded.key, loaded.model, loaded.instance, **loaded.settings)
    np.testing.assert_array_equal(again.weights, loaded.weights)


def test_a_run_with_the_users_own_code_needs_that_model(tmp_path):
    model = jaxsl.Model(jaxsl.Spherical(), jaxsl.Potential(jnp.square, kappa=0))
    dataclasses.replace(small_run(), model=model).save(tmp_path / "run.npz")
    with pytest.raises(ValueError, match=r"square.*Pass the model"):
        jaxsl.load_result(tmp_path / "run.npz")
    with pytest.raises(ValueError, match="another model"):
        jaxsl.load_result(tmp_path / "run.npz", sphere())
    assert jaxsl.load_result(tmp_path / "run.npz", model).model is model


def test_a_file_of_format_1_still_opens():
    result = jaxsl.load_result(Path(__file__).parents[1] / "data/run-format-1.npz")
    assert repr(result.model) == "Model(Spherical(), Margin(kappa=0.1))"
    assert result.draws.shape == (4, 4, 3)
    assert (result.stabilities >= 0.1).all()
    assert result.settings["schedule"].steps == 56
    assert result.predict([[3.0, 1.0], [-3.0, 0.0]]).classes.tolist() == ["yes", "no"]
    assert result.summary(theory=False).solved == 4


def test_a_failed_write_leaves_the_old_file_whole(tmp_path, monkeypatch):
    path = tmp_path / "run.npz"
    path.write_bytes(b"old")

    def full_disk(file, **_):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="No space"):
        small_run().save(path)
    assert [p.read_bytes() for p in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"weights": np.ones(2)}, "not a run saved by jaxsl"),
        ({"format_version": 999, "header": "{}"}, "format version 999"),
        ({"format_version": 1, "header": np.array([{}], dtype=object)}, "unpickled"),
    ],
)
def test_other_files_are_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "other.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        jaxsl.load_result(tmp_path / "other.npz")
