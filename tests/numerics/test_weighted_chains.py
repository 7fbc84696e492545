"""Markov chains with importance weights, against NumPy and ArviZ on the joined draws."""

import pickle

import jax
import numpy as np
import pytest
from harness.jobs import DEVICES, on_ranks, shm
from harness.meshes import mesh_of
from harness.ranks import assert_close, collectives_in, mpijax, own, uneven
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from .test_chain_statistics import ar1, arviz

pytestmark = pytest.mark.extended


def weighted_draws(chains=5, draws=256):
    x = ar1(0.6, (chains, draws, 2)) + [0, 100]
    return x, 0.5 * x[..., 0] + 0.3 * ar1(0.8, (chains, draws), 1) + 1e4


def streamed(x, log_w, edges=(0, 1, 100), max_lag=40):
    first, *rest = zip(*(np.split(a, edges, 1) for a in (x, log_w)), strict=True)
    running = mpijax.stats.RunningChains.of(*first, max_lag=max_lag)
    for batch in rest:
        running = running.update(*batch)
    return running


@on_ranks(shm(3), x64=True, limit=180)
def test_every_function_has_the_error_of_the_linearised_draws():
    (x, log_w), stats = weighted_draws(), mpijax.stats
    log_w[1, 7], x[1, 7] = -np.inf, 0
    w = np.exp(log_w - 1e4)[..., None]
    mean = (w * x).sum((0, 1)) / w.sum()
    variance = (w * (x - mean) ** 2).sum((0, 1)) / w.sum()
    series = np.concatenate([w * (x - mean), w], -1) / w.mean()
    errors, tau = arviz("mcse", series), w.size / arviz("ess", series, method="mean")
    kish = w.sum() ** 2 / (w**2).sum()
    ess = np.minimum(kish / tau[:2], variance * w.size / (w.size - 1) / errors[:2] ** 2)
    r_hat = arviz("rhat", series, method="split")[:2]
    x[1, 7] = np.inf
    x, log_w = uneven(x), uneven(log_w)

    found = stats.chain_stats(x, log_w)
    assert_close(tuple(found), (mean, variance, errors[:2], tau[:2], ess, r_hat, w.size), 1e-9)
    assert_close(stats.mcse(x, log_weights=log_w), errors[:2], 1e-9)
    square = stats.derived(lambda m: m**2, x, log_w)
    assert_close(square[:2], (mean**2, 2 * abs(mean) * errors[:2]), 1e-9)
    expected = np.log(w.mean()) + 1e4, errors[2], kish / tau.max(), mean, errors[:2]
    assert_close(tuple(stats.importance_stats(log_w, x)), expected, 1e-9)
    assert collectives_in(stats.chain_stats, [x, x], log_w) == ["allreduce"] * 2

    running = pickle.loads(pickle.dumps(streamed(x, log_w))).stats()
    for name in ("mean", "variance", "r_hat", "count"):
        assert_close(getattr(running, name), getattr(found, name), 1e-9)
    assert_close(running.error_of_mean / found.error_of_mean, np.ones(2), 0.05)


@on_ranks(shm(2), x64=True, limit=180)
def test_equal_weights_change_nothing_and_a_mask_removes_draws():
    stats, x = mpijax.stats, uneven(weighted_draws(30, 8)[0] * (1 + 2j))
    expected, zeros = stats.chain_stats(x), np.zeros(x.shape[:2])
    assert_close(stats.chain_stats(x, zeros - 700), expected, 1e-10)
    assert_close(streamed(x, zeros + 700, [3]).stats(), expected, 1e-10)
    log_w = x[..., 0].real
    masked = stats.importance_stats(log_w, x, where=np.arange(8) < 6)
    shorter = stats.importance_stats(log_w[:, :6], x[:, :6])
    assert_close(masked._replace(ess=0), shorter._replace(ess=0), 1e-10)


@on_ranks(shm(3), x64=True, limit=180)
def test_a_batch_of_float32_draws_with_large_float64_log_weights():
    x, log_w = weighted_draws(6, 2)
    x, log_w, stats = np.float32(x), log_w + 1e9, mpijax.stats

    def results(x, log_w):
        running = stats.RunningChains.of(x, log_w, max_lag=1).stats()
        others = stats.derived(lambda m: m, x, log_w), stats.importance_stats(log_w, x)
        return [(r.mean, r.error_of_mean) for r in (stats.chain_stats(x, log_w), running, *others)]

    w = np.exp(log_w - log_w.max())[..., None]
    batch = uneven(x), uneven(np.stack([log_w, log_w], -1))
    found = jax.jit(jax.vmap(results, 2))(*batch)
    for mean, error in found:
        assert mean.dtype == error.dtype == np.float32
        assert_close(mean, (w * x).sum((0, 1)) / w.sum(), 1e-5)
        assert_close(error, found[0][1], 1e-4)


@on_ranks(shm(2), limit=180)
def test_a_stream_in_float32_at_any_scale_and_with_weights_that_rise():
    x, log_w = weighted_draws(30, 16)
    scales, offsets = np.array([1, 1e-25, 1e25, 1, 0]), np.array([0, 0, 0, 1e3, 3])
    x, log_w = x[..., :1] * scales + offsets, log_w - 1e4
    # The first draws have no weight, or a negligible weight and an enormous value.
    log_w[:, :2], x[:, 1] = [-np.inf, -300], x[:, 1] * [1e20, 1, 1, 1, 1]
    x, log_w = uneven(x).astype("float32"), uneven(log_w).astype("float32")

    @jax.jit
    def run(x, log_w):
        start = mpijax.stats.RunningChains.of(x[:, :0], log_w[:, :0], max_lag=3)
        batches = x.swapaxes(0, 1)[:, :, None], log_w.T[:, :, None]
        return jax.lax.scan(lambda r, batch: (r.update(*batch), None), start, batches)[0].stats()

    found, expected = run(x, log_w), mpijax.stats.chain_stats(x, log_w)
    unit = np.where(scales, scales, 1)
    assert_close(*(s.mean / unit for s in (found, expected)), 1e-5)
    assert_close(*(np.float32(10 * s.error_of_mean / unit) for s in (found, expected)), 2e-3)
    assert_close(found.ess, expected.ess, 2e-3)


@on_ranks(shm(2), limit=180)
def test_bad_weights_give_nan_and_a_flag_or_a_clear_error():
    stats, (x, log_w) = mpijax.stats, map(np.float32, weighted_draws(4, 512))
    x = x[..., 0]

    @jax.jit
    def everything(log_w):
        running = stats.RunningChains.of(x, log_w, max_lag=20).stats()
        others = stats.derived(abs, x, log_w), stats.importance_stats(log_w, x)
        return stats.chain_stats(x, log_w), running, *others

    for result in everything(log_w):
        assert result.reliable and "unreliable" not in str(result)
    spike = np.arange(512) == own(3, -1)
    for bad in (np.where(spike, np.nan, log_w), np.where(spike, np.inf, log_w), log_w - np.inf):
        for result in everything(bad):
            assert np.isnan([result.mean, result.error_of_mean]).all() and not result.reliable
    for result in everything(log_w + 12 * spike):
        assert np.isfinite(result.mean) and "(unreliable)" in str(result)
    for call, message in [
        (lambda: stats.chain_stats(x, log_w.ravel()), r"log_weights has shape \(2048,\)"),
        (lambda: stats.derived(abs, x, log_w * 1j), "log_weights must be real"),
        (lambda: stats.importance_stats(log_w, x.T), r"values has shape \(512, 4\)"),
        (lambda: stats.RunningChains.of(x[:, :0], max_lag=2).update(x, log_w), "every update"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@on_ranks(shm(2), x64=True, limit=180)
def test_derivatives_by_the_draws_and_the_weights():
    x, log_w = (uneven(a) for a in weighted_draws(30, 8))
    x, direction = x[..., 0], uneven(ar1(0, (30, 8), 2))

    def losses(step):
        moved = x + step * direction, log_w - 1e4 + step * direction**2
        running = mpijax.stats.RunningChains.of(*moved, max_lag=2).stats()
        return [sum(s[:3]) for s in (mpijax.stats.chain_stats(*moved), running)]

    both = jax.jit(lambda step: jax.jvp(losses, (step,), (1.0,)))
    differences = np.subtract(both(1e-6)[0], both(-1e-6)[0]) / 2e-6
    assert_close(np.array(both(0.0)[1]), differences, 1e-6)


@on_ranks(shm(2))
def test_constant_series_have_an_error_whose_gradient_is_zero():
    def errors(log_w, x):
        found = mpijax.stats.importance_stats(log_w, x)
        return found.log_z_error + found.error_of_mean

    slopes = jax.jit(jax.grad(errors, (0, 1)))(*np.ones((2, 2, 4), "float32"))
    assert not np.any(slopes)


@on_ranks(DEVICES)
def test_an_empty_start_is_the_carry_of_a_scan_on_shards_and_on_explicit_axes():
    def carried(x):
        start = mpijax.stats.RunningChains.of(x[:, :0], x[:, :0], max_lag=2)
        return jax.lax.scan(lambda r, _: (r.update(x, x), None), start, length=2)[0].stats().mean

    x, mesh = np.ones((8, 3), "float32"), jax.make_mesh((4,), ("i",), (AxisType.Explicit,))
    on_shards = jax.shard_map(carried, mesh=mesh_of(), in_specs=P("i"), out_specs=P())
    assert jax.eval_shape(on_shards, x).shape == ()
    with jax.set_mesh(mesh):
        assert jax.eval_shape(carried, jax.device_put(x, P("i"))).shape == ()


@on_ranks(DEVICES, limit=240)
def test_global_arrays_give_the_answer_of_one_device():
    stats, sharding = mpijax.stats, NamedSharding(mesh_of(), P("i"))

    def everything(x, log_w):
        running = stats.RunningChains.of(x, log_w, max_lag=2).update(x, log_w).stats()
        masked = stats.importance_stats(log_w[:-1], x[:-1], where=np.arange(8) > 0)
        return stats.chain_stats(x, log_w), stats.derived(abs, x, log_w), running, masked

    x, log_w = weighted_draws(12, 8)
    local = np.float32(x[..., 0]), np.float32(log_w - 1e4)
    run = jax.jit(everything)
    assert_close(run(*jax.device_put(local, sharding)), run(*local), 1e-4)
