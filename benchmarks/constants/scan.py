"""Trying other values of a constant."""

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any
from unittest import mock

import jax

import jaxsl

Rows = Iterator[Sequence[Any]]


def values_of(module: ModuleType, name: str, *others: float) -> Iterator[str]:
    """Set the constant to its own value and then to each other one, and yield a label for it."""
    for value in (getattr(module, name), *others):
        with mock.patch.object(module, name, value):
            yield f"{name} = {value:g}" + " (in use)" * (value not in others)
        jax.clear_caches()  # the value is part of what was compiled


def schedules(**others: Sequence[float]) -> Iterator[tuple[str, jaxsl.TunedSchedule]]:
    """The default schedule, and then one for each other value of a setting, with labels."""
    yield "in use", jaxsl.TunedSchedule()
    for name, values in others.items():
        for value in values:
            yield f"{name} = {value:g}", jaxsl.TunedSchedule(**{name: value})
