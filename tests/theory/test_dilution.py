import json
import math
from itertools import combinations
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import jaxsl
from jaxsl import theory
from tests.cases import binary, diluted, sphere
from tests.oracles import by_hand

slow = pytest.mark.slow
RECORDS = json.loads((Path(__file__).parents[1] / "data/dilution.json").read_text())["records"]


def marked(record):
    label = "-".join(str(record.get(name)) for name in ("quantity", "p", "h", "alpha"))
    return pytest.param(record, id=label, marks=() if record["teacher"] is None else slow)


@slow
@pytest.mark.parametrize("record", [marked(record) for record in RECORDS])
def test_independent_values(record):
    teacher = record["teacher"] and jaxsl.Teacher(**record["teacher"])
    if record["quantity"] == "critical_dilution":
        found = theory.critical_dilution(record["p"], record["alpha"], teacher).h
    else:
        point = theory.solve(diluted(float(record["h"]), record["p"]), record["alpha"], teacher)
        found = getattr(point, record["quantity"])
    assert found == pytest.approx(record["value"], rel=1e-7)


@pytest.mark.parametrize(("h", "p"), [(0, 1), (0, 0.1), (3, 2)])
@slow
def test_without_dilution_the_prior_is_the_sphere(h, p):
    found, plain = theory.solve(diluted(h, p), 1.3), theory.solve(sphere(), 1.3)
    for name in ("overlap", "replicon", "gamma_1", "gamma_2", "longitudinal"):
        np.testing.assert_allclose(getattr(found, name), getattr(plain, name), rtol=1e-9)
    assert found.free_entropy == pytest.approx(plain.free_entropy - h, rel=1e-9)


def test_the_replicon_without_dilution():
    memory = [theory.solve(sphere(), alpha).replicon for alpha in np.linspace(0, 1.9999, 12)]
    assert (np.diff(memory) < 0).all()
    assert [memory[0], memory[-1]] == pytest.approx([1, 0], abs=5e-3)
    for alpha in np.geomspace(0.01, 100, 12):
        assert theory.solve(sphere(), alpha, jaxsl.Teacher()).replicon > 0.5


@pytest.mark.parametrize(
    ("below", "h", "p", "alpha"),
    [(1.41, 1.42, 1, 0), (1.17, 1.174, 1.5, 0.5), (18.3, 18.7, 0.1, 0)],
)
@slow
def test_a_condensed_norm_is_reported(below, h, p, alpha):
    assert theory.solve(diluted(below, p), alpha).converged
    point = theory.solve(diluted(h, p), alpha)
    assert "condenses" in point.reason
    assert np.isnan(point.overlap)


@slow
def test_where_there_is_no_critical_dilution():
    assert "condenses" in theory.critical_dilution(1.5, 0.5).reason
    assert "capacity" in theory.critical_dilution(1, 2.5).reason
    assert "unstable at h = 0" in theory.critical_dilution(1, 9, factor=jaxsl.Margin(-1)).reason


def test_infinite_dilution():
    counted = theory.solve(diluted(math.inf, 0), [1.0, 2.1])
    share = counted.nonzero_fraction[0]
    t = stats.norm.isf(share / 2)
    assert share + 2 * t * stats.norm.pdf(t) == pytest.approx(0.5)
    assert counted.replicon[0] == -math.inf
    assert "capacity" in counted.reason[1]
    with pytest.raises(ValueError, match="hard constraints"):
        theory.solve(jaxsl.Model(jaxsl.Diluted(math.inf), jaxsl.ErrorCount(1)), 1)
    with pytest.raises(ValueError, match="finite h"):
        jaxsl.sample(jax.random.key(0), diluted(math.inf), jaxsl.Instance([[1.0]]))


@slow
def test_large_dilution_tends_to_the_limit_at_any_margin():
    teacher = jaxsl.Teacher(0.2, 0.1, binary=True)
    finite, limit = (
        theory.solve(jaxsl.Model(jaxsl.Diluted(h), jaxsl.Margin(0.2)), 0.6, teacher)
        for h in (1e4, math.inf)
    )
    assert finite.teacher_overlap == pytest.approx(limit.teacher_overlap, abs=1e-3)


def laplace_moments(h, a, b):
    """The raw moments of w up to the fifth at p = 1, by adaptive quadrature."""
    peak = max(abs(b) - h, 0) ** 2 / (2 * a)
    reach = abs(b) / a + 10 / a**0.5

    def f(w):
        return w ** np.arange(6) * np.exp(b * w - a * w * w / 2 - h * abs(w) - peak)

    raw = integrate.quad_vec(f, -reach, reach, points=[0], epsrel=1e-11)[0]
    return raw / raw[0]


def test_the_replicon_matches_the_papers_formula_and_four_real_replicas():
    h, alpha = 2.0, 1.0
    point, hessian = theory.solve(diluted(h), alpha), theory.gardner_hessian(diluted(h), alpha)
    q, conjugate, a = point.order[:3]

    def squared_curvature(x):
        u = x * (q / (1 - q)) ** 0.5
        return (by_hand.mills(u) * (by_hand.mills(u) + u) / (1 - q)) ** 2

    # Replicas that share a field are independent given it, so their moments multiply.
    z, weights = special.roots_hermitenorm(120)
    moments = np.array([laplace_moments(h, a, conjugate**0.5 * x) for x in z])
    pairs = list(combinations(range(4), 2))
    expected = [
        [moments[:, np.bincount([*x, *y], minlength=4)].prod(1) - moments[:, 1] ** 4 for x in pairs]
        for y in pairs
    ] @ (weights / weights.sum())
    first = alpha * by_hand.average(squared_curvature)
    second = weights @ (moments[:, 2] - moments[:, 1] ** 2) ** 2 / weights.sum()
    np.testing.assert_allclose(hessian.entropic, expected, rtol=1e-7, atol=1e-10)
    assert point.replicon == pytest.approx(1 - first * second, abs=1e-8)
    assert hessian.replicon == pytest.approx(point.replicon, abs=1e-10)
    np.testing.assert_allclose(
        np.sort(hessian.entropic_eigenvalues), np.linalg.eigvalsh(expected), rtol=1e-7
    )


@slow
def test_the_factors_block_is_the_response_to_correlated_stabilities():
    """Two of four stabilities with covariance e: differentiate their joint Gaussian mass."""
    hessian, q = theory.gardner_hessian(binary(), 0.5), theory.solve(binary(), 0.5).overlap

    def log_mass(x, e):  # of a bivariate normal, by Owen's T function
        u, rho = x * (q / (1 - q)) ** 0.5, e / (1 - q)
        return math.log(
            stats.norm.cdf(u) - 2 * special.owens_t(u, math.sqrt((1 - rho) / (1 + rho)))
        )

    x, weights = special.roots_hermitenorm(16)
    second = [(log_mass(k, 1e-3) - 2 * log_mass(k, 0) + log_mass(k, -1e-3)) / 1e-6 for k in x]
    assert hessian.energetic[0, 0] == pytest.approx(
        0.5 * weights @ second / weights.sum(), rel=1e-4
    )


@slow
def test_longitudinal_eigenvalues_with_a_teacher():
    point = theory.solve(diluted(3), 0.5, jaxsl.Teacher(0.05))
    assert point.longitudinal == pytest.approx([-0.0699, 0.2735], abs=1e-4)


@slow
def test_the_line_of_critical_dilutions_its_slope_and_its_gradient(x64):
    line = theory.dilution_boundary(1, 0.1, 1.9)
    assert line.converged
    assert len(line.h) >= 30
    np.testing.assert_allclose(
        line.h[::8], theory.critical_dilution(1, line.alpha[::8]).h, rtol=1e-6
    )
    by_p, by_alpha = jax.grad(lambda p, a: theory.critical_dilution(p, a).h, (0, 1))(
        1.0, jnp.array(line.alpha[12])
    )
    assert float(by_alpha) == pytest.approx(line.slope[12], rel=1e-3)
    above, below = (theory.critical_dilution(p, line.alpha[12]).h for p in (1.0001, 0.9999))
    assert float(by_p) == pytest.approx((above - below) / 2e-4, rel=1e-4)


@slow
@pytest.mark.parametrize(("h", "alpha"), [(5.54934408, 1.0), (2.08231238, 0.2)])
def test_the_dat_threshold_inverts_the_critical_dilution(h, alpha):
    assert theory.threshold(diluted(h), "dat").alpha == pytest.approx(alpha, rel=1e-6)


@slow
def test_a_critical_dilution_is_refused_if_the_quadrature_misses_a_kink():
    hinge = jaxsl.Potential(lambda s: 6 * jnp.maximum(0.5 - s, 0))
    found = theory.critical_dilution(1.0, 0.5, factor=hinge)
    assert not found.converged
    assert "breaks" in found.reason
