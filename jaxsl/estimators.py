"""scikit-learn's estimators on top of `fit`. They need the `sklearn` extra."""

import warnings
from typing import Any, Self

import jax
import numpy as np
import scipy

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.utils import check_array, check_random_state
    from sklearn.utils.class_weight import compute_class_weight
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "jaxsl.estimators needs scikit-learn 1.6: pip install scikit-learn."
    ) from error

from jaxsl.io.files import check_shape
from jaxsl.models.channels import Linear
from jaxsl.models.factors import Logistic
from jaxsl.models.layout import Layout
from jaxsl.models.model import Model, check_model
from jaxsl.models.priors import Gaussian
from jaxsl.regression.design import Data, as_counts
from jaxsl.regression.fit import CHAINS, DRAWS, fit_data
from jaxsl.regression.fitted import Fit
from jaxsl.run.prediction import linear_forecast, predictive_moments, vote

__all__ = ["BayesClassifier", "BayesRegressor"]
# Rows with whole weights are repeated, if that makes at most this many, or this many times more.
_FEW_ROWS, _MOST_REPEATS = 2000, 3


def _dense(X: Any) -> np.ndarray:
    if not scipy.sparse.issparse(X):
        return np.asarray(X)
    check_shape(X.shape[0], X.shape[1], copies=4)
    return np.asarray(X.toarray())


def _checked_weights(sample_weight: Any, m: int) -> np.ndarray:
    given = 1.0 if sample_weight is None else sample_weight
    given = np.full(m, given) if np.isscalar(given) else given
    weights = check_array(given, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (m,):
        raise ValueError(f"sample_weight must have shape ({m},), not {weights.shape}.")
    if (weights < 0).any():
        raise ValueError(f"sample_weight[{weights.argmin()}] is negative.")
    if not weights.any():
        raise ValueError("sample_weight must hold at least one weight that is not zero.")
    return np.asarray(weights)


def _counts(sample_weight: Any, m: int) -> np.ndarray:
    """Return how many times each row counts, with a warning if the weights had to be rescaled."""
    counts, note = as_counts(_checked_weights(sample_weight, m))
    if note:
        warnings.warn(f"sample_weight: {note}.", UserWarning, 3)
    return counts


def _rows(X: np.ndarray, y: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, Any]:
    """The rows to fit, and their counts if they need any.

    They are sorted, so that a whole weight gives the very samples that copies of its row give.
    """
    rows = np.lexsort((*X.T, y))
    rows = rows[weights[rows] > 0]
    few = weights.sum() <= max(_FEW_ROWS, _MOST_REPEATS * len(rows))
    if few and (weights == np.round(weights)).all():
        return np.repeat(rows, weights[rows].astype(int)), None
    return rows, weights[rows]


class _Bayes(BaseEstimator):
    model: Model | None
    chains: int
    random_state: Any
    fit_intercept: bool
    scale: float | None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _validated(self, *data: Any, **options: Any) -> Any:
        return validate_data(self, *data, accept_sparse="csr", dtype=np.float64, **options)

    def _fitted(self, X: np.ndarray, default: Any, names: list[str], seed: int, **rows: Any) -> Fit:
        """Return the fit to these rows. The warnings of its run become Python's."""
        model = Model(Gaussian(), default) if self.model is None else self.model
        check_model(model)
        data = Data.of(X, Layout(tuple(getattr(self, "feature_names_in_", ())) or None), **rows)
        scale: Any = "evidence" if self.scale is None else self.scale
        options = {"chains": self.chains, "draws": DRAWS, "progress": False}
        found = fit_data(
            jax.random.key(seed), data, model, scale, names, self.fit_intercept, **options
        )
        summary = found.summary()
        if not summary.ok:
            raise ValueError(" ".join(summary.warnings))
        for message in (x for x in summary.warnings if x not in found.misfits):
            warnings.warn(message, UserWarning if summary.converged else ConvergenceWarning, 3)
        return found

    def _means(self, found: Fit) -> tuple[np.ndarray, float]:
        """Of the slopes, and of the intercept."""
        means = found._coefficients[1].mean(axis=(0, 1))
        return means[: self.n_features_in_], float(means[self.n_features_in_ :].sum())


def _prepared(found: Fit, X: np.ndarray) -> np.ndarray:
    return np.asarray((found.instance.layout or Layout()).prepare(X))


def _origin(found: Fit) -> float:
    return (found.instance.layout or Layout()).origin


class BayesClassifier(ClassifierMixin, _Bayes):
    """Bayesian logistic regression, which predicts by the average over its posterior.

    With more than two classes it fits each against the rest, and normalizes their probabilities.
    The columns are centred and standardized, and the intercept has the prior N(0, 10²) at their
    mean, whatever the model.

    Args:
        model: another prior and factor. A standardized coefficient is `scale` times its weight.
        chains: of exact moves. Each keeps 32 draws.
        random_state: as elsewhere in scikit-learn.
        scale: the prior's deviation of a standardized coefficient, so that 1 is like `C=1` after a
            `StandardScaler`. By default the evidence chooses it.
        class_weight: a dictionary, or "balanced". It multiplies `sample_weight`, which says how
            many times each row counts.

    Attributes:
        result_: the `Fit`, whose warnings `fit` raises as Python's; a tuple of them for more than
            two classes. Its rows are sorted.
        coef_: (1, features) or (classes, features), the posterior mean, in the features' units.
        intercept_: (1,) or (classes,), likewise, for features of 0.
        scale_: (1,) or (classes,), the scale that was used.
    """

    def __init__(
        self,
        model: Model | None = None,
        chains: int = CHAINS,
        random_state: Any = None,
        fit_intercept: bool = True,
        *,
        scale: float | None = None,
        class_weight: Any = None,
    ) -> None:
        self.model, self.chains, self.random_state = model, chains, random_state
        self.fit_intercept, self.scale, self.class_weight = fit_intercept, scale, class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Sample the weights."""
        X, y = self._validated(X, y)
        check_classification_targets(y)
        X, weights = _dense(X), _counts(sample_weight, len(y))
        X, y, weights = X[weights > 0], y[weights > 0], weights[weights > 0]
        classes, labels = np.unique(y, return_inverse=True)
        totals = np.bincount(labels, weights)
        if isinstance(self.class_weight, str) and self.class_weight == "balanced":
            weights = weights * (totals.mean() / totals)[labels]
        else:
            own = compute_class_weight(self.class_weight, classes=classes, y=y)
            weights = _checked_weights(weights * own[labels], len(y))
        rows, counts = _rows(X, labels, weights)
        if len(np.unique(labels[rows])) < 2:
            raise ValueError("The labels hold only one class, and two are needed.")
        seed, X, labels = (
            check_random_state(self.random_state).randint(2**31),
            X[rows],
            labels[rows],
        )
        self._fits = [
            self._fitted(
                X, Logistic(), [], seed, labels=np.where(labels == k, 1, -1), counts=counts
            )
            for k in range(len(classes) == 2, len(classes))
        ]
        fits = tuple(self._fits)
        self.classes_, self.result_ = classes, fits if len(fits) > 1 else fits[0]
        self.coef_, self.intercept_ = map(np.array, zip(*map(self._means, fits), strict=True))
        self.scale_ = np.array([found.scale for found in fits])
        return self

    def _against_the_rest(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = _dense(self._validated(X, reset=False))
        votes = [
            vote(x.model.factor, x._voters, x.instance, _prepared(x, X), None, _origin(x))
            for x in self._fits
        ]
        return np.clip(np.transpose([x.predictive for x in votes]), 1e-300, 1 - 2**-53)

    def decision_function(self, X: Any) -> np.ndarray:
        """The predictive log-odds of the second class, or of each class against the rest."""
        odds = scipy.special.logit(self._against_the_rest(X))
        return np.asarray(odds[:, 0] if odds.shape[1] == 1 else odds)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The posterior predictive probability of each class."""
        shares = self._against_the_rest(X)
        return (
            np.c_[1 - shares, shares] if shares.shape[1] == 1 else shares / shares.sum(1)[:, None]
        )

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Its log."""
        return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class."""
        likeliest = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likeliest]


class BayesRegressor(RegressorMixin, _Bayes):
    """Bayesian linear regression, with its scale and its noise chosen by the evidence.

    The columns are centred and standardized. The intercept's prior, at their mean, is ten times as
    wide as the targets, whatever the model.

    Args:
        model: another prior and channel, as for `BayesClassifier`. Its noise is taken as it is.
        chains: of exact moves. Each keeps 32 draws.
        random_state: as elsewhere in scikit-learn.
        scale: the prior's deviation of a standardized coefficient, in units of the targets' spread.
        noise: the deviation of a target about its mean.

    Attributes:
        result_: the `Fit`, whose warnings `fit` raises as Python's. Its rows are sorted.
        coef_: (features,), the posterior mean, in the units of the features.
        intercept_: likewise, for features of 0.
        scale_: the scale that was used.
        noise_: likewise; None if the channel has none.
    """

    def __init__(
        self,
        model: Model | None = None,
        chains: int = CHAINS,
        random_state: Any = None,
        fit_intercept: bool = True,
        *,
        scale: float | None = None,
        noise: float | None = None,
    ) -> None:
        self.model, self.chains, self.random_state = model, chains, random_state
        self.fit_intercept, self.scale, self.noise = fit_intercept, scale, noise

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Sample the weights. `sample_weight` says how many times each row counts."""
        if self.model is not None and self.noise is not None:
            raise ValueError("The model's channel has its own noise. Give only one of the two.")
        X, y = self._validated(X, y, y_numeric=True, ensure_min_samples=2)
        X = _dense(X)
        rows, counts = _rows(X, y, _counts(sample_weight, len(y)))
        self.result_ = self._fitted(
            X[rows],
            Linear(1.0 if self.noise is None else self.noise),
            ["noise"] if self.model is None and self.noise is None else [],
            check_random_state(self.random_state).randint(2**31),
            targets=y[rows],
            counts=counts,
        )
        self.coef_, self.intercept_ = self._means(self.result_)
        noise = getattr(self.result_.model.factor, "noise", None)
        self.scale_, self.noise_ = self.result_.scale, None if noise is None else float(noise)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean of each target; and its deviation, with the noise in it."""
        check_is_fitted(self)
        X, found = _dense(self._validated(X, reset=False)), self.result_
        channel, draws = found.model.channel, found._by_chain.reshape(-1, found.instance.n)
        assert channel is not None
        if channel.gaussian_noise is None:
            mean, sd = predictive_moments(channel, draws, _prepared(found, X), _origin(found))
            return (mean, sd) if return_std else mean
        mean = X @ self.coef_ + self.intercept_
        if not return_std:
            return mean
        noise, rows = float(channel.gaussian_noise), _prepared(found, X)
        return mean, linear_forecast(draws, noise, found._degrees, rows, None, 0, 0.5).sd
