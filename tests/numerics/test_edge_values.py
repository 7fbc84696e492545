"""Inputs at the edges of their range, against NumPy."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from harness.jobs import on_ranks, shm
from harness.memory import bytes_in_use
from harness.ranks import assert_close, mpijax, own, random, uneven

on_two = on_ranks(shm(2))
INF = np.inf


@on_two
def test_infinite_real_parts_give_no_nan():
    a = np.array([[1, INF, -INF, INF, -INF], [INF, INF, 2 + 1j, -INF, -INF]], np.complex64)
    expected = np.array([INF, INF, 2 + 1j, INF, -INF], np.complex64)
    assert_close(mpijax.logsumexp(own(*a), ()), expected)
    assert_close(mpijax.allreduce(own(*a), "logaddexp"), expected)
    assert_close(mpijax.logmeanexp(own(*a), ()), expected - np.log(2))


@on_two
def test_weights_lie_along_the_axes_as_given():
    x = random((2, 3, 3, 2))
    for axes in [*itertools.permutations((0, 1, 2)), (-1, 0)]:
        weights = abs(random(tuple(x.shape[axis] for axis in axes), seed=1))
        mine = np.take(weights, [mpijax.rank()], axes.index(0))
        result = mpijax.average(own(*x)[None], axes, weights=mine)
        assert_close(result, np.average(x, axes, weights))


@pytest.mark.extended
@on_two
def test_a_covariance_of_many_float32_rows_is_accurate():
    x, weights = random((10**7 + 3, 2)), abs(random((10**7 + 3,), seed=1))
    assert_close(mpijax.cov(uneven(x)), np.cov(x.T), 1e-5)
    assert_close(
        mpijax.cov(uneven(x), weights=uneven(weights)), np.cov(x.T, aweights=weights), 1e-5
    )


@on_two
def test_quantiles_between_far_neighbours():
    x = np.array([[-INF, 1, -3e38, INF, -INF], [1, INF, 3e38, INF, INF]], np.float32)
    result = mpijax.stats.quantile(own(*x), np.array([0, 0.25, 1]), ())
    assert_close(result, np.array([x[0], [-INF, INF, -1.5e38, INF, np.nan], x[1]]))


@on_two
def test_psis_takes_a_long_tail():
    log_w = uneven(random((500,)))
    short, long = (mpijax.stats.psis(log_w, max_tail=tail) for tail in (100, 50_000))
    assert_close(long, short, 1e-4)
    assert_close(mpijax.sum(np.exp(long[0])), 1, 1e-5)


@on_two
def test_integers_that_jax_would_cut_short_are_refused():
    large, x = np.int64(2**40 + 5), jnp.ones(2)
    for call in (
        lambda: mpijax.bcast(large),
        jax.jit(lambda: mpijax.allgather({"n": np.array([1, -large])})),
        lambda: mpijax.sum(np.uint64(2**32)),
        lambda: mpijax.send(large, None),
        lambda: mpijax.alltoallv(x, np.array([2**32 + 1, 0]), capacity=2),
        lambda: mpijax.compat.mpi4jax.bcast(large, 0),
    ):
        with pytest.raises(OverflowError, match="enable jax_enable_x64"):
            call()
    assert mpijax.bcast(np.int64(2**31 - 1)) == 2**31 - 1


@on_two
def test_a_reduction_is_no_operator():
    for op, call in zip(
        (sum, jnp.sum, np.max), (mpijax.allreduce, mpijax.scan, mpijax.iallreduce), strict=True
    ):
        with pytest.raises(TypeError, match="op=(sum|max) reduces one array.*Pass the string"):
            call(jnp.ones(2), op)


@on_two
def test_an_exclusive_scan_starts_from_a_given_identity():
    for op in ("sum", "max", "mean"):
        result = mpijax.scan(jnp.full(2, 3.0), op, exclusive=True, identity=np.array([5.0, 6.0]))
        assert result.tolist() == own([5, 6], [3, 3])


@on_ranks(shm(1))
def test_a_message_to_oneself_is_freed_once_received():
    x = jnp.ones((2**12, 2**12), jnp.float32).block_until_ready()
    mpijax.send(x, 0)
    before = bytes_in_use()
    mpijax.recv(x, 0).delete()
    assert bytes_in_use() < before - x.nbytes / 2


@on_ranks(shm(1))
def test_a_request_without_memory_says_how_much_it_needs():
    like = jax.ShapeDtypeStruct((2**25, 2**25), "uint8")  # more than any address space
    with (
        mpijax.world().dup() as comm,
        pytest.raises(RuntimeError, match=f"no memory for a buffer of {2**50} bytes"),
    ):
        mpijax.irecv(like, None, comm=comm)


@on_two
def test_float0_leaves_pass_through():
    def gradient():
        return jax.grad(lambda p: p["w"] * p["n"].sum(), allow_int=True)(
            {"w": 1.0, "n": jnp.arange(3)}
        )

    for call in (mpijax.allreduce, mpijax.sum, lambda x: mpijax.iallreduce(x).wait()):
        for result in (call(gradient()), jax.jit(call)(gradient())):
            assert (result["w"], result["n"].shape, result["n"].dtype) == (
                6,
                (3,),
                jax.dtypes.float0,
            )
    for call in (
        mpijax.bcast,
        mpijax.shift,
        lambda x: mpijax.sendrecv(x, dest=own(1, 0), source=own(1, 0)),
    ):
        result = call(gradient())
        assert (result["w"], result["n"].dtype) == (3, jax.dtypes.float0)
    assert mpijax.allgather(gradient())["w"].tolist() == [3, 3]


@on_two
def test_an_unknown_argument_is_named():
    for call in (mpijax.allreduce, mpijax.mean, mpijax.allgather):
        with pytest.raises(TypeError, match="axis_name"):
            call(jnp.ones(2), axis_name="i")


@on_two
def test_forward_jacobians_of_statistics_with_an_empty_rank():
    x, t = jnp.arange(3.0) ** 2, jnp.array([1.0, 2.0])
    for ours, theirs in [(mpijax.var, jnp.var), (mpijax.cov, jnp.cov)]:
        found = jax.jit(jax.jacfwd(lambda t, f=ours: f(own(x[:0], x) * t[1])))(t)
        assert_close(found, jax.jacfwd(lambda t, f=theirs: f(x * t[1]))(t))


@on_ranks(shm(2))
def test_large_arrays_take_shortcuts_only_where_those_are_accurate():
    @jax.jit
    def reductions(x):
        return mpijax.logsumexp(x), mpijax.std(x), mpijax.max(x), mpijax.argmin(x)

    noise = random((40_000,))
    with_nan, with_inf, dominated = noise.copy(), noise.copy(), noise - 40
    with_nan[-17], with_inf[5], dominated[-1] = np.nan, np.inf, 0
    for x in (
        noise,
        1e4 + noise,
        1e30 * noise,
        1e-30 * noise,
        0 * noise + 0.1,
        with_nan,
        with_inf,
        dominated,
    ):
        x = x.astype("float32")
        with np.errstate(invalid="ignore"):
            exact = x.astype("float64")
            expected = scipy.special.logsumexp(exact), (exact - exact[0]).std(), x.max(), x.argmin()
        np.testing.assert_allclose(reductions(uneven(x)), expected, rtol=2e-5)


@on_ranks(shm(2))
@pytest.mark.parametrize("size", [1.6e38, 2e38, 3e38])
def test_a_huge_std_is_right_or_overflows_as_in_numpy(size):
    expected = np.float32(size if size < 2.0**127 else np.inf)
    assert mpijax.std(np.float32([size, -size])) == expected
