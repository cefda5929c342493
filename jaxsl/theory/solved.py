"""What every result of the theory has: whether it converged, and why."""

from typing import Any

import equinox as eqx
import numpy as np

from jaxsl.status import succeeded, words


class Solved(eqx.Module):
    """The base of every solver's result. Where there is no solution, its values are NaN."""

    _status: Any = eqx.field(repr=False)

    @property
    def converged(self) -> Any:
        """Whether the values are a solution."""
        return succeeded(self._status)

    @property
    def reason(self) -> Any:
        """What happened, in words; a list for a batch. Not available under a transformation."""
        return words(self._status)

    def __repr__(self) -> str:
        if not isinstance(self._status, np.generic | np.ndarray):
            return f"{type(self).__name__}(...)"
        shown = {name: value for name, value in vars(self).items() if name[0] != "_"}
        shown |= {"converged": self.converged, "reason": repr(self.reason)}
        rows = "".join(f"  {name}={value},\n" for name, value in shown.items() if value is not None)
        return f"{type(self).__name__}(\n{rows})"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.__repr__ = Solved.__repr__  # type: ignore[method-assign]
