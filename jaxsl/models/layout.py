"""How data was read and prepared into an instance."""

import dataclasses
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Layout:
    """What was decided while reading data, so that it can be shown and applied to later data.

    Attributes:
        columns: the names of the feature columns, if there was a header.
        label_column: the name, or the index from 0, of the column that held the labels or targets.
        classes: the labels as written, for −1 and for +1.
        notes: decisions that the user should know of, in words.
        label_position: where the labels stood among the features.
        first_index: whether a LIBSVM file counts its columns from 0 or from 1.
        center: what was taken from every row.
        normalize: whether rows were then scaled to a mean square of 1.
        bias: whether a column of ones was then appended.
        scale: what each column was divided by, after centring and before normalizing.
        dropped: the indices, from 0, of the columns that were left out.
        high_column: if the targets are intervals, the column of their highs.
        levels: if there are categories, those of each feature column, with None for an amount. A
            category has a weight for each level but its first.
        fill: what stands in for a missing cell, for each weight, if anything does.
        rows_dropped: how many were left out for a missing cell.
        cells_filled: how many were filled.
        constant: what the bias column holds in place of 1, after `fit`.
        origin: what `fit` adds to every field. The instance has it taken off its targets, if the
            channel is additive, and else in its offsets.
    """

    columns: tuple[str, ...] | None = None
    label_column: str | int | None = None
    classes: tuple[str, str] | None = None
    notes: tuple[str, ...] = ()
    label_position: int | None = None
    first_index: int | None = None
    center: tuple[float, ...] | None = dataclasses.field(default=None, repr=False)
    normalize: bool = False
    bias: bool = False
    scale: tuple[float, ...] | None = dataclasses.field(default=None, repr=False)
    dropped: tuple[int, ...] = ()
    high_column: str | int | None = None
    levels: tuple[tuple[str, ...] | None, ...] | None = None
    fill: tuple[float, ...] | None = dataclasses.field(default=None, repr=False)
    rows_dropped: int = 0
    cells_filled: int = 0
    constant: float = dataclasses.field(default=1.0, repr=False)
    origin: float = dataclasses.field(default=0.0, repr=False)

    def fitted(
        self, patterns: np.ndarray, center: bool, standardize: bool, normalize: bool, bias: bool
    ) -> "Layout":
        """With these steps of preparation, and the means and deviations of these patterns."""
        steps: dict[str, Any] = {"normalize": bool(normalize), "bias": bool(bias)}
        if center or standardize:  # so that a sum is rounded alike, whatever the source
            patterns = np.ascontiguousarray(patterns)
        if center:
            steps["center"] = tuple(patterns.mean(axis=0, dtype=float).tolist())
        if standardize:  # a constant's deviation is not 0, but rounding
            varies = (patterns != patterns[0]).any(axis=0)
            steps["scale"] = tuple(np.where(varies, patterns.std(axis=0, dtype=float), 1).tolist())
        return dataclasses.replace(self, **steps)

    @property
    def preparation(self) -> tuple[str, ...]:
        """The steps of `prepare`, in words."""
        steps = {
            "centred": self.center is not None,
            "columns standardized": self.scale is not None,
            "rows normalized": self.normalize,
            "bias column added": self.bias,
        }
        return tuple(name for name, done in steps.items() if done)

    def prepare(self, patterns: Any) -> Any:
        """Raw rows as the instance holds them. With nothing to do, they are not copied."""
        if not self.preparation:
            return patterns
        patterns = np.ascontiguousarray(patterns, np.float64)
        if self.center is not None:
            patterns = patterns - np.array(self.center)
        if self.scale is not None:
            patterns = patterns / np.array(self.scale)
        if self.normalize:
            scale = np.sqrt(np.mean(patterns**2, axis=1, keepdims=True))
            patterns = patterns / np.where(scale > 0, scale, 1)
        return np.c_[patterns, np.full(len(patterns), self.constant)] if self.bias else patterns
