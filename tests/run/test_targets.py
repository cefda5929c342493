"""Samples and log Z with a channel, against closed forms, enumeration and importance sampling."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.random import key
from scipy import stats
from sklearn.datasets import load_breast_cancer, load_diabetes

import jaxsl
from jaxsl import Gaussian, Instance, Linear, Magnitude, Model, Sparse, Teacher
from jaxsl.models.model import with_targets
from tests import channel_cases as cases
from tests.channel_cases import CASES, PRIORS, ridge, worst_gap
from tests.oracles.fairness import LIMIT
from tests.regressions import nuts, regression

slow = pytest.mark.slow


def diabetes():
    x, y = load_diabetes(return_X_y=True, scaled=False)
    return np.c_[x, np.ones(len(x))], y


def wide(n=200, m=80):
    rng = np.random.default_rng(0)
    return rng.standard_normal((m, n)), rng.standard_normal(m)


def assert_normal(weights, mean, covariance, slack=0.0):
    """Weight by weight, and along each principal axis."""
    sizes, axes = np.linalg.eigh(covariance)
    for scores in (
        (weights - mean) / np.diag(covariance) ** 0.5,
        (weights - mean) @ axes / sizes**0.5,
    ):
        assert np.abs(scores.mean(axis=0)).max() < LIMIT / len(scores) ** 0.5
        assert np.abs(scores.var(axis=0) - 1).max() < LIMIT * (2 / len(scores)) ** 0.5 + slack
        assert abs(np.mean(scores**2) - 1) < LIMIT * (2 / len(scores)) ** 0.5 / 2 + slack


@pytest.mark.parametrize(
    ("data", "scale", "noise", "unit"),
    [
        (diabetes, 300.0, 54.0, 1.0),
        (diabetes, 300.0, 54.0, 1e9),
        (diabetes, 300.0, 54.0, 1e-9),
        (wide, 1.0, 0.1, 1.0),
        (wide, 1.0, 0.1, 1e9),
        (wide, 1.0, 0.1, 1e-9),
        (wide, 1.0, 1e-4, 1.0),
    ],
)
def test_ridge_regression_has_its_closed_form(data, scale, noise, unit):
    x, y = data()
    model = Model(Gaussian(scale * unit), Linear(noise * unit))
    instance, (mean, covariance, log_z) = Instance(x, targets=y * unit), ridge(x, y, scale, noise)
    result = jaxsl.sample(key(0), model, instance, 1024)
    assert result.converged.all()
    assert_normal(result.weights / unit, mean, covariance)
    with pytest.raises(AssertionError):
        assert_normal(result.weights / unit, *ridge(x, y, scale, 1.3 * noise)[:2])
    found = jaxsl.evidence(key(0), model, instance)
    assert found.converged
    assert found.log_evidence + len(y) * np.log(unit) == pytest.approx(
        log_z, abs=4 * found.error + 1e-3
    )
    assert found.estimate + len(y) * np.log(unit) == pytest.approx(log_z, abs=0.02)


QUICK = {
    ("poisson", "gaussian"),
    ("walls", "gaussian"),
}


@pytest.mark.parametrize(
    ("name", "prior"),
    [pytest.param(a, b, marks=() if (a, b) in QUICK else slow) for a in CASES for b in PRIORS],
)
def test_small_problems_against_importance_sampling(name, prior):
    model, instance = (
        Model(PRIORS[prior][0], CASES[name].channel),
        cases.small_instance(name, prior),
    )
    others, shares, log_evidence, error = cases.by_importance(name, prior, instance)
    result = jaxsl.sample(key(0), model, instance, 1024)
    assert result.converged.all()
    assert not result.summary(theory=False).warnings
    assert worst_gap(instance, result.weights, others, shares) < LIMIT
    assert worst_gap(instance, result.weights, 1.3 * others, shares) > LIMIT
    found = jaxsl.evidence(key(0), model, instance)
    assert found.converged
    assert abs(found.log_evidence - log_evidence) < 4 * np.hypot(found.error, error)


@slow
@pytest.mark.parametrize("table", ["diabetes", "sensing"])
def test_sparse_regression_against_all_its_supports(table):
    (x, y), given = diabetes(), (0.4, 100.0, 54.0)
    if table == "sensing":
        x, given = wide(12, 7)[0], (0.25, 1.0, 0.02)
        y = x[:, :3] @ [2.0, -1.0, 0.3] / 12**0.5
    model, instance = Model(Sparse(*given[:2]), Linear(given[2])), Instance(x, targets=y)
    exact, log_z = cases.over_supports(x, y, *given)
    shares = np.full(len(exact), 1 / len(exact))
    result = jaxsl.sample(key(0), model, instance, 1024)
    assert result.converged.all()
    assert result.summary(theory=False).stages == ("slab",)
    assert worst_gap(instance, result.weights, exact, shares) < LIMIT
    wrong = cases.over_supports(x, y, 0.7, *given[1:])[0]
    assert worst_gap(instance, result.weights, wrong, shares) > LIMIT
    found = jaxsl.evidence(key(0), model, instance)
    assert found.converged
    assert abs(found.log_evidence - log_z) < 4 * found.error


@slow
def test_blocks_of_many_sparse_weights_keep_their_marginals():
    """With orthogonal columns the weights are independent."""
    n, rng = 200, np.random.default_rng(0)
    x, y = np.linalg.qr(rng.standard_normal((n, n)))[0] * n**0.5, 1.5 * rng.standard_normal(n)
    seen = x.T @ y / n**0.5
    odds = (
        0.3 / 0.7 * stats.norm.pdf(seen, 0, (1 / 0.3 + 0.25) ** 0.5) / stats.norm.pdf(seen, 0, 0.5)
    )
    result = jaxsl.sample(
        key(0), Model(Sparse(0.3), Linear(0.5)), Instance(x, targets=y), 256, refine=20
    )
    assert result.converged.all()
    on = (result.weights != 0).sum(axis=0)
    chances = [
        stats.binomtest(int(k), 256, p).pvalue for k, p in zip(on, odds / (1 + odds), strict=True)
    ]
    assert min(chances) > 1e-5


@slow
def test_both_kernels_agree_on_sparse_logistic_regression():
    x, y = load_breast_cancer(return_X_y=True)
    x = ((x - x.mean(0)) / x.std(0))[::4, :8]
    model, instance = Model(Sparse(0.4, 2.0), jaxsl.Logistic()), Instance(x, 2 * y[::4] - 1)
    slab = jaxsl.sample(key(0), model, instance, 1024)
    single = jaxsl.sample(
        key(1), model, instance, 1024, geometry="single", refine=400, budget=20_000
    )
    assert slab.converged.all()
    assert single.converged.all()
    assert worst_gap(instance, slab.weights, single.weights, np.full(1024, 1 / 1024)) < LIMIT


@slow
@pytest.mark.parametrize(
    ("name", "method"),
    [*((name, "amp") for name in CASES), ("magnitude", "vamp"), ("walls", "vamp")],
)
def test_sl_agrees_with_exact_moves(name, method):
    instance = cases.small_instance(name, "gaussian", 1000 if name == "magnitude" else 400, 300)
    model, instance = (
        Model(Gaussian(), CASES[name].channel),
        Instance(instance.patterns, targets=instance.targets),
    )
    by_sl = jaxsl.sample(key(0), model, instance, 32 if name == "own" else 128, method=method)
    exact = jaxsl.sample(key(1), model, instance, 256, refine=20)
    assert by_sl.converged.all()
    assert by_sl.ok.mean() > 0.95
    assert exact.converged.all()
    ours, theirs = by_sl._view.aligned, exact._view.aligned
    ours *= np.sign(ours.mean(axis=0) @ theirs.mean(axis=0))
    assert worst_gap(instance, ours, theirs, np.full(256, 1 / 256)) < LIMIT
    assert ours.var(0, ddof=1).mean() == pytest.approx(theirs.var(0, ddof=1).mean(), rel=0.04)


@slow
def test_the_evidence_counts_both_mirror_states():

    rng, noise = np.random.default_rng(0), 0.05
    x, w = rng.standard_normal((200, 10)), rng.standard_normal(10)
    z = x @ w / 10**0.5
    keep = np.abs(z) > 0.4  # so that no sign is in doubt, and each state is a ridge regression
    x, y = x[keep], np.abs(z[keep]) + noise * rng.standard_normal(keep.sum())
    log_z = ridge(x, y * np.sign(z[keep]), 1.0, noise)[2] + np.log(2)
    found = jaxsl.evidence(key(0), Model(Gaussian(), Magnitude(noise)), Instance(x, targets=y))
    assert found.converged
    assert abs(found.log_z - log_z) < 0.01
    assert found.error < 0.1 + 0.001 * abs(log_z)  # it is mostly the chance gap to the second route


@pytest.mark.slow
def test_the_pure_functions_under_vmap_and_grad():
    (x, y), noises = wide(20, 30), np.array([0.3, 1.0], np.float32)

    @jax.jit
    @jax.vmap
    def draws(noise, targets):
        model = Model(Gaussian(), Linear(noise))
        return jaxsl.hmc(key(0), model, Instance(x, targets=targets), chains=512, draws=4)

    found = draws(noises, jnp.asarray([y, -2 * y], "f4"))
    assert found.converged.all()
    for weights, noise, targets in zip(found.draws[:, :, -1], noises, (y, -2 * y), strict=True):
        assert_normal(np.asarray(weights), *ridge(x, targets, 1.0, float(noise))[:2])

    def log_z(noise, targets):
        model = Model(Gaussian(), Linear(noise))
        return 20 * jaxsl.amp(model, Instance(x, targets=targets), method="ep").free_entropy

    with jax.enable_x64(True):
        in_noise, in_targets = jax.grad(log_z, (0, 1))(0.5, jnp.asarray(y))
    step = (ridge(x, y, 1, 0.5 + 1e-6)[2] - ridge(x, y, 1, 0.5 - 1e-6)[2]) / 2e-6
    assert float(in_noise) == pytest.approx(step, rel=1e-5)
    np.testing.assert_allclose(
        in_targets, -np.linalg.solve(x @ x.T / 20 + np.eye(30) / 4, y), atol=1e-4
    )


@slow
def test_samples_of_sl_have_a_derivative_in_the_targets():
    x, y = wide(200, 100)

    def mean(targets):
        return (
            jaxsl.localize(key(0), Model(Gaussian(), Linear(0.5)), Instance(x, targets=targets), 16)
            .weights[:, 0]
            .mean()
        )

    expected = (ridge(x, y, 1, 0.5)[1] @ x.T)[0] / 200**0.5 / 0.25
    np.testing.assert_allclose(
        jax.grad(mean)(jnp.asarray(y, "f4")), expected, atol=0.05 * np.abs(expected).max()
    )


@slow
@pytest.mark.parametrize("name", ["linear", "walls"])
def test_annealing_takes_a_channel(name):
    instance = cases.small_instance(name, "binary", 8, 6)
    others, shares, *_ = cases.by_importance(name, "binary", instance)
    result = jaxsl.sample(
        key(0), Model(jaxsl.Binary(), CASES[name].channel), instance, 512, method="anneal"
    )
    assert worst_gap(instance, result.weights[result.ok], others, shares) < LIMIT


@pytest.mark.slow
def test_walls_that_leave_no_room_are_proved_so():
    instance = Instance([[1.0, 0], [1, 0], [0, 1]], targets=[[0, 1], [2, np.inf], [-1, 1]])
    model = Model(Gaussian(), jaxsl.Between())
    result = jaxsl.sample(key(0), model, instance, 32)
    assert not result.ok.any()
    assert "polytope of the constraints is empty" in " ".join(result.summary().warnings)
    assert jaxsl.evidence(key(0), model, instance).log_z == -np.inf


def test_a_forecast_is_the_posterior_predictive(tmp_path):
    x, y = diabetes()
    result = jaxsl.sample(
        key(0), Model(Gaussian(300.0), Linear(54.0)), Instance(x[:40], targets=y[:40]), 1024
    )
    mean, covariance, _ = ridge(x[:40], y[:40], 300.0, 54.0)
    a = x[40:] / 11**0.5
    centre, sd = a @ mean, np.sqrt(np.einsum("mi,ij,mj->m", a, covariance, a) + 54.0**2)
    result.save(tmp_path / "run.npz")
    again = jaxsl.load_result(tmp_path / "run.npz")
    found = again.predict(Instance(x[40:], targets=y[40:]), level=0.8)
    assert np.abs((found.mean - centre) / found.error).max() < LIMIT
    np.testing.assert_allclose(found.sd, sd, rtol=0.06)
    np.testing.assert_allclose((found.high - found.low) / 2, 1.28155 * sd, rtol=0.07)
    assert found.residual == pytest.approx(np.sqrt(np.mean((y[40:] - centre) ** 2)), rel=0.02)
    assert str(again.summary()) == str(result.summary())
    assert "residuals of" in str(again.summary())
    assert "wrong" not in str(again.summary())
    assert len(jaxsl.plots.targets(again).lines[1].get_ydata()) == 40


@pytest.mark.parametrize("name", ["student", "magnitude", "poisson", "ordinal", "own"])
def test_forecasts_against_simulated_targets(name):
    from jaxsl.run.prediction import forecast

    rng = np.random.default_rng(0)
    weights, x = rng.normal(0.5, 0.7, (200, 2)), rng.standard_normal((3, 2))
    found = forecast(CASES[name].channel, weights, x, level=0.8)
    y = CASES[name].targets(rng, np.repeat(x @ weights.T / 2**0.5, 500, axis=1))
    np.testing.assert_allclose(found.mean, y.mean(axis=1), atol=0.04)
    np.testing.assert_allclose(found.sd, y.std(axis=1), rtol=0.06)
    ends = np.quantile(y, [0.1, 0.9], axis=1, method="inverted_cdf")
    np.testing.assert_allclose([found.low, found.high], ends, atol=0.06)
    if name == "ordinal":
        np.testing.assert_allclose(
            found.probabilities, (y[..., None] == range(4)).mean(axis=1), atol=0.01
        )


def test_a_checkpoint_knows_its_targets(tmp_path):
    (x, y), model, path = diabetes(), Model(Gaussian(300.0), Linear(54.0)), tmp_path / "half"
    given = {"chains": 64, "batch": 32, "checkpoint": path}
    first = jaxsl.sample(key(0), model, Instance(x, targets=y), **given)
    again = jaxsl.sample(key(0), model, Instance(x, targets=y), **given, resume=True)
    np.testing.assert_array_equal(first.weights, again.weights)
    with pytest.raises(ValueError, match="targets"):
        jaxsl.sample(key(0), model, Instance(x, targets=y + 1), **given, resume=True)


def matched(density, channel, n, alpha, seed=0, chains=16):
    model = Model(Sparse(density) if density < 1 else Gaussian(), channel)
    instance = jaxsl.random_instance(key(seed), n, alpha, Teacher(density, channel=channel))
    return jaxsl.sample(key(100 + seed), model, instance, chains)


@slow
@pytest.mark.parametrize(
    ("density", "channel", "alpha"),
    [(0.2, Linear(0.02), 0.25), (0.2, Linear(0.02), 0.5), (1, Magnitude(0.2), 2.0)],
)
def test_a_matched_student_follows_the_theory(density, channel, alpha):
    rows, signs = [], []
    for seed in range(12):
        result = matched(density, channel, 2000, alpha, seed)
        summary = result.summary()
        assert summary.converged
        assert not summary.warnings
        assert summary.residual == pytest.approx(float(channel.noise), rel=0.08)
        with_teacher = result.weights @ np.asarray(result.instance.teacher_weights) / 2000
        rows.append([summary.overlap, np.abs(with_teacher).mean(), summary.mean_squared_error])
        signs.extend(with_teacher > 0)
        assert np.mean(result.weights != 0) == pytest.approx(density, rel=0.06)
    expected = [summary.predicted_overlap] * 2 + [summary.predicted_mean_squared_error]
    assert (np.abs(np.mean(rows, axis=0) - expected) < np.std(rows, axis=0, ddof=1)).all()
    if isinstance(channel, Magnitude):
        assert stats.binomtest(int(sum(signs)), len(signs)).pvalue > 1e-3


@slow
@pytest.mark.parametrize(
    ("alpha", "inside"), [(0.28, False), (0.31, True), (0.35, True), (0.37, False)]
)
@pytest.mark.parametrize("taught", [True, False])
def test_the_summary_warns_only_inside_the_window(alpha, inside, taught):
    channel = Linear(0.02)
    instance = jaxsl.random_instance(key(0), 400, alpha, Teacher(0.2, channel=channel))
    instance = instance if taught else Instance(instance.patterns, targets=instance.targets)
    summary = jaxsl.sample(key(0), Model(Sparse(0.2), channel), instance, 8).summary()
    assert any("window" in warning for warning in summary.warnings) == inside
    assert not any("beyond the SL threshold" in warning for warning in summary.warnings)


@slow
@pytest.mark.parametrize("kind", ["poisson", "ordinal", "censored"])
def test_real_regressions_against_nuts(kind):
    model, instance, terms = regression(kind, step=10)
    result = jaxsl.sample(key(0), model, instance, 1024)
    assert result.converged.all()
    lax = jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow")
    with jax.enable_x64(True), lax[0], lax[1]:
        theirs = np.asarray(nuts(instance, terms, 1000, 12_000)(key(0)))[::3]
    shares = np.full(len(theirs), 1 / len(theirs))
    assert worst_gap(instance, result.weights, theirs, shares) < LIMIT
    assert_normal(result.weights, theirs.mean(axis=0), np.cov(theirs.T), slack=0.03)
    assert worst_gap(instance, result.weights, theirs + 0.3 * theirs.std(axis=0), shares) > LIMIT


def test_a_window_that_the_theory_cannot_scan_leaves_the_samples_unchecked(monkeypatch):
    from jaxsl.run.report import expectation as prediction

    instance = jaxsl.random_instance(key(0), 200, 0.5, Teacher(0.2, channel=Linear(0.02)))
    model = with_targets(Model(Sparse(0.2), Linear(0.02)), instance)
    monkeypatch.setattr(prediction, "_from_theory", lambda *_: prediction.Prediction(0.9))
    assert "unchecked" in prediction.predict(model, instance, True, False, True).warnings[0]
    assert not prediction.predict(model, instance, True, True, True).warnings
