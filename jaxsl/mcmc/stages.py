"""The stages of exact moves, one for each geometry, and the pure function `hmc`.

A stage gives its kernel a target, the `Rules` by which `loop.py` runs it, and a size in memory.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxsl.backend.compiling import compiled
from jaxsl.backend.hardware import device_has_float64, float64
from jaxsl.catalog import FOR_ATOMS
from jaxsl.execution import execute_purely
from jaxsl.inference.sites import width
from jaxsl.mcmc.blocks import block_target
from jaxsl.mcmc.collision import MOST_WALL_PAIRS, has_walls
from jaxsl.mcmc.diagnostics import LEAST_DRAWS
from jaxsl.mcmc.gibbs import gibbs_target
from jaxsl.mcmc.kernel import ChainTarget
from jaxsl.mcmc.loop import Loop, Rules, run_chains
from jaxsl.mcmc.single import CYCLE, single_target
from jaxsl.mcmc.slab import block_size, slab_target
from jaxsl.mcmc.sphere import Gram, SphereTarget
from jaxsl.mcmc.whitening import COARSE, FEW_WEIGHTS, Setup, refitted, set_up
from jaxsl.models.instance import Instance
from jaxsl.models.likelihood import holes, is_hard
from jaxsl.models.mass import log_mass_of_zero
from jaxsl.models.model import Model, checked_problem
from jaxsl.models.parameters import count
from jaxsl.models.prior import has_atoms
from jaxsl.models.tilt import GivenTilt
from jaxsl.models.traits import factor_traits, prior_traits
from jaxsl.numerics.derivatives import without_derivative
from jaxsl.stage import Arrays, Driver, Figures, Options, Outcome, Source, Stage

# By default, a chain makes so many moves before any is kept, and then keeps so many draws.
REFINE, DRAWS = 20, 40
ONLY_HMC = "Softmax is sampled only by HMC. Leave the method, the geometry and SL's options out."
# R-hat judges so many draws of each chain, and needs so many chains. HMC on the sphere, which
# starts from SL, has rules of its own.
WINDOW, _LEAST_CHAINS = 32, 32
# The coarseness of a target is the size of float32's rounding in its whitened coordinates. If that
# is so many times too large, it stays too large when the preconditioner is fitted anew.
_HOPELESS = 2.0
# Each figure of a run is made from those of its chains by one of these functions.
_GATHERED: dict[str, Callable[[np.ndarray], np.generic]] = {
    "moves": np.max,
    "coarseness": np.max,
    "ess": np.sum,
    "rhat": np.max,
    "acceptance": np.mean,
}


def _suits_slab(model: Model, instance: Instance) -> bool:
    """Return whether the prior has a Gaussian slab, and one Gaussian approximates the factors."""
    factor = model.factor
    if model.prior.slab_precision is None or is_hard(factor) or factor.piecewise_constant:
        return False
    # With few weights, jumps of single weights reach modes that a stand-in would miss.
    one_peak = model.channel is not None and not factor.mirror_symmetric
    return factor_traits(factor).log_concave or (one_peak and instance.n > FEW_WEIGHTS)


def geometries(model: Model, instance: Instance) -> tuple[str, ...]:
    """Return the exact moves that can sample this problem. The first of them suits any patterns."""
    prior = model.prior
    if model.field_count > 1:
        return ("softmax",)
    if model.network is not None:
        return ("single",) if prior.discrete else ("blocks",)
    if has_atoms(prior):
        if prior.on_sphere:
            return ()
        found = ("slab", "single") if _suits_slab(model, instance) else ("single",)
        known = prior.discrete or prior.slab_precision is not None
        return (*found, "gibbs") if known and model.factor.gaussian_noise is not None else found
    if not prior_traits(prior).has_density or (prior.on_sphere and instance.n < 2):
        return ()
    plain = prior.on_sphere and instance.offsets is None and not prior_traits(prior).bounded
    return ("whitened", "sphere") if plain and not model.factor.per_row else ("whitened",)


@compiled
def _trimmed(outcome: Outcome, chains: int, draws: int, trusted: jax.Array | bool) -> Outcome:
    """Return only the chains and draws that were asked for. None converged unless `trusted`."""
    records = dict(outcome.records or {})
    kept = records.pop("draws")
    records |= {"draws": kept[:, -draws:]} if draws else {}
    converged = None if outcome.converged is None else outcome.converged & trusted
    return jax.tree.map(lambda x: x[:chains], Outcome(outcome.weights, converged, None, records))


def _ep_memory(m: int, n: int, span: int) -> int:
    """Return the bytes that EP needs for M × N patterns that it keeps in `span` coordinates."""
    return 8 * (3 * m + 9 * span) * n


class ExactMoves(Stage):
    """A stage of MCMC, whose stationary law is exactly the measure.

    Attributes:
        geometry: the name of the kernel.
        refine: the least number of moves before the draws.
        draws: the number of further states that each chain keeps.
        budget: the number of moves up to which the chains go on while they have not mixed.
        family: the geometry whose target the kernel takes.
        needs: a sentence for a refusal, which says what problems these moves can sample.
    """

    geometry: str = eqx.field(static=True)
    refine: int = eqx.field(static=True)
    draws: int = eqx.field(static=True)
    budget: int = eqx.field(static=True)
    needs: ClassVar[str]
    # The default budget of moves is the first number over the work of a move, kept between the
    # other two, and then multiplied by the effort.
    usual_budget: ClassVar[tuple[float, int, int]] = 2e9, 200, 5000

    @classmethod
    def option_names(cls) -> list[str]:
        return [*cls.setting_names(), "effort"]

    @classmethod
    def check_problem(cls, model: Model, instance: Instance, geometry: str | None) -> None:
        """Raise ValueError, with advice, if these moves cannot sample the problem."""
        prior, found = model.prior, geometries(model, instance)
        if "softmax" in found and cls.family != "softmax":
            raise ValueError(ONLY_HMC)
        if not found:
            raise ValueError(
                f"HMC needs {type(prior).__name__} to define log_weight(w) as its whole measure, "
                "and on a sphere two or more weights. Moves of single weights need it to list its "
                "`atoms`, off the sphere. So there are no exact moves, "
                'which refine and draws ask for. Weights of ±1 also have the method "anneal".'
            )
        if cls.family not in found and model.network is not None:
            raise ValueError(
                f"{model.network!r} with {prior!r} weights has only the geometry {found[0]!r}, "
                f"not {geometry!r}. Use jaxsl.sample with refine=20, and no method or geometry."
            )
        if cls.family not in found:
            ask = "refine=20" if "single" in found else f'method="hmc" with geometry="{found[0]}"'
            raise ValueError(
                f"The geometry {geometry!r} cannot sample {prior!r}"
                f"{'' if instance.offsets is None else ' with offsets'}"
                f"{' and data for each row' if model.factor.per_row else ''}. {cls.needs} "
                f"Use jaxsl.sample with {ask}."
            )

    @staticmethod
    def work_of_a_move(m: int, n: int) -> float:
        """Return the cost of one chain's move, in the units in which a product costs MN."""
        return m * n

    @classmethod
    def planned(cls, model: Model, instance: Instance, options: Options) -> Self:
        cls.check_problem(model, instance, options.geometry)
        refine = REFINE if options.refine is None else options.refine
        draws = DRAWS if options.draws is None else options.draws
        work, least, most = cls.usual_budget
        usual = min(max(work / cls.work_of_a_move(instance.m, instance.n), least), most)
        budget = round(options.effort * usual) if options.budget is None else options.budget
        draws = count("draws", draws, least=int(not refine))
        return cls(options.geometry or cls.family, refine, draws, budget)

    def host_memory(self, m: int, n: int, chains: int) -> int:
        """Return the bytes of the draws, which are held twice while the batches are joined."""
        return 8 * chains * self.draws * n

    def _loop(self, rules: Rules, patience: int, warm_up: tuple[int, int]) -> Loop:
        """Return the loop with this stage's kernel, draws and budget."""
        counts = jax.tree.map(np.int32, (patience, warm_up, min(self.budget, 2**30)))
        return Loop(self.geometry, rules, WINDOW, self.draws, True, *counts)

    def figures(self, arrays: Arrays) -> Figures:
        found: Figures = {"repaired": int(arrays["repaired"].sum())}
        # A checkpoint of an earlier release may lack the others.
        for name, gather in _GATHERED.items():
            values = arrays.get(name, np.full(len(arrays["ok"]), np.nan))
            counted = ~np.isnan(values) & (arrays["ok"] | (name in ("moves", "coarseness")))
            found |= {name: gather(values[counted]).item()} if counted.any() else {}
        return found


class Whitened(ExactMoves):
    """Moves in the coordinates that EP whitens. They need no start, but use any valid one.

    Attributes:
        span: the number of coordinates that are whitened.
        tolerance: that of EP. The moves are exact anyway, so more digits would buy nothing.
    """

    span: int = eqx.field(static=True, default=0)
    tolerance: float = eqx.field(static=True, default=0.05)
    family: ClassVar[str] = "whitened"
    needs: ClassVar[str] = "HMC needs a sphere or a density, with no atoms."
    rules: ClassVar[Rules] = Rules(
        rhat=1.1,
        least_accepted=4,
        least_chains=_LEAST_CHAINS,
        search_block=2,
        restart_fraction=0.0,
        restarts_stuck=True,
        window_tuning=8,
    )

    @classmethod
    def planned(cls, model: Model, instance: Instance, options: Options) -> Self:
        found = super().planned(model, instance, options)
        return dataclasses.replace(found, span=width(model, instance.m, instance.n))

    def memory(self, m: int, n: int, chains: int) -> int:
        walls = 4 * min((m + self.span) ** 2, MOST_WALL_PAIRS)
        window = 16 * max(chains, _LEAST_CHAINS) * max(WINDOW, self.draws) * n
        return (_ep_memory(m, n, self.span) if device_has_float64() else 0) + walls + window

    def host_memory(self, m: int, n: int, chains: int) -> int:
        ep = 0 if device_has_float64() else _ep_memory(m, n, self.span)
        return ep + super().host_memory(m, n, chains)

    def prepare(self, source: Source) -> Setup:
        return set_up(source, self.tolerance)

    def run(self, setup: Setup, driver: Driver) -> Outcome:
        loop = self._loop(self.rules, 0, (self.refine - WINDOW, self.rules.window_tuning))
        budget = driver.call(_unless_too_thin, loop.budget, setup.target.coarseness)
        loop = dataclasses.replace(loop, patience=setup.patience, budget=budget)
        refit = functools.partial(refitted, setup.problem, driver)
        target, outcome = run_chains(loop, setup.target, driver, refit)
        outcome = driver.call(
            _with_coarseness, outcome, target.coarseness, driver.chains, self.draws
        )
        return outcome._replace(trajectory=setup.trajectory)


@compiled
def _unless_too_thin(budget: jax.Array, coarseness: jax.Array) -> jax.Array:
    """Return the budget of moves, or 0 if float32 cannot resolve the measure however long."""
    return jnp.where(coarseness < _HOPELESS * COARSE, budget, 0)


@compiled
def _with_coarseness(outcome: Outcome, coarseness: jax.Array, chains: int, draws: int) -> Outcome:
    """Trim an outcome and record its coarseness. If that is too large, no chain has converged."""
    records = (outcome.records or {}) | {"coarseness": jnp.full(len(outcome.weights), coarseness)}
    return _trimmed(outcome._replace(records=records), chains, draws, coarseness < COARSE)


class OnSphere(ExactMoves):
    """HMC on the sphere, with a velocity that is alike in all directions.

    The chains start from SL's samples, near equilibrium. So the window that R-hat judges is short,
    and is itself the draws. Draws that are merely correlated over a few moves raise R-hat in such a
    window, and so its limit is loose.

    Attributes:
        bare: whether to make just the moves that are asked for, with no restart and no R-hat.
    """

    bare: bool = eqx.field(static=True, default=False)
    family: ClassVar[str] = "sphere"
    needs: ClassVar[str] = "HMC needs a sphere there, with no bounds on its weights and no offsets."
    needs_start: ClassVar[bool] = True
    rhat: ClassVar[float] = 1.2
    # A chain may restart from another's sample only if it has this many moves in which to forget
    # it.
    moves_to_forget: ClassVar[int] = 10

    @property
    def _window(self) -> int:
        """The draws that R-hat judges. If none were asked for, most moves are kept for it."""
        return self.draws or self.refine - self.refine // 5

    def memory(self, m: int, n: int, chains: int) -> int:
        return 8 * chains * self._window * n + Gram.memory(m, n)

    def prepare(self, source: Source) -> SphereTarget:
        model, patterns = source.rounded_model, source.patterns
        return SphereTarget(model, patterns, Gram(patterns) if has_walls(model.factor) else None)

    def run(self, target: SphereTarget, driver: Driver) -> Outcome:
        moves, window = self.refine + self.draws, self._window
        restarts = moves >= self.moves_to_forget and not self.bare
        rules = Rules(
            self.rhat, window, least_accepted=1, restart_fraction=0.5 if restarts else 2.0
        )
        if holes(target.model.factor):
            # The solutions then lie in separate pieces, and SL need not weigh those rightly. So the
            # chains must show that they cross between them, as if they had no start from SL.
            rules = rules._replace(rhat=Whitened.rules.rhat, rhat_draws=np.inf, least_accepted=2)
        judged = window >= LEAST_DRAWS and not self.bare
        loop = self._loop(rules, 0, (moves - window, 0))
        loop = dataclasses.replace(loop, window=window, draws=0, judged=judged)
        outcome = run_chains(loop, target, driver)[1]
        return driver.call(_trimmed, outcome, driver.chains, self.draws, True)


class SingleWeights(ExactMoves):
    """Moves of single weights between atoms. They start from SL's samples.

    A chain whose start is no solution first searches for one. A few chains may sit at a solution
    that is hard to leave, so R-hat is stricter than for HMC, and small problems get a long warm-up.
    """

    family: ClassVar[str] = "single"
    needs: ClassVar[str] = "Single weights move between atoms."
    usual_budget: ClassVar[tuple[float, int, int]] = 3e7, 64, 3000
    needs_start: ClassVar[bool] = True
    keeps_off_zero: ClassVar[bool] = True
    rules: ClassVar[Rules] = Rules(
        rhat=1.04,
        rhat_draws=2 * WINDOW,
        least_valid=8,
        least_chains=_LEAST_CHAINS,
        search_block=CYCLE,
        enough=1.0,
    )
    # The warm-up has the first number over MN of moves, but at most the second. The search for a
    # solution may take this fraction of the budget.
    warm_up_work: ClassVar[tuple[float, int]] = 4e4, 256
    search_fraction: ClassVar[float] = 0.25

    def memory(self, m: int, n: int, chains: int) -> int:
        return 4 * m * n + 24 * max(chains, _LEAST_CHAINS) * max(WINDOW, self.draws) * n

    def _after_a_search(self, instance: Instance, tuning: int) -> Loop:
        """Return a loop that searches for solutions, and then makes at least `tuning` moves."""
        work, most = self.warm_up_work
        first = int(min(work / (instance.m * instance.n), most, self.budget / 2))
        first = max(self.refine - WINDOW, first, 1)
        patience = max(int(self.search_fraction * self.budget), first)
        return self._loop(self.rules, patience, (first, tuning))

    def prepare(self, source: Source) -> tuple[ChainTarget, Loop]:
        loop = self._after_a_search(source.instance, 0)
        off_zero = log_mass_of_zero(source.model, source.instance) > -np.inf
        return single_target(source.rounded_model, source.patterns, off_zero), loop

    def run(self, prepared: tuple[ChainTarget, Loop], driver: Driver) -> Outcome:
        outcome = run_chains(prepared[1], prepared[0], driver)[1]
        return driver.call(_trimmed, outcome, driver.chains, self.draws, True)


class InBlocks(SingleWeights):
    """Billiards in the blocks of a network. They need no start, but use any valid one."""

    family: ClassVar[str] = "blocks"
    needs: ClassVar[str] = "It takes a network with continuous weights."
    usual_budget: ClassVar[tuple[float, int, int]] = 1e8, 150, 3000
    needs_start: ClassVar[bool] = False
    keeps_off_zero: ClassVar[bool] = False
    rules: ClassVar[Rules] = SingleWeights.rules._replace(enough=0.9, least_accepted=2)
    tuning_moves: ClassVar[int] = 12

    def memory(self, m: int, n: int, chains: int) -> int:
        return super().memory(m, n, chains) + Gram.memory(m, n)

    def prepare(self, source: Source) -> tuple[ChainTarget, Loop]:
        target = block_target(source.rounded_model, source.patterns)
        return target, self._after_a_search(source.instance, self.tuning_moves)


class _InFloat64(SingleWeights):
    """The base of moves between atoms under a smooth factor, which need float64 and no search."""

    keeps_off_zero: ClassVar[bool] = False
    least_warm_up: ClassVar[int] = 32

    def _after_a_warm_up(self) -> Loop:
        """Return a loop that starts with a warm-up, and has no search."""
        return self._loop(self.rules, 0, (max(self.refine - WINDOW, self.least_warm_up), 0))

    def run(self, prepared: tuple[ChainTarget, Loop], driver: Driver) -> Outcome:
        with float64():
            return super().run(prepared, driver)


class Slab(_InFloat64):
    """Moves for a spike and a Gaussian slab under a smooth factor. They need no start."""

    family: ClassVar[str] = "slab"
    needs: ClassVar[str] = "It takes Sparse weights, and a smooth factor with one peak."
    usual_budget: ClassVar[tuple[float, int, int]] = 1e8, 200, 3000
    needs_start: ClassVar[bool] = False

    @staticmethod
    def work_of_a_move(m: int, n: int) -> float:
        """Count the factoring of each block too, which dominates if there are few rows."""
        return n * (m + block_size(n) ** 2 / 16)

    def memory(self, m: int, n: int, chains: int) -> int:
        blocks = 64 * min(max(chains, _LEAST_CHAINS), 1024) * block_size(n) ** 2
        return super().memory(m, n, chains) + blocks + _ep_memory(m, n, min(2 * m, n))

    def prepare(self, source: Source) -> tuple[ChainTarget, Loop]:
        return slab_target(source), self._after_a_warm_up()


class Gibbs(_InFloat64):
    """Gibbs sweeps start from SL's samples, and redraw each weight from its conditional law."""

    family: ClassVar[str] = "gibbs"
    needs: ClassVar[str] = "It takes discrete or Sparse weights, and Gaussian noise."
    usual_budget: ClassVar[tuple[float, int, int]] = 2e8, 300, 5000

    def memory(self, m: int, n: int, chains: int) -> int:
        return super().memory(m, n, chains) + 8 * n * (n + 2 * m)

    def prepare(self, source: Source) -> tuple[ChainTarget, Loop]:
        return gibbs_target(source), self._after_a_warm_up()


class ChainDraws(NamedTuple):
    """The states of HMC chains after each kept move, and the fraction of moves each accepted."""

    draws: Float[Array, "chains draws n"]
    acceptance: Float[Array, " chains"]


class CheckedDraws(NamedTuple):
    """The draws of HMC chains, with the diagnostics that say whether they have mixed.

    Attributes:
        draws: the states after each kept move. A chain that found no solution has NaN.
        acceptance: the fraction of its moves that each chain accepted.
        converged: whether a chain's draws can be trusted.
        ess: the effective sample size of all the draws, in the worst direction. With fewer than 32
            draws it also counts the moves just before them, and so does `rhat`.
        rhat: the rank-normalised R-hat, also in the worst direction.
    """

    draws: Float[Array, "chains draws n"]
    acceptance: Float[Array, " chains"]
    converged: Bool[Array, " chains"]
    ess: Float[Array, ""]
    rhat: Float[Array, ""]


@compiled
def _draws(outcome: Outcome) -> ChainDraws | CheckedDraws:
    """Return the draws of an outcome, with their diagnostics if it has any."""
    records = outcome.records or {}
    draws = jnp.where(records["valid"][:, None, None], records["draws"], jnp.nan)
    if outcome.converged is None:
        return ChainDraws(draws, records["acceptance"])
    ess = jnp.sum(records["ess"], where=records["valid"])
    return CheckedDraws(draws, records["acceptance"], outcome.converged, ess, records["rhat"][0])


def hmc(
    key: PRNGKeyArray,
    model: Model,
    instance: Instance,
    start: ArrayLike | None = None,
    draws: int = DRAWS,
    *,
    warmup: int = REFINE,
    chains: int = 128,
    geometry: str | None = None,
    budget: int | None = None,
    tilt: GivenTilt | None = None,
) -> ChainDraws | CheckedDraws:
    """Sample by exact HMC, as a pure function of `key`, `model`, `instance` and `start`.

    With no start it is the whole exact sampler of `sample`, for any patterns, offsets and bounds.
    It begins from EP, tunes itself, goes on until the chains have mixed, and returns
    `CheckedDraws`. A chain that found no solution gives NaN.

    Args:
        start: weights of shape (chains, N), which then set the number of chains. On the plain
            sphere the chains make just `warmup` and `draws` moves from them, and the result is
            `ChainDraws`. A chain that does not start at a solution gives NaN. Every other problem
            is sampled as with no start.
        warmup: the least number of moves before the draws.
        geometry: the kind of HMC, as for `sample`.
        budget: the number of moves up to which chains that have not mixed go on, as for `sample`.
        tilt: (y, t), to weight the measure by exp(y·w − t‖w‖²/2).
    """
    model = checked_problem(model, instance, tilt)
    if start is not None and jnp.shape(start)[1:] != (instance.n,):
        raise ValueError(f"start must have shape (chains, {instance.n}), not {jnp.shape(start)}.")
    if geometry == "sphere" and start is None:
        raise ValueError('The geometry "sphere" needs a start.')
    if geometry is None:
        plain = start is not None and "sphere" in geometries(model, instance)
        geometry = "blocks" if model.network else "sphere" if plain else "whitened"
    if geometry in FOR_ATOMS:
        raise ValueError(f'The geometry "{geometry}" is not HMC. Use jaxsl.sample with refine=20.')
    warmup, draws = count("warmup", warmup, least=0), count("draws", draws)
    options = Options(refine=warmup, draws=draws, geometry=geometry, budget=budget)
    stage: ExactMoves
    if geometry == "sphere":
        stage = dataclasses.replace(OnSphere.planned(model, instance, options), bare=True)
    else:
        stage = (InBlocks if geometry == "blocks" else Whitened).planned(model, instance, options)
    why = "HMC bounces and rejects, so its samples have no derivative. Those of localize have."
    model, instance, start = without_derivative((model, instance, start), why)
    weights: jax.Array | None = None if start is None else jnp.asarray(start, jnp.float32)
    chains = chains if weights is None else len(weights)
    return _draws(execute_purely(stage, key, model, instance, chains, weights)[1])
