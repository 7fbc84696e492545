"""Estimates the normalising constant Z of a density by importance sampling.

The ranks draw different numbers of samples. A Gaussian proposal is first tuned by gradient ascent
on a lower bound of log Z, which differentiates through ``mpijax.logsumexp``:

    mpiexec -n 2 python examples/importance_sampling.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.stats import norm

import mpijax

CENTRE = np.array([2.0, -1.0, 0.5])
WIDTH = np.array([0.5, 2.0, 1.0])
EXACT = np.log(np.sqrt(2 * np.pi) * WIDTH).sum()

Proposal = dict[str, Array]


def log_density(x: Array) -> Array:
    return -0.5 * (((x - CENTRE) / WIDTH) ** 2).sum(-1)


def log_weights(proposal: Proposal, key: Array, shape: tuple[int, ...]) -> Array:
    """Draws this rank's samples from the proposal, and returns their log importance weights."""
    scale = jnp.exp(proposal["log_scale"])
    noise = jax.random.normal(mpijax.random.rank_key(key), (*shape, len(CENTRE)))
    x = proposal["mean"] + scale * noise
    return log_density(x) - norm.logpdf(x, proposal["mean"], scale).sum(-1)


def bound(proposal: Proposal, key: Array) -> Array:
    """Returns the importance-weighted lower bound on log Z, averaged over 256 groups of samples.

    Rank r contributes r + 1 samples to each group.
    """
    log_w = log_weights(proposal, key, (mpijax.rank() + 1, 256))
    group_size = mpijax.size() * (mpijax.size() + 1) // 2
    return (mpijax.logsumexp(log_w, axis=0) - np.log(group_size)).mean()


@jax.jit
def tune(proposal: Proposal, key: Array) -> Proposal:
    gradient = mpijax.grad(bound, replicated=True)(proposal, key)
    return jax.tree.map(lambda value, slope: value + 0.05 * slope, proposal, gradient)


def main() -> None:
    *keys, last_key = jax.random.split(jax.random.key(0), 401)
    untuned = tuned = {"mean": jnp.zeros(3), "log_scale": jnp.zeros(3)}
    for key in keys:
        tuned = tune(tuned, key)

    samples = 3000 if mpijax.rank() == 0 else 1000
    for name, proposal in (("untuned", untuned), ("tuned", tuned)):
        log_w = log_weights(proposal, last_key, (samples,))
        stats = mpijax.stats.importance_stats(log_w)
        _, k_hat = mpijax.stats.psis(log_w, max_tail=200 * mpijax.size())
        if mpijax.rank() == 0:
            print(f"{name}: {stats}, k̂={k_hat:.2f}, absolute error {abs(stats.log_z - EXACT):.1e}")


if __name__ == "__main__":
    main()
