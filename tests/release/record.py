"""Store what a release does, for `test_release.py` to hold later code to it.

With that release installed from a clone: `python -m tests.release.record NAME`.
"""

import contextlib
import json
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from jax.random import key

import jaxsl
from tests.release import programs, surface, tables


def stop_after_one_batch(name, path):
    replace = Path.replace

    def replace_and_stop(*paths):
        replace(*paths)
        raise KeyboardInterrupt

    with (
        mock.patch.object(Path, "replace", replace_and_stop),
        contextlib.suppress(KeyboardInterrupt),
    ):
        programs.resume(name, path)


def run_on_a_file():
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch) / "table.csv").write_text(programs.TABLE)
        instance = jaxsl.load_instance(path, center=True, normalize=True, bias=True)
    return jaxsl.sample(key(1), jaxsl.Model(jaxsl.Spherical(), jaxsl.Margin(0)), instance, 16)


def manual():
    """Return the blocks of code on each user page, with their languages.

    The developer guide is left out, since the paths inside the package are free to change.
    """
    root = Path(jaxsl.__file__).parent.parent
    fenced = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
    pages = [root / "README.md", *sorted(root.glob("docs/*.md"))]
    found = {page.name: fenced.findall(page.read_text(encoding="utf-8")) for page in pages}
    return {name: blocks for name, blocks in found.items() if blocks and name != "development.md"}


def record_tables(folder):
    figures = {"study": tables.study(folder / "study.npz", 2)["first"].tolist()}
    for name in tables.FITS:
        (found := tables.fit(name)).save(folder / f"fit-{name}.npz")
        figures[name] = tables.figures(found)
    (folder / "tables.json").write_text(json.dumps(figures))


def main(folder):
    folder.mkdir(exist_ok=True)
    record_tables(folder)
    summaries, votes = {}, {}
    for name in (*programs.RUNS, "file"):
        result = run_on_a_file() if name == "file" else programs.run(name)
        result.save(folder / f"run-{name}.npz")
        summaries[name] = result.summary(theory=False).as_dict()
        votes[name] = programs.vote(result)
    for name in programs.CHECKPOINTS:
        stop_after_one_batch(name, folder / f"checkpoint-{name}.npz")
    jaxsl.save_potential(folder / "potential-designed.npz", jaxsl.designed_potential(1001))
    own = jaxsl.Potential(programs.Power(np.array(1.7)), 0.1)
    jaxsl.save_potential(folder / "potential-own.npz", own)
    for name, record in {
        "names": surface.names(),
        "flags": surface.flags(),
        "manual": manual(),
        "summaries": summaries,
        "votes": votes,
        "theory": {name: np.asarray(value()).tolist() for name, value in programs.THEORY.items()},
    }.items():
        rows = (f" {json.dumps(k)}: {json.dumps(v)}" for k, v in record.items())
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main(Path(__file__).with_name(sys.argv[1]))
