"""The exact sampler as a pure function."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxsl.catalog import FOR_ATOMS
from jaxsl.models.checks import checked_problem
from jaxsl.models.instance import Instance
from jaxsl.models.model import Model
from jaxsl.models.parameters import count
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.loop_derivatives import without_derivative
from jaxsl.sampling import pure
from jaxsl.sampling.mcmc.samplers import DRAWS, REFINE, OnSphere, Whitened, geometries
from jaxsl.sampling.options import Options
from jaxsl.sampling.outcome import Outcome


class Draws(NamedTuple):
    """The states of HMC chains after each kept move, and the share of moves that each accepted."""

    draws: Float[Array, "chains draws n"]
    acceptance: Float[Array, " chains"]


class CheckedDraws(NamedTuple):
    """`Draws`, with the verdict on them.

    Attributes:
        converged: whether a chain's draws can be trusted.
        ess: the effective sample size of all the draws, in the worst direction. With fewer than
            32 draws it also counts the moves just before them, and so does `rhat`.
        rhat: the rank-normalised R-hat, likewise.
    """

    draws: Float[Array, "chains draws n"]
    acceptance: Float[Array, " chains"]
    converged: Bool[Array, " chains"]
    ess: Float[Array, ""]
    rhat: Float[Array, ""]


@compiled
def _draws(outcome: Outcome) -> Draws | CheckedDraws:
    records = outcome.records or {}
    draws = jnp.where(records["valid"][:, None, None], records["draws"], jnp.nan)
    if outcome.converged is None:
        return Draws(draws, records["acceptance"])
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
) -> Draws | CheckedDraws:
    """Exact HMC, as a pure function of `key`, `model`, `instance` and `start`.

    With no start it is the whole exact sampler of `sample`, for any patterns, offsets and bounds.
    It begins from EP, tunes itself, goes on until the chains have mixed, and returns
    `CheckedDraws`. A chain that found no solution gives NaN.

    Args:
        start: (chains, N), which then sets the number of chains. On the plain sphere the chains
            make just `warmup` and `draws` moves from it, and the result is `Draws`. One that does
            not start at a solution gives NaN. Any other problem is sampled as with no start.
        warmup: the least number of moves before the draws.
        geometry: as for `sample`, and so is `budget`.
    """
    model = checked_problem(model, instance)
    if start is not None and jnp.shape(start)[1:] != (instance.n,):
        raise ValueError(f"start must have shape (chains, {instance.n}), not {jnp.shape(start)}.")
    if geometry == "sphere" and start is None:
        raise ValueError('The geometry "sphere" needs a start.')
    if geometry is None:
        plain = start is not None and "sphere" in geometries(model, instance)
        geometry = "sphere" if plain else "whitened"
    if geometry in FOR_ATOMS:
        raise ValueError(f'The geometry "{geometry}" is not HMC. Use jaxsl.sample with refine=20.')
    counts = {"refine": count("warmup", warmup, least=0), "draws": count("draws", draws)}
    options = Options(geometry=geometry, budget=budget, **counts)  # type: ignore[arg-type]
    stage: OnSphere | Whitened
    if geometry == "sphere":
        stage = dataclasses.replace(OnSphere.planned(model, instance, options), bare=True)
    else:
        stage = Whitened.planned(model, instance, options)
    why = "HMC bounces and rejects, so its samples have no derivative. Those of localize have."
    model, instance, start = without_derivative((model, instance, start), why)
    weights: jax.Array | None = None if start is None else jnp.asarray(start, jnp.float32)
    chains = chains if weights is None else len(weights)
    return _draws(
        pure.run(stage, pure.source_of(model, instance, key, start), key, chains, weights)
    )
