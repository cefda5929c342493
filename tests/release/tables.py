"""Fits and a study, as the releases from f90a270 on store them."""

import numpy as np
import pandas as pd
from jax.random import key

import jaxsl

_RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"size": _RNG.normal(50, 9, 40), "colour": _RNG.choice(["red", "blue"], 40)})
_FIELD = (ROWS["size"] - 50) / 9 + (ROWS.colour == "red") + _RNG.normal(size=40)
FITS = {
    "linear": (None, (), 1000 * _FIELD + 7),
    "logistic": (None, (), np.where(_FIELD > 0.5, "yes", "no")),
    "ordinal": (jaxsl.Ordinal([0.0, 1.0]), "cuts", np.digitize(_FIELD, [0, 1])),
}


def fit(name):
    likelihood, choose, outcome = FITS[name]
    table = ROWS.assign(outcome=outcome)
    return jaxsl.fit(key(0), table, likelihood, label_column="outcome", choose=choose, draws=4)


def figures(found):
    """Return what a user reads off a fit."""
    new = found.predict(ROWS[:3])
    return {
        "coefficients": found.coefficients().values.tolist(),
        "scores": [found.scale, found.log_evidence, found.leave_one_out],
        "predictions": (new.predictive if hasattr(new, "predictive") else new.mean).tolist(),
    }


def study(path, instances):
    model = jaxsl.Model(jaxsl.Spherical(), jaxsl.Potential(lambda s: s**2))
    options = {"chains": 8, "refine": 0, "theory": False, "out": path}
    return jaxsl.study(key(0), model, 60, 1.0, instances=instances, measure=first_weight, **options)


def first_weight(result):
    return {"first": result.weights[0, 0]}
