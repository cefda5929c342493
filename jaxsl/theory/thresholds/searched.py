"""Thresholds with broken symmetry. A search on the host finds each, and follows it along a line."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from jaxsl.models.parameters import count, parameter
from jaxsl.status import Status, gave_up, succeeded
from jaxsl.theory.broken.ladder import Breaking, Rung
from jaxsl.theory.float64 import numbers_of
from jaxsl.theory.problem import Problem
from jaxsl.theory.thresholds.kind import Threshold
from jaxsl.theory.thresholds.tracing import Traced

# Without a threshold at either end of a range, this many points are tried. The end of a line is
# placed by this many bisections.
_PROBES, _BISECTIONS = 7, 3


class Found(NamedTuple):
    """A threshold, found without derivatives."""

    status: Status
    alpha: float = np.nan
    rung: Rung | None = None


class SearchedKind(eqx.Module):
    """One kind of threshold, with `rsb` steps."""

    rsb: Breaking = eqx.field(static=True)

    @abc.abstractmethod
    def search(self, problem: Problem, near: Found | None = None) -> Found:
        """For a problem with its actual numbers, helped by the threshold of one nearby."""

    @abc.abstractmethod
    def with_derivatives(self, problem: Problem, found: Found) -> Threshold:
        """The threshold that `search` found."""

    def load(self, problem: Problem, found: Found) -> Any:
        """Its α, with a first derivative at least."""
        return self.with_derivatives(problem, found).alpha

    def find(self, problem: Problem) -> Threshold:
        """The threshold, with its derivatives in the problem."""
        found = self.search(numbers_of(problem, "A threshold with broken symmetry"))
        return self.with_derivatives(problem, found)


def _walk(
    search: Callable[..., Found], line: dict[float, Found], last: float, values: np.ndarray
) -> tuple[float, Status] | None:
    """Extend the line from `last` over these values. Returns where and why it is lost, if it is."""
    for value in values:
        if succeeded((found := search(value, line[last])).status):
            line[last := value] = found
            continue
        for _ in range(_BISECTIONS):
            middle = (last + value) / 2
            if succeeded((tried := search(middle, line[last])).status):
                line[last := middle] = tried
            else:
                value = middle
        return last, found.status
    # A minimum that is followed may be overtaken by another, so the far end starts afresh.
    rival = search(last) if len(values) else line[last]
    for value in sorted(line, key=lambda value: abs(value - last)):
        if value != last:
            rival = search(value, rival)
        if not rival.alpha < line[value].alpha * (1 - 1e-5):
            break
        line[value] = rival
    return None


def trace_searched(
    kind: SearchedKind, problem_of: Callable[[Any], Problem], start: float, stop: float, points: int
) -> Traced:
    """The line at evenly spaced values of its parameter, wherever it exists."""
    start, stop = float(parameter("start", start)), float(parameter("stop", stop))
    if start == stop:
        raise ValueError(f"start and stop must differ, but both are {start}.")
    values = np.linspace(start, stop, count("points", points, least=2))

    def search(value: float, near: Found | None = None) -> Found:
        return kind.search(numbers_of(problem_of(value), "A boundary"), near)

    inner = np.linspace(0, points - 1, _PROBES + 2).round().astype(int).tolist()
    for index in dict.fromkeys([0, points - 1, *inner]):
        if succeeded((found := search(values[index])).status):
            break
    else:
        reason = f"no line between {start:g} and {stop:g}: {found.status.reason}"
        return Traced(np.empty(0), np.empty(0), np.empty(0), False, reason)
    line, notes, sound = {values[index]: found}, [], True
    for verb, side in (("begins", values[:index][::-1]), ("ends", values[index + 1 :])):
        if lost := _walk(search, line, values[index], side):
            notes.append(f"the line {verb} near {lost[0]:.4g}: beyond it, {lost[1].reason}")
            sound &= not gave_up(lost[1])
    if unsure := [value for value, found in line.items() if found.status == Status.UNSURE]:
        notes.append(f"from {min(unsure):.4g} to {max(unsure):.4g} it {Status.UNSURE.reason}")
    order = sorted(line, reverse=start > stop)
    slopes = [
        jax.jvp(lambda x, at=line[value]: kind.load(problem_of(x), at), (value,), (1.0,))[1]
        for value in map(float, order)
    ]
    reason = "; ".join(notes) or f"converged: traced from {start:g} to {stop:g}"
    loads = [line[value].alpha for value in order]
    return Traced(np.array(order), np.array(loads), np.array(slopes), sound, reason)
