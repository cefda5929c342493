"""The replica-symmetric equations in NumPy, iterated from many starts. It shares no code with
jaxsl.

A prior is "sphere", ("sparse", density) or ("atoms", values). A factor is a step function, given by
its edges and its heights, and blurred by a noise. A teacher is None or (density, noise, binary).
"""

import numpy as np
from scipy import special, stats


def _grid(points):
    x = np.linspace(-7.5, 7.5, points)
    return x[None], stats.norm.pdf(x) * (x[1] - x[0])


# A grid has fixed points of its own where it misses a layer, so each is tried on a finer one.
COARSE, FINE = _grid(400), _grid(8000)


def _weight_moments(prior, a, b):
    if prior == "sphere":
        return b / a, 1 / a + 0 * b
    if prior[0] == "atoms":
        w = np.array(prior[1], float)[:, None, None]
        masses = special.softmax(b * w - a * w**2 / 2, axis=0)
        mean = (masses * w).sum(axis=0)
        return mean, (masses * (w - mean) ** 2).sum(axis=0)
    total = a + prior[1]
    on = special.expit(special.logit(prior[1]) + (b**2 / total - np.log(total / prior[1])) / 2)
    return on * b / total, on / total + on * (1 - on) * (b / total) ** 2


def _overlaps(grid, prior, teacher, a, noise, signal):
    if prior == "sphere":
        a = 0.5 + np.sqrt(0.25 + noise + signal**2)
    density, _, binary = teacher or (1.0, 0, False)
    size = density**-0.5
    parts = [(density / 2, x, 0) for x in (size, -size)] if binary else [(density, 0, size**2)]
    total = 0
    for mass, centre, spread in [*parts, (1 - density, 0, 0)]:
        fields = signal * centre + np.sqrt(noise + signal**2 * spread) * grid[0]
        mean, variance = _weight_moments(prior, a, fields)
        own = centre * mean + signal * spread * variance
        total = total + mass * np.stack([mean**2, variance, own]) @ grid[1]
    return total[..., None]


def _conjugates(grid, factor, teacher, alpha, q, variance, m):
    edges, heights, blur = factor
    omega, deviation = np.sqrt(q) * grid[0], np.sqrt(variance + blur**2)
    u = [(edge - omega) / deviation for edge in edges]
    bounds = [-np.inf, *u, np.inf]
    logs = []
    for height, low, high in zip(heights, bounds[:-1], bounds[1:], strict=True):
        if height:  # each interval is reflected into the left tail, where Φ keeps its digits
            large = special.log_ndtr(np.where(low > 0, -low, high))
            small = special.log_ndtr(np.where(low > 0, -high, low))
            logs.append(np.log(height) + large + np.log1p(-np.exp(small - large)))
    log_z = np.logaddexp.reduce(logs) + np.log(2 * np.pi) / 2
    walls = [
        step * np.exp(-(x**2) / 2 - log_z) for step, x in zip(np.diff(heights), u, strict=True)
    ]
    g = sum(walls) / deviation
    slope = sum(wall * x for wall, x in zip(walls, u, strict=True)) / deviation**2 - g**2
    label, taught = 1, 0 * g
    if teacher:
        left = np.sqrt(1 + teacher[1] ** 2 - m**2 / (q + 1e-20))
        field = m / (q + 1e-20) * omega / left
        label, taught = 2 * special.ndtr(field), 2 * stats.norm.pdf(field) / left
    return alpha * (np.stack([-slope * label, g**2 * label, g * taught]) @ grid[1])[..., None]


def fixed_points(prior, factor, teacher, alpha, rng, starts=50, steps=400):
    """Return q, Q and m of each start that settles where the grid can be trusted."""
    noise = np.exp(rng.uniform(-6, 4, (starts, 1)))
    given = np.stack([np.exp(rng.uniform(-3, 6, (starts, 1))), noise, noise * bool(teacher)])

    def step(grid, given):
        overlaps = _overlaps(grid, prior, teacher, *given)
        asked = _conjugates(grid, factor, teacher, alpha, *overlaps)
        return (
            overlaps[..., 0],
            asked,
            (np.abs(asked - given) / (1e-2 + np.abs(given))).max(0)[:, 0],
        )

    settled = []
    with np.errstate(all="ignore"):
        for _ in range(steps):
            (q, variance, _), asked, change = step(COARSE, given)
            settled.append(given[:, change < 1e-6])
            given = (0.6 * given + 0.4 * asked)[:, (change >= 1e-6) & (variance > 1e-4 * q)]
        (q, variance, m), _, change = step(FINE, np.concatenate(settled, axis=1))
    return np.c_[q, q + variance, m][change < 1e-4]
