"""Models and instances as JSON records and named arrays, and back. No code is stored."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxsl.catalog import CHANNELS, FACTORS, PRIORS
from jaxsl.models.designed import ShapedBarrier
from jaxsl.models.factors import Potential
from jaxsl.models.instance import Instance, Teacher, offsets_of
from jaxsl.models.layout import Layout
from jaxsl.models.model import Model

Arrays = dict[str, np.ndarray]
# The modules that a file can rebuild: each takes its fields as arguments.
_BUILT_IN = {kind.__name__: kind for kind in (Model, Teacher, Potential, ShapedBarrier)} | {
    part.name: part.load() for part in (*PRIORS.values(), *FACTORS.values(), *CHANNELS.values())
}
_NAMES = {kind: name for name, kind in _BUILT_IN.items()}


class NeedsCodeError(ValueError):
    """A record names a class or a function of the user's own."""


def to_record(value: Any) -> Any:
    """A module as plain data. Of the user's own code, only the name and the numbers are kept."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple):
        return [to_record(item) for item in value]
    if eqx.is_array(value):
        return np.asarray(value).tolist()
    if type(value) in _NAMES:
        fields = {
            f.name: to_record(getattr(value, f.name))
            for f in dataclasses.fields(value)
            if f.name[0] != "_" and not (f.default is None and getattr(value, f.name) is None)
        }
        return {"class": _NAMES[type(value)], **fields}
    leaves = [np.asarray(x).tolist() for x in jax.tree.leaves(value) if eqx.is_array_like(x)]
    return {"custom": getattr(value, "__name__", type(value).__name__), "leaves": leaves}


def from_record(record: Any) -> Any:
    """The module that `to_record` described."""
    if not isinstance(record, dict):
        return record
    if record.get("class") not in _BUILT_IN:
        name = record.get("custom", record.get("class"))
        raise NeedsCodeError(f"it was made with {name}, whose code is not part of jaxsl")
    fields = {name: from_record(value) for name, value in record.items() if name != "class"}
    return _BUILT_IN[record["class"]](**fields)


def pack_instance(instance: Instance) -> tuple[dict[str, Any], Arrays]:
    """An instance's record and arrays."""
    arrays = {"patterns": instance.patterns, "labels": instance.labels}
    if np.asarray(instance.patterns).dtype.kind == "V":  # bfloat16, which NPY cannot name
        arrays["patterns"] = np.asarray(instance.patterns, np.float32)
    if instance.teacher_weights is not None:
        arrays["teacher_weights"] = instance.teacher_weights
    if instance.offsets is not None:
        arrays["offsets"] = offsets_of(instance)
    if instance.targets is not None:
        arrays["targets"] = instance.targets
    if instance.covariance is not None:
        arrays["covariance"] = instance.covariance
    layout = None if instance.layout is None else dataclasses.asdict(instance.layout)
    return {"teacher": to_record(instance.teacher), "layout": layout}, arrays


def with_tuples(value: Any) -> Any:
    """JSON's lists as the tuples that they were."""
    return tuple(map(with_tuples, value)) if isinstance(value, list) else value


def unpack_instance(record: dict[str, Any], arrays: Arrays) -> Instance:
    """The instance that `pack_instance` described."""
    layout = record["layout"]
    if layout is not None:
        layout = Layout(**{name: with_tuples(value) for name, value in layout.items()})
    return Instance(
        arrays["patterns"],
        arrays["labels"],
        targets=arrays.get("targets"),
        offsets=arrays.get("offsets"),
        teacher_weights=arrays.get("teacher_weights"),
        teacher=from_record(record["teacher"]),
        layout=layout,
        covariance=arrays.get("covariance"),
    )
