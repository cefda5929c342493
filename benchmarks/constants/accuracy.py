"""Constants that were fitted to the error of the samples, or of a function."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
from scipy import signal

import jaxsl
from benchmarks.constants.scan import Rows, schedules, values_of
from jaxsl.mcmc.diagnostics import greatest_rhat, mixing
from jaxsl.mcmc.stages import OnSphere
from jaxsl.numerics.tails import truncated
from jaxsl.patterns.independence import spectrum
from jaxsl.patterns.linear_map import patterns_of
from jaxsl.sl import schedule as schedule_module
from jaxsl.sl.validity import is_near_capacity
from tests.cases import digits, sphere
from tests.oracles import exact
from tests.oracles.fairness import unfairness
from tests.sl.test_accuracy import WithoutCorrector
from tests.sl.test_balance import WITHIN_SLS_REGIME, imbalance_of

_POINTS = ((0.0, 1.0), (-0.5, 2.0), (-0.5, 3.0), (-2.1, 5.0))
_HEADS = [f"κ = {kappa:g}, α = {alpha:g}" for kappa, alpha in _POINTS]


class _Case:
    """An instance, and its overlap from an exact sampler."""

    def __init__(self, instance: jaxsl.Instance, kappa: float, draws: int) -> None:
        self.run = functools.partial(jaxsl.sample, jax.random.key(1), sphere(kappa), instance)
        first = self.run(64)
        kept = exact.exact_samples(instance, kappa, first.weights[first.ok][0], draws)
        self.overlap = exact.chain_overlap(kept)

    def error(self, chains: int = 1024, **options: Any) -> tuple[float, jaxsl.Result]:
        result = self.run(chains, refine=0, **options)
        return exact.overlap(result.weights[result.ok]) - self.overlap, result

    def cell(self, **options: Any) -> str:
        error, result = self.error(**options)
        summary = result.summary(theory=False)
        return f"{error:+.4f} ± {summary.overlap_error:.4f} ({summary.iterations})"


@functools.cache
def _random(kappa: float, alpha: float) -> _Case:
    return _Case(jaxsl.random_instance(jax.random.key(0), 1001, alpha), kappa, 2000)


def lag_credit() -> Rows:
    """The error of the overlap at N = 1001, with the iterations in brackets."""
    cases = [_random(*point) for point in _POINTS]
    yield "", *_HEADS
    for label in values_of(schedule_module, "_DELAY_FACTOR", 0.0, 1.0, 2.5):
        yield label, *(case.cell() for case in cases)


def schedule() -> Rows:
    """AMP's schedule: the error of the overlap at N = 1001, with the iterations in brackets."""
    yield "", *_HEADS[:2]
    for label, tried in schedules(steps=(18, 72), curvature=(2, 6), tolerance=(0.1,)):
        yield label, *(_random(*point).cell(schedule=tried) for point in _POINTS[:2])


def vamp_schedule() -> Rows:
    """VAMP's schedule: the error of the overlap, with the iterations in brackets."""
    case = _Case(digits(scaled=False), 0.0, 40_000)
    yield "", "digits 3 and 8"
    others = {
        "steps": (28, 56),
        "tolerance": (0.02,),
        "min_iterations": (1, 3),
        "damping": (0, 0.5),
    }
    for label, tried in schedules(**others):
        yield label, case.cell(method="vamp", schedule=tried)


def small_n() -> Rows:
    """The error of SL's overlap at κ = 0 and α = 1, over eight instances."""
    yield "N", "root mean square", "largest"
    for n in (25, 50, 100, 150, 300):
        instances = (jaxsl.random_instance(jax.random.key(seed), n, 1.0) for seed in range(8))
        errors = np.array([_Case(each, 0.0, 20_000).error(4096)[0] for each in instances])
        yield n, f"{np.sqrt(np.mean(errors**2)):.4f}", f"{np.abs(errors).max():.4f}"


def near_capacity() -> Rows:
    """The worst gap of 512 samples of SL alone to exact ones, in standard errors, at N = 400."""
    yield "κ", "α", "teacher", "overlap", "iterations", "near capacity", "gap"
    points = [(0.0, alpha, None) for alpha in (1, 1.2, 1.4, 1.6)]
    points += [(0.5, 0.7, None), (-0.5, 3, None), (-0.5, 3.5, None), (0.0, 3, jaxsl.Teacher())]
    for kappa, alpha, teacher in points:
        instance = jaxsl.random_instance(jax.random.key(400), 400, alpha, teacher)
        result = jaxsl.sample(jax.random.key(1), sphere(kappa), instance, 512, refine=0)
        weights, path = result.weights[result.ok], result.trajectory
        draws = exact.exact_samples(instance, kappa, weights[0], 4000).reshape(80, 50, -1)
        start = (
            f"{path.overlap[0]:.2f}",
            path.iterations[0],
            is_near_capacity(result.model, path),
        )
        yield kappa, alpha, bool(teacher), *start, f"{unfairness(instance, weights, draws):.1f}"


def independence() -> Rows:
    """AMP's overlap less VAMP's, at N = 400 and α = 1, as the patterns are given a structure."""
    x = np.random.default_rng(0).standard_normal((400, 400))
    spoilt = {f"mean {shift}": x + shift for shift in (0, 0.04, 0.06, 0.1)}
    spoilt |= {f"scales to {top}": x * np.geomspace(1 / top, top, 400) for top in (1.2, 1.5, 2)}
    yield "patterns", "variance", "edge", "taken as independent", "gap"
    for name, patterns in spoilt.items():
        instance = jaxsl.Instance(patterns)
        found = spectrum(patterns_of(instance))
        amp, vamp = (
            exact.overlap(jaxsl.localize(jax.random.key(0), sphere(), instance, 2048, method=x)[0])
            for x in ("amp", "vamp")
        )
        yield name, f"{found.variance:.3f}", f"{found.edge:.3f}", found[2], f"{amp - vamp:+.4f}"


def rhat() -> Rows:
    """The share of 100 sets of autoregressive chains, of 16 draws, that count as mixed."""
    rng, correlations = np.random.default_rng(0), (0.0, 0.4, 0.8, 0.95)

    def mixed(chains: int, rho: float) -> bool:
        series = signal.lfilter([1], [1, -rho], rng.standard_normal((chains, 116, 30)), axis=1)
        return bool(mixing(series[:, -16:]).rhat < greatest_rhat(chains, 16, OnSphere.rhat))

    yield "chains", *(f"lag-1 correlation {rho}" for rho in correlations)
    for chains in (4, 16, 128):
        yield chains, *(np.mean([mixed(chains, rho) for _ in range(100)]) for rho in correlations)


def tails() -> Rows:
    """The largest relative error of the Gaussian tail's mean excess, against mpmath."""
    points = np.geomspace(2.0**-10, 2.0**20, 400).astype(np.float32).astype(float)
    with mpmath.workdps(60), jax.enable_x64(True):
        right = [float(mpmath.npdf(u) / mpmath.ncdf(-u) - u) for u in points]
        for dtype in (jnp.float32, jnp.float64):
            found = np.asarray(truncated(jnp.asarray(-points, dtype)).excess, float)
            yield dtype.__name__, f"{np.abs(found / right - 1).max():.1e}"


def balance() -> Rows:
    """The worst excess of the test of balance over five instances: of the steps, of the stretch."""
    cases = [(model, alpha, {}) for model, alpha in WITHIN_SLS_REGIME]
    cases += [(*WITHIN_SLS_REGIME[0], {"schedule": WithoutCorrector()})]
    sizes = (200, 1024), (600, 128)
    yield "model", "α", "", *(f"N = {n}, {chains} chains" for n, chains in sizes)
    for model, alpha, options in cases:
        teacher = None if model.channel is None else jaxsl.Teacher(channel=model.channel)
        cells = []
        for n, chains in sizes:
            keys = jax.random.split(jax.random.key(100), 5)
            instances = [jaxsl.random_instance(k, n, alpha, teacher=teacher) for k in keys]
            runs = [jaxsl.localize(keys[0], model, x, chains, **options) for x in instances]
            found = [
                imbalance_of(model, x, y.weights) for x, y in zip(instances, runs, strict=True)
            ]
            cells.append(", ".join(f"{x:.1f}" for x in np.max(found, axis=0)))
        yield repr(model), alpha, "no corrector" if options else "", *cells
