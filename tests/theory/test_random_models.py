"""What must be true of the branches of any model, tried on 240 random ones."""

import itertools
import math

import numpy as np
import pytest
from scipy import special, stats

import jaxsl
from jaxsl import Model, Teacher, theory
from tests.oracles.iterated import fixed_points

MODELS_OF_A_KIND = 8


def drawn_prior(kind, rng):
    """Return the prior, its description for `fixed_points`, and the log of its mass at w = 0."""
    if kind == "sphere":
        return jaxsl.Spherical(), "sphere", -math.inf
    if kind == "binary":
        return jaxsl.Binary(), ("atoms", [-1, 1]), -math.inf
    if kind == "sparse":
        density = rng.uniform(0.05, 0.9)
        return jaxsl.Sparse(density), ("sparse", density), math.log1p(-density)
    values = [-1, 0, 1] if kind == "ternary" else [-(size := rng.uniform(1.5, 8)), -1, 1, size]
    return jaxsl.Discrete(values), ("atoms", values), 0 if kind == "ternary" else -math.inf


def drawn_factor(kind, rng):
    """Return the factor, and its edges, heights and blur."""
    if kind == "margin":
        return jaxsl.Margin(kappa := rng.uniform(-1, 0.5)), ([kappa], [0, 1], 0)
    if kind == "window":
        return jaxsl.Window(kappa := rng.uniform(0.3, 2)), ([-kappa, kappa], [0, 1, 0], 0)
    if kind == "outside":
        return jaxsl.Outside(kappa := rng.uniform(0.2, 1.5)), ([-kappa, kappa], [1, 0, 1], 0)
    if kind == "probit":
        return jaxsl.Probit(noise := 10 ** rng.uniform(-1.5, 0)), ([0], [0, 1], noise)
    beta, kappa = rng.uniform(0.5, 4), rng.uniform(-0.5, 0.2)
    return jaxsl.ErrorCount(beta, kappa), ([kappa], [math.exp(-beta), 1], 0)


def drawn_teacher(kind, rng):
    if kind is None:
        return None
    noise = 0.0 if rng.random() < 0.3 else 10 ** rng.uniform(-2, 0)
    return rng.choice([1.0, rng.uniform(0.1, 1)]), noise, kind == "binary"


def of_the_teacher_alone(prior, factor, teacher, alpha):
    """Return φ of w = w₀ where the prior has the atoms ±1, by the midpoint rule."""
    if teacher is None or teacher[0] < 1 or not teacher[2] or prior[0] != "atoms":
        return -math.inf
    s = (np.arange(-400_000, 400_000) + 0.5) / 50_000
    masses = 2 * stats.norm.pdf(s) * special.ndtr(s / (teacher[1] + 1e-30)) / 50_000
    edges, heights, blur = factor
    with np.errstate(divide="ignore"):
        logs = special.log_ndtr(s / blur) if blur else np.log(heights)[np.searchsorted(edges, s)]
    return alpha * masses[masses > 0] @ logs[masses > 0]


PRIORS = "sphere", "binary", "sparse", "ternary", "two sizes"
KINDS = [
    *itertools.product(PRIORS, ("margin", "window", "outside"), [None]),
    *itertools.product(PRIORS[1:], ("errors", "probit"), ["binary"]),
    *itertools.product(PRIORS[1:3], ["errors"], [None]),
    *itertools.product(PRIORS[:3], ["margin"], ["gaussian"]),
    *itertools.product(PRIORS[1::2], ["margin"], ["binary"]),
]
QUICK = [("binary", "probit", "binary")]


@pytest.mark.parametrize(
    "kinds", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in KINDS], ids=str
)
def test_no_saddle_point_is_missed_and_none_is_silently_outweighed(kinds):
    rng, settled = np.random.default_rng(KINDS.index(kinds)), 0
    for _ in range(MODELS_OF_A_KIND):
        (prior, plain_prior, at_zero), (factor, steps), taught = (
            draw(kind, rng)
            for draw, kind in zip((drawn_prior, drawn_factor, drawn_teacher), kinds, strict=True)
        )
        alpha = np.exp(rng.uniform(-0.5, 1.3) if taught else rng.uniform(-2, 1))
        given = Model(prior, factor), alpha, taught and Teacher(*taught)
        point, branches = theory.solve(*given), theory.branches(*given)
        assert "did not converge" not in point.reason, given

        listed = [(x.overlap, x.self_overlap, x.teacher_overlap or 0) for x in branches]
        for found in fixed_points(plain_prior, steps, taught, alpha, rng):
            settled += 1
            gaps = np.abs(np.reshape(listed, (-1, 3)) - found) / [
                found[1],
                found[1],
                found[1] ** 0.5,
            ]
            assert gaps.max(axis=1).min(initial=1) < 2e-3, (
                f"{given}: {found} is not among {np.round(listed, 5).tolist()}"
            )

        with np.errstate(divide="ignore"):
            at_zero += alpha * np.log(0.5 if steps[2] else steps[1][np.searchsorted(steps[0], 0)])
        if point.free_entropy < at_zero - 1e-7:
            assert "w = 0" in point.reason, given
        alone = of_the_teacher_alone(plain_prior, steps, taught, alpha)
        if point.free_entropy < alone - 1e-4:
            assert "metastable" in point.reason and point.rival.free_entropy > alone - 1e-4, given
        if point.converged and taught is None:
            assert branches[0].free_entropy == pytest.approx(point.free_entropy)

        if prior.discrete and taught is None:
            capacity = theory.threshold(given[0], "capacity")
            assert capacity.converged or "w = 0 is a solution" in capacity.reason, given
            if capacity.converged:
                sides = theory.solve(given[0], capacity.alpha * np.array([1 - 1e-6, 1 + 1e-6]))
                assert sides.entropy[0] > 0 and not sides.entropy[1] > 0, given
                assert sides.entropy[0] < 1e-5 or "jumps" in capacity.reason, given
    assert settled > 0
