"""A study as a frame, which carries what a figure needs to solve the theory."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from jaxsl.io.storage.records import to_record
from jaxsl.io.storage.writing import PathLike
from jaxsl.models.covariance import eigenvalues
from jaxsl.runs.studies.grid import Point
from jaxsl.runs.studies.ledger import read
from jaxsl.runs.studies.rows import Row


def description(points: Sequence[Point]) -> dict[str, Any]:
    """As JSON values: the model and the teacher by the swept values, and the spectrum by N."""
    models, covariances = (
        {json.dumps(x.values): x for x in points},
        {x.n: x.covariance for x in points},
    )
    return {
        "models": {name: [to_record(x.model), to_record(x.teacher)] for name, x in models.items()},
        "spectra": {
            str(n): None if x is None else eigenvalues(x).tolist() for n, x in covariances.items()
        },
    }


def frame_of(rows: Iterable[Row], described: dict[str, Any]) -> Any:
    import pandas as pd

    frame = pd.DataFrame(list(rows))
    frame.attrs["jaxsl"] = json.dumps(described)  # as text, since pandas copies it at every step
    return frame


def load_study(path: PathLike) -> Any:
    """A frame of every row that the `out` of a study holds, whether or not that has finished."""
    stored = read(path)
    return frame_of(
        (stored["rows"][name] for name in sorted(stored["rows"], key=json.loads)),
        stored["description"],
    )
