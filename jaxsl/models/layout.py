"""How a file was read into an instance."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Layout:
    """What was decided while reading a file, so that it can be shown and applied to later files.

    Attributes:
        columns: the names of the feature columns, if the file had a header.
        label_column: the name, or the index from 0, of the column that held the labels.
        classes: the labels as written in the file, for −1 and for +1.
        notes: decisions that the user should know of, in words.
    """

    columns: tuple[str, ...] | None = None
    label_column: str | int | None = None
    classes: tuple[str, str] | None = None
    notes: tuple[str, ...] = ()
