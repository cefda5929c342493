"""Programs written against each release keep working, and its files keep opening."""

import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxsl
from tests.release import programs, surface, tables
from tests.test_docs import run_blocks

HERE = Path(__file__).parent
RELEASES = "1b63ec8", "882f5e6", "f90a270"
# The usual tests sample only for the oldest release and the newest. The slow ones cover the rest.
USUAL = RELEASES[0], RELEASES[-1]
# Members that are gone, each with its upgrade step in CHANGELOG.md.
GONE = {"sparse_limit", "sphere_deformation", "with_sphere_deformation"}
each_release = pytest.mark.parametrize("release", RELEASES)


def stored(release, name):
    return json.loads((HERE / release / f"{name}.json").read_text())


def files(kind, *fast):
    """Return the release and the name of each stored file of this kind, as test parameters.

    If `fast` names any files, all but those of the usual releases are marked as slow. So is a
    user's own model always, since its theory takes long to compile.
    """
    found = []
    for path in sorted(HERE.glob(f"*/{kind}-*")):
        release, name = path.parent.name, path.stem.partition("-")[2]
        usual = not fast or (release in USUAL and name in fast)
        usual &= not name.startswith("own")
        found.append(pytest.param(release, name, marks=() if usual else pytest.mark.slow))
    return found


def quick(names, *fast):
    return [pytest.param(name, marks=() if name in fast else pytest.mark.slow) for name in names]


def breaks_in_arguments(old, new):
    """Every call that fitted the old arguments has to mean the same with the new ones."""
    old, new = ([slot for slot in slots if slot[0][0] != "_"] for slots in (old, new))
    for place, slot in enumerate(old):
        now = new if slot[1] in ("KEYWORD_ONLY", "VAR_KEYWORD") else new[place : place + 1]
        if not any(s[0] == slot[0] and slot[2] in (None, s[2]) for s in now):
            yield f"the argument {slot[0]} is gone, moved, or has another default"
        elif slot[1] != "KEYWORD_ONLY" and slot[:2] not in [s[:2] for s in now]:
            yield f"the argument {slot[0]} is of another kind"
    for name, kind, default in new:
        if default is None and not kind.startswith("VAR") and name not in [s[0] for s in old]:
            yield f"the new argument {name} has no default"


def breaks(old, new):
    yield from breaks_in_arguments(old.get("arguments", ()), new.get("arguments", ()))
    for name, arguments in old.get("members", {}).items():
        if name in GONE:
            continue
        if name not in new["members"]:
            yield f"the member {name} is gone"
        elif arguments is not None:
            yield from breaks_in_arguments(arguments, new["members"][name])
    if old.get("unpacks") != new.get("unpacks"):
        yield "it unpacks differently"


@each_release
def test_every_name_argument_and_field_is_still_there(release, monkeypatch):
    monkeypatch.undo()  # the real use_cache
    now = surface.names()
    assert stored(release, "names").keys() <= now.keys()
    found = {name: list(breaks(old, now[name])) for name, old in stored(release, "names").items()}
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


@each_release
def test_every_flag_is_still_there(release):
    now = surface.flags()
    for command, flags in stored(release, "flags").items():
        for flag, old in flags.items():
            new = now[command][flag]
            assert new["default"] == old["default"], (command, flag)
            # A flag that takes any text parses it itself, as --scale does a number or "evidence".
            takes = old["takes"] if new["takes"] == ["str"] else new["takes"]
            assert set(old["takes"]) <= set(takes), (command, flag)
        needed = {flag for flag, new in now[command].items() if new["required"]}
        assert needed <= {flag for flag, old in flags.items() if old["required"]}, command


def load(release, name):
    own = programs.RUNS[name][0] if name.startswith("own") else None
    return jaxsl.load_result(HERE / release / f"run-{name}.npz", own)


@pytest.mark.parametrize(("release", "name"), files("run"))
def test_a_stored_run_opens_whole(release, name, tmp_path):
    first = load(release, name)
    first.save(tmp_path / "again.npz")
    for result in (first, jaxsl.load_result(tmp_path / "again.npz", first.model)):
        held = vars(result) | vars(result.instance)
        held |= {f"trajectory_{k}": x for k, x in result.trajectory._asdict().items()}
        with np.load(HERE / release / f"run-{name}.npz") as plain:
            for array in set(plain) - {"format_version", "header", "key"}:
                np.testing.assert_array_equal(held[array], plain[array])
        assert result.settings == first.settings
        summary = json.loads(json.dumps(result.summary(theory=False).as_dict()))
        if release == "1b63ec8":
            summary["warnings"] = [x for x in summary["warnings"] if "are unchecked" not in x]
        if (release, name) == ("f90a270", "slab"):  # CHANGELOG.md lists this change
            assert summary["method"] == "auto"
            summary["method"] = "hmc"
        vote = programs.vote(result)
        for field, value in stored(release, "votes")[name].items():
            np.testing.assert_allclose(vote[field], value, rtol=1e-6)
        for field, value in stored(release, "summaries")[name].items():
            assert summary[field] == (pytest.approx(value) if type(value) is float else value), (
                field
            )


@each_release
def test_a_stored_layout_reads_new_files_as_it_did(release, tmp_path):
    result = load(release, "file")
    layout = result.instance.layout
    assert (layout.columns, layout.classes) == (("length", "width"), ("short", "tall"))
    assert layout.preparation == ("centred", "rows normalized", "bias column added")
    (tmp_path / "new.csv").write_text("width,length\n3.1,7.2\n3.4,4.6\n")
    assert result.predict(tmp_path / "new.csv").classes.tolist() == ["tall", "short"]


@each_release
def test_stored_potentials_open(release):
    s = jnp.array([0.2, 1.0, 3.0])
    designed = jaxsl.load_potential(HERE / release / "potential-designed.npz")
    np.testing.assert_allclose(designed.log_weight(s), [0.691195, 3.365017, 1.1596084], rtol=1e-5)
    like = jaxsl.Potential(programs.Power(np.array(0.0)), 0)
    own = jaxsl.load_potential(HERE / release / "potential-own.npz", like)
    assert (own.fn.beta, own.kappa) == (1.7, 0.1)


@pytest.mark.parametrize(("release", "name"), files("run", "amp", "hmc", "anneal", "table"))
def test_stored_settings_run_again(release, name):
    old = load(release, name)
    again = jaxsl.sample(old.key, old.model, old.instance, **old.settings)
    assert again.method == old.method
    assert again.weights.shape == old.weights.shape
    assert again.ok.sum() >= old.ok.sum() - 2


@pytest.mark.parametrize(
    ("release", "name"), files("checkpoint", "amp", "anneal", "auto", "vamp", "table", "ternary")
)
def test_a_checkpoint_keeps_its_chains_and_resumes(release, name, tmp_path):
    path = shutil.copy(HERE / release / f"checkpoint-{name}.npz", tmp_path)
    with np.load(path) as checkpoint:
        done = checkpoint["weights"]
    result = programs.resume(name, path)
    assert len(done) == 16
    np.testing.assert_array_equal(result.weights[:16], done)
    assert len(np.unique(result.weights, axis=0)) == 40
    assert result.ok.all()
    assert result.converged.all()


@pytest.mark.parametrize(("release", "name"), files("fit"))
def test_a_stored_fit_opens_whole(release, name, tmp_path):
    first = jaxsl.load_result(HERE / release / f"fit-{name}.npz")
    first.save(tmp_path / "again.npz")
    for found in (first, jaxsl.load_result(tmp_path / "again.npz")):
        assert "colour=red" in str(found)
        for field, values in tables.figures(found).items():
            np.testing.assert_allclose(values, stored(release, "tables")[name][field], rtol=1e-6)


def test_a_stored_study_keeps_its_rows_and_grows(tmp_path):
    frame = tables.study(shutil.copy(HERE / "f90a270" / "study.npz", tmp_path), 3)
    assert frame["first"][:2].tolist() == stored("f90a270", "tables")["study"]
    assert frame["first"].notna().sum() == 3


@pytest.mark.parametrize("name", quick(programs.THEORY, "saddle", "sl", "capacity"))
def test_the_theory_gives_the_values_that_it_gave(name):
    found = programs.THEORY[name]()
    for release in RELEASES:
        np.testing.assert_allclose(found, stored(release, "theory")[name], rtol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "page"),
    [(release, page) for release in RELEASES[1:] for page in stored(release, "manual")],
)
def test_the_code_of_the_manual_runs_unchanged(release, page, tmp_path, monkeypatch):
    """The records hold the code of the user pages, from the second release on."""
    run_blocks(stored(release, "manual")[page], tmp_path, monkeypatch)
