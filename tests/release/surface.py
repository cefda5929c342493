"""The public surface as plain data: names, arguments, fields of results, and flags."""

import dataclasses
import enum
import inspect
import types
import typing

import typer

import jaxsl
from jaxsl.cli.app import app


def arguments(function):
    """Each argument's name, kind and default, in order."""

    def default(slot):
        if slot.default is slot.empty:
            return None
        return "a function" if callable(slot.default) else repr(slot.default)

    slots = inspect.signature(function).parameters.values()
    return [[s.name, s.kind.name, default(s)] for s in slots if s.name not in ("self", "cls")]


def members(kind):
    """A class's public fields and properties, and its methods with their arguments."""
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    found = dict.fromkeys(name for name in fields if name[0] != "_")
    for name in sorted(set(dir(kind)) - set(dir(tuple)) - set(fields)):
        if name[0] != "_":
            member = getattr(kind, name)
            found[name] = arguments(member) if inspect.isroutine(member) else None
    return found


def describe(thing):
    if inspect.isclass(thing):
        is_tuple = issubclass(thing, tuple)
        return {
            "arguments": arguments(thing if is_tuple else thing.__init__),
            "members": members(thing),
        }
    returned = typing.get_type_hints(inspect.unwrap(thing)).get("return")
    if isinstance(returned, types.UnionType):  # its first kind is that of the older calls
        returned = typing.get_args(returned)[0]
    ours = getattr(returned, "__module__", "").startswith("jaxsl.")
    return {
        "arguments": arguments(thing),
        "members": members(returned) if ours else {},
        "unpacks": list(getattr(returned, "_fields", ())) if ours else [],
    }


def names():
    found = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (jaxsl, jaxsl.theory, jaxsl.plots)
        for name in module.__all__
    }
    found |= {f"jaxsl.Result.{x}": getattr(jaxsl.Result, x) for x in ("summary", "predict")}
    return {name: describe(thing) if callable(thing) else {} for name, thing in found.items()}


def _values(annotation):
    """The plain types that a flag's annotation names, and the choices of an enumeration."""
    if typing.get_origin(annotation) is typing.Annotated:
        return _values(typing.get_args(annotation)[0])
    if typing.get_args(annotation):
        return sorted(value for part in typing.get_args(annotation) for value in _values(part))
    if issubclass(annotation, enum.Enum):
        return sorted(choice.value for choice in annotation)
    return [] if annotation is type(None) else [annotation.__name__]


def flags(command=None, path="jaxsl"):
    """For each subcommand, each flag's default, whether it is needed, and what it takes."""
    command = command or typer.main.get_command(app)
    slots = inspect.signature(command.callback).parameters if command.callback else {}
    found = {
        path: {
            spelling: {
                "default": str(slot.default),
                "required": slot.required,
                "takes": _values(slots[slot.name].annotation),
            }
            for slot in command.params
            for spelling in (*slot.opts, *slot.secondary_opts)
        }
    }
    for name, subcommand in getattr(command, "commands", {}).items():
        found |= flags(subcommand, f"{path} {name}")
    return found
