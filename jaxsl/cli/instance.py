"""The flags that say how to read a data file.

The instance that a command's flags describe: from a file, or random.
"""

import csv
import dataclasses
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxsl
from jaxsl.cli.options import Covariance, TeacherFlags, option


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


_DEFAULT_N, _DEFAULT_ALPHA = 1001, 0.5
Entries = StrEnum("Entries", ["gaussian", "binary"])
DataFile = Annotated[
    Path | None,
    typer.Argument(help="Patterns, one a row: CSV, xlsx, LIBSVM, NPZ, …. Random if left out."),
]
Offsets = Annotated[
    Path | None, option("File", "A file of one number a pattern, taken off its stability.")
]


@dataclasses.dataclass(frozen=True)
class RandomFlags:
    """The shape of a random instance."""

    n: Annotated[int | None, option("Random instance", f"Weights; {_DEFAULT_N} by default.")] = None
    alpha: Annotated[
        float | None, option("Random instance", f"M/N; {_DEFAULT_ALPHA} by default.")
    ] = None
    entries: Annotated[Entries | None, option("Random instance", "Gaussian by default, or ±1.")] = (
        None
    )
    variance: Covariance = None

    @property
    def shape(self) -> tuple[int, float]:
        """N and α."""
        n = _DEFAULT_N if self.n is None else self.n
        return n, _DEFAULT_ALPHA if self.alpha is None else self.alpha

    def draw(self, key: Any, teacher: "jaxsl.Teacher | None") -> "jaxsl.Instance":
        entries: Any = str(self.entries or "gaussian")
        return jaxsl.random_instance(key, *self.shape, teacher, entries, covariance=self.variance)


def _refuse_given(group: Any, why: str) -> None:
    for field in dataclasses.fields(group):
        if getattr(group, field.name) is not field.default:
            raise ValueError(f"--{field.name.replace('_', '-')} {why}")


def key_of(seed: int) -> Any:
    """The key of `--seed`."""
    import jax

    if not 0 <= seed < 2**32:
        raise ValueError(f"--seed must be from 0 to {2**32 - 1}, not {seed}.")
    return jax.random.key(seed)


def keys_of(seed: int) -> Any:
    """The key of a random instance, and that of the run."""
    import jax

    return jax.random.split(key_of(seed))


def read_offsets(file: Path, decimal: str | None) -> Any:
    """The numbers of a file that has one row or one column."""
    column = jaxsl.load_instance(file, labeled=False, decimal=decimal, row_names=False).patterns
    return column.squeeze(column.shape.index(1)) if 1 in column.shape else column


def with_offsets(raw: "jaxsl.Instance", file: Path | None, decimal: str | None) -> "jaxsl.Instance":
    """With those of the file, if there is one."""
    if file is None:
        return raw
    given = {field.name: getattr(raw, field.name) for field in dataclasses.fields(raw)}
    return jaxsl.Instance(**given | {"offsets": read_offsets(file, decimal)})


def instance_of(
    key: Any,
    file: Path | None,
    reading: FileFlags,
    random: RandomFlags,
    labels: TeacherFlags,
    offsets: Path | None,
    model: "jaxsl.Model",
) -> "jaxsl.Instance":
    """Flags that do not go with the source are refused."""
    if file is None:
        _refuse_given(reading, "describes a file, and none was given.")
        instance = random.draw(key, labels.build(model))
    else:
        for group in (random, labels):
            _refuse_given(group, "describes a random instance, and cannot go with a file.")
        instance = reading.read(file, targets=model.channel is not None)
    return with_offsets(instance, offsets, reading.decimal)
