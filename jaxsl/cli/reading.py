"""The flags that say how to read a data file."""

import csv
import dataclasses
from pathlib import Path
from typing import Annotated, Any

import jaxsl
from jaxsl.cli.options import option


def _switch(text: str, name: str) -> Any:
    return option("File", text, name)


@dataclasses.dataclass(frozen=True)
class DialectFlags:
    """What a file may leave in doubt."""

    decimal: Annotated[str | None, option("File", "The decimal mark, where it is in doubt.")] = None
    separator: Annotated[str | None, option("File", "One character, tab or space.")] = None
    header: Annotated[bool | None, option("File", "Whether the first row holds names.")] = None
    encoding: Annotated[str | None, option("File", "Of the text, such as shift_jis.")] = None
    skip: Annotated[int, option("File", "Lines to leave out at the start.")] = 0
    drop: Annotated[
        list[str] | None,
        option("File", "A column to leave out, by name or index from 0. Repeat it."),
    ] = None

    def dialect(self) -> dict[str, Any]:
        given = {
            field.name: getattr(self, field.name) for field in dataclasses.fields(DialectFlags)
        }
        return given | {"drop": self.drop or ()}


@dataclasses.dataclass(frozen=True)
class TableFlags(DialectFlags):
    """How to read training data."""

    label_column: Annotated[
        str | None, option("File", "The outcome's column: its name, or its index from 0.")
    ] = None
    high_column: Annotated[
        str | None, option("File", "For a censored outcome, the column of its upper ends.")
    ] = None
    missing: Annotated[str | None, option("File", "For missing cells: drop, or mean.")] = None
    category: Annotated[
        list[str] | None, option("File", "A column in which every spelling is a level. Repeat it.")
    ] = None
    footer: Annotated[int | None, option("File", "Rows to leave out at the end.")] = None
    no_row_names: Annotated[bool, _switch("No column names the rows.", "--no-row-names")] = False
    ignore_case: Annotated[bool, _switch("Case does not separate levels.", "--ignore-case")] = False
    keep: Annotated[
        list[str] | None, option("File", "A column to use, and no others. Repeat it; '' for none.")
    ] = None
    order: Annotated[
        str | None, option("File", "An outcome's ordered classes, as in low,middle,high.")
    ] = None

    def arguments(self) -> dict[str, Any]:
        """Return the arguments of `load_instance` and of `fit` that these flags stand for."""
        same = "label_column", "high_column", "missing", "footer", "ignore_case"
        return self.dialect() | {
            **{name: getattr(self, name) for name in same},
            "row_names": not self.no_row_names,
            "categories": self.category or (),
            "keep": None if self.keep is None else [name for name in self.keep if name],
            "order": self.order and next(csv.reader([self.order])),
        }


@dataclasses.dataclass(frozen=True)
class FileFlags(TableFlags):
    """And how to prepare them."""

    no_labels: Annotated[bool, _switch("No column holds labels.", "--no-labels")] = False
    center: Annotated[bool, _switch("Take each column's mean out.", "--center")] = False
    standardize: Annotated[bool, _switch("Scale columns to variance 1.", "--standardize")] = False
    normalize: Annotated[bool, _switch("Scale rows to mean square 1.", "--normalize")] = False
    bias: Annotated[bool, _switch("Append a column of ones.", "--bias")] = False

    def read(self, file: Path, **options: Any) -> "jaxsl.Instance":
        steps = {x: getattr(self, x) for x in ("center", "standardize", "normalize", "bias")}
        return jaxsl.load_instance(
            file, labeled=not self.no_labels, **self.arguments(), **steps, **options
        )
