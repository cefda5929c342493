"""Regressions on real tables, and NumPyro's NUTS on the same posteriors, written out anew.

The visits to a doctor are from the RAND Health Insurance Experiment, and the marriages from Fair's
survey. Both are statsmodels' copies.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr, ndtr

import jaxsl

SCALE, NOISE, CUTS = 10.0, 4.0, np.array([-1.2, -0.6, 0.1, 1.0])


def _table(name, target, step):
    from statsmodels import datasets

    frame = getattr(datasets, name).load_pandas().data.iloc[::step]
    x = frame.drop(columns=target).to_numpy(float)
    return np.c_[(x - x.mean(0)) / x.std(0), np.ones(len(x))], frame[target].to_numpy(float)


def regression(kind, step=1):
    """Return the model, an instance of every `step`-th row, and its log likelihood terms."""
    if kind == "poisson":
        x, y = _table("randhie", "mdvis", step)
        channel, targets, terms = jaxsl.Poisson(), y, lambda z: y * z - jnp.exp(z)
    elif kind == "ordinal":
        x, y = _table("fair", "rate_marriage", step)
        channel, targets, edges = jaxsl.Ordinal(CUTS), y - 1, np.r_[-30, CUTS, 30]

        def terms(z):
            return jnp.log(ndtr(edges[y.astype(int)] - z) - ndtr(edges[y.astype(int) - 1] - z))
    else:
        x, y = _table("fair", "affairs", step)
        channel, targets = jaxsl.Between(NOISE), np.c_[np.where(y > 0, y, -np.inf), y]

        def terms(z):
            return jnp.where(y > 0, -(((y - z) / NOISE) ** 2) / 2, log_ndtr(-z / NOISE))

    return jaxsl.Model(jaxsl.Gaussian(SCALE), channel), jaxsl.Instance(x, targets=targets), terms


def nuts(instance, terms, warmup, draws):
    """Return a function from a key to the draws of one NUTS chain with a dense mass matrix."""
    from numpyro.infer import MCMC, NUTS

    x = instance.patterns / instance.n**0.5

    def energy(w):
        return w @ w / (2 * SCALE**2) - jnp.sum(terms(jnp.asarray(x, w.dtype) @ w))

    def chain(key):
        kernel = NUTS(potential_fn=energy, dense_mass=True)
        run = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False)
        run.run(key, init_params=jnp.zeros(instance.n))
        return run.get_samples()

    return jax.jit(chain)
