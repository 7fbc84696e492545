"""Transposes of the reductions that are linear, and gradients at the ends of float32's range."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import on_ranks, shm
from harness.ranks import assert_close, collectives_in, mpijax, own, random, uneven

pytestmark = pytest.mark.extended

LINEAR = {
    "sum": lambda m, x, w: m.sum(x, 0, where=w[:, None] > 0),
    "mean": lambda m, x, w: m.mean(x, 0),
    "masked mean": lambda m, x, w: m.mean(x, 0, where=w[:, None] > 0),
    "average": lambda m, x, w: m.average(x, 0, weights=w),
    "batched average": lambda m, x, w: jax.vmap(lambda y: m.average(y, weights=w), 1)(x),
}


@on_ranks(shm(3))
@pytest.mark.parametrize("name", LINEAR)
def test_linear_transpose_gives_the_adjoint(name):
    x, w = random((6, 2)), np.float32([1, 0, 3, 40, 0, 6]) * np.float32(1e30)
    cotangents = random((3, 2), seed=1)

    def reference(x):
        return LINEAR[name](jnp, x, w / np.float32(1e30))

    def function(x):
        return LINEAR[name](mpijax, x, uneven(w))

    def transposed(function, cotangent):
        return jax.linear_transpose(function, uneven(x))(cotangent)[0]

    expected = uneven(jax.jit(jax.linear_transpose(reference, x))(cotangents.sum(0))[0])
    assert_close(transposed(jax.jit(function), own(*cotangents)), expected)
    assert_close(jax.jit(functools.partial(transposed, function))(own(*cotangents)), expected)
    assert collectives_in(function, uneven(x)) == ["allreduce"]


@on_ranks(shm(2))
def test_gmres_with_a_mean():
    def solve(b):
        operator = lambda v: 2 * v + mpijax.mean(v[None], 0)  # noqa: E731
        return jax.scipy.sparse.linalg.gmres(operator, b, restart=2)[0]

    b = random((3,))
    value, slopes = jax.jit(jax.value_and_grad(lambda b: solve(b).sum()))(b)
    assert_close((value, slopes), (b.sum() / 3, np.full(3, 1 / 3)))
    transposed = jax.linear_transpose(lambda v: mpijax.mean({"a": v[None], "b": v}, 0), b)
    assert_close(transposed({"a": b, "b": np.float32(3)})[0], b + 1)


def _statistics():
    """Each with the power of the data's scale that its value has."""
    stats = mpijax.stats
    return {
        "var": (2, lambda x, w: mpijax.var(x, where=w > 0)),
        "std": (1, lambda x, w: mpijax.std(x, ddof=1)),
        "average": (1, lambda x, w: mpijax.average(x, weights=w)),
        "cov": (2, lambda x, w: mpijax.cov(x, weights=w)),
        "moments": (2, lambda x, w: stats.Moments.of(x, w).update(2 * x, w).allreduce().variance),
        "r_hat": (0, lambda x, w: stats.rhat(x[None], "split")),
        "mcse": (1, lambda x, w: stats.mcse(x[None])),
        "importance": (1, lambda x, w: stats.importance_stats(jnp.cos(jnp.arange(12.0)), x)[4]),
    }


@on_ranks(shm(2), limit=120)
@pytest.mark.parametrize(
    "name", ["var", "std", "average", "cov", "moments", "r_hat", "mcse", "importance"]
)
def test_gradients_scale_with_the_data_and_the_weights(name):
    power, function = _statistics()[name]
    x, w = random((12,), seed=mpijax.rank()), abs(random((12,), seed=2 + mpijax.rank()))
    w[3] = 0
    slopes = jax.jit(jax.grad(function, (0, 1)))
    by_x, by_w = (np.asarray(each, float) for each in slopes(x, w))
    assert np.isfinite([by_x, by_w]).all() and by_x.any()
    for a in (2.0**-100, 2.0**-50, 2.0**50, 2.0**100):
        for b in (2.0**-100, 1, 2.0**100):
            found = [
                np.asarray(each, float) for each in slopes(x * np.float32(a), w * np.float32(b))
            ]
            assert_close(found[0] / a ** (power - 1), by_x, 1e-5)
            if 1e-31 < a**power < 1e31 and 1e-31 < a**power / b < 1e31:  # both are in range
                assert_close(found[1] * b / a**power, by_w, 1e-5)


@on_ranks(shm(2))
def test_logsumexp_takes_factors_of_any_size():
    a, b = np.float32(own([0], [-100, -1])), np.float32(own([1e-30], [1e30, 1e-30]))
    both = jax.jit(mpijax.value_and_grad(lambda a, b: mpijax.logsumexp(a, b=b), replicated=False))
    assert_close(both(a, b), (np.log(1e30) - 100, np.array(own([0], [1, 0]))))
    for size in (1e-30, 1e30):
        slopes = both(np.float32(own([0], [-2, -2])), np.full_like(b, size))[1]
        assert_close(slopes, np.exp(own([0], [-2, -2])) / (1 + 2 * np.exp(-2)))


@on_ranks(shm(2))
def test_a_sample_without_weight_may_be_of_any_size():
    x, w = np.float32([1e-15, 1e30, own(2e-15, 4e-15)]), np.float32([1, 0, 1])
    value, slopes = jax.jit(jax.value_and_grad(lambda x: mpijax.cov(x, weights=w)))(x)
    assert_close(float(value) / 2e-30, 1.0, 1e-5)
    assert np.isfinite(slopes).all()


@on_ranks(shm(3))
def test_tied_samples_share_the_gradient_of_quantiles():
    x = np.float32([[3, 1, 1, 0, 1, 5], [0, 1, 2, 3, 4, 5]]).T

    def loss(x):
        return jnp.sum(mpijax.stats.quantile(x, [0.2, 0.4, 0.9], 0) * np.float32([[1], [2], [4]]))

    expected = np.float32([[2, 1, 1, 0, 1, 2], [0, 1, 2, 0, 2, 2]]).T
    assert_close(jax.jit(mpijax.grad(loss, replicated=False))(uneven(x)), uneven(expected))


@on_ranks(shm(1))
def test_the_gradient_of_many_quantiles_takes_a_few_times_the_data():
    x = jax.ShapeDtypeStruct((10**6,), "float32")
    slopes = jax.jit(jax.grad(lambda x: mpijax.stats.quantile(x, np.linspace(0, 1, 100)).sum()))
    assert slopes.lower(x).compile().memory_analysis().temp_size_in_bytes < 8 * 4 * x.size
