"""Importance sampling and resampling, against ArviZ, NumPy and known truth."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import mpi, on_ranks, shm
from harness.ranks import (
    MPI,
    assert_close,
    collectives_in,
    mpijax,
    on_first_rank,
    own,
    random,
    uneven,
)

METHODS = ["systematic", "stratified", "multinomial"]


def one_process(log_w, values):
    w = jnp.exp(log_w - log_w.max())
    p = w / w.sum()
    mean = p @ values
    gaps = values - mean
    errors = w.std() / w.mean() / np.sqrt(len(w)), jnp.sqrt(p**2 @ (gaps * gaps.conj()).real)
    return log_w.max() + jnp.log(w.mean()), errors[0], 1 / (p @ p), mean, errors[1]


@on_ranks(shm(1, 3) + mpi(2), x64=True)
def test_importance_stats_equal_one_process():
    log_w, values = 2 * random((4000,), "float64"), random((4000, 2), "complex128", 1)
    log_w[::7], where = -np.inf, random((4000,), bool)
    hidden = np.where(where[:, None], values, np.nan)
    for offset in (0, 1e4, -1e4, np.linspace(-1e4, 0, 4000)):
        stats = mpijax.stats.importance_stats(
            uneven(log_w + offset), uneven(hidden), where=uneven(where)
        )
        assert_close(
            tuple(stats), jax.jit(one_process)((log_w + offset)[where], values[where]), 1e-9
        )
    assert collectives_in(mpijax.stats.importance_stats, log_w, {"a": values, "b": log_w}) == [
        "allreduce"
    ]


@pytest.mark.extended
@on_ranks(shm(3), x64=True)
def test_importance_stats_are_differentiable():
    data = 1e4 + random((9,), "float64"), random((9, 2), "float64", 1)
    data[0][:3] = -np.inf  # all of one rank's

    def loss(stats):
        return lambda data: sum(jnp.sum(jnp.sin(field)) for field in stats(*data))

    ours = mpijax.grad(loss(mpijax.stats.importance_stats), replicated=False)
    expected = jax.tree.map(uneven, jax.jit(jax.grad(loss(one_process)))(data))
    assert_close(jax.jit(ours)(jax.tree.map(uneven, data)), expected, 1e-9)


@pytest.mark.extended
@on_ranks(shm(2))
def test_importance_error_bars_cover_the_truth():
    x = 1.5 * random((3000, 1000))
    log_w = np.log(1.5) - x**2 / 2 + (x / 1.5) ** 2 / 2
    stats = jax.jit(jax.vmap(mpijax.stats.importance_stats, 1))(uneven(log_w), uneven(x**2))
    assert abs(np.mean(abs(stats.log_z) < stats.log_z_error) - 0.683) < 0.04
    assert abs(np.mean(abs(stats.mean - 1) < stats.error_of_mean) - 0.683) < 0.04


@pytest.mark.extended
@on_ranks(shm(2))
def test_degenerate_weights():
    stats = mpijax.stats.importance_stats
    few = stats(jnp.zeros(3), jnp.ones(3))
    assert str(few) == "log Z = 0 ± 0 [ESS=6] (unreliable), mean = 1 ± 0"
    nothing = stats(jnp.full(3, -jnp.inf), jnp.ones(3))
    assert (nothing.log_z, nothing.ess) == (-np.inf, 0) and np.isnan(nothing[3:]).all()
    assert np.isnan(stats(jnp.array([0, 0, own(np.nan, 0)]), jnp.ones(3))).all()
    nearly_equal = 1e-4 * random((3000,))
    error = stats(uneven(nearly_equal)).log_z_error
    assert abs(error * np.sqrt(3000) / nearly_equal.std() - 1) < 0.01
    with pytest.raises(
        ValueError, match=r"shape \(2, 2, 2\), but must be \(samples,\) or \(chains"
    ):
        stats(jnp.ones((2, 2, 2)))
    with pytest.raises(ValueError, match=r"values has shape \(3,\), but must be \(samples, ...\)"):
        stats(jnp.ones(2), jnp.ones(3))


@pytest.mark.extended
@on_ranks(shm(3), x64=True)
def test_psis_is_arvizs():
    def reference(log_w, r_eff):
        with warnings.catch_warnings(action="ignore"):
            import arviz

            return arviz.psislw(log_w, r_eff)

    noise = random((3000,), "float64")
    for log_w, r_eff in [(2 * noise, 1.0), (np.sort(1e4 - noise**2), 0.7), (noise[:15], 1.0)]:
        smoothed, k_hat = on_first_rank(lambda: reference(log_w, r_eff))  # noqa: B023
        assert_close(
            mpijax.stats.psis(uneven(log_w), max_tail=200, r_eff=r_eff),
            (uneven(smoothed), k_hat),
            1e-8,
        )
    lowered = jax.jit(lambda x: mpijax.stats.psis(x, max_tail=200)).lower(uneven(noise)).as_text()
    assert "tensor<3x201xf64>" in lowered  # only the tails are gathered
    with pytest.raises(jax.errors.JaxRuntimeError, match="max_tail is too small for 3000 weights"):
        mpijax.stats.psis(uneven(noise), max_tail=164)
    assert np.isnan(mpijax.stats.psis(uneven(np.append(noise[1:], np.nan)), max_tail=165)[1])


@on_ranks(shm(3))
@pytest.mark.parametrize("method", METHODS)
def test_resampling_is_unbiased(method):
    p = np.array([0.02, 0.5, 0.0, 0.03, 0.1, 0.05, 0.2, 0.1, 0.0])
    with np.errstate(divide="ignore"):
        log_w, names = uneven(np.log(p) + 50), uneven(np.arange(9))

    def draw(key):
        return mpijax.stats.resample(
            key, log_w, {"name": names, "x": np.outer(names, [1.0, 2.0])}, method
        )

    keys = jax.random.split(jax.random.key(own(0, 1, 2)), 1000)
    drawn = jax.device_get(jax.jit(lambda keys: jax.lax.map(draw, keys))(keys))
    assert drawn["name"].shape == (1000, len(names))
    assert (drawn["x"] == drawn["name"][..., None] * [1, 2]).all()
    counts = (
        np.concatenate(MPI.COMM_WORLD.allgather(drawn["name"]), 1)[..., None] == np.arange(9)
    ).sum(1)
    spread = np.sqrt(9 * p * (1 - p))
    assert (abs(counts.mean(0) - 9 * p) <= 4 * spread / np.sqrt(1000)).all()
    if method == "multinomial":
        np.testing.assert_allclose(counts.std(0), spread, rtol=0.15)
    else:
        assert abs(counts - 9 * p).max() < {"systematic": 1, "stratified": 2}[method]


@pytest.mark.extended
@on_ranks(shm(2))
def test_resampling_many_particles_and_bad_weights():
    n, key = 2**18, jax.random.key(0)
    names = np.arange(n) + n * mpijax.rank()
    assert (mpijax.stats.resample(key, jnp.zeros(n), names) == names).all()
    log_w = random((2 * n,))
    drawn = mpijax.allgather(mpijax.stats.resample(key, log_w[names], names), tiled=True)
    expected = np.exp(log_w.astype(float)) / np.exp(log_w.astype(float)).mean()
    assert abs(np.bincount(drawn, minlength=2 * n) - expected).max() < 1.1
    for bad in (np.full(n, -np.inf, np.float32), np.full(n, own(np.nan, 0), np.float32)):
        with pytest.raises(jax.errors.JaxRuntimeError, match="log_w has a NaN or"):
            mpijax.stats.resample(key, bad, names)
