"""What a run did, and why."""

from jaxsl.inference.independence import Survey
from jaxsl.inference.outliers import Twins

_STAGES = {
    "amp": "SL with AMP",
    "vamp": "SL with VAMP",
    "anneal": "annealing",
    "sphere": "HMC on the sphere",
    "whitened": "EP, then whitened HMC",
    "single": "moves of single weights",
    "slab": "moves that integrate the slab out",
    "gibbs": "Gibbs sweeps",
    "independent": "independent draws",
}


def stage_words(names: tuple[str, ...]) -> str:
    """Each stage that ran, in order."""
    return ", then ".join(_STAGES.get(name, name) for name in names)


def _of_patterns(survey: Survey) -> str:
    (variance, edge, _), odd, whitened = survey
    if isinstance(odd, Twins):
        sign = f"rows {odd.first} and {odd.second} have a correlation of {odd.correlation:.2f}"
    elif odd:
        sign = f"column {odd.column} has {odd.square:.2g} times the mean square of the others"
    else:
        sign = (
            f"their spectrum has {variance:.3g} times the variance and {edge:.3g} times the reach "
            "of a random one"
        )
    subject = "apart from their covariance, the patterns" if whitened else "the patterns"
    return f"{subject} {'look independent' if survey.independent else 'are correlated'}: {sign}"


def method_reason(survey: Survey, asked: bool, near_capacity: bool, rejected: bool) -> str:
    """Say why a run took its method.

    `asked` says that the caller chose the drift, and `rejected` that SL alone was tried first.
    """
    words = f"asked for; {_of_patterns(survey)}" if asked else _of_patterns(survey)
    if rejected:
        return f"{words}, but the samples of SL alone did not pass their checks"
    return f"{words}, but they leave too little room for SL alone" if near_capacity else words
