"""The compiled programs that a process holds, of which the least recently used are dropped."""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from jaxsl.numerics.hardware import memory_maps

Program = TypeVar("Program")
# A run of one size takes about a dozen programs, and 25 MB for them.
_MOST_PROGRAMS = 256
# On a CPU a program holds from ten to thousands of memory maps, and XLA crashes at Linux's usual
# limit of 65,530. So past this many, programs are dropped sooner.
_MOST_MAPS = 24_000
# The maps may be those of the user's own programs. What one run needs is kept even so.
_FEWEST_PROGRAMS = 32


class Programs(Generic[Program]):
    """JAX frees a program's code once nothing refers to it. So no other's is touched."""

    def __init__(self, hold_code: bool) -> None:
        self._hold_code = hold_code
        self._held: collections.OrderedDict[Hashable, Program] = collections.OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._held)

    def _make_room(self) -> None:
        kept = min(len(self), _MOST_PROGRAMS - 1)
        if self._hold_code and kept > _FEWEST_PROGRAMS and memory_maps() > _MOST_MAPS:
            kept = max(kept - kept // 8, _FEWEST_PROGRAMS)
        while len(self) > kept:
            self._held.popitem(last=False)

    def get(self, key: Hashable, make: Callable[[], Program]) -> Program:
        """The program of this key, which is made if it is not held."""
        with self._lock:
            if (program := self._held.pop(key, None)) is None:
                self._make_room()
                program = make()
            self._held[key] = program
            return program
