"""Error bars cover the truth without being too wide, or else say that they are not reliable."""

import jax
import numpy as np
import pytest
from harness.jobs import on_ranks, shm
from harness.ranks import mpijax, uneven

from .calibration import SHAPES, calibrate, stationary_chains

pytestmark = pytest.mark.extended

IN_CI = [(256, 8), (4, 4096)]


@on_ranks(shm(2), limit=400)
@pytest.mark.parametrize(
    "chains, draws",
    [pytest.param(*shape, marks=() if shape in IN_CI else pytest.mark.slow) for shape in SHAPES],
)
def test_error_bars_of_chains(chains, draws):
    table = calibrate(chains, draws, 600 if chains * draws > 10_000 else 2000)
    if chains * draws < 100:
        wrong = {name: row for name, row in table.items() if row.reliable > 0}
    else:
        wrong = {name: row for name, row in table.items() if row.coverage < 0.92 or row.width > 1.3}
        wrong |= {name: row for name, row in table.items() if name[1] == 0 and row.reliable < 1}
    assert not wrong, wrong


@on_ranks(shm(2), limit=120)
@pytest.mark.parametrize("spread", [0.5, 1.0, 2.0, 3.0])
def test_error_bars_of_independent_weighted_samples(spread):
    """Log-normal weights with a large spread have a variance that 4,096 samples do not reveal."""
    x = uneven(np.random.default_rng(0).standard_normal((4096, 2000), np.float32))
    found = jax.vmap(mpijax.stats.importance_stats, 1)(spread * x, x)
    if spread > 1:
        assert found.reliable.mean() < 0.01
        return
    assert found.reliable.mean() > 0.99
    for error, bar in [
        (found.log_z - spread**2 / 2, found.log_z_error),
        (found.mean - spread, found.error_of_mean),
    ]:
        assert np.mean(abs(error) < 2 * bar) >= 0.92
        assert np.linalg.norm(bar) <= 1.3 * np.linalg.norm(error)


@on_ranks(shm(2), limit=120)
def test_chains_whose_weight_lies_in_few_draws_or_few_chains_are_not_reliable():
    x = uneven(stationary_chains(np.random.default_rng(0), 0.9, (64, 400, 16)).real)
    stats, chain = mpijax.stats, uneven(np.arange(64))[:, None, None]

    def flags(x, log_w):
        running = stats.RunningChains.of(x, log_w, max_lag=2).stats()
        return [r.reliable for r in (running, stats.derived(lambda m: m, x, log_w))]

    run = jax.jit(jax.vmap(flags, 1))
    for log_w in [1.5 * x, 10 * x, *(np.where(chain < n, 0 * x, -np.inf) for n in (1, 4))]:
        assert not np.any(run(x, log_w))


@on_ranks(shm(2), limit=120)
def test_the_error_has_no_jump_as_the_chains_grow():
    """``RunningChains`` takes every length with one program, and passes through all the methods."""
    stats, rng = mpijax.stats, np.random.default_rng(mpijax.rank())
    x = np.stack([stationary_chains(rng, rho, (2048, 300)).real for rho in (0, 0.5, 0.9)], -1)

    def step(running, draw):
        running = running.update(draw[:, None])
        return running, running.stats().error_of_mean

    start = stats.RunningChains.of(x[:, :0], max_lag=10)
    errors = jax.lax.scan(step, start, x.swapaxes(0, 1))[1]
    means = np.cumsum(mpijax.allgather(x).reshape(4096, 300, 3), 1) / np.arange(1, 301)[:, None]
    ratio = errors / (means.std(0, ddof=1) / 4096**0.5)
    np.testing.assert_allclose(ratio[:24], 1, 1e-3)
    assert abs(ratio - 1).max() < 0.15 and abs(np.diff(ratio, axis=0)).max() < 0.04
