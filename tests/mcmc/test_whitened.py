"""HMC in the geometry of the patterns, judged weight by weight and pattern by pattern."""

import numpy as np
import pytest
from jax.random import key

import jaxsl
from jaxsl.backend.compiling import compiled
from jaxsl.mcmc import collision as walls
from jaxsl.mcmc import preconditioner
from jaxsl.mcmc import whitening as setup
from tests import tables
from tests.cases import digits, diluted, sphere, warned
from tests.oracles.exact import exact_samples, signed
from tests.oracles.fairness import LIMIT, Measure, reference, unfairness

slow = pytest.mark.slow
LOGISTIC = jaxsl.CrossEntropy(0.5, 0.5), Measure(-np.inf, logistic=1)
WALLS = jaxsl.Margin(0), Measure()
CASES = {
    "wine": (tables.wine, *WALLS),
    "identifier": (tables.identifier, *WALLS),
    "wide": (tables.wide, *WALLS),
    "wine, logistic": (tables.wine, *LOGISTIC),
    "wine, margin": (tables.wine, jaxsl.Margin(0.05), Measure(0.05)),
    "errors": (tables.noisy, jaxsl.ErrorCount(2), Measure(-np.inf, errors=2)),
}
LONG = {
    "cancer": (tables.cancer, *WALLS),
    "cancer, standardized": (tables.cancer_standardized, *WALLS),
    "one-hot": (tables.one_hot, *WALLS),
    "zero columns": (tables.zero_columns, *WALLS),
    "rare features": (tables.rare_features, *WALLS),
    "cancer, logistic": (tables.cancer, *LOGISTIC),
    "cancer, standardized, logistic": (tables.cancer_standardized, *LOGISTIC),
    "digits, margin -0.3": (digits, jaxsl.Margin(-0.3), Measure(-0.3)),
    "digits, margin 0.02": (digits, jaxsl.Margin(0.02), Measure(0.02)),
    "window": (lambda: tables.repeated_rows(100, 3), jaxsl.Window(1), Measure(-1, 1)),
    "wide, window": (lambda: tables.wide(1e3), jaxsl.Window(1), Measure(-1, 1)),
}


def trusted(model, instance, **options):
    result = jaxsl.sample(key(0), model, instance, 512, **options)
    assert result.ok.all()
    assert result.converged.all()
    assert result.summary(theory=False).warnings == ()
    return result


def check_fair(result, exact):
    gap = unfairness(result.instance, result.weights, exact)
    print(f"{gap:.1f} standard errors, after {result.summary(theory=False).hmc_moves} moves")
    assert gap < LIMIT


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(name, marks=slow) for name in LONG)])
def test_defaults_are_fair(name):
    table, factor, measure = (CASES | LONG)[name]
    result = trusted(jaxsl.Model(jaxsl.Spherical(), factor), table())
    assert result.settings["geometry"] == "whitened"
    check_fair(result, reference(result.instance, result.weights, measure))


@slow
def test_a_window_as_narrow_as_the_rounding_is_not_trusted():
    model = jaxsl.Model(jaxsl.Spherical(), jaxsl.Window(1))
    result = jaxsl.sample(key(0), model, tables.wide(), 512)
    assert not result.converged.any()
    assert warned(result, "as thin as the rounding")


@pytest.mark.parametrize("table", [tables.wine, pytest.param(tables.zero_columns, marks=slow)])
def test_a_diluted_prior_is_fair(table):
    result = trusted(diluted(1), table())
    check_fair(result, reference(result.instance, result.weights, Measure(dilution=1)))


@slow
@pytest.mark.parametrize("table", [tables.repeated_rows, tables.near_capacity])
def test_gaussian_patterns_that_sl_is_unfair_on(table):
    result = trusted(sphere(), table())
    exact = exact_samples(result.instance, 0.0, result.weights[0].astype(float), 4000)
    check_fair(result, exact := exact.reshape(80, 50, -1))
    alone = jaxsl.sample(key(0), sphere(), result.instance, 512, refine=0)
    assert unfairness(alone.instance, alone.weights[alone.ok], exact) > LIMIT
    assert warned(alone, "unchecked")


def test_the_test_of_fairness_fails_one_narrow_direction_and_another_measure():
    result = trusted(sphere(), tables.wine())
    exact, centred = (
        reference(result.instance, result.weights),
        result.weights - result.weights.mean(0),
    )
    axis = np.linalg.svd(centred, full_matrices=False)[2][4]
    narrow = result.weights - 0.25 * np.outer(centred @ axis, axis)
    for wrong in (narrow, trusted(diluted(1), tables.wine()).weights):
        assert unfairness(result.instance, wrong, exact) > LIMIT


@slow
def test_the_chains_correct_a_bad_preconditioner(monkeypatch):
    def narrow(*arguments):
        found = from_ep(*arguments)
        return found._replace(scales=found.scales * np.geomspace(0.02, 1, 13))

    from_ep, from_draws, plain = preconditioner.from_ep, preconditioner.from_draws, setup._from_ep
    monkeypatch.setattr(preconditioner, "from_ep", narrow)
    monkeypatch.setattr(setup, "_from_ep", compiled(lambda *given: plain.__wrapped__(*given)))
    result = trusted(sphere(), tables.wine(), budget=300)
    check_fair(result, reference(result.instance, result.weights))
    monkeypatch.setattr(preconditioner, "from_draws", lambda *x: (from_draws(*x)[0], np.False_))
    unmixed = jaxsl.sample(key(0), sphere(), tables.wine(), 256, budget=300)
    assert not unmixed.converged.any()
    assert warned(unmixed, "did not mix")


def test_mirror_images_that_no_path_joins_get_their_shares():
    """The solutions are two short arcs, around (0, ±√2), whose lengths are known."""
    instance = jaxsl.Instance([[20.0, 0.1], [-20.0, 0.1]])
    result = trusted(sphere(-0.3), instance)
    assert np.mean(result.weights[:, 1] > 0) == pytest.approx(2 / 3, abs=0.06)


def test_walls_that_trajectories_ignore_still_hold(monkeypatch):
    monkeypatch.setattr(walls, "_rounded_up", lambda *_: 16)
    result = trusted(sphere(), tables.wine())
    check_fair(result, reference(result.instance, result.weights))


@pytest.mark.parametrize(("chains", "draws"), [(256, 5), (1, 40)])
def test_draws_are_kept_and_a_saved_run_repeats(tmp_path, chains, draws):
    jaxsl.sample(key(0), sphere(), tables.wine(), chains, draws=draws).save(tmp_path / "run.npz")
    result = jaxsl.load_result(tmp_path / "run.npz")
    assert result.converged.all()
    assert result.draws.shape == (chains, draws, 13)
    np.testing.assert_array_equal(result.draws[:, -1], result.weights)
    assert (result.draws @ signed(result.instance).T >= 0).all()
    again = jaxsl.sample(result.key, result.model, result.instance, **result.settings)
    np.testing.assert_array_equal(again.draws, result.draws)
    assert again.settings == result.settings


def silently_unfair_and_warned(instances):
    """Of tables that have solutions, how many are there, and which of them fail in either way."""
    count, unfair, warning = 0, [], []
    for seed, instance in instances:
        result = jaxsl.sample(key(seed), sphere(), instance, 512)
        if warned(result, "no weight vector separates"):
            assert not tables.separable(instance), seed
            continue
        count += 1
        if result.summary(theory=False).warnings:
            warning.append(seed)
            continue
        assert result.ok.all()
        assert result.converged.all()
        # Rounding moves float32 weights off the sphere by more than some measures are thick there.
        weights = result.weights.astype(float)
        weights /= np.sqrt(np.mean(weights**2, axis=1, keepdims=True))
        if unfairness(instance, weights, reference(instance, weights)) > LIMIT:
            unfair.append(seed)
    return count, unfair, warning


def test_spoilt_tables_are_fair_or_warn():
    found = silently_unfair_and_warned((k, tables.spoilt(k, 12, 6)) for k in range(16))
    assert found[0] > 8
    assert found[1:] == ([], [])


@slow
def test_two_hundred_spoilt_tables():
    count, unfair, warning = silently_unfair_and_warned((k, tables.spoilt(k)) for k in range(200))
    print(f"{count} have solutions; unfair: {unfair}; with a warning: {warning}")
    assert not unfair
    assert len(warning) <= 0.05 * count


@slow
def test_the_image_sized_table():
    summary = jaxsl.sample(key(0), sphere(), tables.image_sized()).summary(theory=False)
    assert (summary.ok, summary.converged, summary.warnings) == (128, True, ())
