"""What the choice of a method needs to know: of the model, of the patterns, and of AMP at t = 0."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.inference.independence import Spectrum, Survey, probe
from jaxsl.inference.modes import Modes
from jaxsl.inference.outliers import extremes, has_twin_columns, outlier
from jaxsl.inference.patterns import Patterns
from jaxsl.inference.peak import has_closed_form
from jaxsl.models.checks import needs_ep
from jaxsl.models.covariance import effective_size
from jaxsl.models.factor import is_hard
from jaxsl.numerics.compiling import compiled
from jaxsl.runs.devices import Placement
from jaxsl.sampling.localization.validity import SMALL_N, TINY_N, weights_on
from jaxsl.sampling.mcmc.collision import is_curved
from jaxsl.sampling.mcmc.samplers import geometries
from jaxsl.sampling.mcmc.sphere.billiard import GRAM_ENTRIES
from jaxsl.sampling.sampler import Source
from jaxsl.theory.tilted.edge_peak import never_safe

# A whitened bounce off a curved wall costs MN, and one on the sphere M. On independent patterns,
# fewer bounces no longer make up for that once MN² is past this.
_MOST_CURVED_WORK = 1e9
# Moves between atoms follow SL unasked on up to this many entries of the patterns, and Gibbs sweeps
# on up to this many weights.
_MOST_FLIPPED, _MOST_REDRAWN = 1_000_000, 4000
# On independent patterns, a closed form takes the place of SL up to this MN·min(M, N).
_MOST_FACTORED = 1e11
# Gibbs sweeps mix quickly while there are so many rows for each weight that is on in a slab.
_ROWS_A_WEIGHT = 2


class Facts(NamedTuple):
    """All that `decide` goes by.

    Attributes:
        atoms: moves of single weights can sample the problem.
        slab: so can those that integrate a Gaussian slab out.
        gibbs: so can Gibbs sweeps, which would be quick.
        density: HMC can.
        closed_form: the measure is a Gaussian, and its covariance is affordable.
        irregular: it lies outside the theory of message passing.
        small: N, or what a covariance leaves of it, is too small for message passing.
        few_on: so is the number of weights that are on, and the moves are affordable.
        sl_fails: the SL threshold is 0 or SL is known to be biased, and the moves are affordable.
        rejected: SL alone was tried and did not converge, and the moves are affordable.
        near_capacity: the drift at t = 0 shows that the patterns leave little room.
        plain_sphere: HMC on the sphere can sample it, with a Gram matrix.
        costly_walls: whitened HMC would bounce far more slowly than that.
        mirrored: its channel cannot tell w from −w, so EP may not find where the measure lies.
    """

    atoms: bool
    slab: bool
    gibbs: bool
    density: bool
    closed_form: bool
    irregular: bool
    small: bool
    few_on: bool
    sl_fails: bool
    rejected: bool
    near_capacity: bool
    plain_sphere: bool
    costly_walls: bool
    mirrored: bool


@compiled
def _surveyed(patterns: Patterns) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
    variance, edge, independent = probe(patterns)
    unseen = jnp.zeros(3, jnp.int32), jnp.zeros(2, jnp.float32)
    odd = jax.lax.cond(independent, lambda: extremes(patterns), lambda: unseen)
    return (variance, edge, independent), odd


def survey(source: Source, placement: Placement, modes: Modes | None = None) -> Survey:
    """Test the patterns' spectrum, and then their single rows and columns."""
    patterns = source.patterns if modes is None else modes.whitened(source.patterns)
    statistics, odd = placement.fetch(_surveyed(patterns))
    found = Spectrum._make(x.item() for x in statistics)
    return Survey(
        found, outlier(source.instance, *odd) if found.independent else None, modes is not None
    )


def gather_facts(
    source: Source, independent: bool, near_capacity: Callable[[], bool], rejected: bool = False
) -> Facts:
    """`near_capacity` needs SL's drift at t = 0, so it is asked only if that could decide."""
    model, instance, (m, n) = source.model, source.instance, source.instance.patterns.shape
    possible, unlike = geometries(model, instance), model.prior.weight_count or needs_ep(model)
    density = "whitened" in possible
    irregular = not independent or n < TINY_N or instance.offsets is not None or bool(unlike)
    closed_form = has_closed_form(model, instance) and (
        irregular or m * n * min(m, n) <= _MOST_FACTORED
    )
    discrete, on = model.prior.discrete, weights_on(model.prior, n)
    gibbs = "gibbs" in possible and not irregular and n <= _MOST_REDRAWN
    gibbs = gibbs and (discrete or _ROWS_A_WEIGHT * on <= m)
    if "single" in possible and not is_hard(model.factor) and n <= _MOST_REDRAWN:
        # Twin columns can trade their weights, and so split the measure into modes.
        irregular = irregular or has_twin_columns(instance)
    affordable = density or gibbs or m * n <= _MOST_FLIPPED
    return Facts(
        gibbs=gibbs,
        few_on=on < n and affordable and on < (SMALL_N if gibbs else TINY_N),
        # Where SL fails between walls, no moves of discrete weights would mix.
        rejected=rejected and affordable and not (discrete and is_hard(model.factor)),
        atoms="single" in possible,
        slab="slab" in possible,
        density=density,
        closed_form=closed_form,
        mirrored=model.factor.mirror_symmetric and not needs_ep(model),
        irregular=irregular,
        small=effective_size(instance.covariance, n) < SMALL_N,
        sl_fails=discrete and affordable and (gibbs or never_safe(model)),
        near_capacity=density and not (irregular or closed_form) and near_capacity(),
        plain_sphere="sphere" in possible and m**2 <= GRAM_ENTRIES and instance.covariance is None,
        costly_walls="sphere" in possible
        and is_curved(model.factor)
        and m * n * n > _MOST_CURVED_WORK,
    )
