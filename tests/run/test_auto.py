"""Which samplers "auto" takes, and what it says where it has no exact one."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
from jax.random import key

import jaxsl
from jaxsl.devices import place
from jaxsl.run import planning
from jaxsl.run import sample as engine
from jaxsl.run.plan import Request
from jaxsl.run.planning import Facts
from jaxsl.sl import stage as sampler
from jaxsl.stage import Options, source_of
from tests import tables
from tests.cases import diluted, small_instance, sphere, warned

BARRIER = jaxsl.Model(jaxsl.Binary(), jaxsl.LogBarrier(2))


def gaussian(m=200, n=200):
    return jaxsl.Instance(np.random.default_rng(0).standard_normal((m, n)))


def opposite_rows():
    twins = tables.repeated_rows(pairs=1)
    return jaxsl.Instance(twins.patterns, np.where(np.arange(200) == 0, -1, 1))


def planned(model, instance, method="auto", **options):
    source = source_of(model, instance, place(instance, None, None))
    request = Request(method, 16, None, Options(**options))
    plan = planning.make_plan(source, request, planning.gather_facts(source, request))
    return list(plan.stages)


@pytest.mark.parametrize(
    ("model", "table", "options", "samplers"),
    [
        (sphere(), gaussian, {}, ["amp"]),
        (sphere(), gaussian, {"budget": 100, "geometry": "whitened"}, ["amp"]),
        (sphere(), gaussian, {"draws": 5}, ["amp", "sphere"]),
        (sphere(), gaussian, {"method": "hmc"}, ["amp", "sphere"]),
        (sphere(), gaussian, {"method": "hmc", "geometry": "whitened"}, ["whitened"]),
        (sphere(0.35), gaussian, {}, ["whitened"]),  # near capacity
        (sphere(0.35), gaussian, {"method": "hmc"}, ["whitened"]),
        (sphere(), small_instance, {}, ["amp", "sphere"]),
        (sphere(), lambda: gaussian(20, 20), {}, ["whitened"]),
        (sphere(), lambda: tables.repeated_rows(pairs=1), {}, ["whitened"]),
        (sphere(-0.5), opposite_rows, {}, ["whitened"]),
        (sphere(), lambda: jaxsl.Instance(gaussian(5000, 100).patterns + 1), {}, ["whitened"]),
        (diluted(1), tables.wine, {}, ["whitened"]),
        (sphere(), tables.wine, {"refine": 0}, ["vamp"]),
        (sphere(), tables.wine, {"method": "vamp", "refine": 5}, ["vamp", "whitened"]),
        (sphere(), tables.wine, {"method": "hmc", "drift": "vamp"}, ["vamp", "whitened"]),
        (sphere(), tables.wine, {"geometry": "sphere"}, ["vamp", "sphere"]),
        (BARRIER, tables.wine, {}, ["vamp", "single"]),
    ],
)
def test_the_samplers(model, table, options, samplers):
    assert planned(model, table(), **options) == samplers


# The terms of the manual's table "What runs", as expressions in the planner's facts.
TERMS = {
    "the prior has atoms": "atoms",
    "gibbs sweeps apply": "gibbs",
    "the slab's moves apply": "slab",
    "the prior has no density": "not density",
    "the posterior has a closed form": "closed_form",
    "the problem is irregular": "irregular",
    "n is small": "small",
    "a network has continuous weights": "blocks",
    "a tilt is in doubt": "tilted",
    "few weights are nonzero": "few_on",
    "sl is known to fail": "sl_fails",
    "sl's samples were rejected": "rejected",
    "the load is near the capacity": "near_capacity",
    "the sphere is plain": "plain_sphere",
    "bounces are costly": "costly_walls",
}


def expression(words):
    """Translate a cell of that table into Python."""
    words = {"never": "False", "always": "True", "None of these holds": "True"}.get(words, words)
    code = re.sub(r"\*(.*?)\*", lambda term: TERMS[term[1].lower()], words.removeprefix("if "))
    return "(" + code.replace(", unless ", ") and not (").replace(",", "") + ")"


def test_the_table_of_the_manual_is_the_function():
    page = (Path(__file__).parents[2] / "docs/sampler.md").read_text(encoding="utf-8")
    section = page.split("## What runs")[1].split("\n## ")[0]
    rows = []
    for applies, geometry, needed in re.findall(
        r'^\| (.*) \| `"(\w+)"` \| (.*) \|$', section, re.M
    ):
        code = rows[-1][2] if needed == "in the same cases" else expression(needed)
        rows.append((expression(applies), geometry, code))
    assert len(rows) == 10

    def holds(code, facts):
        return bool(eval(code, facts._asdict()))

    for values in itertools.product((False, True), repeat=len(Facts._fields)):
        facts = Facts(*values)
        _, geometry, needed = next(row for row in rows if holds(row[0], facts))
        assert planning.decide(facts)[:2] == (geometry, holds(needed, facts)), facts


def test_the_summary_names_each_stage():
    summary = jaxsl.sample(key(0), sphere(), small_instance(), 16).summary(theory=False)
    assert summary.stages == ("amp", "sphere")
    assert "SL with AMP, then HMC on the sphere" in str(summary)


def test_the_choice_costs_no_second_fixed_point(monkeypatch):
    calls, origin = [], sampler._drift_and_origin
    monkeypatch.setattr(sampler, "_drift_and_origin", lambda *x: calls.append(None) or origin(*x))
    jaxsl.sample(key(0), sphere(), small_instance(), 32, batch=16)
    assert len(calls) == 1


@pytest.mark.slow
def test_sl_alone_outside_its_regime_says_that_it_is_unchecked(monkeypatch):
    twins = tables.repeated_rows(60, 2)
    alone = jaxsl.sample(key(0), BARRIER, twins, 16, refine=0)
    assert warned(alone, "unchecked: the patterns are not")
    assert not jaxsl.sample(key(0), BARRIER, gaussian(60), 16).summary(False).warnings
    monkeypatch.setattr("jaxsl.run.planning.GRAM_ENTRIES", 0)
    monkeypatch.setattr("jaxsl.run.planning._MOST_CURVED_WORK", 0)
    assert warned(
        jaxsl.sample(key(0), sphere(0.35), gaussian(), 16), "unchecked: the patterns leave"
    )


@pytest.mark.slow
def test_refining_a_table_afterwards_is_refining_it_at_once():
    rough = jaxsl.sample(key(0), sphere(), tables.wine(), 32, method="vamp")
    at_once = jaxsl.sample(key(0), sphere(), tables.wine(), 32, method="vamp", refine=20)
    refined = jaxsl.refine(rough)
    assert refined.converged.all()
    assert refined.summary(theory=False).warnings == ()
    np.testing.assert_array_equal(refined.weights, at_once.weights)


def test_an_interrupted_run_on_a_table_resumes_to_the_same_samples(tmp_path, monkeypatch):
    def run(**options):
        return jaxsl.sample(key(0), sphere(), tables.wine(), 64, batch=32, **options)

    def once(*given):
        monkeypatch.setattr(engine, "execute", lambda *_: 1 / 0)
        return original(*given)

    unbroken, original = run(), engine.execute
    monkeypatch.setattr(engine, "execute", once)
    with pytest.raises(ZeroDivisionError):
        run(checkpoint=tmp_path / "state")
    monkeypatch.undo()
    resumed = run(checkpoint=tmp_path / "state", resume=True)
    np.testing.assert_array_equal(resumed.weights, unbroken.weights)
