"""Samples and log Z under a tilt, against enumeration, closed forms and importance sampling."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_expit

import jaxsl
from jaxsl import Binary, Gaussian, Instance, Linear, Logistic, Margin, Model, Sparse, Spherical
from tests.oracles import tilted

KEY, CHAINS, slow = jax.random.key(0), 1024, pytest.mark.slow


def labelled(n, m, seed=0):
    return Instance(np.random.default_rng(seed).standard_normal((m, n)))


def regression(n, m, noise, covariance=None):
    rng = np.random.default_rng(1)
    x = rng.standard_normal((m, n))
    x = x if covariance is None else x @ np.linalg.cholesky(covariance).T
    truth = rng.standard_normal(n) * (np.arange(n) % 2)
    targets = x @ truth / n**0.5 + noise * rng.standard_normal(m)
    return Instance(x, targets=targets, covariance=covariance), x / n**0.5, targets


def tilt_of(n, size=0.7, time=0.8):
    return size * np.random.default_rng(2).standard_normal(n), time


def above(kappa):
    return lambda s: np.where(s >= kappa, 0, -np.inf)


def on_sphere(rng, shape):
    w = rng.standard_normal(shape)
    return w / np.sqrt(np.mean(w**2, axis=1, keepdims=True))


def spike_and_slab(rng, shape):
    return rng.standard_normal(shape) * 2**0.5 * (rng.random(shape) < 0.5)


def outside(s):
    return np.where(abs(s) >= 0.3, 0, -np.inf)


# Each prior, with a factor, its log in NumPy, and either its atoms or a way to draw from it.
SMALL = {
    "binary": (Binary(), Margin(-0.5), above(-0.5), (-1.0, 1.0)),
    "ternary": (jaxsl.Discrete([-1, 0, 2]), Logistic(), log_expit, (-1.0, 0.0, 2.0)),
    "mirrored binary": (Binary(), jaxsl.Outside(0.3), outside, (-1.0, 1.0)),
    "sphere": (Spherical(), Margin(-0.5), above(-0.5), on_sphere),
    "mirrored sphere": (Spherical(), jaxsl.Outside(0.3), outside, on_sphere),
    "gaussian": (Gaussian(), Margin(0.0), above(0), lambda rng, k: rng.standard_normal(k)),
    "laplace": (jaxsl.Laplace(), Logistic(), log_expit, lambda rng, k: rng.laplace(size=k)),
    "sparse walls": (Sparse(0.5), Margin(-0.5), above(-0.5), spike_and_slab),
    "sparse logistic": (Sparse(0.5), Logistic(), log_expit, spike_and_slab),
}


@functools.cache
def case(name):
    """Return a model, an instance, a tilt, and a function that solves the problem for any tilt."""
    if name == "sparse regression":
        instance, x, targets = regression(8, 10, 0.7)
        exact = functools.partial(tilted.sparse_regression, x, targets, 0.7, 0.4)
        return Model(Sparse(0.4), Linear(0.7)), instance, tilt_of(8), exact
    if name == "regression":
        instance, x, targets = regression(20, 8, 0.5)
        exact = functools.partial(tilted.gaussian_regression, x, targets, 0.5, 2.0)
        return Model(Gaussian(2.0), Linear(0.5)), instance, tilt_of(20), exact
    prior, factor, log_psi, points = SMALL[name]
    n = 5 if callable(points) else 9
    solver, instance = (
        tilted.by_drawing if callable(points) else tilted.by_enumeration,
        labelled(n, 4),
    )
    return (
        Model(prior, factor),
        instance,
        tilt_of(n),
        lambda x: solver(instance, log_psi, x, points),
    )


def misfit(weights, exact):
    """Return the worst miss of a weight's mean or variance, in standard errors."""
    misses = np.asarray(weights, float) - exact.mean
    terms = np.c_[misses, misses**2 - exact.variance]
    return np.max(abs(terms.mean(axis=0)) / (terms.std(axis=0) + 0.01) * len(terms) ** 0.5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("binary", {}),
        ("sparse regression", {}),
        ("regression", {}),
        *(
            pytest.param(*given, marks=slow)
            for given in [
                *((name, {}) for name in SMALL if name != "binary"),
                ("binary", {"method": "anneal"}),
                ("sphere", {"method": "hmc", "geometry": "sphere"}),
                ("sparse regression", {"refine": 20, "geometry": "gibbs"}),
                ("sparse regression", {"refine": 20, "geometry": "single"}),
                ("ternary", {"refine": 20, "geometry": "single"}),
            ]
        ),
    ],
)
def test_samples_follow_the_tilted_measure_and_not_the_plain_one(name, options):
    model, instance, (y, t), exact = case(name)
    result = jaxsl.sample(KEY, model, instance, CHAINS, tilt=(y, t), **options)
    assert result.ok.all()
    assert result.converged.all()
    assert misfit(result.weights, exact((y, t))) < 4
    assert misfit(result.weights, exact((0 * y, 0))) > 8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sparse regression", "regression", *SMALL])
def test_evidence_counts_under_the_tilt(name):
    model, instance, (y, t), exact = case(name)
    found = jaxsl.evidence(KEY, model, instance, tilt=(y, t))
    allowed = 4 * found.error + 0.005
    assert found.converged
    assert abs(found.log_z - exact((y, t)).log_z) < allowed
    # On the sphere the time adds only a constant, which could cancel what the field adds.
    assert abs(found.log_z - exact((0 * y, t * model.prior.on_sphere)).log_z) > allowed


def test_ep_is_exact_for_a_tilted_regression():
    model, instance, tilt, exact = case("regression")
    found = jaxsl.evidence(KEY, model, instance, tilt=tilt)
    assert found.estimate == pytest.approx(exact(tilt).log_z, abs=0.01)


@slow
@pytest.mark.parametrize("name", ["regression", "sparse regression"])
@pytest.mark.parametrize("time", [1e2, 1e4])
def test_a_strong_tilt(name, time):
    model, instance, (y, _), exact = case(name)
    tilt = time * y * (np.arange(len(y)) % 2), time
    result, truth = jaxsl.sample(KEY, model, instance, CHAINS, tilt=tilt), exact(tilt)
    scaled = tilted.Exact(0, 0 * y, time * truth.variance)
    assert result.converged.all()
    assert misfit(time**0.5 * (result.weights - truth.mean), scaled) < 4
    found = jaxsl.evidence(KEY, model, instance, tilt=tilt)
    assert found.converged
    assert abs(found.log_z - truth.log_z) < 4 * found.error


@pytest.mark.parametrize("correlated", [False, pytest.param(True, marks=slow)])
def test_sl_alone_gives_the_closed_form(correlated):
    n = 300
    covariance = 0.4 ** abs(np.subtract.outer(*[np.arange(n)] * 2)) if correlated else None
    instance, x, targets = regression(n, 200, 0.7, covariance)
    y, t = tilt_of(n, 2.0, 1.5)
    found = jaxsl.localize(KEY, Model(Gaussian(), Linear(0.7)), instance, 256, tilt=(y, t))
    exact = functools.partial(tilted.gaussian_regression, x, targets, 0.7, 1.0)
    assert found.converged.all()
    assert found.trajectory.times[0] == t
    assert misfit(found.weights, exact((y, t))) < 4.5
    assert misfit(found.weights, exact((y, 0))) > 8
    assert np.var(np.asarray(found.weights), axis=0).mean() == pytest.approx(
        exact((y, t)).variance.mean(), rel=0.03
    )


@slow
def test_a_tilt_along_the_path_of_sl_gives_the_theorys_overlap():
    model, instance = Model(Spherical(), Margin(0.0)), labelled(1000, 800)
    seen = jaxsl.sample(KEY, model, instance, 8).weights[0]
    tilt = 2 * seen + 2**0.5 * np.random.default_rng(5).standard_normal(1000), 2.0
    expected = float(jaxsl.theory.sl_overlap(model, 0.8, 2.0).overlap)
    for method in ("amp", "auto"):
        summary = jaxsl.sample(
            jax.random.key(1), model, instance, tilt=tilt, method=method
        ).summary()
        assert summary.converged
        assert summary.overlap == pytest.approx(expected, abs=0.02)


@slow
def test_the_pure_functions_take_a_traced_tilt():
    model, instance, (y, t), exact = case("regression")
    run = jax.jit(jax.vmap(lambda y: jaxsl.hmc(KEY, model, instance, chains=512, tilt=(y, t))))
    found = run(jnp.asarray([y, -y], jnp.float32))
    assert found.converged.all()
    assert misfit(found.draws[0, :, -1], exact((y, t))) < 4
    assert misfit(found.draws[1, :, -1], exact((-y, t))) < 4


@slow
def test_the_response_of_sl_to_the_field_is_the_variance():
    instance, x, targets = regression(300, 200, 0.7)
    model, (y, t) = Model(Gaussian(), Linear(0.7)), tilt_of(300)
    signs = np.sign(y).astype(np.float32)

    def along(size):
        field = y.astype(np.float32) + size * signs
        return jnp.mean(jaxsl.localize(KEY, model, instance, 8, tilt=(field, t)).weights @ signs)

    means = [
        tilted.gaussian_regression(x, targets, 0.7, 1.0, (y + k * signs, t)).mean for k in (0, 1)
    ]
    assert jax.grad(along)(jnp.float32(0)) == pytest.approx((means[1] - means[0]) @ signs, rel=0.03)


def test_a_saved_run_keeps_its_tilt_and_repeats(tmp_path):
    model, instance, (y, t), _ = case("regression")
    result = jaxsl.sample(KEY, model, instance, CHAINS, tilt=(y, t))
    result.save(tmp_path / "run.npz")
    loaded = jaxsl.load_result(tmp_path / "run.npz")
    np.testing.assert_array_equal(np.append(*loaded.tilt), np.append(y, t))
    assert loaded.model == model
    again = jaxsl.sample(loaded.key, loaded.model, loaded.instance, **loaded.settings)
    np.testing.assert_array_equal(again.weights, result.weights)
    assert "under a tilt" in loaded.summary().model


def test_a_checkpoint_resumes_only_under_its_own_tilt(tmp_path):
    model, instance, (y, t), _ = case("regression")
    run = functools.partial(
        jaxsl.sample, KEY, model, instance, CHAINS, checkpoint=tmp_path / "c.npz"
    )
    first = run(tilt=(y, t))
    np.testing.assert_array_equal(run(tilt=(y, t), resume=True).weights, first.weights)
    for other in (None, (y, 2 * t), (-y, t)):
        with pytest.raises(ValueError, match=r"What differs: .*tilt"):
            run(tilt=other, resume=True)


def test_the_summary_predicts_nothing_and_refining_keeps_the_tilt():
    model, instance, (y, t), exact = case("binary")
    result = jaxsl.sample(KEY, model, instance, CHAINS, tilt=(y, t), method="amp")
    summary = result.summary()
    assert math.isnan(summary.predicted_overlap)
    assert math.isnan(summary.sl_threshold)
    assert not summary.converged
    assert "the theory does not cover a tilt" in " ".join(summary.warnings)
    assert misfit(jaxsl.refine(result).weights, exact((y, t))) < 4


@pytest.mark.parametrize("function", [jaxsl.sample, jaxsl.localize, jaxsl.hmc, jaxsl.evidence])
@pytest.mark.parametrize(
    ("tilt", "words"),
    [
        ((np.ones(4), 1.0), r"shape \(5,\)"),
        ((np.full(5, np.nan), 1.0), "NaN"),
        ((np.ones(5), -1.0), "zero or positive"),
        (np.ones(5), "the pair"),
        ((np.full(5, -1.5), 0.0), "no finite mass"),
    ],
)
def test_a_bad_tilt_is_refused(function, tilt, words):
    with pytest.raises((TypeError, ValueError), match=words):
        function(KEY, Model(jaxsl.Laplace(), Logistic()), labelled(5, 4), tilt=tilt)
