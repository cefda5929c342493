"""`fit` against statsmodels, closed forms, refitting, and data from its own prior."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import jaxsl

KEY, slow = jax.random.key(0), pytest.mark.slow
UNITS, ORIGINS = np.array([1.0, 1e-3, 250.0, 7.0]), np.array([0.0, 5.0, -2000.0, 1e4])


def table(seed=0, m=500):
    """Return four correlated columns in their own units, their true field, and the generator."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(m, 4)) + 0.7 * rng.normal(size=(m, 1))
    return x * UNITS + ORIGINS, x @ [0.8, -0.5, 0.0, 0.3] - 0.4, rng


def with_ones(x):
    return np.c_[x, np.ones(len(x))]


def agree(frame, means, errors):
    np.testing.assert_array_less(np.abs(frame["mean"] - means), 0.25 * errors)
    np.testing.assert_allclose(frame["sd"], errors, rtol=0.15)


CLASSICAL = {
    "logit": (None, sm.Logit, lambda z, rng: 1 * (z + rng.logistic(size=z.size) > 0)),
    "ols": (None, sm.OLS, lambda z, rng: 1e6 + 30 * (z + rng.normal(size=z.size))),
    "probit": (jaxsl.Probit(), sm.Probit, lambda z, rng: 1 * (z + rng.normal(size=z.size) > 0)),
    "poisson": (jaxsl.Poisson(), sm.Poisson, lambda z, rng: rng.poisson(np.exp(z + 2))),
}


@pytest.mark.parametrize("name", CLASSICAL)
def test_the_default_gives_the_classical_fit(name):
    (likelihood, kind, draw), (x, z, rng) = CLASSICAL[name], table()
    y = draw(z, rng)
    theirs = kind(y, with_ones(x)).fit(**({} if name == "ols" else {"disp": 0}))
    ours = jaxsl.fit(KEY, x, likelihood, labels=y)
    agree(ours.coefficients(), theirs.params, theirs.bse)
    assert ours.summary().converged and not ours.summary().warnings
    found = ours.predict(x[:50])
    expected = theirs.predict(with_ones(x[:50]))
    if name == "ols":
        np.testing.assert_allclose(found.mean, expected, atol=0.03 * 30)
    else:
        mean = found.mean if name == "poisson" else found.predictive
        np.testing.assert_allclose(mean, expected, atol=0.012, rtol=0.01)


@slow
@pytest.mark.parametrize("classes", [(0, 1, 2, 3), (1, 2, 4, 5)])
def test_the_ordered_probit_with_the_error_of_its_cuts(classes):
    x, z, rng = table()
    y = np.take(classes, np.digitize(2.5 * z + rng.normal(size=len(z)), [-3, -1, 2]))
    theirs = OrderedModel(y, (x - ORIGINS) / UNITS).fit(method="bfgs", disp=0)
    ours = jaxsl.fit(KEY, x, jaxsl.Ordinal(np.arange(5)), labels=y, scale=100, choose="cuts")
    agree(ours.coefficients()[:4], theirs.params[:4] / UNITS, theirs.bse[:4] / UNITS)
    found = ours.predict(x).probabilities[:, classes]
    np.testing.assert_allclose(found, theirs.predict((x - ORIGINS) / UNITS), atol=0.03)


def test_units_and_origins_change_only_their_own_coefficient_and_the_intercept():
    x, z, rng = table()
    factors, shifts = np.array([1e6, 1, 1e-7, -1]), np.array([3e7, 0, 1, 40])
    for y, unit in ((z + rng.logistic(size=len(z)) > 0, 1), (z + rng.normal(size=len(z)), 1e9)):
        first, moved = (
            jaxsl.fit(KEY, x, labels=y, scale="evidence"),
            y if unit == 1 else unit * (y + 5),
        )
        second = jaxsl.fit(KEY, x * factors + shifts, labels=moved, scale="evidence")
        one, other = first.coefficients(), second.coefficients()
        slopes = other["mean"][:4] * factors / unit
        np.testing.assert_array_less(np.abs(slopes - one["mean"][:4]), 0.1 * one["sd"][:4])
        np.testing.assert_allclose(other["sd"][:4] * abs(factors) / unit, one["sd"][:4], rtol=0.08)
        assert second.scale == pytest.approx(first.scale, rel=1e-3)
        assert second.leave_one_out == pytest.approx(first.leave_one_out + np.log(unit), abs=1e-4)


def linear_evidence(x, y, scale, noise):
    u = (x - x.mean(axis=0)) / x.std(axis=0)
    covariance = scale**2 * u @ u.T + 100 * y.var() + noise**2 * np.eye(len(y))
    return stats.multivariate_normal(np.full(len(y), y.mean()), covariance).logpdf(y), covariance


@pytest.mark.parametrize("wide", [False, True])
def test_linear_regression_has_its_closed_forms(wide):
    x, z, rng = table(m=40 if wide else 400)
    x = np.c_[x, z[:, None] + rng.normal(size=(40, 96))] if wide else x
    y = 3 * z + rng.normal(size=len(z))
    found = jaxsl.fit(KEY, x, labels=y, scale="evidence")
    scale, noise = found.scale * y.std(), float(found.model.factor.noise)
    evidence, covariance = linear_evidence(x, y, scale, noise)
    assert found.log_evidence == pytest.approx(evidence, abs=1e-4)
    precision = np.linalg.inv(covariance)
    misses = precision @ (y - y.mean()) / np.diag(precision)
    logs = stats.norm.logpdf(misses, scale=np.diag(precision) ** -0.5)
    assert found.leave_one_out == pytest.approx(-logs.mean(), abs=1e-6)
    assert found.leave_one_out_error == pytest.approx(np.mean(misses**2) ** 0.5, rel=1e-6)

    def height(logs):
        spread = np.exp(logs[0]) * x.shape[1] ** 0.5 / y.std()
        return linear_evidence(x, y, *np.exp(logs))[0] + sum(logs) - np.log1p((spread / 10) ** 2)

    top = optimize.minimize(lambda x: -height(x), [0, 0], method="Nelder-Mead", tol=0.01)
    assert height(np.log([scale, noise])) > -top.fun - 0.005


def test_the_logistic_evidence_and_its_leave_one_out_against_importance_sampling():
    x, z, rng = table(m=400)
    y = np.where(z + rng.logistic(size=len(z)) > 0, 1, -1)
    found = jaxsl.fit(KEY, x, labels=y)
    rows = y[:, None] * with_ones((x - x.mean(axis=0)) / x.std(axis=0))
    mode = sm.Logit(y > 0, y[:, None] * rows).fit(disp=0)
    guide = stats.multivariate_t(mode.params, 1.2 * mode.cov_params(), df=10, seed=0)
    w = guide.rvs(20_000)
    each = special.log_expit(w @ rows.T)
    logs = each.sum(axis=1) - guide.logpdf(w)
    logs += stats.norm.logpdf(w, scale=[*[found.scale] * 4, 10]).sum(axis=1)
    assert found.log_evidence == pytest.approx(special.logsumexp(logs, b=1 / len(w)), abs=0.02)
    left_out = special.logsumexp(logs) - special.logsumexp(logs[:, None] - each, axis=0)
    assert found.leave_one_out == pytest.approx(-left_out.mean(), rel=1e-3)


def test_separable_and_empty_tables_keep_a_scale_in_range():
    x, z, rng = table()
    parted = jaxsl.fit(KEY, x, labels=z > 0)
    assert parted.scale * 2 <= 50.001 and parted.summary().converged
    assert "set by that limit" in " ".join(str(parted).split())
    assert parted.predict(x).predictive[z > 0.2].min() > 0.95
    y = rng.random(len(z)) < 0.3
    empty, theirs = (
        jaxsl.fit(KEY, x, labels=y, scale="evidence"),
        sm.Logit(y, with_ones(x)).fit(disp=0),
    )
    assert (empty.coefficients()["sd"] > 0.4 * theirs.bse).all()  # the intervals have not closed


def test_a_constant_column_is_left_out_and_a_saved_fit_is_the_same(tmp_path):
    x, z, rng = table()
    frame = pd.DataFrame(np.c_[x[:, :3], np.full(len(x), 0.1)], columns=[*"abcd"])
    found = jaxsl.fit(KEY, frame.assign(y=z + 50 + rng.normal(size=len(z))))
    assert not found.coefficients().loc["d"].any() and "coefficient of 0: d" in str(found)
    found.save(tmp_path / "fit.npz")
    again = jaxsl.load_result(tmp_path / "fit.npz")
    assert str(again) == str(found)
    np.testing.assert_array_equal(again.predict(frame.assign(d=9)).mean, found.predict(frame).mean)
    drawn = jaxsl.plots.targets(again).lines[1]
    assert np.mean(drawn.get_xdata()) == pytest.approx(z.mean() + 50, abs=0.2)
    assert np.mean(drawn.get_ydata()) == pytest.approx(z.mean() + 50, abs=0.2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"likelihood": jaxsl.Magnitude(1.0)}, "no coefficient has a sign"),
        ({"likelihood": jaxsl.Linear(1.0), "choose": "df"}, "'df' of Linear"),
        ({"scale": -1}, "scale must be positive"),
        ({"center": True}, "scales the table itself"),
        ({"prior": jaxsl.Gaussian(np.ones(4))}, "no prior with a scale a weight"),
        ({"labels": np.ones(500), "targets": True}, "Every target is 1"),
    ],
)
def test_refusals(options, words):
    x, z, _ = table()
    with pytest.raises(ValueError, match=words):
        jaxsl.fit(KEY, x, **{"labels": z} | options)


@slow
@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize("kind", ["logistic", "linear"])
def test_intervals_cover_data_from_the_prior(kind, given):
    rng, hits = np.random.default_rng(0), []
    for k in range(250):
        x = rng.normal(size=(120, 4))
        x, beta = (x - x.mean(axis=0)) / x.std(axis=0), rng.normal(size=4) * 0.5
        z = x @ beta + 0.5
        y = z + rng.logistic(size=120) > 0 if kind == "logistic" else z + 2 * rng.normal(size=120)
        scale = 0.5 if kind == "logistic" else 0.5 / y.std()
        found = jaxsl.fit(jax.random.key(k), x, labels=y, scale=scale if given else "evidence")
        frame = found.coefficients(0.9)[:4]
        hits += [*((frame["low"] < beta) & (beta < frame["high"]))]
    print(kind, given, np.mean(hits))
    assert 0.87 < np.mean(hits) < 0.93


@slow
@pytest.mark.parametrize("kind", ["logistic", "linear"])
def test_sparse_coefficients_keep_their_intercept(kind):
    rng = np.random.default_rng(0)
    x, beta = rng.normal(size=(400, 30)), np.r_[1.5, -1, 1, np.zeros(27)]
    y = (
        x @ beta + rng.logistic(size=400) > 0
        if kind == "logistic"
        else x @ beta + rng.normal(size=400)
    )
    found = jaxsl.fit(KEY, x, labels=y, prior=jaxsl.Sparse(0.1))
    frame = found.coefficients()
    assert found.summary().converged
    assert frame["on"].iloc[[0, 1, 2, -1]].min() == 1 and frame["on"][3:-1].mean() < 0.05
    small = (sm.Logit if kind == "logistic" else sm.OLS)(y, with_ones(x[:, :3])).fit(disp=0)
    np.testing.assert_array_less(
        abs(frame["mean"].iloc[[0, 1, 2, -1]] - small.params), small.bse / 2
    )
    np.testing.assert_allclose(frame["sd"].iloc[[0, 1, 2, -1]], small.bse, rtol=0.15)
    mean = found.predict(x).predictive if kind == "logistic" else found.predict(x).mean
    np.testing.assert_allclose(mean, small.predict(), atol=0.15)
    exact = jaxsl.evidence(KEY, found.model, found.instance)
    assert found.log_evidence == pytest.approx(exact.log_evidence - np.log(0.1), abs=0.5)


@slow
@pytest.mark.parametrize(
    "prior", [jaxsl.NonNegative(), jaxsl.Spherical(), jaxsl.Binary()], ids=repr
)
def test_any_prior_leaves_the_intercept_free(prior):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 4))
    y = x.sum(axis=1) / 2 - 2 + rng.logistic(size=500) > 0
    found, theirs = jaxsl.fit(KEY, x, labels=y, prior=prior), sm.Logit(y, with_ones(x)).fit(disp=0)
    frame = found.coefficients()
    assert found.summary().converged
    assert frame["mean"].iloc[-1] == pytest.approx(theirs.params[-1], abs=theirs.bse[-1])
    assert frame["sd"].iloc[-1] == pytest.approx(theirs.bse[-1], rel=0.25)
    assert found.predict(x).predictive.mean() == pytest.approx(y.mean(), abs=0.015)


@slow
def test_robust_censored_and_exposed_fits():
    x, z, rng = table()
    truth = np.array([0.8, -0.5, 0.0, 0.3]) / UNITS
    y = z + 0.5 * rng.normal(size=len(z))
    exposure = np.log(rng.uniform(1, 50, len(z)))
    cases = [
        (jaxsl.Instance(x, targets=z + 0.5 * rng.standard_t(2, len(z))), jaxsl.StudentT(1, 2)),
        (
            jaxsl.Instance(x, targets=np.c_[y.clip(None, 0), np.where(y > 0, np.inf, y)]),
            jaxsl.Between(1),
        ),
        (
            jaxsl.Instance(x, targets=rng.poisson(np.exp(z + exposure)), offsets=-exposure),
            jaxsl.Poisson(),
        ),
    ]
    for raw, channel in cases:
        noisy = hasattr(channel, "noise")
        found = jaxsl.fit(KEY, raw, channel, choose=["noise"] * noisy)
        frame = found.coefficients()[:4]
        assert found.summary().converged, channel
        np.testing.assert_array_less(np.abs(frame["mean"] - truth), 3.5 * frame["sd"])
        assert not noisy or found.model.factor.noise == pytest.approx(0.5, rel=0.15)
    with pytest.raises(ValueError, match="give offsets"):
        found.predict(x)
