"""Digests that tell whether a user's own code has changed since a file was written.

A file knows a user's class only by its name and its numbers. So a prior, a factor or a channel is
also known by its values, which no rewriting of the same formula changes. A study's `measure` has no
values without a run, and is known by its code and by the data that it refers to.

Models and instances as JSON records and named arrays, and back. No code is stored.

Potentials as files.
"""

import dataclasses
import functools
import hashlib
import json
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxsl.backend.hardware import float64_on_host
from jaxsl.catalog import CHANNELS, FACTORS, PRIORS
from jaxsl.io.archive import PathLike, opened_archive, write_archive
from jaxsl.models.by_row import at_row
from jaxsl.models.channel import Channel
from jaxsl.models.declared import bounds, defines, has_atoms, listed_atoms
from jaxsl.models.designed import ShapedBarrier
from jaxsl.models.factor import Factor, intervals, nearest_allowed
from jaxsl.models.factors import Potential
from jaxsl.models.instance import Instance, Teacher, offsets_of
from jaxsl.models.layout import Layout
from jaxsl.models.model import Model
from jaxsl.models.parameters import cast
from jaxsl.models.prior import Prior

# A function is read at these points, which lie 1% apart from 0.01 out to a million.
_POINTS = np.sinh(np.linspace(-19.1, 19.1, 4000)) / 100
# A channel is read under these targets, of which at least some are of its own kind.
_TARGETS = 0.0, 1.0, 2.0, 7.0, -1.0, 0.37, 53.3
# Values are compared to so many decimals of their arcsinh, which any two machines agree on.
_DECIMALS = 7


def _of_prior(prior: Prior) -> Iterator[Any]:
    yield prior.on_sphere, prior.discrete, *bounds(prior), *getattr(prior, "breaks", ())
    if has_atoms(prior):
        yield from listed_atoms(prior, jnp.float64)
    if defines(type(prior), "log_weight") and not prior.discrete:
        yield prior.log_weight(jnp.clip(_POINTS, *bounds(prior)))
    if defines(type(prior), "log_partition"):
        yield from (prior.log_partition(jnp.float64(a), jnp.asarray(_POINTS)) for a in (1, 1e3))


def _of_factor(factor: Factor) -> Iterator[Any]:
    factor = at_row(factor, 0)
    yield *(end for ends in intervals(factor) for end in ends), *factor.breaks
    yield factor.log_weight(nearest_allowed(factor, _POINTS))
    if factor.closed_form:
        yield factor.log_partition(jnp.asarray(_POINTS), jnp.float64(1))


def _of_channel(channel: Channel) -> Iterator[Any]:
    steps = np.arange(np.prod(channel.target_shape, dtype=int)).reshape(channel.target_shape)
    for y in (jnp.asarray(target + steps) for target in _TARGETS):
        yield *channel.support(y), *channel.breaks(y)
        yield channel.log_weight(jnp.clip(_POINTS, *channel.support(y)), y)
        if defines(type(channel), "log_partition"):
            yield channel.log_partition(jnp.asarray(_POINTS), jnp.float64(1), y)


def _rounded_digest(values: Iterator[Any]) -> str:
    """Hash some values. They are computed without `jit`, which could hold on to older code."""
    with float64_on_host():
        flat = np.concatenate([np.ravel(np.asarray(x, float)) for x in values])
    rounded = np.nan_to_num(np.round(np.arcsinh(flat), _DECIMALS), nan=1e9) + 0.0
    return hashlib.sha256(rounded.tobytes()).hexdigest()


def parts_of(model: Model) -> dict[str, Prior | Factor | Channel]:
    """Return a model's two parts, under the names by which a message calls them."""
    likelihood = {"factor": model.factor} if model.channel is None else {"channel": model.channel}
    return {"prior": model.prior, **likelihood}


def values_of(parts: Mapping[str, Prior | Factor | Channel | None]) -> dict[str, str]:
    """Return a digest of the values of each named part of a model that has code of its own."""

    def values(part: Any) -> Iterator[Any]:
        part = cast(part, jnp.float64)
        if isinstance(part, Prior):
            yield from _of_prior(part)
        else:
            yield from _of_factor(part) if isinstance(part, Factor) else _of_channel(part)

    own = {name: x for name, x in parts.items() if '"custom"' in json.dumps(to_record(x))}
    return {name: _rounded_digest(values(part)) for name, part in own.items()}


def draws_of(channel: Channel) -> str:
    """Return a digest of the targets that a channel draws. It holds for one version of JAX."""

    def drawn() -> Iterator[Any]:
        key, fields = jax.random.key(0, impl="threefry2x32"), jnp.linspace(-6, 6, len(_POINTS))
        yield cast(channel, jnp.float64).draw(key, fields)

    return _rounded_digest(drawn())


def _instructions(code: types.CodeType) -> list[Any]:
    """Return what a piece of code does, without its name or its place in a file."""
    constants = [_instructions(x) if isinstance(x, types.CodeType) else x for x in code.co_consts]
    return [code.co_code, code.co_names, constants]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names_in(constant) if isinstance(constant, types.CodeType) else ()


def _is_installed(function: types.FunctionType) -> bool:
    """Return whether a function is a library's, and so is known by its name alone."""
    package = (function.__module__ or "").partition(".")[0]
    return package in (*sys.stdlib_module_names, "jaxsl") or (
        "-packages" in function.__code__.co_filename
    )


def _taken_apart(thing: Any) -> tuple[Any, dict[str, Any]]:
    """Return what a thing is in itself, and by their names the things that it refers to."""
    if isinstance(thing, types.FunctionType) and not _is_installed(thing):
        code, cells = thing.__code__, thing.__closure__ or ()
        named = {x: thing.__globals__[x] for x in _names_in(code) if x in thing.__globals__}
        named |= {x: cell.cell_contents for x, cell in zip(code.co_freevars, cells, strict=True)}
        return _instructions(code), named | {"defaults": (thing.__defaults__, thing.__kwdefaults__)}
    if isinstance(thing, functools.partial):
        return "partial", {"function": thing.func, "arguments": (thing.args, thing.keywords)}
    if isinstance(thing, types.MethodType):
        return "method", {"function": thing.__func__, "self": thing.__self__}
    if hasattr(thing, "__wrapped__"):
        return "wrapper", {"function": thing.__wrapped__}
    if isinstance(thing, types.ModuleType | type) or (
        callable(thing) and hasattr(thing, "__name__")
    ):
        return thing.__name__, {}
    methods = {x: y for x, y in vars(type(thing)).items() if isinstance(y, types.FunctionType)}
    return type(thing).__name__, methods | getattr(thing, "__dict__", {})


def _digests(thing: Any, path: str, above: tuple[int, ...]) -> dict[str, str]:
    """Return a digest of the thing and of all that it refers to, each under its path.

    A container is one entry. `above` has the things on the way to this one, against circles.
    """
    if id(thing) in above or len(above) > 8:
        return {}
    above = (*above, id(thing))
    named: dict[str, Any] = {}
    own: Any
    if eqx.is_array(thing) and jax.dtypes.issubdtype(thing.dtype, jax.dtypes.prng_key):
        thing = jax.random.key_data(thing)
    if eqx.is_array(thing) and thing.dtype != object:
        own = thing.shape, hashlib.sha256(np.asarray(thing).tobytes()).hexdigest()
    elif thing is None or isinstance(thing, int | float | complex | str | bytes | range | slice):
        own = thing
    elif isinstance(thing, list | tuple | set | frozenset | dict):
        items = thing.items() if isinstance(thing, dict) else thing
        own = [[*_digests(item, "", above).values()] for item in items]
        own = own if isinstance(thing, list | tuple) else sorted(own)
    else:
        own, named = _taken_apart(thing)
    is_code = isinstance(own, list) and callable(thing)
    text = repr(_digests(own, "", ()) if is_code else own)
    found = {path: hashlib.sha256(text.encode()).hexdigest()[:16]}
    for name, part in named.items():
        found |= _digests(part, f"{path}.{name}", above)
    return found


def code_of(function: Any) -> dict[str, str]:
    """Return digests of a function's code, and of the functions and the data that it refers to.

    Their names hold Python's version, since each version compiles a function differently.
    """
    return _digests(function, str(sys.implementation.cache_tag), ())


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


def save_potential(path: PathLike, potential: Potential) -> None:
    """Write a potential's numbers to an NPZ file. Code is not stored."""
    if not isinstance(potential, Potential):
        raise TypeError(f"potential must be a Potential, such as design.factor, not {potential!r}.")
    leaves = jax.tree.leaves(eqx.filter(potential, eqx.is_array))
    arrays = {f"leaf_{k}": leaf for k, leaf in enumerate(leaves)}
    write_archive(path, "potential", {"potential": to_record(potential)}, arrays)


def load_potential(path: PathLike, like: Potential | None = None) -> Potential:
    """Read a file written by `save_potential` or `jaxsl design`.

    A potential whose `fn` is your own needs `like`: one of the same form, to put the numbers in.
    """
    with opened_archive(path, "potential") as (header, arrays):
        if like is None:
            try:
                return from_record(header["potential"])
            except NeedsCodeError as error:
                raise ValueError(f"{error}. Pass one of the same form as `like`.") from None
        numbers, rest = eqx.partition(like, eqx.is_array)
        leaves, structure = jax.tree.flatten(numbers)
        stored = [arrays[f"leaf_{k}"] for k in range(len(arrays))]
        if [np.shape(x) for x in leaves] != [x.shape for x in stored]:
            raise ValueError("its arrays do not have the shapes of those in `like`.")
        return eqx.combine(jax.tree.unflatten(structure, stored), rest)
