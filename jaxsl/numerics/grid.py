"""Grids for tabulating a function that has thin layers at known points."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# Halvings that place a grid point to float64 rounding, inside a layer 1e-6 wide.
_BISECTIONS = 72


class GradedGrid(eqx.Module):
    """`size` points on [−reach, reach], evenly spaced in x/scale + Σ asinh((x − edge)/width).

    The spacing is a fixed share of `width` at each edge, and of `scale` far from them.
    """

    edges: tuple[Array, ...]
    width: Array
    scale: Array
    reach: Array
    size: int = eqx.field(static=True)

    def _stretch(self, x: Array) -> Array:
        total = x / self.scale
        for edge in self.edges:
            total += jnp.arcsinh((x - edge) / self.width)
        return total

    def position(self, x: Array) -> Array:
        """Where x lies, from 0 at the first point to size − 1 at the last."""
        first, last = self._stretch(-self.reach), self._stretch(self.reach)
        return (self._stretch(x) - first) * ((self.size - 1) / (last - first))

    def points(self) -> Float[Array, " size"]:
        """The grid. It is a constant under differentiation."""
        grid = jax.lax.stop_gradient(self)
        index = jnp.arange(self.size, dtype=self.reach.dtype)

        def halve(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            x, move = carry
            return jnp.where(grid.position(x) < index, x + move, x - move), move / 2

        return jax.lax.fori_loop(0, _BISECTIONS, halve, (0 * index, grid.reach / 2))[0]
