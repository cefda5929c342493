"""Which drift to use on an instance, and why."""

from typing import NamedTuple

from jaxsl.sampling.independence import spectrum
from jaxsl.sampling.methods import check_choice
from jaxsl.sampling.patterns import Patterns


class Choice(NamedTuple):
    """A drift, the reason for it in words, and whether the patterns look independent."""

    drift: str
    reason: str
    independent: bool


def choose_drift(method: str, drift: str | None, variances: str, patterns: Patterns) -> Choice:
    """The drift asked for, or the right one. The patterns are tested in any case."""
    if method in ("amp", "vamp"):
        if drift not in (None, method):
            raise ValueError(f"The method {method!r} cannot have the drift {drift!r}.")
        drift = method
    found = spectrum(patterns)
    evidence = (
        f"the patterns {'look independent' if found.independent else 'are correlated'}: "
        f"their spectrum has {found.variance:.3g} times the variance and {found.edge:.3g} times "
        "the reach of a random one"
    )
    if drift is not None:
        check_choice("drift", drift, ("amp", "vamp"))
        return Choice(drift, f"asked for; {evidence}", found.independent)
    if variances == "site":
        return Choice("amp", f"per-site variances were asked for; {evidence}", found.independent)
    return Choice("amp" if found.independent else "vamp", evidence, found.independent)
