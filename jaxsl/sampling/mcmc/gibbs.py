"""The Gibbs sampler for a prior with atoms under Gaussian noise.

Given all the others, weight i has the law prior(w)·exp(Bw − Aw²/2), where A = Gᵢᵢ and
B = hᵢ − Σⱼ≠ᵢ Gᵢⱼwⱼ, with G = XᵀX/σ² and h = Xᵀy/σ². That law is known for discrete weights, and
for a spike with a Gaussian slab. One move redraws every weight from it in turn. It mixes quickly
where the weights that are on are few beside the rows.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxsl.inference.sites import Sites
from jaxsl.models.declared import listed_atoms
from jaxsl.models.parameters import cast
from jaxsl.models.prior import Prior
from jaxsl.numerics.compiling import compiled
from jaxsl.numerics.float64 import float64
from jaxsl.sampling.mcmc.kernel import Chains, Info, Tuning
from jaxsl.sampling.mcmc.single.target import SingleTarget, single_target
from jaxsl.sampling.mcmc.slab.target import gaussian_sites
from jaxsl.sampling.sampler import Source

# The weights go in panels of this many. One matrix product gives the fields of a whole panel.
_PANEL = 20


class GibbsTarget(SingleTarget):
    """G and h in float64, padded with zeros to a whole number of panels. It needs x64."""

    gram: Float[Array, "k k"]
    field: Float[Array, " k"]


@compiled
def _quadratic_form(columns: Float[Array, "n m"], sites: Sites) -> tuple[Array, Array]:
    n = len(columns)
    columns = jnp.pad(columns.astype(jnp.float64) / n**0.5, ((0, -n % _PANEL), (0, 0)))
    return (columns * sites.precision[None]) @ columns.T, columns @ sites.field


def gibbs_target(source: Source) -> GibbsTarget:
    """Return the target of a problem whose channel has Gaussian noise."""
    base = single_target(source.rounded_model, source.patterns, False)
    with float64():
        gram, field = _quadratic_form(base.columns, gaussian_sites(source))
    return GibbsTarget(**vars(base), gram=gram, field=field)


def _drawn(prior: Prior, precision: Array, field: Array, level: Array, normal: Array) -> Array:
    """Draw from prior(w)·exp(Bw − Aw²/2), given a uniform `level` and a standard normal."""
    if prior.discrete:
        atoms = listed_atoms(prior, field.dtype)
        below = jnp.cumsum(jax.nn.softmax(atoms.exponents(precision, field), axis=0), axis=0)
        return atoms.values[jnp.sum(below[:-1] <= level[None], axis=0)]
    assert prior.slab_precision is not None
    zero, variance = jnp.zeros(1, field.dtype), 1 / (precision + prior.slab_precision)
    height = prior.log_weight(zero)[0] - prior.atom_log_weights(zero)[0]
    log_odds = height + (jnp.log(2 * jnp.pi * variance) + field**2 * variance) / 2
    slab = field * variance + normal * jnp.sqrt(variance)
    return jnp.where(level < jax.nn.sigmoid(log_odds), slab, 0)


def init(target: GibbsTarget, positions: Float[Array, "chains n"]) -> Chains:
    return Chains(positions, jnp.isfinite(positions).all(axis=1))


def step(
    target: GibbsTarget, keys: PRNGKeyArray, chains: Chains, tuning: Tuning
) -> tuple[Chains, Info]:
    """Sweep over the weights once. Every move is accepted, and there is no step size to tune."""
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
    weights = jax.lax.fori_loop(0, size // _PANEL, panel, weights)
    accepted = jnp.ones(count, bool)
    return init(target, weights[:n].T.astype(jnp.float32)), Info(accepted, accepted, aim=1.0)
