"""A checkpoint and a study refuse to resume once a user's own code gives other values."""

import errno
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.random import key

import jaxsl
from jaxsl.io.archive import replacing
from jaxsl.io.records import code_of, values_of
from jaxsl.run.checkpoint import identity
from tests.cases import small_instance, small_run, sphere

SMALL = {"n": 60, "alpha": 1.0, "instances": 1, "chains": 16, "refine": 0, "theory": False}


def own_prior(power):
    class Own(jaxsl.Prior):
        def log_weight(self, w):
            return -((w**2) ** power) / 2

    return Own()


def own_channel(noise, drawn=1.0):
    class Own(jaxsl.Channel):
        def log_weight(self, z, y):
            return -(((y - z) / noise) ** 2) / 2

        def draw(self, key, z):
            return z + drawn * jax.random.normal(key, z.shape, z.dtype)

    return Own()


def own_atoms(last):
    class Own(jaxsl.Prior):
        atoms = -1.0, last

    return Own()


def own_potential(place):
    return jaxsl.Potential(lambda s: jnp.maximum(s - 5 * place, 0) ** 2)


@pytest.mark.parametrize("part", [own_prior, own_channel, own_atoms, own_potential])
def test_a_part_is_known_by_its_values(part):
    first, same, other = (values_of({"part": part(x)}) for x in (1.0, 1.0, 1.001))
    assert first == same != other
    assert not values_of({"prior": jaxsl.Sparse(0.1), "factor": jaxsl.Margin(0), "none": None})


def test_a_checkpoint_holds_the_values_of_a_prior_and_of_a_channel():
    instance = jaxsl.Instance(np.eye(3), targets=np.ones(3))

    def known(power, noise):
        model = jaxsl.Model(own_prior(power), own_channel(noise))
        return identity(key(0), jaxsl.models.model.with_targets(model, instance), instance)

    assert known(1.0, 1.0) == known(1.0, 1.0)
    assert known(1.0, 1.0)["the values of the prior"] != known(2.0, 1.0)["the values of the prior"]


@pytest.mark.slow
def test_a_run_and_a_study_refuse_a_changed_class(tmp_path):
    def model(power=1.0, noise=1.0):
        return jaxsl.Model(own_prior(power), own_channel(noise))

    def run(**changes):
        instance = small_instance(teacher=jaxsl.Teacher(channel=jaxsl.Linear(1.0)))
        options = {"refine": 0, "checkpoint": tmp_path / "run", "resume": True}
        return jaxsl.sample(key(0), model(**changes), instance, 8, **options)

    def study(drawn=1.0, **changes):
        teacher = jaxsl.Teacher(channel=own_channel(1.0, drawn))
        return jaxsl.study(key(0), model(**changes), teacher=teacher, out=tmp_path / "all", **SMALL)

    for work in (run, study):
        work()
        for changes, name in ({"power": 1.5}, "prior"), ({"noise": 2.0}, "channel"):
            with pytest.raises(ValueError, match=f"differs: the values of the {name}"):
                work(**changes)
    with pytest.raises(ValueError, match="differs: the draws of the teacher's channel"):
        study(drawn=2.0)
    assert len(study()) == 1


def test_a_study_refuses_another_measure(tmp_path):
    def study(measure):
        return jaxsl.study(key(0), sphere(), **SMALL, measure=measure, out=tmp_path / "study")

    first = study(lambda result: {"size": result.weights.max()})
    assert study(lambda result: {"size": result.weights.max()}).equals(first)
    with pytest.raises(ValueError, match="differs: measure"):
        study(lambda result: {"size": result.weights.min()})


def column(result, index):
    return {"first": result.weights[:, index].mean()}


class Column:
    def __init__(self, index):
        self.index = index

    def __call__(self, result):
        return column(result, self.index)


@pytest.mark.parametrize(
    "measure",
    [
        lambda k: lambda result: column(result, k),
        lambda k: lambda result, k=k: column(result, k),
        lambda k: functools.partial(column, index=np.array([k])),
        lambda k: eval("lambda result: helper(result)", {"helper": eval(f"lambda _: {k}")}),
        lambda k: eval("lambda result: settings['k']", {"settings": {"k": [k]}}),
        Column,
    ],
)
def test_a_measure_is_known_by_its_code_and_its_data(measure):
    assert code_of(measure(1)) == code_of(measure(1)) != code_of(measure(2))


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP, 524])
def test_saving_works_on_a_file_system_without_locks(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, "no locks")

    monkeypatch.setattr("fcntl.flock", refuse)
    small_run().save(tmp_path / "run.npz")
    with replacing(tmp_path / "other") as file:
        file.write(b"whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "run.npz"]
    assert (jaxsl.load_result(tmp_path / "run.npz").weights == small_run().weights).all()
