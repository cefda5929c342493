"""A scikit-learn classifier on top of `sample`. It needs the `sklearn` extra."""

import warnings
from typing import Any

import jax
import numpy as np

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.utils import check_random_state
    from sklearn.utils.multiclass import check_classification_targets, type_of_target
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "jaxsl.estimators needs scikit-learn 1.6: pip install scikit-learn."
    ) from error

from jaxsl.models.factors import Logistic
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.priors import Gaussian
from jaxsl.runs.sample import sample
from jaxsl.runs.vote import vote

__all__ = ["BayesClassifier"]
# The intercept's column holds this, so that its prior is as many times wider than a coefficient's.
_INTERCEPT = 5.0


class BayesClassifier(ClassifierMixin, BaseEstimator):
    """A perceptron for two classes, which predicts by the average over its posterior.

    Args:
        model: by default Bayesian logistic regression, in which each coefficient has the prior
            N(0, 1), as for `LogisticRegression(C=1)`, and the intercept N(0, 25) at the mean of the
            features. With `fit_intercept`, any model sees them centred, and a constant column.
        chains: the samples to draw.
        random_state: as elsewhere in scikit-learn.

    Attributes:
        result_: the `Result` of the run, whose warnings `fit` raises as Python's.
        coef_: (1, features), the posterior mean of w/√N, in the units of the features.
        intercept_: (1,), likewise, for features of 0.
    """

    def __init__(
        self,
        model: Model | None = None,
        chains: int = 512,
        random_state: Any = None,
        fit_intercept: bool = True,
    ) -> None:
        self.model, self.chains = model, chains
        self.random_state, self.fit_intercept = random_state, fit_intercept

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _patterns(self, X: np.ndarray) -> np.ndarray:
        return np.c_[X - self._centre, np.full((len(X), self._constant.size), self._constant)]

    def fit(self, X: Any, y: Any) -> "BayesClassifier":
        """Sample the weights."""
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        if (kind := type_of_target(y, input_name="y")) != "binary":
            raise ValueError(f"Only binary classification is supported. The target is {kind}.")
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("The labels hold only one class, and two are needed.")
        self._constant = np.full(int(self.fit_intercept), 1.0 if self.model else _INTERCEPT)
        # The intercept's prior is for the middle of the data. A constant's mean would be rounded.
        self._centre = self.fit_intercept * np.where(np.ptp(X, axis=0) > 0, X.mean(axis=0), X[0])
        instance = Instance(self._patterns(X), 2 * labels - 1)
        model = self.model or Model(Gaussian(instance.n**0.5), Logistic())
        key = jax.random.key(check_random_state(self.random_state).randint(2**31))
        result = sample(key, model, instance, self.chains, progress=False)
        messages = result.summary(theory=False).warnings
        if not result.ok.any():
            raise ValueError(" ".join(messages))
        for message in messages:
            warnings.warn(message, UserWarning if result.converged.all() else ConvergenceWarning, 2)
        mean = result.weights[result.ok].mean(axis=0, dtype=float) / instance.n**0.5
        self.result_, self.coef_ = result, mean[None, : X.shape[1]]
        self.intercept_ = (
            np.array([mean[X.shape[1] :] @ self._constant]) - self.coef_ @ self._centre
        )
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The posterior predictive probability of each class."""
        check_is_fitted(self)
        patterns = self._patterns(validate_data(self, X, dtype=np.float64, reset=False))
        run = self.result_
        plus = vote(run.model.factor, run.weights[run.ok], run.instance, patterns, None).predictive
        return np.c_[1 - plus, plus]

    def predict(self, X: Any) -> np.ndarray:
        """The likelier class."""
        likelier = self.predict_proba(X).argmax(axis=1)
        return self.classes_[likelier]
