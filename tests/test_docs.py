"""The manual's code runs, its links lead somewhere, and it lists every folder."""

import re
import shlex
from pathlib import Path

import jax
import pytest
from typer.testing import CliRunner

from jaxsl.cli.app import app

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(name):
    return FENCED.findall(PAGES[name].read_text(encoding="utf-8"))


def run_blocks(found, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, x64 = {"__name__": __name__}, jax.config.jax_enable_x64
    try:
        for kind, code in found:
            if kind == "python":
                with jax.numpy_dtype_promotion("standard" if "numpyro" in code else "strict"):
                    exec(code, names)
            # Lines that install are run by .ci/run, as they stand.
            for line in code.splitlines() if kind == "sh" and "pip install" not in code else ():
                program, *arguments = shlex.split(line, comments=True)
                assert program == "jaxsl"
                done = CliRunner().invoke(app, arguments, catch_exceptions=False)
                assert done.exit_code == 0, f"{line}\n{done.output}"
    finally:
        jax.config.update("jax_enable_x64", x64)


WITH_CODE = [name for name in PAGES if any(kind != "text" for kind, _ in blocks(name))]
SLOW = "breaking", "dilution", "local-entropy", "normal", "sampler", "studies", "tables", "theory"


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=pytest.mark.slow if PAGES[x].stem in SLOW else ()) for x in WITH_CODE],
)
def test_a_pages_code_runs_from_top_to_bottom(name, tmp_path, monkeypatch):
    run_blocks(blocks(name), tmp_path, monkeypatch)


@pytest.mark.parametrize("name", PAGES)
def test_no_block_escapes_being_run(name):
    assert {kind for kind, _ in blocks(name)} <= {"python", "sh", "text"}
    assert name == "README.md" or all("pip install" not in code for _, code in blocks(name))
    assert not re.search(r"\n\n    \S", FENCED.sub("", PAGES[name].read_text(encoding="utf-8")))


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    prose = re.sub(r"`[^`]*`", "", FENCED.sub("", PAGES[name].read_text(encoding="utf-8")))
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = PAGES[name].parent / target if target else PAGES[name]
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [title.lower().replace(" ", "-") for title in titles]


def test_the_manual_lists_every_package():
    layout = PAGES["development.md"].read_text(encoding="utf-8")
    rows = re.findall(r"^\| (`.*?`) \|", layout.split("## Layout")[1].split("\n## ")[0], re.M)
    found = {path.relative_to(ROOT / "jaxsl").parts[0] for path in ROOT.glob("jaxsl/**/*.py")}
    assert set(re.findall(r"`(.*?)`", " ".join(rows))) == found - {"__init__.py", "__main__.py"}
