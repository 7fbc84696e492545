"""Reductions over spread data, against NumPy, SciPy and one-process JAX on the joined data."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from harness.jobs import mpi, on_ranks, shm
from harness.ranks import assert_close, collectives_in, mpijax, on_first_rank, own, random, uneven


def logmeanexp(module, x, axis=None):
    return module.logsumexp(x, axis) - np.log(x.size if axis is None else x.shape[axis])


def log_softmax(module, x, axis=None):
    return x - module.logsumexp(x, axis, keepdims=True)


def softmax(module, x, axis=None):
    return (np if module is scipy.special else jnp).exp(log_softmax(module, x, axis))


PLAIN = ["sum", "mean", "var", "std", "prod", "max", "min"]
LOGSPACE = {
    "logsumexp": lambda module, x, axis=None: module.logsumexp(x, axis),
    "logmeanexp": logmeanexp,
    "softmax": softmax,
    "log_softmax": log_softmax,
}
NAMES = [*PLAIN, *LOGSPACE]


def oracle(name, arrays=np, special=scipy.special):
    return getattr(arrays, name) if name in PLAIN else functools.partial(LOGSPACE[name], special)


def own_part(name, result):
    return uneven(result) if "softmax" in name else result


@on_ranks(shm(3) + mpi(2), x64=True)
@pytest.mark.parametrize("name", NAMES)
def test_equals_one_process_in_one_collective(name):
    data = [random((11, 3), "float64"), random((11, 2), "complex128", seed=1)]
    for axis in (None, 0):
        function = functools.partial(getattr(mpijax, name), axis=axis)
        mine = [uneven(x) for x in data]
        assert_close(function(mine), [own_part(name, oracle(name)(x, axis=axis)) for x in data])
    assert collectives_in(function, mine) == ["allreduce"]


@pytest.mark.extended
@on_ranks(shm(3), x64=True)
@pytest.mark.parametrize("name", NAMES)
def test_first_and_second_derivatives(name):
    data = [random((7, 2), "float64"), random((7, 2), "complex128", seed=1)]

    def derivatives(function, total, grad, xs):
        def loss(xs):
            return sum(total(jnp.sum(jnp.sin(function(x, axis=0)).real)) for x in xs)

        return jax.jvp(grad(loss), (xs,), ([x * x for x in xs],))

    total = mpijax.allreduce if "softmax" in name else lambda x: x
    grad = functools.partial(mpijax.grad, replicated=False)
    ours = functools.partial(derivatives, getattr(mpijax, name), total, grad)
    theirs = functools.partial(derivatives, oracle(name, jnp, jax.scipy.special), jnp.sum, jax.grad)
    expected = jax.tree.map(uneven, on_first_rank(lambda: jax.jit(theirs)(data)))
    assert_close(jax.jit(ours)([uneven(x) for x in data]), expected, 1e-10)


@on_ranks(shm(3), x64=True)
@pytest.mark.parametrize("name", PLAIN)
def test_where_keepdims_and_several_axes(name):
    x, where = random((9, 2, 4), "float64"), random((9, 1, 4), bool)
    x[~np.broadcast_to(where, x.shape)] = np.nan
    initial = {"max": {"initial": -np.inf}, "min": {"initial": np.inf}}.get(name, {})
    expected = oracle(name)(x, axis=(0, 2), keepdims=True, where=where, **initial)
    result = getattr(mpijax, name)(uneven(x), (0, -1), keepdims=True, where=uneven(where))
    assert_close(result, expected)
    stacked = random((3, 4), "float64")
    assert_close(getattr(mpijax, name)(own(*stacked), axis=()), oracle(name)(stacked, axis=0))


@pytest.mark.extended
@on_ranks(shm(2))
@pytest.mark.parametrize("name", [*PLAIN, "logsumexp"])
def test_dtypes_promote_as_in_jax_numpy(name):
    data = [random((6,), d) for d in ("bool", "int8", "uint8", "bfloat16", "float16", "complex64")]
    expected = jax.jit(lambda: [oracle(name, jnp, jax.scipy.special)(x) for x in data])()
    result = getattr(mpijax, name)([uneven(x) for x in data])
    assert [x.dtype for x in result] == [x.dtype for x in expected]
    assert_close(result, expected, 2e-2)


@on_ranks(shm(2) + mpi(2))
def test_one_rank_retraces_alone():
    mean = jax.jit(mpijax.mean)
    assert mean(jnp.array(own([1.0], [2.0]))) == 1.5
    assert mean(jnp.array(own([1.0], [2.0, 6.0]))) == 3


@on_ranks(shm(3) + mpi(3))
def test_variance_survives_a_large_mean():
    x = (1000 + 0.01 * random((10_000,), "float64")).astype(np.float32)
    assert abs(mpijax.var(uneven(x), ddof=1) / x.astype(float).var(ddof=1) - 1) < 0.01
    assert mpijax.var(uneven(np.full(1001, 0.1, np.float32))) == 0


@on_ranks(shm(2))
def test_extremes_share_ties_and_keep_nan():
    x = jnp.array(own([5.0, 5.0], [5.0, 1.0]))
    assert_close(mpijax.grad(mpijax.max, replicated=False)(x), (x == 5) / 3)
    assert np.isnan(mpijax.min(jnp.array(own([1.0, np.nan, 3.0], [0.0]))))
    assert np.isnan(mpijax.max(jnp.array(own([complex(0, np.nan), 3], [4j]))))


@on_ranks(shm(2))
def test_bad_arguments_are_named():
    x = jnp.ones((2, 3))
    with pytest.raises(ValueError, match="axis=2 is out of range"):
        mpijax.mean(x, 2)
    with pytest.raises(ValueError, match="names an axis twice"):
        mpijax.mean(x, (0, -2))
    with pytest.raises(ValueError, match=r"where has shape \(2,\)"):
        mpijax.sum(x, where=jnp.ones(2, bool))
    with pytest.raises(TypeError, match="where must be boolean"):
        mpijax.sum(x, where=x)
    with pytest.raises(ValueError, match=r"b of shape \(2,\)"):
        mpijax.logsumexp(x, b=jnp.ones(2))


@pytest.mark.extended
@on_ranks(shm(3) + mpi(3), x64=True)
@pytest.mark.parametrize("name", ["argmax", "argmin", "any", "all"])
def test_indices_and_truths(name):
    data = [np.round(random((9, 4), d)) for d in ("float64", "complex64", "float16")]
    data += [random((9, 4), d) for d in ("bool", "int8", "int64", "uint64")]
    data[0][[4, 7], 1] = data[1][5, 2] = np.nan
    for axis in (None, 0):
        function = functools.partial(getattr(mpijax, name), axis=axis)
        assert_close(
            function([uneven(x) for x in data]), [getattr(np, name)(x, axis) for x in data]
        )
    assert collectives_in(function, data) == ["allreduce"]


@pytest.mark.extended
@on_ranks(shm(3), x64=True)
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_average_and_cov(dtype):
    x, w = 1e6 + random((12, 3), dtype), random((12,), "float64", 1) ** 2
    w[:4] = 0  # all of one rank's

    def results(module, cov, x, w):
        return (
            module.average(x, 0, weights=w),
            module.average(x),
            cov(x, w, 1),
            cov(x, None, 0),
            cov(x[:, 0], w, 0),
        )

    ours = functools.partial(
        results, mpijax, lambda x, w, ddof: mpijax.cov(x, weights=w, ddof=ddof)
    )
    theirs = functools.partial(results, jnp, lambda x, w, ddof: jnp.cov(x.T, aweights=w, ddof=ddof))
    expected = results(np, lambda x, w, ddof: np.cov(x, rowvar=False, aweights=w, ddof=ddof), x, w)
    assert_close(jax.jit(ours)(uneven(x), uneven(w)), expected, 1e-9)
    assert collectives_in(ours, x, w) == 5 * ["allreduce"]

    def loss(f):
        return lambda data: sum(jnp.sum(y.real + 2 * y.imag) for y in f(*data))

    data = x - 1e6, w + 1e-300  # jnp.cov takes the absolute value of its weights
    slopes = jax.jit(mpijax.grad(loss(ours), replicated=False))(jax.tree.map(uneven, data))
    assert_close(slopes, jax.tree.map(uneven, jax.jit(jax.grad(loss(theirs)))(data)), 1e-9)


@on_ranks(shm(2))
def test_counts_are_exact_or_raise():
    assert mpijax.mean(jnp.ones(own(2**24, 3)), where=jnp.array(True)) == 1
    assert mpijax.stats.chain_stats(jnp.ones((own(2**24, 1), 1))).count == 2**24 + 1
    assert mpijax.argmax(jnp.zeros(own(2**24, 2), bool).at[1].set(own(False, True))) == 2**24 + 1
    from mpijax._summaries import merging, records  # test_large.py has this with a real array

    with pytest.raises(jax.errors.JaxRuntimeError, match="2147483650 samples overflow int32"):
        merging.merge("count", None, records.BoundedCount.of(2**30 + 1))
    with pytest.raises(jax.errors.JaxRuntimeError, match="x has no entries on any rank"):
        mpijax.argmin(jnp.zeros(0))


@pytest.mark.extended
@on_ranks(shm(3))
def test_a_rank_without_samples_stays_in_a_batch():
    x, where = random((2, 6)), random((2, 6), bool) | (np.arange(6) == 4)

    def everything(x, where):
        masked = [getattr(mpijax, name)(x, where=where) for name in [*NAMES[:-2], "any"]]
        weights = where * 1.0
        plain = [
            mpijax.argmax(x + 1j),
            mpijax.average(x, weights=weights),
            mpijax.cov(x),
            mpijax.max(1j * x),
        ]
        return (
            masked,
            plain,
            mpijax.stats.importance_stats(x, x, where=where),
            mpijax.stats.psis(x, max_tail=5)[1],
        )

    x, where = uneven(x.T).T, uneven(where.T).T
    one_by_one = jax.jit(lambda: jax.lax.map(lambda lane: everything(*lane), (x, where)))
    assert_close(jax.jit(jax.vmap(everything))(x, where), one_by_one())
