"""Arguments of reductions and statistics that are bad, or differ between ranks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import mpi, on_ranks, shm
from harness.ranks import assert_close, mpijax, own, random

on_two = on_ranks(shm(2))


def assert_mismatch(argument, function, *args, **options):
    refused = pytest.raises(jax.errors.JaxRuntimeError, match=f"(?s)mismatch.*{argument}=")
    with mpijax.world().split(0) as comm, refused:
        function(*args, **options, comm=comm)


@on_two
def test_the_axes_must_agree():
    names = "sum mean var std prod max min any all average argmax argmin logsumexp logmeanexp"
    x, axis = np.ones((2, 2), np.float32), own(0, 1)
    for name in [*names.split(), "softmax", "log_softmax"]:
        assert_mismatch("axis", getattr(mpijax, name), x, axis)
    assert_mismatch("axis", mpijax.average, x, axis, weights=x)
    assert_mismatch("axis", mpijax.stats.quantile, x, 0.5, axis)


@on_two
def test_the_same_arguments_may_be_spelt_differently():
    assert_close(mpijax.sum(jnp.ones((2, 3, 1)), own((0, 2), (-1, 0))), np.full(3, 4))
    assert mpijax.sum(jnp.ones(own(2, (2, 3))), own(0, None)) == 8
    assert mpijax.var(jnp.array(own(1.0, 3.0)), ddof=own(1, jnp.array(1.0))) == 2


@on_ranks(shm(2) + mpi(2))
def test_numbers_must_agree_even_if_traced():
    x = random((30,))
    calls = [
        ("ddof", lambda value: mpijax.var(x, ddof=value)),
        ("ddof", jax.jit(lambda value: mpijax.std(x, ddof=value))),
        ("ddof", lambda value: mpijax.cov(x, ddof=value)),
        ("q", jax.jit(lambda value: mpijax.stats.quantile(x, [0.5, value]))),
        ("r_eff", lambda value: mpijax.stats.psis(x, max_tail=12, r_eff=value)),
    ]
    for argument, call in calls:
        with pytest.raises(jax.errors.JaxRuntimeError, match=f"mismatch.* values of {argument}"):
            jax.block_until_ready(call(own(0.0, 1.0)))
        jax.block_until_ready(call(1.0))  # the ranks are still in step


@pytest.mark.extended
@on_two
def test_methods_must_agree():
    x, stats = random((2, 8)), mpijax.stats
    assert_mismatch("method", stats.rhat, x, own("z_scale", "split"))
    assert_mismatch("method", stats.ess, x, own("median", "tail"))
    method = own("systematic", "stratified")
    assert_mismatch("method", stats.resample, jax.random.key(0), x[0], x[0], method)


@on_ranks(shm(1))
def test_a_bad_argument_is_named():
    x, stats, key = jnp.ones((4, 4)), mpijax.stats, jax.random.key(0)
    calls = {
        "ddof": [lambda bad, f=f: f(x, ddof=bad) for f in (mpijax.var, mpijax.std, mpijax.cov)],
        "q": [lambda bad: stats.quantile(x, bad)],
        "r_eff": [lambda bad: stats.psis(x[0], max_tail=5, r_eff=bad)],
        "max_tail": [lambda bad: stats.psis(x[0], max_tail=bad)],
        "method": [
            lambda bad: stats.rhat(x, bad),
            lambda bad: stats.ess(x, bad),
            lambda bad: stats.resample(key, x[0], x, bad),
        ],
        "key": [lambda bad: stats.resample(bad, x[0], x)],
        "log_w": [stats.importance_stats, lambda bad: stats.psis(bad, max_tail=5)],
    }
    optional = {
        "axis": [lambda bad: mpijax.mean(x, bad), lambda bad: stats.quantile(x, 0.5, bad)],
        "max_lag": [lambda bad: stats.chain_stats(x, max_lag=bad)],
        "where": [
            lambda bad: mpijax.sum(x, where=bad),
            lambda bad: stats.importance_stats(x[0], where=bad),
        ],
        "weights": [
            lambda bad: mpijax.average(x, weights=bad),
            lambda bad: mpijax.cov(x, weights=bad),
            lambda bad: stats.Moments.of(x, bad),
        ],
    }
    for argument, functions in (calls | optional).items():
        for bad in ["0.5", 1j, {"a": 1.5}, *[None] * (argument in calls)]:
            for function in functions:
                for call in (lambda: function(bad), jax.jit(lambda: function(bad))):  # noqa: B023
                    with pytest.raises((TypeError, ValueError), match=f"mpijax: {argument}\\b"):
                        call()
