"""By default `fit` gives the answers of a statistics package, and says when the model is wrong."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from jax.random import key
from scipy import special, stats

import jaxsl
from jaxsl.estimators import BayesRegressor

slow = pytest.mark.slow


def text(found):
    return " ".join(str(found).split())


def gaps(found, theirs):
    """Return the largest gap in standard errors, and the largest relative one in the widths."""
    ours, ends = found.coefficients(), np.asarray(theirs.conf_int())[: found.instance.n]
    means, errors = (np.asarray(x)[: len(ours)] for x in (theirs.params, theirs.bse))
    widths = (ours["high"] - ours["low"]) / (ends[:, 1] - ends[:, 0])
    return np.max(np.abs(ours["mean"] - means) / errors), np.max(np.abs(widths - 1))


def assert_classical(found, theirs):
    assert found.summary().converged
    np.testing.assert_array_less(gaps(found, theirs), [0.3, 0.15])


def with_ones(x):
    return np.c_[x, np.ones(len(x))].astype(float)


# Each data set of statsmodels that has one outcome, numeric columns, and five rows for each.
DATA_SETS = {
    "ccard": "linear", "committee": "counts", "copper": "linear", "engel": "linear",
    "fair": "linear", "randhie": "counts", "spector": "labels", "stackloss": "linear",
    "statecrime": "linear", "strikes": "linear", "cancer": "counts", "anes96": "linear",
    "modechoice": "labels", "heart": "linear",
}  # fmt: skip


@pytest.mark.parametrize("name", DATA_SETS)
def test_the_data_sets_of_statsmodels(name):
    data = getattr(sm.datasets, name).load_pandas()
    x, y = np.asarray(data.exog, float).reshape(len(data.exog), -1), np.ravel(data.endog)
    if DATA_SETS[name] == "linear":
        likelihood, theirs = jaxsl.Linear(1.0), sm.OLS(y, with_ones(x))
    elif DATA_SETS[name] == "counts":
        likelihood, theirs = jaxsl.Poisson(), sm.GLM(y, with_ones(x), sm.families.Poisson())
    else:
        likelihood, theirs = None, sm.GLM(y, with_ones(x), sm.families.Binomial())
    choose = ["noise"] if DATA_SETS[name] == "linear" else []
    found = jaxsl.fit(key(0), x, likelihood, labels=y, choose=choose)
    print(name, x.shape, gaps(found, theirs.fit()))
    assert_classical(found, theirs.fit())


FAMILIES = {
    "linear": (None, (), lambda z, rng: z + rng.normal(size=z.size)),
    "logistic": (None, (), lambda z, rng: z + rng.logistic(size=z.size) > 0),
    "poisson": (jaxsl.Poisson(), (), lambda z, rng: rng.poisson(np.exp(z))),
    "negative binomial": (
        jaxsl.NegativeBinomial(1.0),
        "dispersion",
        lambda z, rng: rng.poisson(np.exp(z + 1) * rng.gamma(2, 0.5, z.size)),
    ),
}


@slow
@pytest.mark.parametrize("family", FAMILIES)
def test_one_real_effect_among_twenty_idle_columns_is_covered(family):
    (likelihood, choose, draw), rng, hits, warned = (
        FAMILIES[family],
        np.random.default_rng(1),
        [],
        0,
    )
    for k in range(2400):
        x = np.c_[rng.integers(2, size=200), rng.normal(size=(200, 20))]
        found = jaxsl.fit(key(k), x, likelihood, labels=draw(0.6 * x[:, 0], rng), choose=choose)
        frame, truth = found.coefficients()[:21], 0.6 * np.eye(21)[0]
        hits.append((frame["low"] < truth) & (truth < frame["high"]))
        warned += bool(found.summary().warnings)
    print(family, np.mean(hits, axis=0)[0], np.mean(hits), warned)
    assert 0.93 <= np.mean(hits) <= 0.97
    assert abs(np.mean(hits, axis=0)[0] - np.mean(hits)) < 0.02
    assert warned <= 3


@pytest.mark.parametrize("scale", [None, 1e4])
def test_the_scale_is_free_of_the_targets_units(scale):
    rng = np.random.default_rng(1)
    area = rng.uniform(40, 200, (200, 1))
    price = 4000 * area[:, 0] + 150_000 * rng.normal(size=200)
    found = jaxsl.fit(key(0), area, labels=price, scale=scale)
    assert_classical(found, sm.OLS(price, with_ones(area)).fit())


def test_longleys_certified_values():
    data = sm.datasets.longley.load_pandas()
    found = jaxsl.fit(key(0), data.exog, labels=data.endog, scale=1e4).coefficients()["mean"]
    assert found["GNP"] == pytest.approx(-0.0358192, abs=0.0334910 / 10)
    assert found["YEAR"] == pytest.approx(1829.15, abs=455.48 / 10)


@pytest.mark.parametrize("rows", [4, 6, 10])
def test_a_few_rows_get_students_intervals(rows):
    x, noise = np.random.default_rng(1).normal(size=(2, rows, 1))
    y = (2 * x + noise)[:, 0]
    found, theirs = (
        jaxsl.fit(key(0), x, labels=y, targets=True, draws=256),
        sm.OLS(y, with_ones(x)).fit(),
    )
    np.testing.assert_array_less(gaps(found, theirs), [0.1, 0.06])
    ours, ends = found.predict(x), theirs.get_prediction().conf_int(obs=True)
    np.testing.assert_allclose(ours.high - ours.low, ends[:, 1] - ends[:, 0], rtol=0.04)


def test_too_few_rows_are_shrunk_and_the_report_says_so():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20, 40))
    found = jaxsl.fit(key(0), x, labels=x[:, 0] + rng.normal(size=20))
    assert "scale" in found.chosen
    assert "are shrunk" in text(found)


def trial(rng, m=200):
    frame = pd.DataFrame({"treated": rng.integers(2, size=m), "idle": rng.normal(size=m)})
    frame["days"] = rng.uniform(1, 5, m) * (1 + 3 * frame.treated)
    return frame.assign(count=rng.poisson(frame.days * np.exp(-0.5 * frame.treated)))


def test_an_exposure_an_offset_and_weights_have_their_usual_roles(tmp_path):
    frame = trial(np.random.default_rng(1)).assign(often=np.arange(200) % 4)
    x, poisson = with_ones(frame[["treated", "idle"]]), sm.families.Poisson()
    theirs = sm.GLM(frame["count"], x, poisson, exposure=frame.days, freq_weights=frame.often).fit()
    given = {"label_column": "count", "weights": "often", "keep": ["treated", "idle"]}
    for role in {"exposure": "days"}, {"offset": "logs"}:
        whole = frame.assign(logs=np.log(frame.days))
        jaxsl.fit(key(0), whole, jaxsl.Poisson(), **given | role).save(tmp_path / "fit.npz")
        found = jaxsl.load_result(tmp_path / "fit.npz")
        assert_classical(found, theirs)
        expected = theirs.predict(x, exposure=frame.days)
        np.testing.assert_allclose(found.predict(whole).mean, expected, rtol=0.02)
    np.testing.assert_allclose(
        found.predict(frame, offset=0).mean, expected / frame.days, rtol=0.02
    )
    with pytest.raises(ValueError, match=r"offset \(--offset\)"):
        jaxsl.fit(key(0), frame, jaxsl.Poisson(), label_column="count", offsets=np.zeros(200))
    with pytest.raises(ValueError, match="exposure must be positive, but row 1 has 0"):
        jaxsl.fit(key(0), frame, jaxsl.Poisson(), label_column="count", exposure="often")


def test_an_offset_is_added_to_the_log_odds():
    rng = np.random.default_rng(0)
    x, offset = rng.normal(size=(400, 1)), rng.normal(size=400)
    y = x[:, 0] + 2 * offset + rng.logistic(size=400) > 0
    theirs = sm.GLM(1 * y, with_ones(x), sm.families.Binomial(), offset=2 * offset).fit()
    found = jaxsl.fit(key(0), x, labels=y, offset=2 * offset)
    assert_classical(found, theirs)
    np.testing.assert_allclose(
        found.predict(x, offset=2 * offset).predictive, theirs.predict(), atol=0.02
    )


def test_the_null_model():
    frame = trial(np.random.default_rng(1))
    theirs = sm.OLS(frame.days, np.ones(200)).fit()
    for table, given in (frame, {"keep": []}), (frame[["days"]], {}):
        found = jaxsl.fit(key(0), table, label_column="days", **given)
        assert_classical(found, theirs)
        np.testing.assert_allclose(found.predict(table).mean, frame.days.mean(), rtol=0.01)


def test_overdispersion_is_named_and_the_negative_binomial_mends_it():
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(200, 2)), rng.poisson(50 * rng.gamma(0.5, 2, 200))
    (warning,) = jaxsl.fit(key(0), x, jaxsl.Poisson(), labels=y).summary().warnings
    assert warning.endswith("--family negative-binomial")
    found = jaxsl.fit(key(0), x, jaxsl.NegativeBinomial(1.0), labels=y, choose="dispersion")
    theirs = sm.NegativeBinomial(y, with_ones(x)).fit(disp=0)
    assert_classical(found, theirs)
    assert found.model.factor.dispersion == pytest.approx(theirs.params[-1], rel=0.05)
    assert not found.summary().warnings
    forecast = found.predict(x)
    assert np.mean((forecast.low <= y) & (y <= forecast.high)) > 0.93


@pytest.mark.parametrize("dispersion", [1e-5, 0.3, 40.0])
def test_the_negative_binomial_is_scipys(dispersion):
    channel, y = jaxsl.NegativeBinomial(dispersion), np.float32([0, 0, 1, 7, 7, 3000, 3000])
    z = np.float32([-9, 2, 0.3, 2, -4, 8, 12])
    law = stats.nbinom(1 / dispersion, special.expit(-z.astype(float) - np.log(dispersion)))
    narrow = jaxsl.models.parameters.cast(channel, np.float32)
    np.testing.assert_allclose(narrow.log_weight(z, y), law.logpmf(y), rtol=2e-5, atol=2e-5)
    np.testing.assert_allclose(channel.cdf(z.astype(float), y), law.cdf(y), atol=1e-9)
    np.testing.assert_allclose(channel.moments(z.astype(float)), law.stats(), rtol=1e-5)


def test_a_noise_that_does_not_fit_is_named():
    rng = np.random.default_rng(1)
    x, y = rng.normal(size=(200, 2)), 1000 * rng.normal(size=200)
    (warning,) = jaxsl.fit(key(0), x, jaxsl.Linear(1.0), labels=y).summary().warnings
    mended = jaxsl.Linear(float(warning.rpartition("--noise ")[2]))
    assert not jaxsl.fit(key(0), x, mended, labels=y).summary().warnings


def test_columns_that_repeat_others_are_named():
    frame = trial(np.random.default_rng(1))
    frame = frame.assign(weeks=frame.days / 7, both=frame.idle - 2 * frame.treated)
    (warning,) = jaxsl.fit(key(0), frame, label_column="count", targets=True).misfits[:1]
    assert "weeks repeats days; both repeats treated, idle" in warning
    assert warning.endswith("--drop weeks --drop both")


def test_a_column_that_varies_only_by_rounding_is_constant():
    x, y = np.random.default_rng(1).normal(size=(2, 200))
    found = jaxsl.fit(key(0), np.c_[x, np.where(y > 0, 0.3, 0.1 + 0.2)], labels=x + y)
    assert not found.coefficients().loc["1"].any()


@slow
def test_one_wild_target_does_not_move_a_robust_fit():
    x, noise = np.random.default_rng(1).normal(size=(2, 200))
    y = np.r_[99_999_999, (2 * x + noise)[1:]]
    found = jaxsl.fit(key(0), x[:, None], jaxsl.StudentT(1, 4), labels=y, choose="noise")
    assert found.summary().converged
    assert not found.notes
    assert found.model.factor.noise == pytest.approx(0.85, rel=0.15)
    assert found.coefficients()["sd"].iloc[0] == pytest.approx(0.077, rel=0.2)


def test_weights_that_sum_to_one_are_rescaled():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(200, 2))
    with pytest.warns(UserWarning, match="rescaled"):
        found = BayesRegressor().fit(x, x @ [2, -1] + rng.normal(size=200), np.full(200, 1 / 200))
    np.testing.assert_allclose(found.coef_, [2, -1], atol=0.25)


@slow
def test_an_estimator_with_a_model_still_chooses_its_scale():
    rng = np.random.default_rng(1)
    x, model = rng.normal(size=(200, 2)), jaxsl.Model(jaxsl.Gaussian(), jaxsl.StudentT(1000.0, 4))
    found = BayesRegressor(model).fit(x, 1000 * (x @ [2, -1] + rng.normal(size=200)))
    np.testing.assert_allclose(found.coef_, [2000, -1000], atol=250)


def test_ordered_classes_however_they_are_written():
    rng, words = np.random.default_rng(1), ["never", "seldom", "often", "daily", "always"]
    x = rng.normal(size=(200, 1))
    codes = np.digitize(x[:, 0] + rng.normal(size=200), [-1.5, -0.5, 0.5, 1.5])
    frame, ordinal = pd.DataFrame({"x": x[:, 0]}), jaxsl.Ordinal(np.arange(4))
    plain = jaxsl.fit(key(0), x, ordinal, labels=codes, choose="cuts")
    declared = pd.Categorical.from_codes(codes, words, ordered=True)
    fits = [
        jaxsl.fit(key(0), frame.assign(y=declared)),
        jaxsl.fit(key(0), x, labels=declared),
        jaxsl.fit(key(0), frame.assign(y=np.take(words, codes)), order=words),
        jaxsl.fit(key(0), frame.assign(y=codes - 2), ordinal, choose="cuts"),
    ]
    for found in fits:
        np.testing.assert_allclose(found.coefficients(), plain.coefficients(), atol=1e-5)
    assert "(never|seldom)" in text(fits[0])
    assert [*fits[0].predict(frame).classes] == words
    np.testing.assert_allclose(fits[3].predict(frame).mean, plain.predict(x).mean - 2, atol=1e-5)
    with pytest.raises(ValueError, match=r"order \(--order\)"):
        jaxsl.fit(key(0), frame.assign(y=np.take(words, codes)), ordinal)


def test_new_rows_may_lack_their_outcome():
    frame = trial(np.random.default_rng(1)).assign(
        word=lambda x: np.where(x.idle > x.treated, "a", "b")
    )
    for outcome in ("days", "treated"):
        found = jaxsl.fit(key(0), frame, label_column=outcome, keep=["idle", "word"])
        blank = frame.assign(**{outcome: frame[outcome].where(frame.index % 2 == 0)})
        some, half = found.predict(blank), found.predict(frame[::2])
        score = "residual" if outcome == "days" else "accuracy"
        assert len(some.error) == 200
        assert getattr(some, score) == pytest.approx(getattr(half, score))


def test_the_report_names_reference_levels_and_shows_narrow_intervals():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"x": rng.normal(size=200), "deck": rng.choice(["low", "top"], 200)})
    found = jaxsl.fit(key(0), frame.assign(y=13.82 * frame.x + 0.01 * rng.normal(size=200)))
    assert "reference level is 'low'" in text(found)
    mean, _, low, high = next(x for x in str(found).splitlines() if x.startswith("x ")).split()[1:]
    assert float(low) < float(mean) < float(high)
    assert found.summary().ess <= 2048


@slow
def test_a_level_with_one_outcome_is_named():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=300), "rare": np.arange(300) < 6})
    found = jaxsl.fit(key(0), frame, labels=(frame.x + rng.logistic(size=300) > 0) | frame.rare)
    assert [x.rpartition(": ")[2] for x in found.notes] == ["rare"]


def test_the_wide_prior_does_not_shrink_the_slopes_of_nearly_equal_columns():
    rng = np.random.default_rng(0)
    first, gap = rng.normal(size=(2, 200))
    x, y = np.c_[first, first + 0.002 * gap], gap + rng.normal(size=200)
    ours, theirs = jaxsl.fit(key(0), x, labels=y), sm.OLS(y, np.c_[x, np.ones(200)]).fit()
    assert ours.summary().converged and not ours.notes
    assert np.abs((ours.coefficients()["mean"] - theirs.params) / theirs.bse).max() < 0.1


def test_counts_on_a_year_and_its_square():
    rng = np.random.default_rng(0)
    year = rng.uniform(1990, 2020, 2000)
    x, y = np.c_[year, year**2], rng.poisson(np.exp(1 - ((year - 2005) / 10) ** 2))
    found = jaxsl.fit(key(0), x, jaxsl.Poisson(), labels=y)
    assert_classical(found, sm.GLM(y, with_ones(x), sm.families.Poisson()).fit())
    assert not found.notes
    few = jaxsl.fit(key(0), x, jaxsl.Poisson(), labels=y, chains=16, draws=4)
    assert few.scale == found.scale > 100


class WithVariance(jaxsl.Channel):
    """Gaussian noise, as a user would write it who thinks of its variance."""

    variance: np.ndarray
    additive = log_concave = True

    def log_weight(self, z, y):
        return jax.scipy.stats.norm.logpdf(y, z, self.gaussian_noise)

    @property
    def gaussian_noise(self):
        return self.variance**0.5


@pytest.mark.parametrize("unit", [1.0, 1e5])
def test_a_gaussian_noise_under_any_name_gives_students_intervals(unit):
    x, noise = np.random.default_rng(1).normal(size=(2, 7))
    y = unit * (2 * x + noise)
    channel = WithVariance(np.array(1.0))
    found = jaxsl.fit(key(0), x[:, None], channel, labels=y, choose="variance", draws=256)
    ours, theirs = found.coefficients(0.99), sm.OLS(y, np.c_[x, np.ones(7)]).fit().conf_int(0.01)
    np.testing.assert_allclose(ours.high - ours.low, np.ptp(theirs, axis=1), rtol=0.05)


def test_the_evidence_chooses_a_gaussian_noise_under_any_name():
    x, noise = np.random.default_rng(1).normal(size=(2, 400))
    y = 2 * x + 3 * noise
    found = jaxsl.fit(key(0), x[:, None], WithVariance(np.array(1.0)), labels=y, choose="variance")
    squares = np.linalg.lstsq(np.c_[x, np.ones(400)], y)[1][0]
    assert found.model.factor.variance == pytest.approx(squares / 398, rel=0.02)
