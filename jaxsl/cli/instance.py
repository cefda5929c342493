"""The instance that a command's flags describe: from a file, or random."""

import dataclasses
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxsl
from jaxsl.cli.options import Covariance, TeacherFlags, option
from jaxsl.cli.reading import FileFlags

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
