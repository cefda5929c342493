import arviz
import numpy as np
import pytest
from scipy import signal, stats

from jaxsl.mcmc.diagnostics import ess_and_rhat, mixing


def autoregression(shape, rho, seed=0):
    noise = np.random.default_rng(seed).normal(size=(shape[0], 300 + shape[1], *shape[2:]))
    return signal.lfilter([np.sqrt(1 - rho**2)], [1, -rho], noise, axis=1)[:, 300:]


@pytest.mark.parametrize("shape", [(2, 5), (4, 9), (3, 33), (64, 32), (2, 1001)])
@pytest.mark.parametrize("rho", [-0.6, 0.0, 0.6, 0.99])
def test_ess_and_rhat_are_arvizs(x64, shape, rho):
    plain = autoregression(shape, rho)
    uneven = plain * np.arange(1, shape[0] + 1)[:, None]
    repeating = np.repeat(plain, 2, axis=1)[:, : shape[1]]  # as after moves that were refused
    for series in (plain, np.exp(3 * plain), uneven, repeating):
        ess, rhat = ess_and_rhat(series)
        assert ess == pytest.approx(arviz.ess(series, method="bulk"), rel=1e-9)
        assert rhat == pytest.approx(arviz.rhat(series, method="rank"), rel=1e-9)


def test_the_ess_of_an_autoregression():
    series = autoregression((40, 1000), 0.6)
    assert ess_and_rhat(series).ess == pytest.approx(series.size * 0.4 / 1.6, rel=0.1)


def test_a_chain_that_never_moved_has_no_ess():
    draws = autoregression((16, 200, 3), 0.0)
    frozen = np.broadcast_to(draws[:, :1], draws.shape)
    assert mixing(frozen) == (0, np.inf)
    assert mixing(np.concatenate([draws[:4], frozen[4:]])).ess < 1.1 * 4 * 200


@pytest.mark.parametrize("fault", ["slow", "uneven"])
def test_one_bad_direction_among_a_hundred_is_seen(fault):
    """It is narrow, and lies along no weight."""
    draws = autoregression((128, 32, 100), 0.3)
    mixed = np.geomspace(0.01, 1, 100)[:, None] * stats.ortho_group.rvs(100, random_state=0)
    assert mixing(draws @ mixed).rhat < 1.07
    if fault == "slow":
        draws[..., 30] = autoregression((128, 32), 0.98)
    else:
        draws[::2, :, 0] *= 0.02
    assert max(ess_and_rhat(series).rhat for series in (draws @ mixed).transpose(2, 0, 1)) < 1.1
    assert mixing(draws @ mixed).rhat > 1.2
