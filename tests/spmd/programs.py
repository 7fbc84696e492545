"""Each statistic of global arrays, with the number of collectives that the manual gives for it."""

import jax
import jax.numpy as jnp
import numpy as np
from harness.ranks import mpijax


def programs():
    """Maps a name to a function of (chains, draws) samples, and to its number of collectives.

    A collective inside a loop counts once.
    """
    m, stats, linalg = mpijax, mpijax.stats, mpijax.linalg
    return {
        "mean": (m.mean, 1),
        "exact sum": (lambda x: m.sum(x, exact=True), 1),
        "var of a pytree": (lambda x: m.var([x, x[:, 0]]), 1),
        "var of uneven rows": (lambda x: m.var(x[:-1, 0]), 1),
        "complex max": (lambda x: m.max(x * 1j), 1),
        "argmax": (m.argmax, 1),
        "logsumexp": (m.logsumexp, 1),
        "softmax": (m.softmax, 1),
        "cov": (lambda x: m.cov(x[:, :3]), 1),
        "importance_stats": (lambda x: stats.importance_stats(x[:, 0], x), 1),
        "Moments": (lambda x: stats.Moments.of(x).allreduce().variance, 1),
        "chain_stats": (stats.chain_stats, 1),
        "weighted chain_stats": (lambda x: stats.chain_stats(x, x), 2),
        "derived": (lambda x: stats.derived(jnp.square, x), 2),
        "psis": (lambda x: stats.psis(x[:, 0], max_tail=300), 3),
        "resample": (lambda x: stats.resample(jax.random.key(0), x[:, 0], x), 3),
        "Population.stats": (lambda x: stats.Population.of(x).reweight(x[:, 0]).stats(x), 5),
        "Population.resample": (
            lambda x: stats.Population.of(x).reweight(x[:, 0]).resample(jax.random.key(0)),
            7,
        ),
        "Population.next_step": (lambda x: stats.Population.of(x).next_step(x[:, 0]), 2),
        "quantile": (lambda x: stats.quantile(x, np.array([0.1, 0.5])), 2),
        "bulk ess": (stats.ess, 4),
        "mbar": (lambda x: stats.mbar(x[:, :4], jnp.argmin(x[:, :4], 1)).covariance, 6),
        "norm": (linalg.norm, 1),
        "lstsq": (lambda x: linalg.lstsq(x, x[:, 0], damping=1.0, method="normal"), 4),
        "gram": (linalg.gram, 1),
        "sr": (lambda x: linalg.sr(x, x[:, 0], damping=1.0), 9),
    }
