"""Samples of the weights as the named coefficients of a table, in its own units."""

import itertools
from typing import TYPE_CHECKING

import numpy as np

from jaxsl.models.instance import Instance
from jaxsl.models.layout import Layout
from jaxsl.models.parameters import tail_share

if TYPE_CHECKING:
    import pandas as pd


def sources_of(layout: Layout | None, features: int) -> list[tuple[str, str]]:
    """Return the name of each slope, and that of its column. With no header, that is its index."""
    layout = layout or Layout()
    taken = {*layout.dropped, *([layout.label_column] if layout.first_index is None else [])}
    places = (k + (layout.first_index or 0) for k in itertools.count() if k not in taken)
    levels = layout.levels or (None,) * features
    columns = layout.columns or ("",) * len(levels)
    sources = []
    for column, place, own in zip(columns, places, levels, strict=False):
        name = column or str(place)
        sources += [(name, name)] if own is None else [(f"{name}={x}", name) for x in own[1:]]
    return sources


def in_own_units(instance: Instance, weights: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The names and the values of β in z = x·β, for the rows as they were given.

    The weights are along the last axis. If the table was centred or has a bias, the last of the
    coefficients is the intercept.
    """
    layout = instance.layout or Layout()
    if layout.normalize:
        raise ValueError("The rows were normalized, so no coefficient has the table's units.")
    features, values = instance.n - layout.bias, weights.astype(float) / instance.n**0.5
    names, slopes = (
        [name for name, _ in sources_of(layout, features)],
        values[..., :features] / np.array(layout.scale or 1.0),
    )
    if not layout.bias and layout.center is None:
        return names, slopes
    intercept = layout.origin + layout.constant * values[..., features:].sum(axis=-1)
    intercept -= np.sum(slopes * np.array(layout.center or 0.0), axis=-1)
    name = "intercept" if "intercept" not in names else "(intercept)"
    return [*names, name], np.concatenate([slopes, intercept[..., None]], axis=-1)


def summarized(names: list[str], values: np.ndarray, level: float, sparse: bool) -> "pd.DataFrame":
    """A row for each name, from a row for each sample."""
    import pandas as pd

    tail = tail_share(level)
    if len(values) < 2:
        raise ValueError("Coefficients need at least two samples that are ok.")
    # With these plotting positions, the interval holds a further sample with just that probability.
    low, high = np.quantile(values, [tail, 1 - tail], axis=0, method="weibull")
    columns = {
        "mean": values.mean(axis=0),
        "sd": values.std(axis=0, ddof=1),
        "low": low,
        "high": high,
    }
    columns |= {"on": np.mean(values != 0, axis=0)} if sparse else {}
    return pd.DataFrame(columns, pd.Index(names, name="name"))
