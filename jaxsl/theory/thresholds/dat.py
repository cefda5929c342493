"""The line of de Almeida and Thouless, where replica symmetry becomes unstable."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxsl.numerics.compiling import compiled
from jaxsl.status import succeeded
from jaxsl.theory.problem import Problem
from jaxsl.theory.symmetric.branch import GREATEST_ALPHA, Point, find_saddle, walk_in_alpha
from jaxsl.theory.symmetric.free_entropy import hard_limit
from jaxsl.theory.symmetric.order import FullOrder, to_coordinates
from jaxsl.theory.symmetric.stability import replicon
from jaxsl.theory.thresholds.along_branch import BranchKind, search_status
from jaxsl.theory.thresholds.kind import Located


class Dat(BranchKind):
    """De Almeida and Thouless: the replicon reaches 0."""

    def excess(self, problem: Problem, alpha: Array, order: FullOrder) -> Array:
        return replicon(problem, alpha, order)

    def locate(self, problem: Problem) -> Located:
        if problem.model.prior.sphere_deformation is None:
            return super().locate(problem)
        return self._locate_diluted(problem)

    @compiled
    def _locate_diluted(self, problem: Problem) -> Located:
        """A diluted prior may be unstable, or condensed, at small α as well as at large α.

        So the search starts from a moderate load. It goes up, and if it finds nothing, down.
        """
        alpha = jnp.minimum(0.5, 0.25 / hard_limit(problem, jnp.zeros(()))[0])
        order, status = find_saddle(problem, alpha)

        def search(stop: Array) -> Located:
            start = Point(to_coordinates(problem, order), alpha)
            walk = walk_in_alpha(problem, start, stop, lambda a, o: replicon(problem, a, o))
            return Located(walk.point, search_status(problem, walk))

        found = jax.lax.map(search, jnp.array([GREATEST_ALPHA, 1e-3]))
        root, code = (x[jnp.argmax(succeeded(found.status))] for x in found[:2])
        return Located(root, jnp.where(succeeded(status), code, status))
