"""Programs written against release 1b63ec8 keep working, and its files keep opening."""

import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxsl
from tests.release import programs, surface

FOLDER = Path(__file__).with_name("1b63ec8")


def stored(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def quick(names, *fast):
    return [pytest.param(name, marks=() if name in fast else pytest.mark.slow) for name in names]


def breaks_in_arguments(old, new):
    """Every call that fitted the old arguments has to mean the same with the new ones."""
    for place, slot in enumerate(old):
        now = new[place : place + 1] if slot[1] != "KEYWORD_ONLY" else new
        if not any(s[0] == slot[0] and slot[2] in (None, s[2]) for s in now):
            yield f"the argument {slot[0]} is gone, moved, or has another default"
        elif slot[1] != "KEYWORD_ONLY" and now[0][1] != slot[1]:
            yield f"the argument {slot[0]} is of another kind"
    for name, kind, default in new:
        if default is None and not kind.startswith("VAR") and name not in [s[0] for s in old]:
            yield f"the new argument {name} has no default"


def breaks(old, new):
    yield from breaks_in_arguments(old.get("arguments", ()), new.get("arguments", ()))
    for name, arguments in old.get("members", {}).items():
        if name not in new["members"]:
            yield f"the member {name} is gone"
        elif arguments is not None:
            yield from breaks_in_arguments(arguments, new["members"][name])
    if old.get("unpacks") != new.get("unpacks"):
        yield "it unpacks differently"


def test_every_name_argument_and_field_is_still_there():
    now = surface.names()
    assert stored("names").keys() <= now.keys()
    found = {name: list(breaks(old, now[name])) for name, old in stored("names").items()}
    assert {name: faults for name, faults in found.items() if faults} == {}
    assert len(jaxsl.theory.Order._fields) == 5


@pytest.mark.parametrize(
    "changed",
    [
        lambda a, c=1, *, b=2: None,
        lambda a, b=3, *, c=1: None,
        lambda a, *, b=2, c=1: None,
        lambda a, b=2: None,
        lambda a, b=2, *, c=1, d: None,
    ],
)
def test_the_comparison_notices_a_break(changed):
    old = surface.arguments(lambda a, b=2, *, c=1: None)
    assert list(breaks_in_arguments(old, surface.arguments(changed)))
    assert not list(breaks_in_arguments(old, surface.arguments(lambda a, b=2, d=0, c=1: None)))


def test_every_flag_is_still_there():
    now = surface.flags()
    for command, flags in stored("flags").items():
        for flag, old in flags.items():
            new = now[command][flag]
            assert new["default"] == old["default"], (command, flag)
            assert set(old["takes"]) <= set(new["takes"]), (command, flag)
        needed = {flag for flag, new in now[command].items() if new["required"]}
        assert needed <= {flag for flag, old in flags.items() if old["required"]}, command


def load(name):
    own = programs.RUNS[name][0] if name.startswith("own") else None
    return jaxsl.load_result(FOLDER / f"run-{name}.npz", own)


@pytest.mark.parametrize("name", stored("summaries"))
def test_a_stored_run_opens_whole(name, tmp_path):
    first = load(name)
    first.save(tmp_path / "again.npz")
    for result in (first, jaxsl.load_result(tmp_path / "again.npz", first.model)):
        held = vars(result) | vars(result.instance)
        held |= {f"trajectory_{k}": x for k, x in result.trajectory._asdict().items()}
        with np.load(FOLDER / f"run-{name}.npz") as plain:
            for array in set(plain) - {"format_version", "header", "key"}:
                np.testing.assert_array_equal(held[array], plain[array])
        assert result.settings == first.settings
        summary = json.loads(json.dumps(result.summary(theory=False).as_dict()))
        summary["warnings"] = [x for x in summary["warnings"] if "are unchecked" not in x]
        for field, value in stored("summaries")[name].items():
            assert summary[field] == (pytest.approx(value) if type(value) is float else value), (
                field
            )


def test_a_stored_layout_reads_new_files_as_it_did(tmp_path):
    result = load("file")
    layout = result.instance.layout
    assert (layout.columns, layout.classes) == (("length", "width"), ("short", "tall"))
    assert layout.preparation == ("centred", "rows normalized", "bias column added")
    (tmp_path / "new.csv").write_text("width,length\n3.1,7.2\n3.4,4.6\n")
    assert result.predict(tmp_path / "new.csv").classes.tolist() == ["tall", "short"]


def test_stored_potentials_open():
    s = jnp.array([0.2, 1.0, 3.0])
    designed = jaxsl.load_potential(FOLDER / "potential-designed.npz")
    np.testing.assert_allclose(designed.log_weight(s), [0.691195, 3.365017, 1.1596084], rtol=1e-5)
    like = jaxsl.Potential(programs.Power(np.array(0.0)), 0)
    own = jaxsl.load_potential(FOLDER / "potential-own.npz", like)
    assert (own.fn.beta, own.kappa) == (1.7, 0.1)


def same_samples(found, expected, tolerance=1e-3):
    """In most chains: a bounce or a flip can magnify the rounding of another processor."""
    return np.quantile(np.abs(found - expected).max(axis=1), 0.7) < tolerance


@pytest.mark.parametrize("name", quick(programs.RUNS, "amp", "vamp", "hmc", "anneal", "flips"))
def test_a_key_gives_the_samples_that_it_gave(name):
    old, new = load(name), programs.run(name)
    again = jaxsl.sample(old.key, old.model, old.instance, **old.settings)
    assert again.settings == old.settings
    assert same_samples(again.weights, old.weights, 0.05 if name in ("hmc", "bfloat16") else 1e-3)
    assert not same_samples(again.weights[::-1], old.weights, 0.05)
    assert new.settings.keys() >= old.settings.keys()
    # At this N "auto" corrects the first two by exact moves, and VAMP has a shorter schedule.
    if name not in ("diluted", "flips", "vamp", "file"):
        np.testing.assert_array_equal(again.weights, new.weights)


@pytest.mark.parametrize("name", programs.CHECKPOINTS)
def test_a_checkpoint_resumes(name, tmp_path):
    path = shutil.copy(FOLDER / f"checkpoint-{name}.npz", tmp_path)
    with np.load(path) as checkpoint, np.load(FOLDER / "resumed.npz") as unbroken:
        done, expected = checkpoint["weights"], unbroken[name]
    result = programs.resume(name, path)
    assert len(done) == 16
    np.testing.assert_array_equal(result.weights[:16], done)
    assert result.ok.all()
    assert result.converged.all()
    # Twenty moves of HMC follow in the first, and magnify rounding without bound.
    assert name == "auto" or same_samples(result.weights[16:], expected[16:])


@pytest.mark.parametrize("name", quick(programs.THEORY, "saddle", "sl", "capacity", "own spins"))
def test_the_theory_gives_the_values_that_it_gave(name):
    np.testing.assert_allclose(programs.THEORY[name](), stored("theory")[name], rtol=1e-8)
