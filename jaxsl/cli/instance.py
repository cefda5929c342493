"""The flags that describe an instance, which is read from a file or drawn at random."""

import csv
import dataclasses
import functools
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import jaxsl
from jaxsl.cli.options import Covariance, TeacherFlags, option

if TYPE_CHECKING:
    import numpy as np
    from jaxtyping import PRNGKeyArray

_DEFAULT_N, _DEFAULT_ALPHA = 1001, 0.5
Entries = StrEnum("Entries", ["gaussian", "binary"])
DataFile = Annotated[
    Path | None,
    typer.Argument(
        help="A file of patterns: CSV, xlsx, LIBSVM, NPZ, …. By default they are random."
    ),
]
Offsets = Annotated[
    Path | None, option("File", "A file with a number to subtract from each pattern's stability.")
]
_of_file = functools.partial(option, "File")
_of_random = functools.partial(option, "Random instance")


@dataclasses.dataclass(frozen=True)
class DialectFlags:
    """The flags that say how a file is written. They apply to training data and to new data."""

    decimal: Annotated[str | None, _of_file("The decimal mark, if it is in doubt.")] = None
    separator: Annotated[str | None, _of_file("The separator: a character, tab or space.")] = None
    header: Annotated[bool | None, _of_file("Whether the first row names the columns.")] = None
    encoding: Annotated[str | None, _of_file("The text's encoding, such as shift_jis.")] = None
    skip: Annotated[int, _of_file("The number of lines to leave out at the start.")] = 0
    drop: Annotated[
        list[str] | None,
        _of_file("A column to leave out, by name or index from 0. Repeat for more."),
    ] = None

    def dialect(self) -> dict[str, Any]:
        """Return the arguments of `Result.predict` that these flags stand for."""
        given = {x.name: getattr(self, x.name) for x in dataclasses.fields(DialectFlags)}
        return given | {"drop": self.drop or ()}


@dataclasses.dataclass(frozen=True)
class TableFlags(DialectFlags):
    """The flags that say how to read a table of training data."""

    label_column: Annotated[str | None, _of_file("The outcome's name, or its index from 0.")] = None
    high_column: Annotated[str | None, _of_file("The column of censored outcomes' highs.")] = None
    missing: Annotated[
        str | None,
        _of_file("What to do about missing cells: drop their rows, or fill in the mean."),
    ] = None
    category: Annotated[
        list[str] | None, _of_file("A column in which every spelling is a level. Repeat for more.")
    ] = None
    footer: Annotated[int | None, _of_file("The number of rows to leave out at the end.")] = None
    no_row_names: Annotated[
        bool, _of_file("Keep a column that seems to name the rows.", "--no-row-names")
    ] = False
    ignore_case: Annotated[
        bool, _of_file("Merge levels that differ only in case.", "--ignore-case")
    ] = False
    keep: Annotated[
        list[str] | None, _of_file("Use only this feature. Repeat for more, or give '' for none.")
    ] = None
    order: Annotated[str | None, _of_file("The classes in order, as in low,middle,high.")] = None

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
    """The flags that say how to read a table, and how to prepare its patterns for sampling."""

    no_labels: Annotated[bool, _of_file("No column holds labels.", "--no-labels")] = False
    center: Annotated[bool, _of_file("Subtract each column's mean.", "--center")] = False
    standardize: Annotated[bool, _of_file("Scale columns to variance 1.", "--standardize")] = False
    normalize: Annotated[bool, _of_file("Scale rows to mean square 1.", "--normalize")] = False
    bias: Annotated[bool, _of_file("Append a column of ones.", "--bias")] = False

    def read(self, file: Path, targets: bool) -> "jaxsl.Instance":
        """Return the instance in a file, with targets or else with labels."""
        steps = {x: getattr(self, x) for x in ("center", "standardize", "normalize", "bias")}
        given = self.arguments() | steps
        return jaxsl.load_instance(file, labeled=not self.no_labels, targets=targets, **given)


@dataclasses.dataclass(frozen=True)
class RandomFlags:
    """The flags that describe a random instance."""

    n: Annotated[int | None, _of_random(f"The number of weights; {_DEFAULT_N} by default.")] = None
    alpha: Annotated[float | None, _of_random(f"The load M/N; {_DEFAULT_ALPHA} by default.")] = None
    entries: Annotated[
        Entries | None, _of_random("The patterns' entries: Gaussian by default, or ±1.")
    ] = None
    variance: Covariance = None

    @property
    def shape(self) -> tuple[int, float]:
        """The number of weights N and the load α, with their defaults filled in."""
        n = _DEFAULT_N if self.n is None else self.n
        return n, _DEFAULT_ALPHA if self.alpha is None else self.alpha

    def draw(self, key: "PRNGKeyArray", teacher: "jaxsl.Teacher | None") -> "jaxsl.Instance":
        """Draw the instance, with labels or targets from the teacher if there is one."""
        entries: Literal["binary", "gaussian"] = (
            "binary" if self.entries == "binary" else "gaussian"
        )
        return jaxsl.random_instance(key, *self.shape, teacher, entries, covariance=self.variance)


def _refuse_given(group: FileFlags | RandomFlags | TeacherFlags, why: str) -> None:
    """Raise ValueError if any flag of this group was given."""
    for field in dataclasses.fields(group):
        if getattr(group, field.name) is not field.default:
            raise ValueError(f"--{field.name.replace('_', '-')} {why}")


def key_of(seed: int) -> "PRNGKeyArray":
    """Return the random key that `--seed` stands for."""
    import jax

    if not 0 <= seed < 2**32:
        raise ValueError(f"--seed must be from 0 to {2**32 - 1}, not {seed}.")
    return jax.random.key(seed)


def keys_of(seed: int) -> "PRNGKeyArray":
    """Return two keys for `--seed`: one for a random instance, and one for the run."""
    import jax

    return jax.random.split(key_of(seed))


def read_offsets(file: Path, decimal: str | None) -> "np.ndarray":
    """Return the numbers of a file that has one row or one column."""
    column = jaxsl.load_instance(file, labeled=False, decimal=decimal, row_names=False).patterns
    return column.squeeze(column.shape.index(1)) if 1 in column.shape else column


def instance_of(
    key: "PRNGKeyArray",
    file: Path | None,
    reading: FileFlags,
    random: RandomFlags,
    labels: TeacherFlags,
    offsets: Path | None,
    model: "jaxsl.Model",
) -> "jaxsl.Instance":
    """Read the instance from `file`, or draw one if there is no file, and give it its offsets.

    Flags that belong to the other kind of source are refused.
    """
    if file is None:
        _refuse_given(reading, "describes a file, and none was given.")
        instance = random.draw(key, labels.build(model))
    else:
        for group in (random, labels):
            _refuse_given(group, "describes a random instance, and cannot go with a file.")
        instance = reading.read(file, targets=model.channel is not None)
    if offsets is None:
        return instance
    return dataclasses.replace(instance, offsets=read_offsets(offsets, reading.decimal))
