"""Potentials as files."""

import equinox as eqx
import jax
import numpy as np

from jaxsl.io.storage import records
from jaxsl.io.storage.archive import opened_archive, write_archive
from jaxsl.io.storage.writing import PathLike
from jaxsl.models.factors import Potential


def save_potential(path: PathLike, potential: Potential) -> None:
    """Write a potential's numbers to an NPZ file. Code is not stored."""
    if not isinstance(potential, Potential):
        raise TypeError(f"potential must be a Potential, such as design.factor, not {potential!r}.")
    leaves = jax.tree.leaves(eqx.filter(potential, eqx.is_array))
    arrays = {f"leaf_{k}": leaf for k, leaf in enumerate(leaves)}
    write_archive(path, "potential", {"potential": records.to_record(potential)}, arrays)


def load_potential(path: PathLike, like: Potential | None = None) -> Potential:
    """Read a file written by `save_potential` or `jaxsl design`.

    A potential whose `fn` is your own needs `like`: one of the same form, to put the numbers in.
    """
    with opened_archive(path, "potential") as (header, arrays):
        if like is None:
            try:
                return records.from_record(header["potential"])
            except records.NeedsCodeError as error:
                raise ValueError(f"{error}. Pass one of the same form as `like`.") from None
        numbers, rest = eqx.partition(like, eqx.is_array)
        leaves, structure = jax.tree.flatten(numbers)
        stored = [arrays[f"leaf_{k}"] for k in range(len(arrays))]
        if [np.shape(x) for x in leaves] != [x.shape for x in stored]:
            raise ValueError("its arrays do not have the shapes of those in `like`.")
        return eqx.combine(jax.tree.unflatten(structure, stored), rest)
