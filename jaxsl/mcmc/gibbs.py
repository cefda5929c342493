"""The Gibbs sampler for a prior with atoms under Gaussian noise.

Given all the others, weight i has the law prior(w)·exp(Bw − Aw²/2), where A = Gᵢᵢ and
B = hᵢ − Σⱼ≠ᵢ Gᵢⱼwⱼ, with G = XᵀX/σ² and h = Xᵀy/σ². That law is known for discrete weights, and
for a spike with a Gaussian slab. One move redraws every weight from it in turn. It mixes quickly
where the weights that are on are few beside the rows. Two nearly parallel columns can only trade
their weights together, so a move also redraws a few such pairs from their joint law.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxsl.backend.compiling import compiled
from jaxsl.backend.hardware import float64
from jaxsl.inference.sites import Sites
from jaxsl.mcmc.kernel import Chains, Info, Tuning, folded
from jaxsl.mcmc.single import SingleTarget, single_target
from jaxsl.mcmc.slab import gaussian_sites
from jaxsl.models.declared import listed_atoms
from jaxsl.models.parameters import cast
from jaxsl.models.prior import Prior
from jaxsl.stage import Source

# The weights go in panels of this many. One matrix product gives the fields of a whole panel.
_PANEL = 20
# The pairs that each chain redraws in a move.
_PAIRS = 4


class GibbsTarget(SingleTarget):
    """G and h in float64, padded with zeros to a whole number of panels. It needs x64.

    Attributes:
        partners: for each weight, the one whose column is most nearly parallel to its own.
        chances: the cumulative chance that each weight is chosen for a redraw with its partner.
    """

    gram: Float[Array, "k k"]
    field: Float[Array, " k"]
    partners: Int[Array, " n"]
    chances: Float[Array, " n"]


@compiled
def _quadratic_form(columns: Float[Array, "n m"], sites: Sites) -> dict[str, Any]:
    """Return the fields that a `GibbsTarget` adds."""
    n = len(columns)
    columns = jnp.pad(columns.astype(jnp.float64) / n**0.5, ((0, -n % _PANEL), (0, 0)))
    gram = (columns * sites.precision[None]) @ columns.T
    sizes = jnp.maximum(jnp.diag(gram)[:n], 1e-100)
    likeness = jnp.where(jnp.eye(n, dtype=bool), -1, gram[:n, :n] ** 2 / jnp.outer(sizes, sizes))
    chances = jnp.cumsum((1.01 - likeness.max(axis=1)) ** -2)
    pairs = {"partners": likeness.argmax(axis=1), "chances": chances / chances[-1]}
    return {"gram": gram, "field": columns @ sites.field} | pairs


def gibbs_target(source: Source) -> GibbsTarget:
    """Return the target of a problem whose channel has Gaussian noise."""
    base = single_target(source.rounded_model, source.patterns, False)
    with float64():
        return GibbsTarget(**vars(base), **_quadratic_form(base.columns, gaussian_sites(source)))


def _slab_log_odds(prior: Prior, precision: Array, field: Array) -> tuple[Array, Array]:
    """Return the log odds that a weight is on under exp(Bw − Aw²/2), and its variance if it is."""
    assert prior.slab_precision is not None
    zero, variance = jnp.zeros(1, field.dtype), 1 / (precision + prior.slab_precision)
    height = prior.log_weight(zero)[0] - prior.atom_log_weights(zero)[0]
    return height + (jnp.log(2 * jnp.pi * variance) + field**2 * variance) / 2, variance


def _chosen(logs: Float[Array, "k chains"], level: Float[Array, " chains"]) -> Array:
    """Return an index for each chain, drawn by these log weights, given a uniform `level`."""
    return jnp.sum(jnp.cumsum(jax.nn.softmax(logs, axis=0), axis=0)[:-1] <= level[None], axis=0)


def _drawn(prior: Prior, precision: Array, field: Array, level: Array, normal: Array) -> Array:
    """Draw from prior(w)·exp(Bw − Aw²/2), given a uniform `level` and a standard normal."""
    if prior.discrete:
        atoms = listed_atoms(prior, field.dtype)
        return atoms.values[_chosen(atoms.exponents(precision, field), level)]
    log_odds, variance = _slab_log_odds(prior, precision, field)
    slab = field * variance + normal * jnp.sqrt(variance)
    return jnp.where(level < jax.nn.sigmoid(log_odds), slab, 0)


def _with_a_pair_redrawn(
    target: GibbsTarget, prior: Prior, weights: Float[Array, "chains k"], uniforms: Array
) -> Float[Array, "chains k"]:
    """Redraw a weight i with its partner j summed out, and then j given i.

    Summing over each atom of j, or over its slab, leaves i a Gaussian tilt. So i is drawn from a
    mixture of its usual laws. `uniforms` has six numbers for each chain.
    """
    chains, (place, part, *levels) = jnp.arange(len(weights)), uniforms[:4]
    normals = jax.scipy.special.ndtri(uniforms[4:] + 2.0**-24)
    i = jnp.sum(target.chances[:-1, None] <= place[None], axis=0)
    j = target.partners[i]
    weights = weights.at[chains, i].set(0).at[chains, j].set(0)
    own, other = (target.field[x] - jnp.sum(target.gram[x] * weights, axis=1) for x in (i, j))
    precision, coupling, partners = target.gram[i, i], target.gram[i, j], target.gram[j, j]
    if prior.discrete:
        atoms = listed_atoms(prior, own.dtype)
        logs = atoms.exponents(partners, other)
        fields = own[None] - atoms.values[:, None] * coupling[None]
        precisions = jnp.broadcast_to(precision, fields.shape)
    else:
        log_odds, variance = _slab_log_odds(prior, partners, other)
        logs = jnp.stack([0 * log_odds, log_odds])
        fields = jnp.stack([own, own - coupling * variance * other])
        precisions = jnp.stack([precision, jnp.maximum(precision - coupling**2 * variance, 0)])
    chosen = _chosen(logs + prior.log_partition(precisions, fields), part), chains
    first = _drawn(prior, precisions[chosen], fields[chosen], levels[0], normals[0])
    second = _drawn(prior, partners, other - coupling * first, levels[1], normals[1])
    return weights.at[chains, i].set(first).at[chains, j].set(second)


def init(target: GibbsTarget, positions: Float[Array, "chains n"]) -> Chains:
    return Chains(positions, jnp.isfinite(positions).all(axis=1))


def step(
    target: GibbsTarget, keys: PRNGKeyArray, chains: Chains, tuning: Tuning
) -> tuple[Chains, Info]:
    """Sweep over the weights once, and redraw some pairs. Every move is accepted."""
    prior, size = cast(target.model.prior, jnp.float64), len(target.field)
    count, n = chains.position.shape
    uniforms = jax.vmap(lambda key: jax.random.uniform(key, (2, size), jnp.float32), 0, 2)(keys)
    levels, normals = uniforms[0], jax.scipy.special.ndtri(uniforms[1] + 2.0**-24)

    def panel(index: Array, weights: Float[Array, "k chains"]) -> Array:
        def own(array: Array, axis: int = 0) -> Array:
            return jax.lax.dynamic_slice_in_dim(array, index * _PANEL, _PANEL, axis)

        def redraw(fields: Array, site: tuple[Array, ...]) -> tuple[Array, Array]:
            k, couplings, old, *noise = site
            new = _drawn(prior, couplings[k], fields[k] + couplings[k] * old, *noise)
            return fields - couplings[:, None] * (new - old)[None], new

        rows, noise = own(target.gram), (own(x).astype(jnp.float64) for x in (levels, normals))
        sites = jnp.arange(_PANEL), own(rows, 1), own(weights), *noise
        new = jax.lax.scan(redraw, own(target.field)[:, None] - rows @ weights, sites)[1]
        return jax.lax.dynamic_update_slice_in_dim(weights, new, index * _PANEL, 0)

    weights = jnp.pad(chains.position.T.astype(jnp.float64), ((0, size - n), (0, 0)))
    weights = jax.lax.fori_loop(0, size // _PANEL, panel, weights).T
    if n > 1:
        draw = jax.vmap(lambda key: jax.random.uniform(key, (_PAIRS, 6), jnp.float32), 0, 2)
        weights, _ = jax.lax.scan(
            lambda now, noise: (_with_a_pair_redrawn(target, prior, now, noise), None),
            weights,
            draw(folded(keys, 1)).astype(jnp.float64),
        )
    accepted = jnp.ones(count, bool)
    return init(target, weights[:, :n].astype(jnp.float32)), Info(accepted, accepted, aim=1.0)
