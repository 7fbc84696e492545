"""Measures how often the error bars of Markov chains cover the truth.

As a script, it prints the table of the manual:

    PYTHONPATH=tests mpiexec -n 2 python tests/numerics/calibration.py
"""

from typing import NamedTuple

import jax
import numpy as np
import scipy.signal
from harness.ranks import mpijax, uneven

CORRELATIONS = 0.0, 0.9
SHAPES = [(1024, 1), (512, 4), (256, 8), (128, 16), (64, 36), (64, 256), (4, 4096), (4, 16)]
TILT, MAX_LAG = 0.3, 5


class Calibration(NamedTuple):
    coverage: float  # the share of the repeats that lie within two error bars of the truth
    width: float  # the root mean square error bar, over the root mean square error
    reliable: float  # the share of the repeats that claim to be reliable


def estimates(x):
    """Maps each error bar's name to its estimate's error, the error bar, and its flag.

    The real and imaginary parts of ``x`` are standard normal. The weights move the mean of the
    real part to ``TILT``.
    """
    stats, real, log_w = mpijax.stats, x.real, TILT * x.real
    middle = x.shape[1] // 2

    def streamed(*series):
        running = stats.RunningChains.of(*(a[:, :middle] for a in series), max_lag=MAX_LAG)
        return running.update(*(a[:, middle:] for a in series)).stats()

    def variance(means):
        return means[1] - means[0] ** 2

    importance = stats.importance_stats(log_w, x)
    results = {
        "chain_stats": (stats.chain_stats(real), 0),
        "chain_stats, complex, max_lag": (stats.chain_stats(x, max_lag=MAX_LAG), 0),
        "chain_stats, weighted": (stats.chain_stats(real, log_w), TILT),
        "derived, weighted": (stats.derived(variance, (real, real**2), log_w), 1),
        "RunningChains": (streamed(real), 0),
        "RunningChains, weighted": (streamed(real, log_w), TILT),
        "importance_stats, complex": (importance, TILT),
    }
    found = {k: (r.mean - truth, r.error_of_mean, r.reliable) for k, (r, truth) in results.items()}
    log_z = importance.log_z - TILT**2 / 2, importance.log_z_error, importance.reliable
    return found | {"importance_stats, log_z": log_z}


def stationary_chains(rng, correlation, shape):
    """Returns complex AR(1) chains along the last axis."""
    noise = rng.standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0]
    noise[..., 1:] *= np.sqrt(1 - correlation**2)
    return scipy.signal.lfilter([1], [1, -correlation], noise).astype(np.complex64)


def calibrate(chains, draws, repeats):
    """Maps each pair of an error bar's name and a correlation to its ``Calibration``."""
    run, table, rng = jax.jit(jax.vmap(estimates, 1)), {}, np.random.default_rng(mpijax.rank())
    own_chains = len(uneven(range(chains)))
    for correlation in CORRELATIONS:
        batches = [
            jax.device_get(run(stationary_chains(rng, correlation, (own_chains, 200, draws))))
            for _ in range(repeats // 200)
        ]
        joined = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
        for name, (error, bar, reliable) in joined.items():
            width = np.linalg.norm(bar) / np.linalg.norm(error)
            coverage = np.mean(abs(error) < 2 * bar)
            table[name, correlation] = Calibration(coverage, width, reliable.mean())
    return table


if __name__ == "__main__":
    for chains, draws in SHAPES:
        table = calibrate(chains, draws, 2000)
        for correlation in CORRELATIONS:
            each = np.array([row for (_, rho), row in table.items() if rho == correlation])
            low, high = (bound(each, 0) * [100, 1, 100] for bound in (np.min, np.max))
            if mpijax.rank() == 0:
                print(
                    f"| {chains:,} × {draws:,} | {correlation:g} | {low[0]:.0f} to {high[0]:.0f} % "
                    f"| {low[1]:.2f} to {high[1]:.2f} | {low[2]:.0f} to {high[2]:.0f} % |"
                )
