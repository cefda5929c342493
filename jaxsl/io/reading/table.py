"""Everything that is wrong with a table, in one message.

The one table that every source becomes, and what its reader is asked for.
"""

import dataclasses
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxsl.models.layout import Layout

# Problems that are spelled out. The flags settle all of them.
_SHOWN = 12
# What a flag does to the analysis, if it does more than say how the file is written.
_EFFECTS = {
    "--drop": "--drop leaves a column out of the analysis.",
    "--missing drop": "--missing drop leaves out every row that has a missing cell.",
    "--missing mean": "--missing mean fills each missing cell in with its column's mean.",
}


class Problem(NamedTuple):
    """A sentence, and the flag that settles it. A switch has no value."""

    words: str
    flag: str
    value: str | None = None

    @property
    def typed(self) -> str:
        if self.value is None:
            return f"--{self.flag}"
        return f"--{self.flag}{'=' if self.value.startswith('-') else ' '}{shlex.quote(self.value)}"


def refuse(problems: list[Problem], with_flags: bool = True) -> None:
    """Raise ValueError if there are any."""
    if not problems:
        return
    lines = [problem.words for problem in problems[:_SHOWN]]
    lines += [f"and {len(problems) - _SHOWN} more."] * (len(problems) > _SHOWN)
    text = "\n- ".join([f"it has {len(problems)} problems.", *lines]) if lines[1:] else lines[0]
    if with_flags:
        flags = " ".join(dict.fromkeys(problem.typed for problem in problems))
        text += "\n" if lines[1:] else " "
        text += "".join(f"{effect} " for flag, effect in _EFFECTS.items() if flag in flags)
        text += f"To read it, add these flags, or the arguments of those names: {flags}"
    raise ValueError(text)


LABEL_NAMES = ("label", "labels", "class", "target")
NUMBER = re.compile(r"[+-]?((\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|inf(inity)?|nan)", re.I | re.A)
MISSING = ("", "na", "n/a", "nan", "null", "none", "?", "#n/a", "<na>", "nat")
TRUTHS = {"false": 0.0, "true": 1.0}


class Reading(NamedTuple):
    """The arguments of `load_instance`, and those that only `fit` or a prediction has.

    Attributes:
        roles: the column, or else the numbers, of each of "offset", "exposure" and "weights".
        ordinal: the outcome is one of several ordered classes.
        like: for new data, how the training data were read.
        width: and how many feature columns they had.
    """

    label_column: str | int | None = None
    labeled: bool | Literal["required"] = True
    decimal: str | None = None
    separator: str | None = None
    header: bool | None = None
    encoding: str | None = None
    drop: Sequence[str | int] = ()
    row_names: bool = True
    targets: bool | None = False
    high_column: str | int | None = None
    missing: str | None = None
    categories: Sequence[str | int] = ()
    footer: int | None = None
    keep: Sequence[str | int] | None = None
    skip: int = 0
    ignore_case: bool = False
    order: Sequence[str] | None = None
    roles: Mapping[str, Any] | None = None
    ordinal: bool = False
    like: Layout | None = None
    width: int = 0


class Contents(NamedTuple):
    """A table as it was read, and not yet prepared.

    Attributes:
        answers: labels of ±1 if the layout has `classes`, and else targets. None if it has neither.
        roles: the numbers of each role that was asked for, one a row.
    """

    patterns: np.ndarray
    answers: Any
    layout: Layout
    roles: dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Sheet:
    """Columns whose roles are not yet known."""

    numbers: np.ndarray  # NaN where a cell is no number
    names: Sequence[str] | None = None
    texts: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)  # columns as written
    layout: Layout = dataclasses.field(default_factory=Layout)  # what its reader has decided
    labels: Any = None  # of a format that keeps them apart; () if it says that there are none
    locate: Callable[[int], tuple[int, list[str]]] | None = None  # a row's line and cells, in text
    # Columns that are declared to be categories, with their levels in order.
    categories: dict[int, Sequence[str]] = dataclasses.field(default_factory=dict)
    ordered: frozenset[int] = frozenset()  # those of them whose order is declared to matter
    separator: str | None = None

    def _selects(self, column: int) -> str | int:
        names = list(self.names or ())
        if names and names[column] and names.count(names[column]) == 1:
            return names[column]
        # As a name, its index might select another column.
        return column - len(names) if str(column) in names else column

    def selector(self, column: int) -> str:
        """The value that selects a column in an argument or a flag."""
        return str(self._selects(column))

    def title(self, column: int) -> str:
        """A column as a message names it, by that value."""
        if isinstance(value := self._selects(column), str):
            return f"column {value!r}"
        return f"column {value} (from {'the end' if value < 0 else 0})"

    def without_last(self, rows: int) -> "Sheet":
        """Less so many of its rows."""
        if not 0 <= rows < len(self.numbers):
            raise ValueError(f"footer must be from 0 to {len(self.numbers) - 1} rows, not {rows}.")
        if rows == 0:
            return self
        kept = slice(len(self.numbers) - rows)
        texts = {k: cells[kept] for k, cells in self.texts.items()}
        labels = None if self.labels is None else self.labels[kept]
        return dataclasses.replace(self, numbers=self.numbers[kept], texts=texts, labels=labels)

    def column(self, column: int) -> np.ndarray:
        """As written, where that is known."""
        return self.texts.get(column, self.numbers[:, column])

    def cell(self, row: int, column: int) -> tuple[str, str]:
        """Its place as a message names it, and its text."""
        line, cells = self.locate(row) if self.locate else (row + 1, [])
        text = cells[column] if cells else str(self.column(column)[row])
        return f"row {line}, {self.title(column)}", text


def as_number(cell: Any, decimal: str) -> float:
    """NaN if it is none, or has the other decimal mark."""
    text = str(cell).strip()
    foreign = isinstance(cell, str) and ("," if decimal == "." else ".") in text
    return float(text.replace(",", ".")) if NUMBER.fullmatch(text) and not foreign else np.nan


def from_frame(frame: Any, decimal: str = ".", **known: Any) -> Sheet:
    """The table of a pandas frame. A column of True and False is one of 1 and 0."""
    plain = np.array([kind.kind in "fiu" for kind in frame.dtypes], bool)
    # One copy makes the whole array, with a plain column in the place of each of the others.
    filled = frame.iloc[:, np.where(plain, np.arange(plain.size), plain.argmax())]
    numbers = filled.to_numpy(float, copy=True) if plain.any() else np.empty(frame.shape)
    texts = {}
    for column in np.flatnonzero(~plain).tolist():
        series = frame.iloc[:, column]
        try:
            codes, cells = series.factorize()
        except (TypeError, NotImplementedError):  # of lists or records, which are no numbers
            codes, cells = series.astype(object).map(repr).factorize()
        words = [str(cell).strip() for cell in cells.tolist()]
        truths = [TRUTHS.get(word.lower()) for word in words]
        values = [as_number(cell, decimal) for cell in cells.tolist()] if None in truths else truths
        numbers[:, column] = np.array([*values, np.nan])[codes]
        texts[column] = np.array([*words, ""], object)[codes]
    kinds = {k: frame.dtypes.iloc[k] for k in texts if frame.dtypes.iloc[k].name == "category"}
    named: Any = {k: [str(x).strip() for x in kind.categories] for k, kind in kinds.items()}
    ordered = frozenset(k for k, kind in kinds.items() if kind.ordered)
    return Sheet(numbers, texts=texts, categories=named, ordered=ordered, **known)
