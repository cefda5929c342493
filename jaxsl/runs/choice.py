"""Which drift to use on an instance, and why."""

from typing import NamedTuple

from jaxsl.sampling.independence import spectrum
from jaxsl.sampling.patterns import Patterns


class Choice(NamedTuple):
    """A method, the reason for it in words, and whether the patterns look independent."""

    method: str
    reason: str
    independent: bool


def choose_method(method: str, variances: str, patterns: Patterns) -> Choice:
    """Resolve "auto". The patterns are tested in any case, so that a poor choice is warned of."""
    found = spectrum(patterns)
    evidence = (
        f"the patterns {'look independent' if found.independent else 'are correlated'}: "
        f"their spectrum has {found.variance:.3g} times the variance and {found.edge:.3g} times "
        "the reach of a random one"
    )
    if method != "auto":
        return Choice(method, f"asked for; {evidence}", found.independent)
    if variances == "site":
        return Choice("amp", f"per-site variances were asked for; {evidence}", found.independent)
    return Choice("amp" if found.independent else "vamp", evidence, found.independent)
