"""A claim about the data has its proof, and each piece of advice works where it is given."""

import re

import numpy as np
import pytest
from jax.random import key
from typer.testing import CliRunner

import jaxsl
from jaxsl.cli.app import app
from jaxsl.patterns.separation import separable
from jaxsl.run.report.warnings import faulty_rows
from tests import tables
from tests.cases import sphere, warned

WALL = jaxsl.Margin(0)


def test_an_identifier_column_is_neither_inseparable_nor_contradictory():
    instance = tables.identifier()
    assert separable(sphere(), instance) is True
    assert not list(faulty_rows(instance, WALL))
    x, y = instance.patterns.copy(), instance.labels.copy()
    x[40], y[40] = 3 * x[7], -y[7]
    assert separable(sphere(), jaxsl.Instance(x, y)) is False
    assert "7 and 40." in next(faulty_rows(jaxsl.Instance(x, y), WALL))


def test_separability_is_that_of_a_linear_program():
    instances = [tables.spoilt(seed) for seed in range(150)]
    truths = [tables.separable(instance) for instance in instances]
    assert 5 < truths.count(False) < 75
    found = [separable(sphere(), instance) for instance in instances]
    assert all(ours in (truth, None) for ours, truth in zip(found, truths, strict=True))
    assert found.count(None) <= 2


def test_the_widest_margin_of_orthogonal_rows():
    instance = jaxsl.Instance(np.diag([3.0, 4.0]))  # it is 12/5
    assert separable(sphere(2.399), instance) is True
    assert separable(sphere(2.401), instance) is False


def thin():
    """Two clocks, whose difference of a few seconds decides the label."""
    rng = np.random.default_rng(0)
    first, gap = 1.7e9 + 100 * rng.standard_normal(60), rng.uniform(1, 5, 60)
    labels = rng.choice([-1, 1], 60)
    return jaxsl.Instance(np.c_[first, first + 10 * labels * gap, rng.normal(size=60)], labels)


@pytest.mark.parametrize(
    ("table", "flags", "words"),
    [
        (tables.noisy, "", "no weight vector separates"),
        pytest.param(tables.wine, "--kappa 0.1", "with a margin of 0.1", marks=pytest.mark.slow),
        pytest.param(
            tables.wine, "--method vamp", "although there are solutions", marks=pytest.mark.slow
        ),
        (tables.wine, "--method amp", "are correlated"),
        pytest.param(
            lambda: tables.repeated_rows(60, 2), "--refine 0", "unchecked", marks=pytest.mark.slow
        ),
        (tables.noisy, "--factor error-count --beta 3 --budget 1", "did not mix"),
        pytest.param(thin, "", "float32", marks=pytest.mark.slow),
    ],
)
def test_advice_works_as_it_stands(tmp_path, table, flags, words):
    def run(more=""):
        more, _, dropped = more.partition(", and no ")
        kept = re.sub(rf"{dropped} \S+", "", flags) if dropped else flags
        line = f"sample {tmp_path}/t.npz --chains 64 --no-theory {kept} {more}"
        done = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert not re.search(r"\b(nan|inf)\b", done.stdout)
        return done.exit_code, " ".join(done.stdout.split())

    instance = table()
    np.savez(tmp_path / "t.npz", patterns=instance.patterns, labels=instance.labels)
    text = run()[1]
    assert words in text
    advised = re.findall(r"\((--[^)]*)\)", text)
    assert advised
    for more in advised:
        status, text = run(more)
        assert status == 0, (more, text)
        assert "WARNING" not in text, (more, text)


@pytest.mark.slow
def test_hmc_on_the_sphere_that_cannot_mix_points_to_the_other_geometry():
    stuck = jaxsl.sample(key(0), sphere(), tables.identifier(), 32, geometry="sphere", budget=0)
    assert not stuck.converged.any()
    assert warned(stuck, 'geometry="whitened"')


def test_a_soft_factor_is_not_headlined_as_unsolved():
    model = jaxsl.Model(jaxsl.Spherical(), jaxsl.CrossEntropy(1, 1))
    text = str(jaxsl.sample(key(0), model, tables.noisy(), 64).summary(theory=False))
    assert "64 of 64 chains are ok" in text
    assert "solved" not in text
