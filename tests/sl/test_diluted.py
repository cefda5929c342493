import numba
import numpy as np
import pytest
from jax.random import key

import jaxsl
from jaxsl import theory
from tests.cases import diluted
from tests.oracles.exact import chain_overlap, overlap, signed


@numba.njit
def metropolis(x, w, h, sweeps):
    """Rotations in the plane of two weights, which keep the norm, under exp(−h Σ|w|)."""
    np.random.seed(0)  # noqa: NPY002 (numba's own generator)
    columns, s, draws = x.T.copy(), x @ w, np.empty((sweeps, w.size))
    for sweep in range(sweeps):
        for _ in range(20 * w.size):
            i, j = np.random.randint(0, w.size, 2)  # noqa: NPY002
            angle, chance = np.random.normal(), np.random.random()  # noqa: NPY002
            a = np.cos(angle) * w[i] + np.sin(angle) * w[j]
            b = np.cos(angle) * w[j] - np.sin(angle) * w[i]
            if i != j and chance < np.exp(-h * (abs(a) + abs(b) - abs(w[i]) - abs(w[j]))):
                moved = s + (a - w[i]) * columns[i] + (b - w[j]) * columns[j]
                if moved.min() >= 0:
                    s, w[i], w[j] = moved, a, b
        draws[sweep] = w
    return draws[sweeps // 10 :]


@pytest.mark.slow
def test_sl_matches_metropolis(tmp_path):
    h, instance = 1.74, jaxsl.random_instance(key(0), 200, 0.5)  # h_c is 3.49
    result = jaxsl.sample(key(1), diluted(h), instance, 256, refine=0)
    assert result.ok.all()
    draws = metropolis(signed(instance), result.weights[0].astype(np.float64), h, 3000)
    assert overlap(result.weights) == pytest.approx(chain_overlap(draws), abs=0.03)
    assert np.abs(result.weights).mean() == pytest.approx(np.abs(draws).mean(), abs=0.01)
    undiluted = jaxsl.sample(key(1), diluted(0), instance, 256)
    assert np.abs(undiluted.weights).mean() > np.abs(draws).mean() + 0.03
    result.save(tmp_path / "run.npz")
    assert repr(jaxsl.load_result(tmp_path / "run.npz").model) == repr(result.model)


@pytest.mark.slow
@pytest.mark.parametrize("p", [1, 0.1])
def test_amp_and_sl_generalize_as_predicted(p):
    model, teacher = diluted(9, p), jaxsl.Teacher(0.05)
    instances = [jaxsl.random_instance(key(seed), 1000, 0.5, teacher) for seed in range(20)]
    runs = [(jaxsl.amp(model, instance), instance) for instance in instances]
    runs = [(np.asarray(fixed.mean), instance) for fixed, instance in runs if fixed.converged]
    point = theory.solve(model, 0.5, teacher)
    errors = [np.arccos(np.mean(mean * np.asarray(i.teacher_weights))) / np.pi for mean, i in runs]
    assert np.mean([np.mean(mean**2) for mean, _ in runs]) == pytest.approx(point.overlap, abs=0.02)
    assert np.mean(errors) == pytest.approx(point.generalization_error, abs=0.02)
    summary = jaxsl.sample(key(0), model, runs[0][1], 32, refine=0).summary()
    assert summary.generalization_error == pytest.approx(errors[0], abs=0.02)


def test_amp_reports_a_condensed_norm():
    fixed = jaxsl.amp(diluted(3), jaxsl.random_instance(key(0), 200, 0.02))
    assert "condenses" in fixed.reason
    assert np.isnan(fixed.mean).all()
