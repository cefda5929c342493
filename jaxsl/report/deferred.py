"""Fields of a frozen dataclass that are costly, and seldom read."""

from collections.abc import Callable
from typing import Any


class OnFirstUse:
    """A field that `compute` works out when it is first read, if it was given as None."""

    def __init__(self, name: str, compute: Callable[[Any], Any]) -> None:
        self.name, self.compute = name, compute

    def __get__(self, owner: Any, kind: type) -> Any:
        if owner is None:
            return self
        if vars(owner)[self.name] is None:
            self.__set__(owner, self.compute(owner))
        return vars(owner)[self.name]

    def __set__(self, owner: Any, value: Any) -> None:
        vars(owner)[self.name] = value
