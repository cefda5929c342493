"""Whether log Z can be trusted, in words."""

from jaxsl.sampling.smc.routes import Count, Doubt

OF_VOLUME = "converged: a normal probability, one wall at a time"
NO_SOLUTIONS = "there are no solutions, as a weighted sum of the constraints proves, so Z is 0"
NONE_FOUND = "did not converge: a population found no solutions. There may be none"
_UNMIXED = "the moves did not mix"
_DOUBTS = {
    Doubt.SCATTERED: f"{_UNMIXED}: independent populations disagree far beyond their errors",
    Doubt.CORRELATED: f"{_UNMIXED}: the particles keep their ancestors' weights for too long",
    Doubt.REJECTED: f"{_UNMIXED}: few of them were accepted",
    Doubt.UNCHECKED: (
        "the cross-check, SMC from another start, did not finish, so a missed mode cannot be "
        "ruled out"
    ),
    Doubt.DISPUTED: (
        "SMC from other starts disagrees, so the measure has several modes. log Z is the highest "
        "of the counts, and may still fall short"
    ),
    Doubt.THIN: (
        "the measure is nearly as thin as float32 rounding. Centre and standardize the columns"
    ),
}


def of_populations(found: Count, size: int, rough: bool) -> str:
    """`rough` says that the error is above what was aimed for."""
    if found.populations == 0:
        return "converged: w = 0 is the only solution"
    if found.doubt:
        reason = f"did not converge: {_DOUBTS[found.doubt]}"
    else:
        reason = f"converged: {found.populations} populations of {size}"
    return (
        f"{reason}. A higher effort would lower the error" if rough and not found.doubt else reason
    )
