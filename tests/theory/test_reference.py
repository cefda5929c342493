"""Values that were computed without this code, and values from the literature."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import integrate, stats

import jaxsl
from jaxsl import theory
from tests.cases import binary, sphere
from tests.oracles import by_hand

RECORDS = json.loads((Path(__file__).parents[1] / "data/localization.json").read_text())["records"]


def model_of(record):
    numbers = dict(record["factor"])
    factor = getattr(jaxsl, numbers.pop("name"))(**numbers)
    return jaxsl.Model(getattr(jaxsl, record["prior"].title())(), factor)


def marked(record):
    """Each kind of model compiles for seconds, so only some of them run by default."""
    name = record["factor"]["name"]
    label = f"{record['quantity']}-{record.get('kind', '')}-{record['prior']}-{name}"
    return pytest.param(record, id=label, marks=() if name == "Margin" else pytest.mark.slow)


def computed(record):
    model, quantity, alpha = model_of(record), record["quantity"], record.get("alpha")
    if quantity == "threshold":
        return theory.threshold(model, record["kind"]).alpha
    if quantity == "sl_overlap":
        return theory.sl_overlap(model, alpha, record["t"]).overlap
    if quantity == "sl_free_entropy_gap":
        return np.diff(theory.sl_free_entropy(model, alpha, record["t"], record["q"]))[0]
    if quantity == "mean_stability":
        s = np.linspace(record["factor"]["kappa"], 8, 2001)
        return integrate.simpson(s * theory.stability_density(model, alpha, s), x=s)
    return getattr(theory.solve(model, alpha), quantity)


@pytest.mark.parametrize("record", [marked(record) for record in RECORDS])
def test_independent_values(record):
    assert computed(record) == pytest.approx(record["value"], rel=1e-6)


def to_its_digits(text):
    return pytest.approx(float(text), abs=0.6 * 10.0 ** -len(text.split(".")[1]))


@pytest.mark.parametrize("kappa", [-3.0, -0.5, 0.0, 1.0])
def test_gardner_capacity(kappa):
    found = theory.threshold(sphere(kappa), "capacity")
    inverse = (1 + kappa**2) * stats.norm.cdf(kappa) + kappa * stats.norm.pdf(kappa)
    assert found.alpha == pytest.approx(1 / inverse, rel=1e-10)
    assert ("upper bound" in found.reason) == (kappa < 0)


@pytest.mark.parametrize(
    ("model", "kind", "value"),
    [
        (binary(-2), "capacity", "29.99208"),
        (binary(-1), "capacity", "3.794628"),
        (binary(-0.5), "capacity", "1.678841"),
        (binary(0.5), "capacity", "0.4556646"),
        (binary(1), "capacity", "0.2707001"),
        pytest.param(
            jaxsl.Model(jaxsl.Binary(), jaxsl.Window(1)),
            "capacity",
            "1.8159",
            marks=pytest.mark.slow,
        ),
        (sphere(-0.55), "dat", "4.2163"),
        (sphere(-0.85), "dat", "6.3247"),
        (sphere(-1.12), "dat", "9.4879"),
        (sphere(-1.36), "dat", "14.3178"),
        (sphere(-1.66), "dat", "26.3023"),
    ],
    ids=str,
)
def test_published_thresholds(model, kind, value):
    assert theory.threshold(model, kind).alpha == to_its_digits(value)


def test_krauth_and_mezard():
    point = theory.solve(binary(), theory.threshold(binary(), "capacity").alpha)
    assert point.overlap == to_its_digits("0.56394908")
    assert point.order.conjugate == to_its_digits("2.5763513")
    assert point.free_entropy == pytest.approx(0, abs=1e-9)


@pytest.mark.slow
def test_teacher_and_student():
    assert theory.solve(sphere(), 2, jaxsl.Teacher()).overlap == to_its_digits("0.728298")
    error = theory.solve(sphere(), 2000, jaxsl.Teacher()).generalization_error
    assert 2000 * error == to_its_digits("0.624658")
    teacher = jaxsl.Teacher(binary=True)
    assert theory.threshold(binary(), "recovery", teacher).alpha == to_its_digits("1.244684")
    assert theory.threshold(binary(), "spinodal", teacher).alpha == to_its_digits("1.492632")


@pytest.mark.parametrize(
    ("kappa", "loads", "overlaps"),
    [(-2.5, (285, 290), (0.72, 0.9)), (-2.1, (82.69, 82.7), (0.39, 0.7))],
)
def test_kauzmann_is_where_the_area_under_the_curve_vanishes(kappa, loads, overlaps):
    expected = by_hand.kauzmann(kappa, loads, overlaps)
    assert theory.threshold(sphere(kappa), "kauzmann").alpha == pytest.approx(expected, rel=1e-7)
