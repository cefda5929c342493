import inspect
import math
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from jax.random import key

import jaxsl
from jaxsl.inference.amp import Amp
from tests.cases import digits, small_instance, small_run, sphere, warned
from tests.oracles.exact import overlap, signed


def test_a_result_and_its_summary():
    result = small_run()
    summary = result.summary()
    np.testing.assert_allclose(result.stabilities, result.weights @ signed(result.instance).T)
    assert (summary.ok, summary.solved, summary.converged, summary.warnings) == (16, 16, True, ())
    assert summary.overlap == pytest.approx(overlap(result.weights))
    assert "amp (the patterns look independent" in str(summary)
    assert result.trajectory.overlap[0] == pytest.approx(
        float(np.mean(jaxsl.amp(sphere(), result.instance).mean ** 2)), abs=0.005
    )
    assert result.trajectory.overlap[-1] > 0.9999


@pytest.mark.parametrize("method", ["amp", "vamp"])
def test_beyond_capacity_the_run_stops_and_says_why(method):
    result = jaxsl.sample(
        key(0), sphere(), jaxsl.random_instance(key(0), 100, 3.0), 8, method=method
    )
    assert not result.ok.any()
    assert result.trajectory.iterations.sum() < 500
    assert warned(result, "beyond capacity")
    assert math.isnan(result.summary().overlap)


def test_iterations_adapt_near_capacity():
    instance = jaxsl.random_instance(key(0), 200, 1.5)
    easy, hard = (
        jaxsl.sample(key(0), sphere(kappa), instance, 16, refine=0) for kappa in (-1.0, 0.12)
    )
    assert hard.ok.all()
    assert hard.summary().iterations > 1.2 * easy.summary().iterations


def test_amp_forced_onto_real_data_warns_and_marks_no_nan_ok():
    result = jaxsl.sample(key(0), sphere(), digits(scaled=False), 16, method="amp")
    assert warned(result, "correlated")
    assert np.isfinite(result.weights[result.ok]).all()
    assert (result.stabilities[result.ok] >= 0).all()


def test_too_few_iterations_are_reported():
    schedule = jaxsl.TunedSchedule(tolerance=1e-6, max_iterations=1)
    result = jaxsl.sample(key(0), sphere(), small_instance(), 16, schedule=schedule, refine=0)
    assert not result.summary().converged
    assert warned(result, "did not converge")


class Ramp(jaxsl.Factor):
    """ψ(s) = s on [0, 2], with nothing but the two required definitions."""

    def log_weight(self, s):
        return jnp.log(s)

    @property
    def support(self):
        return 0.0, 2.0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factor", "wrong"),
    [
        (jaxsl.Window(1), lambda s: np.abs(s) > 1),
        (jaxsl.ErrorCount(1, 0.3), lambda s: s < 0.3),
        (Ramp(), lambda s: (s < 0) | (s > 2)),
    ],
    ids=["Window", "ErrorCount", "Ramp"],
)
def test_nearly_free_stabilities_follow_the_factor(factor, wrong):
    """With few patterns, each stability has the density N(s)ψ(s)."""
    instance = jaxsl.random_instance(key(0), 500, 0.02)
    result = jaxsl.sample(key(1), jaxsl.Model(jaxsl.Spherical(), factor), instance, 400)
    s = np.linspace(max(float(factor.support[0]), -6), min(float(factor.support[1]), 6), 4001)[1:]
    density = np.exp(np.asarray(factor.log_weight(jnp.asarray(s))) - s**2 / 2)
    cumulative = np.searchsorted(np.sort(result.stabilities.ravel()), s) / result.stabilities.size
    assert result.ok.all()
    assert np.abs(cumulative - np.cumsum(density) / density.sum()).max() < 0.035
    np.testing.assert_array_equal(result.errors, wrong(result.weights @ signed(instance).T).sum(1))
    assert result.errors.any() == isinstance(factor, jaxsl.ErrorCount)


def test_progress_goes_to_standard_error(capsys):
    jaxsl.sample(key(0), sphere(), small_instance(), 16, progress=True)
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "100%" in printed.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chains": 0}, "chains must be at least 1"),
        ({"chains": 2.5}, "whole number"),
        ({"method": "gibbs"}, "method must be one of"),
        ({"effort": 0}, "effort must be positive"),
        ({"schedule": "fast"}, "schedule must be one of"),
        ({"key": 0}, "jax.random.key"),
        ({"instance": np.ones((3, 3))}, "jaxsl.Instance"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxsl.sample(**{"key": key(0), "model": sphere(), "instance": small_instance(), **options})


@pytest.mark.parametrize(
    ("potential", "message"),
    [
        (jaxsl.Potential(lambda s: -jnp.log(s)), "NaN at s = -"),
        (jaxsl.Potential(lambda s: -(s**2)), "diverges"),
        (jaxsl.Potential(lambda s: -jnp.exp(s), kappa=0), "diverges"),
        (jaxsl.Potential(lambda s: 1.5 * jnp.log(s), kappa=0), "diverges at the edge"),
    ],
)
def test_a_broken_potential_is_refused_before_the_run(potential, message):
    with pytest.raises(ValueError, match=message):
        jaxsl.sample(key(0), jaxsl.Model(jaxsl.Binary(), potential), small_instance())


def test_the_step_of_amp_is_at_most_ten_calls_below_sample(monkeypatch):
    """Every frame of the package counts, lambdas and the wrappers of `compiled` included."""
    package, step, stacks = Path(jaxsl.__file__).parent, Amp.step, []

    def watched(*given):
        frames = reversed(inspect.stack(0))
        stacks.append([x.function for x in frames if Path(x.filename).is_relative_to(package)])
        return step(*given)

    monkeypatch.setattr(Amp, "step", watched)
    # No other test has this size, so its programs are traced anew.
    jaxsl.sample(key(0), sphere(), jaxsl.random_instance(key(0), 153, 0.5), 4)
    assert {"origin", "advance"} <= {name for stack in stacks for name in stack}
    for stack in stacks:
        below = [*stack[stack.index("sample") + 1 :], "Amp.step"]
        assert len(below) <= 10, below
