"""How the counts of paths from different starts are reconciled."""

import math

import pytest

from jaxsl.smc.population import Count, Doubt, reconciled, unless_slight


def judged(gaps, aim, doubt=None):
    """Return the verdict on a first count of 0, whose checks lie so far below it."""
    counts = [Count(0.0, 0.02, doubt, 2), *(Count(-gap, 0.05, None, 2) for gap in gaps)]
    return unless_slight(reconciled(counts), counts, aim)


@pytest.mark.parametrize("gap", [0.3, 0.8, 1.5])
def test_a_slight_shortfall_only_widens_the_error(gap):
    found = judged([3.0, gap], aim=1.8)
    assert (found.log_z, found.doubt) == (0, None)
    both_modes = math.log1p(math.exp(-gap))
    assert max(gap, both_modes) < 2 * found.error


@pytest.mark.parametrize(
    ("gaps", "aim", "doubt"),
    [
        pytest.param([0.8, 1.0], 0.5, None, id="beyond the aim"),
        pytest.param([2.5, 3.0], 70.0, None, id="wide, under a rough aim"),
        pytest.param([-0.8, 1.0], 1.8, None, id="a check has found more"),
        pytest.param([0.8, 1.0], 1.8, Doubt.CORRELATED, id="the first is in doubt"),
    ],
)
def test_any_other_gap_is_a_dispute(gaps, aim, doubt):
    assert judged(gaps, aim, doubt).doubt == Doubt.DISPUTED
