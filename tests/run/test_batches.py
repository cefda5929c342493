import numpy as np
import pytest
from jax.random import key

import jaxsl
from jaxsl.run import sample as engine
from tests.cases import small_instance, small_run, sphere


def run(**changes):
    usual = {
        "key": key(1),
        "model": sphere(),
        "instance": small_instance(),
        "chains": 40,
        "batch": 16,
        "refine": 0,
    }
    return jaxsl.sample(**usual | changes)


def test_each_chain_has_its_own_key_in_any_batch():
    result = run()
    np.testing.assert_array_equal(result.weights[:16], small_run().weights)
    assert len(np.unique(result.weights, axis=0)) == 40


@pytest.mark.parametrize("finished", [0, 1, 2])
def test_an_interrupted_run_resumes_to_the_same_samples(tmp_path, monkeypatch, finished):
    calls, original = [], engine.execute

    def counted(*args):
        calls.append(None)
        if len(calls) == finished + 1:
            raise KeyboardInterrupt
        return original(*args)

    unbroken = run()
    monkeypatch.setattr(engine, "execute", counted)
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path / "state")
    resumed = run(checkpoint=tmp_path / "state", resume=True)
    assert len(calls) == 4  # three batches, and the one that was cut short
    np.testing.assert_array_equal(resumed.weights, unbroken.weights)
    np.testing.assert_array_equal(resumed.trajectory.overlap, unbroken.trajectory.overlap)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"instance": small_instance(1)}, "differs: patterns or labels"),
        ({"model": sphere(-0.1)}, "differs: model"),
        ({"key": key(2)}, "differs: key"),
        ({"batch": 8, "effort": 2}, "differs: batch, schedule"),
        ({"resume": False}, "unfinished run"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused_and_kept(tmp_path, changes, message):
    run(checkpoint=tmp_path / "state")
    before = (tmp_path / "state").read_bytes()
    with pytest.raises(ValueError, match=message):
        run(**{"checkpoint": tmp_path / "state", "resume": True} | changes)
    assert (tmp_path / "state").read_bytes() == before


def test_what_cannot_fit_is_refused_with_its_size():
    with pytest.raises(MemoryError, match=r"needs about [\d,.]+ GB"):
        run(chains=4_000_000_000)
    with pytest.raises(MemoryError, match=r"needs about 40,000.0 GB"):
        jaxsl.random_instance(key(0), 1_000_000, 10.0)
