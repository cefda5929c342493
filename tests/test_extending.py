"""The examples of docs/development.md, applied to a copy of the package and run as commands."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import jaxsl
from tests.oracles import by_hand
from tests.test_docs import blocks

PROGRAM = """
import json, sys
from typer.testing import CliRunner
import jaxsl
from jaxsl.cli.app import app

def run(line):
    done = CliRunner().invoke(app, f"{line} --json".split(), catch_exceptions=False)
    return json.loads(done.stdout) | {"exit": done.exit_code}

rejection = "sample wedge.npy --no-labels --method rejection --no-theory"
found = {
    "sampler": run(f"{rejection} --chains 2000 --batch 1000 --effort 0.1 --out run.npz"),
    "unheeded": run(f"{rejection} --schedule uniform"),
    "refused": run(f"{rejection} --factor decay --rate 2"),
    "threshold": run("threshold --kind half"),
    "factor": run("sample wedge.npy --no-labels --prior binary --factor decay --rate 0.5 "
                  "--method anneal --effort 0.002 --chains 1000 --no-theory --out decay.npz"),
}
r = jaxsl.load_result("run.npz")
again = jaxsl.sample(r.key, r.model, r.instance, **r.settings)
found["repeated"] = [r.settings, bool((again.weights == r.weights).all())]
found["loaded"] = repr(jaxsl.load_result("decay.npz").model)
print(json.dumps(found))
"""


KERNEL = """
import json, jax, jaxsl, numpy as np

key, model = jax.random.key(0), jaxsl.Model(jaxsl.Gaussian(), jaxsl.Margin(0))
rows = np.diff(np.eye(4), axis=0)[[0, 1, 2, 0]] + np.outer([0, 0, 0, 1], [0, -1, 1, 0])
run = jaxsl.sample(key, model, jaxsl.Instance(rows), 512, method="hmc", geometry="walk")
count = jaxsl.evidence(key, model, jaxsl.Instance(rows), geometry="walk")

def draws(sign):
    instance = jaxsl.Instance(rows, sign * np.ones(4, "f"))
    return jaxsl.hmc(key, model, instance, chains=512, draws=1, geometry="walk")

pure = jax.jit(jax.vmap(draws))(np.array([1, -1], "f"))
print(json.dumps({
    "summary": run.summary(False).as_dict(),
    "means": [run.weights.mean(0).tolist(), *np.mean(pure.draws, axis=(1, 2)).tolist()],
    "pure": bool(pure.converged.all()),
    "evidence": vars(count),
}))
"""


def apply_examples(examples, folder):
    """Returns how many lines each example adds to files that were already there."""
    added = []
    for kind, code in examples:
        title, _, body = code.partition("\n")
        name, table = re.fullmatch(r"# ([^,]+)(?:, in (\w+))?", title).groups()
        path = folder / name
        if kind == "python":
            path.write_text(body, encoding="utf-8")
            added.append(0)
            continue
        old = path.read_text(encoding="utf-8")
        new = old.replace(f"\n{table} = {{\n", f"\n{table} = {{\n{body}") if table else old + body
        path.write_text(new, encoding="utf-8")
        added[-1] += new.count("\n") - old.count("\n")
    return added


def on_a_copy(examples, program, tmp_path):
    """What the program prints, once the examples are applied to a copy of the package."""
    shutil.copytree(Path(jaxsl.__file__).parent, tmp_path / "jaxsl")
    assert max(apply_examples(examples, tmp_path)) <= 2
    np.save(tmp_path / "wedge.npy", [[1.0, 0.0], [1.0, 0.5]])
    line, env = [sys.executable, "-c", program], os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def check_examples(examples, tmp_path):
    found = on_a_copy(examples, PROGRAM, tmp_path)

    assert [found["sampler"][name] for name in ("exit", "method", "ok")] == [0, "rejection", 2000]
    with np.load(tmp_path / "run.npz") as run:
        angles = np.arctan2(run["weights"][:, 1], run["weights"][:, 0])
    first = np.arctan(0.5) - np.pi / 2
    assert stats.kstest(angles, stats.uniform(first, np.pi / 2 - first).cdf).pvalue > 1e-3
    settings = {"chains": 2000, "batch": 1000, "method": "rejection", "effort": 0.1}
    assert found["repeated"] == [settings, True]
    assert "has no schedule" in found["unheeded"]["error"]
    assert "Rejection needs" in found["refused"]["error"]

    assert found["threshold"]["alpha"] == pytest.approx(by_hand.load(0.0, 0.5))

    assert found["loaded"] == "Model(Binary(), Decay(rate=0.5))"
    with np.load(tmp_path / "decay.npz") as run:  # the second weight feels a field of −rate/√8
        assert run["weights"][:, 1].mean() == pytest.approx(-np.tanh(0.5 / 8**0.5), abs=0.1)


def test_a_sampler_a_threshold_and_a_factor_take_one_file_and_two_lines_at_most(tmp_path):
    check_examples(blocks("development.md"), tmp_path)


@pytest.mark.slow
def test_a_kernel_gets_adaptation_diagnostics_smc_jit_and_vmap(tmp_path):
    """Four Gaussian weights are held in increasing order, so they are its order statistics."""
    found = on_a_copy(blocks("development.md"), KERNEL, tmp_path)
    summary, count = found["summary"], found["evidence"]
    assert (summary["stages"], summary["converged"], found["pure"]) == (["walk"], True, True)
    assert summary["rhat"] < 1.1
    assert summary["acceptance"] == pytest.approx(0.3, abs=0.1)
    means = np.array([-1.0294, -0.2970, 0.2970, 1.0294])
    np.testing.assert_allclose(found["means"], [means, means, -means], atol=4 * 0.71 / 512**0.5)
    assert count["converged"]
    assert "populations" in count["reason"]
    assert count["log_z"] == pytest.approx(-np.log(24), abs=4 * count["error"])
