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

from jaxsl.io.limits import check_shape
from jaxsl.models.channels import Linear
from jaxsl.models.factors import Logistic
from jaxsl.models.instance import Instance
from jaxsl.models.layout import Layout
from jaxsl.models.model import Model, check_model
from jaxsl.models.parameters import positive
from jaxsl.models.priors import Gaussian
from jaxsl.runs.fitting.design import Design
from jaxsl.runs.fitting.fit import CHAINS, DRAWS, fit_design
from jaxsl.runs.fitting.fitted import Fit
from jaxsl.runs.forecast import predictive_moments
from jaxsl.runs.vote import vote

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

    def _fitted(
        self, raw: Instance, counts: Any, default: Any, names: list[str], seed: int
    ) -> tuple[Fit, Model]:
        """The fit, and its model without the rows' weights. Its warnings become Python's."""
        model = Model(Gaussian(), default) if self.model is None else self.model
        check_model(model)
        columns = tuple(getattr(self, "feature_names_in_", ())) or None
        raw = Instance(raw.patterns, raw.labels, targets=raw.targets, layout=Layout(columns))
        plain = self.model is not None and self.scale is None  # it sees the columns' own units
        design = Design.of(raw, model.factor, counts, self.fit_intercept, standardize=not plain)
        scale = None if self.scale is None else float(positive("scale", self.scale))
        options = {"chains": self.chains, "draws": DRAWS, "progress": False}
        key = jax.random.key(seed)
        found = fit_design(key, design, model, design.n**-0.5 if plain else scale, names, **options)
        summary = found.summary()
        if not summary.ok:
            raise ValueError(" ".join(summary.warnings))
        for message in summary.warnings:
            warnings.warn(message, UserWarning if summary.converged else ConvergenceWarning, 3)
        factor = found.model.factor
        return found, Model(model.prior, getattr(factor, "likelihood", factor))

    def _means(self, found: Fit) -> tuple[np.ndarray, float]:
        """Of the slopes, and of the intercept."""
        means = found._coefficients[1].mean(axis=(0, 1))
        return means[: self.n_features_in_], float(means[self.n_features_in_ :].sum())


def _prepared(found: Fit, X: np.ndarray) -> np.ndarray:
    return np.asarray((found.instance.layout or Layout()).prepare(X))


class BayesClassifier(ClassifierMixin, _Bayes):
    """Bayesian logistic regression, which predicts by the average over its posterior.

    With more than two classes it fits each against the rest, and normalizes their probabilities.
    The columns are centred and standardized, and the intercept has the prior N(0, 10²) at their
    mean, whatever the model.

    Args:
        model: another prior and factor. Unless there is a `scale` too, it sees the columns centred
            but in their own units, and a coefficient is w/√N.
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
        X, weights = _dense(X), _checked_weights(sample_weight, len(y))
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
            self._fitted(Instance(X, np.where(labels == k, 1, -1)), counts, Logistic(), [], seed)
            for k in range(len(classes) == 2, len(classes))
        ]
        fits = tuple(found for found, _ in self._fits)
        self.classes_, self.result_ = classes, fits if len(fits) > 1 else fits[0]
        self.coef_, self.intercept_ = map(np.array, zip(*map(self._means, fits), strict=True))
        self.scale_ = np.array([found.scale for found in fits])
        return self

    def _against_the_rest(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = _dense(self._validated(X, reset=False))
        votes = [
            vote(model.factor, found._voters, found.instance, _prepared(found, X), None)
            for found, model in self._fits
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
        scale: the prior's deviation of a standardized coefficient, in the units of the targets.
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
        rows, counts = _rows(X, y, _checked_weights(sample_weight, len(y)))
        self.result_, self._model = self._fitted(
            Instance(X[rows], targets=y[rows]),
            counts,
            Linear(1.0 if self.noise is None else self.noise),
            ["noise"] if self.model is None and self.noise is None else [],
            check_random_state(self.random_state).randint(2**31),
        )
        self.coef_, self.intercept_ = self._means(self.result_)
        noise = getattr(self._model.factor, "noise", None)
        self.scale_, self.noise_ = self.result_.scale, None if noise is None else float(noise)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean of each target; and its deviation, with the noise in it."""
        check_is_fitted(self)
        found, channel = self.result_, self._model.channel
        assert channel is not None and found.instance.layout is not None
        patterns = _prepared(found, _dense(self._validated(X, reset=False)))
        draws = found._by_chain.reshape(-1, found.instance.n)
        mean, sd = predictive_moments(channel, draws, patterns, found.instance.layout.origin)
        return (mean, sd) if return_std else mean
