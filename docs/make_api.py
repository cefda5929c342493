"""Write docs/api.md from the docstrings: `python docs/make_api.py`."""

import inspect
import re
import textwrap
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxsl

PAGE = Path(__file__).with_name("api.md")
_MODULES = (jaxsl, jaxsl.theory, jaxsl.plots)
# The methods of the other classes override these, or are for the samplers alone.
_WITH_MEMBERS = ("Factor", "Prior", "Instance", "Result", "Summary")
_HEAD = """# API reference

Made from the docstrings by `python docs/make_api.py`. Everything here keeps working from one
release to the next. Every result of the theory also has `converged` and `reason`.
"""


def _markdown(thing: Any) -> str:
    """A docstring, with its sections as lists and its indented formulas fenced."""
    paragraphs = []
    for paragraph in inspect.cleandoc(thing.__doc__ or "").split("\n\n"):
        title, _, body = paragraph.partition("\n")
        if title in ("Args:", "Attributes:"):
            body = re.sub(r"(?m)^ +", "  ", textwrap.dedent(body))
            paragraph = re.sub(r"(?m)^(\w[\w, ]*):", r"- `\1`:", body)
        elif paragraph.startswith("    "):
            paragraph = f"```text\n{textwrap.dedent(paragraph)}\n```"
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def _call(name: str, function: Any) -> str:
    """A signature without its types."""
    shown = []
    for slot in inspect.signature(function).parameters.values():
        if slot.kind is slot.KEYWORD_ONLY and "*" not in shown:
            shown.append("*")
        default = "..." if callable(slot.default) else repr(slot.default)
        shown.append(slot.name if slot.default is slot.empty else f"{slot.name}={default}")
    return f"`{name}({', '.join(part for part in shown if part != 'self')})`"


def _members(kind: type) -> Iterator[tuple[str, Any]]:
    """A class's own public methods and properties that have docstrings of their own."""
    for name in vars(kind):
        member = getattr(kind, name, None)
        member = member.fget if isinstance(member, property) else member
        if name[0] != "_" and inspect.isfunction(member) and member.__doc__:
            yield name, member


def _returned(function: Any) -> list[type]:
    kind = typing.get_type_hints(inspect.unwrap(function)).get("return")
    return [kind] if getattr(kind, "__module__", "").startswith("jaxsl.") else []


def _entry(name: str, thing: Any, built: bool) -> Iterator[str]:
    yield f"### {name}"
    if not inspect.isclass(thing):
        yield " → ".join([_call(name, thing), *(kind.__name__ for kind in _returned(thing))])
    elif built:
        yield _call(name, thing.__init__)
    yield _markdown(thing)
    if name in _WITH_MEMBERS:
        for member_name, member in _members(thing):
            is_property = isinstance(getattr(thing, member_name), property)
            call = f"`.{member_name}`" if is_property else _call(f".{member_name}", member)
            yield f"{call}: {_markdown(member)}"


def page() -> str:
    """The whole reference."""
    parts, public, results = [_HEAD.strip()], [], _returned(jaxsl.Result.summary)
    results += _returned(jaxsl.Result.predict)
    for module in _MODULES:
        parts.append(f"## {module.__name__}")
        for name in module.__all__:
            thing = getattr(module, name)
            if callable(thing):
                built = thing is not jaxsl.Result and not inspect.isabstract(thing)
                parts += _entry(name, thing, built)
                public.append(thing)
                results += [] if inspect.isclass(thing) else _returned(thing)
    parts.append("## What the functions return")
    for kind in sorted(set(results) - set(public), key=lambda kind: kind.__name__):
        parts += _entry(kind.__name__, kind, built=False)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
