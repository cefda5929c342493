"""A raw table as the sampler gets it: centred, scaled, and with a wide intercept."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxsl.models.channel import Channel
from jaxsl.models.factor import Factor
from jaxsl.models.instance import Instance, offsets_of
from jaxsl.models.layout import Layout

# The deviation of the intercept's prior, in units of the field.
WIDE = 10.0


def _moments(values: np.ndarray, counts: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Of each column. A constant's mean is not rounded, and so its deviation is 0."""
    values = np.ascontiguousarray(values, float)  # so that sums are rounded alike for any source
    varies = (values != values[:1]).any(axis=0)
    mean = np.where(varies, np.average(values, 0, counts), values[0])
    return mean, np.sqrt(np.average((values - mean) ** 2, 0, counts))


def _field_unit(
    likelihood: Factor | Channel, raw: Instance, counts: np.ndarray | None
) -> tuple[float, float]:
    """Where the fields lie, and how far they spread, roughly."""
    if not getattr(likelihood, "additive", False):
        own = (np.abs(getattr(likelihood, name, 0)).max() for name in ("noise", "cuts"))
        return 0.0, float(max(1.0, *own))
    values = raw.targets.reshape(raw.m, -1) + offsets_of(raw)[:, None]
    rows, _ = seen = np.nonzero(np.isfinite(values))
    if not len(rows):
        raise ValueError("Every target is the whole line, so there is nothing to fit.")
    mean, deviation = _moments(values[seen], None if counts is None else counts[rows])
    return float(mean), float(deviation) or abs(float(mean)) or 1.0


@dataclasses.dataclass(frozen=True)
class Design:
    """The field is origin + constant·w₀ + scale·Σ wᵢ (xᵢ − centreᵢ)/deviationᵢ.

    Attributes:
        deviation: infinite for a column that is left out.
        unit: the usual size of a field: the deviation of the targets, or 1 for labels and counts.
        constant: None if the intercept is not sampled.
        additive: the origin is taken off the targets, which keeps their digits in float32.
    """

    raw: Instance
    counts: np.ndarray | None
    centre: np.ndarray | None
    deviation: np.ndarray
    unit: float
    origin: float
    constant: float | None
    additive: bool

    @classmethod
    def of(
        cls,
        raw: Instance,
        likelihood: Factor | Channel,
        counts: np.ndarray | None,
        intercept: bool,
        standardize: bool,
    ) -> "Design":
        """With no intercept nothing is centred, and a column's root mean square is its unit."""
        centre, deviation = _moments(raw.patterns, counts)
        origin, unit = _field_unit(likelihood, raw, counts)
        additive = getattr(likelihood, "additive", False)
        deviation = deviation if intercept else np.hypot(deviation, centre)
        deviation = np.where(deviation > 0, deviation if standardize else 1, np.inf)
        if intercept:
            return cls(raw, counts, centre, deviation, unit, origin, WIDE * unit, additive)
        return cls(raw, counts, None, deviation, math.hypot(origin, unit), 0.0, None, additive)

    @property
    def n(self) -> int:
        """The number of weights."""
        return self.raw.n + (self.constant is not None)

    def layout(self, scale: float) -> Layout:
        """What prepares a raw row. It makes up for the √N that a field is divided by."""
        return dataclasses.replace(
            self.raw.layout or Layout(),
            center=None if self.centre is None else tuple(self.centre.tolist()),
            scale=tuple((self.deviation / (scale * self.n**0.5)).tolist()),
            bias=self.constant is not None,
            constant=(self.constant or 1.0) * self.n**0.5,
            origin=self.origin,
        )

    def instance(self, scale: float) -> Instance:
        raw, layout = self.raw, self.layout(scale)
        given: dict[str, Any] = {"targets": raw.targets, "offsets": raw.offsets}
        if self.additive:
            given["targets"] = raw.targets - self.origin
        elif self.origin:
            given["offsets"] = offsets_of(raw) - np.asarray(raw.labels, float) * self.origin
        return Instance(layout.prepare(raw.patterns), raw.labels, **given, layout=layout)
