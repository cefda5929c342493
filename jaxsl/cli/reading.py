"""The flags that say how to read a data file."""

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
        str | None, option("File", "The labels' or targets' name, or index from 0.")
    ] = None
    high_column: Annotated[
        str | None, option("File", "For --channel between: the highs. The labels are the lows.")
    ] = None
    missing: Annotated[str | None, option("File", "For missing cells: drop, or mean.")] = None
    category: Annotated[
        list[str] | None, option("File", "A column whose numbers are levels. Repeat it.")
    ] = None
    footer: Annotated[int | None, option("File", "Rows to leave out at the end.")] = None
    no_row_names: Annotated[bool, _switch("No column names the rows.", "--no-row-names")] = False

    def read(self, file: Path, **options: Any) -> "jaxsl.Instance":
        """The options are those of `load_instance`."""
        return jaxsl.load_instance(
            file,
            self.label_column,
            row_names=not self.no_row_names,
            missing=self.missing,
            categories=self.category or (),
            footer=self.footer,
            high_column=self.high_column,
            **self.dialect(),
            **options,
        )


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
        return super().read(file, labeled=not self.no_labels, **steps, **options)
