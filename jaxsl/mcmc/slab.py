"""A model with a spike and a Gaussian slab, and a Gaussian stand-in for its factors.

The moves of a block of weights, given all the others.

Under the Gaussian stand-in, the weights that are on are jointly Gaussian, and can be integrated
out. Each weight is switched along the direction in which the others make up for it best, and a test
corrects for what the true factors add. With Gaussian noise they add nothing, and this is the
collapsed Gibbs sampler.

One move: the weights are cut into blocks at random, and each block moves once.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxsl.backend.hardware import float64
from jaxsl.backend.padding import pad_rows
from jaxsl.inference.ep import propagate
from jaxsl.inference.modes import needs_search, search
from jaxsl.inference.sites import Sites, ep_problem
from jaxsl.mcmc.kernel import Chains, Info, Tuning, folded, leapfrog, metropolis, normals, steps_of
from jaxsl.mcmc.single import SingleTarget, single_target
from jaxsl.models.inferred import usual_square
from jaxsl.models.instance import offsets_of
from jaxsl.models.model import Model
from jaxsl.models.priors import Gaussian
from jaxsl.patterns.linear_map import product
from jaxsl.stage import Source

# The moves are exact anyway, so EP need not be fine.
_EP_TOLERANCE, _MOST_EP_ITERATIONS = 0.05, 60


class SlabTarget(SingleTarget):
    """Each factor is like exp(νz − τz²/2), with z = x·w/√N. It needs x64.

    Attributes:
        sites: τ and ν, in float64. They are exact for Gaussian noise, and else EP's.
        centres: where the chains start, if the sites are EP's and hold only there. If there are
            several modes, some start in each, so that R-hat shows whether they cross.
    """

    sites: Sites
    centres: Float[Array, "modes n"] | None

    def start(self, keys: PRNGKeyArray, weights: Array | None) -> Float[Array, "chains n"]:
        if self.centres is None or weights is not None:
            return super().start(keys, weights)
        return self.centres[np.arange(len(keys)) % len(self.centres)]


def gaussian_sites(source: Source) -> Sites:
    """Return the sites that equal the factors of a channel with Gaussian noise."""
    instance, rows = source.instance, source.patterns.shape[0]
    precision = ~source.absent / float(source.model.factor.gaussian_noise) ** 2  # type: ignore[arg-type]
    means = np.where(source.absent, 0, instance.targets + offsets_of(instance))
    return Sites(*(pad_rows(x, rows) for x in (precision, precision * means)))


def slab_target(source: Source) -> SlabTarget:
    """EP runs under the Gaussian prior that has the same variance."""
    model, instance, rows = source.model, source.instance, source.patterns.shape[0]
    base = vars(single_target(source.rounded_model, source.patterns, False))
    if model.factor.gaussian_noise is not None:
        return SlabTarget(**base, sites=gaussian_sites(source), centres=None)
    with float64():
        dense = Model(Gaussian(usual_square(model.prior) ** 0.5), model.factor)
        table = ep_problem(dense, instance, rows)
        modes = search(table) if needs_search(dense) else None
        limits = np.array(_EP_TOLERANCE), np.int32(_MOST_EP_ITERATIONS)
        found = propagate(table, *limits, None if modes is None else modes.heaviest)
        means = found.normal.mean[None] if modes is None else modes.normals.mean
        centres = table.to_weights(means).astype(jnp.float32)
    return SlabTarget(**base, sites=found.sites, centres=centres)


# The most offers that share one update of the swept matrix. From 12 to 30 are about as fast.
_PANEL = 12


class Block(NamedTuple):
    """What all chains share. The measure has this `power` of the factors."""

    target: SlabTarget
    columns: Float[Array, "k m"]  # over √N, in float32
    precision: Float[Array, "k k"]  # of the stand-in and the slab
    slab: Float[Array, ""]  # the slab's precision
    log_odds: Float[Array, ""]  # of a weight being on, before the factors
    power: Float[Array, ""]

    @property
    def exact(self) -> bool:
        return self.target.model.factor.gaussian_noise is not None

    def log_weights(self, z: Float[Array, " m"]) -> Float[Array, " m"]:
        """Those of one chain's rows."""
        patterns = self.target.patterns
        s = jnp.where(patterns.present, patterns.shifted(z), 0)
        logs = jnp.where(patterns.present, self.target.model.factor.log_weight(s), 0)
        return self.power.astype(z.dtype) * logs


class _Motion(NamedTuple):
    position: Float[Array, "chains k"]
    velocity: Float[Array, "chains k"]


def _inverse_root(block: Block, on: Bool[Array, " k"]) -> Float[Array, "k k"]:
    """R, such that RᵀR is the covariance of the weights that are on, and 0 for the others."""
    both, unit = on[:, None] & on[None], jnp.eye(on.size)
    root = jnp.linalg.cholesky(jnp.where(both, block.precision, unit))
    return jnp.where(both, jax.scipy.linalg.solve_triangular(root, unit, lower=True), 0)


def _inverse_roots(block: Block, on: Bool[Array, "chains k"]) -> Float[Array, "chains k k"]:
    """In turn on a CPU, where jaxlib can hang if several devices each factor a batch."""
    one = functools.partial(_inverse_root, block)
    return jax.lax.platform_dependent(
        on, cpu=lambda on: jax.lax.map(one, on), default=jax.vmap(one)
    )


def _glided(
    block: Block, keys: PRNGKeyArray, roots: Array, w: Array, z: Array, tuning: Tuning
) -> tuple[Array, Array, Array]:
    """One move of HMC among the weights that are on: their change, the fields, and if it passed."""
    roots, w, slab = (x.astype(jnp.float32) for x in (roots, w, block.slab))

    def terms(u: Array, root: Array, w: Array, z: Array) -> Array:
        change = product(u, root)
        own = slab * change * (w + change / 2)
        return jnp.append(own, -block.log_weights(z + product(change, block.columns)))

    def gradient(u: Array) -> Array:
        return jax.vmap(jax.grad(lambda *given: jnp.sum(terms(*given))))(u, roots, w, z)

    def flow(motion: _Motion, times: Array) -> tuple[_Motion, Array]:
        return motion._replace(
            position=motion.position + times[:, None] * motion.velocity
        ), times >= 0

    start = _Motion(0 * w, jnp.where(w != 0, normals(keys, w.shape[1]), 0))
    end = leapfrog(flow, gradient, start, gradient(start.position), *steps_of(tuning))
    first, last = (jax.vmap(terms)(u, roots, w, z) for u in (start.position, end.position))
    passed = end.arrived & metropolis(keys, jnp.sum(last - first, axis=1) + end.kinetic)
    change = jnp.where(passed[:, None], jax.vmap(product)(end.position, roots), 0)
    return change.astype(jnp.float64), z + product(change, block.columns), passed


def _swept_on(block: Block, root: Array, field: Array, on: Array) -> Float[Array, "k k+1"]:
    """The precision, with the field as a last column, swept on the weights that are on.

    For a weight that is off, its row has the Schur complement. For one that is on, it has minus the
    covariance, and the mean.
    """
    whole, off = jnp.column_stack([block.precision, field]), jnp.append(~on, True)
    halves = jnp.column_stack([jnp.where(on[None], -root, root @ block.precision), root @ field])
    return jnp.where(off[:-1, None] & off[None], whole, 0) - halves[:, :-1].T @ halves


def _sweeps_applied(
    swept: Float[Array, "k k+1"], sites: Int[Array, " b"], pivots: Array, inverses: Array
) -> Float[Array, "k k+1"]:
    """Return the matrix after the sweeps on these sites, as one product. Their own rows are spoilt.

    A sweep clears its site's column, and then takes away pivot ⊗ pivot times the inverse of the
    diagonal entry. That inverse is 0 for a site that kept its state.
    """
    cleared = (inverses != 0)[:, None] & (sites[:, None] == jnp.arange(swept.shape[1])[None])
    columns = cleared.any(axis=0)
    later = columns[None] & (jnp.arange(swept.shape[1])[None] > sites[:, None])
    scaled = pivots[:, :-1] * inverses[:, None]
    return jnp.where(columns[None], 0, swept) - scaled.T @ jnp.where(later, 0, pivots)


def _switched(
    block: Block, key: PRNGKeyArray, root: Array, field: Array, w: Array, z: Array
) -> Float[Array, " k"]:
    """Return one chain's weights, after each in turn was offered its other state.

    An offer reads only its own row of the swept matrix. So the weights go in panels, each of which
    keeps its own rows up to date, and brings the others up to date at its end.
    """
    precision, pull = ((block.power * x).astype(z.dtype) for x in block.target.sites)
    first, second = jax.random.split(key)
    places, panels = jnp.arange(w.size), -(-w.size // _PANEL)
    size = -(-w.size // panels)

    def offer(state: tuple[Array, ...], site: tuple[Array, ...]) -> tuple[tuple[Array, ...], Any]:
        (rows, members, w, z, logs), (k, noise, threshold) = state, site
        i, row = members[k], rows[k]
        was_on = w[i] != 0
        stiffness = jnp.where(was_on, -1 / row[i], row[i])
        mean = jnp.where(was_on, row[-1], row[-1] / stiffness)
        direction = jnp.where(w != 0, -row[:-1] * jnp.where(was_on, stiffness, 1), 0)
        length = jnp.where(was_on, -w[i], mean + noise * jax.lax.rsqrt(stiffness))
        change = length * jnp.where(places == i, 1, direction)
        odds = block.log_odds + (jnp.log(block.slab / stiffness) + stiffness * mean**2) / 2
        gain, new = jnp.where(was_on, -odds, odds), (z, logs)
        if not block.exact:
            move = product(change.astype(z.dtype), block.columns)
            new = z + move, block.log_weights(z + move)
            stand_in = move * (pull - precision * (z + move / 2))
            gain += jnp.sum(new[1] - logs - stand_in).astype(gain.dtype)
        taken, here = gain > threshold, jnp.arange(row.size) == i
        pivot = jnp.where(taken, jnp.where(here, jnp.where(was_on, 1.0, -1.0), row), 0)
        inverse = jnp.where(taken, 1 / row[i], 0)
        rows = jnp.where(taken & here[None], 0, rows) - jnp.outer(inverse * pivot[members], pivot)
        kept = jax.tree.map(lambda a, b: jnp.where(taken, a, b), (w + change, *new), (w, z, logs))
        return (rows, members, *kept), (pivot, inverse)

    def panel(state: tuple[Array, ...], sites: tuple[Array, ...]) -> tuple[tuple[Array, ...], None]:
        (swept, *chain), (members, *draws) = state, sites
        start, own = (swept[members], members, *chain), (jnp.arange(size), *draws)
        end, sweeps = jax.lax.scan(offer, start, own)
        return (_sweeps_applied(swept, members, *sweeps), *end[2:]), None

    # The last panel is filled up with offers to the first weight, which are never taken.
    def in_panels(x: Array, filler: float = 0) -> Array:
        return jnp.pad(x, (0, panels * size - w.size), constant_values=filler).reshape(panels, size)

    start: tuple[Array, ...] = _swept_on(block, root, field, w != 0), w, z, block.log_weights(z)
    sites: tuple[Array, ...] = (
        in_panels(places),
        in_panels(jax.random.normal(first, w.shape)),
        in_panels(jax.random.logistic(second, w.shape), jnp.inf),
    )
    return jax.lax.scan(panel, start, sites)[0][1]


def moved_block(
    target: SlabTarget,
    keys: PRNGKeyArray,
    weights: Float[Array, "chains n"],
    members: Int[Array, " k"],
    tuning: Tuning,
    power: ArrayLike,
) -> tuple[Float[Array, "chains n"], Bool[Array, " chains"]]:
    """The weights after these `members` have moved, and which chains passed the test of HMC."""
    n, prior, power = weights.shape[1], target.model.prior, jnp.float64(power)
    every, (tau, nu) = target.columns.astype(jnp.float64) / n**0.5, target.sites
    columns, w, zero = every[members], weights[:, members].astype(jnp.float64), jnp.zeros(1, "f4")
    own = jnp.float64(prior.slab_precision)
    slab, gram = own + jnp.float64(target.squeeze), power * (columns * tau[None]) @ columns.T
    height = jnp.float64(prior.log_weight(zero)[0] - prior.atom_log_weights(zero)[0])
    log_odds = height + jnp.log(2 * jnp.pi / slab) / 2
    precision = gram + slab * jnp.eye(members.size)
    block = Block(target, columns.astype(jnp.float32), precision, slab, log_odds, power)

    z = weights.astype(jnp.float64) @ every
    fields = power * (nu[None] - tau[None] * z) @ columns.T + w @ gram
    roots, z = _inverse_roots(block, w != 0), z.astype(jnp.float32)
    if block.exact:
        noise = normals(keys, members.size).astype(jnp.float64)
        w = jax.vmap(lambda root, field, x: (root @ field + x) @ root)(roots, fields, noise)
        passed = jnp.ones(len(w), bool)
    else:
        change, z, passed = _glided(block, keys, roots, w, z, tuning)
        w += change
    w = jax.vmap(lambda *one: _switched(block, *one))(folded(keys, 1), roots, fields, w, z)
    return weights.at[:, members].set(w.astype(weights.dtype)), passed


# A block costs the cube of its size for each chain. Up to the first N all weights form one.
_MOST_WHOLE, _BLOCK = 160, 96
_ACCEPTANCE = 0.85


def block_size(n: int) -> int:
    return n if n <= _MOST_WHOLE else _BLOCK


def init(target: SlabTarget, positions: Float[Array, "chains n"]) -> Chains:
    return Chains(positions, jnp.isfinite(positions).all(axis=1))


def step(
    target: SlabTarget, keys: PRNGKeyArray, chains: Chains, tuning: Tuning, power: ArrayLike = 1
) -> tuple[Chains, Info]:
    """Under this `power` of the factors."""
    n = chains.position.shape[1]
    count, size = -(-n // block_size(n)), block_size(n)
    order = jax.random.permutation(jax.random.fold_in(jax.random.key(0), tuning.move), n)

    def one(weights: Array, block: tuple[Array, Array]) -> tuple[Array, Array]:
        return moved_block(target, folded(keys, block[0]), weights, block[1], tuning, power)

    blocks = jnp.arange(count, dtype=jnp.uint32), jnp.resize(order, (count, size))
    positions, passed = jax.lax.scan(one, chains.position, blocks)
    return init(target, positions), Info(passed[0], passed[0], _ACCEPTANCE, diffusive=False)
