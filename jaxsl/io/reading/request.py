"""What a reader is asked for, and what it gives back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxsl.models.layout import Layout


class Request(NamedTuple):
    """The user's options; and, for data that must match a training set, how that was read."""

    label_column: str | int | None = None
    labeled: bool = True
    decimal: str | None = None
    like: Layout | None = None
    width: int = 0  # the features of the training set, before it was prepared

    @property
    def label_name(self) -> str | None:
        """The name that the labels' column is expected to have."""
        name = self.like.label_column if self.like else self.label_column
        return name if isinstance(name, str) else None

    def label_like_training(self, names: Sequence[str] | None, width: int) -> int | None:
        """Which of `width` columns holds labels, in data that may or may not have them."""
        assert self.like is not None
        folded = [name.casefold() for name in names or ()]
        if isinstance(self.like.label_column, str) and self.like.label_column.casefold() in folded:
            return folded.index(self.like.label_column.casefold())
        return self.like.label_position if width == self.width + 1 else None


class Found(NamedTuple):
    """Raw patterns, with their labels still as written."""

    patterns: Any
    labels: Sequence[str] | None
    layout: Layout
    where: str = "the labels"  # as a message names them
