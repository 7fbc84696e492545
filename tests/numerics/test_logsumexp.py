"""The inputs on which logsumexp goes wrong elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from harness.jobs import mpi, on_ranks, shm
from harness.ranks import assert_close, mpijax, own, random, uneven

INF = np.inf


@on_ranks(shm(2) + mpi(2), x64=True)
@pytest.mark.parametrize(
    "a, value, gradient",
    [
        (([1000], [1000]), 1000 + np.log(2), ([0.5], [0.5])),
        (([], [3, 3]), 3 + np.log(2), ([], [0.5, 0.5])),
        (([-INF], [3, 3]), 3 + np.log(2), ([0], [0.5, 0.5])),
        (([-INF], [-INF, -INF]), -INF, ([0], [0, 0])),
        (([], []), -INF, ([], [])),
        (([0], [-50]), np.exp(-50), ([1], [np.exp(-50)])),
    ],
)
def test_value_and_gradient(a, value, gradient):
    both = jax.jit(mpijax.value_and_grad(mpijax.logsumexp, replicated=False))
    result, slope = both(jnp.array(own(*a), float))
    np.testing.assert_allclose(result, value, rtol=1e-14)
    np.testing.assert_allclose(slope, own(*gradient), rtol=1e-14)


@on_ranks(shm(2), x64=True)
def test_a_zero_factor_has_a_gradient_and_hides_its_entry():
    grad = mpijax.grad(lambda a, b: mpijax.logsumexp(a, b=b), (0, 1), replicated=False)
    b = own(3.0, 0.0)
    assert_close(jax.jit(grad)(0.0, b), (own(1.0, 0.0), 1 / 3))
    assert_close(mpijax.logsumexp(own(0.0, 900.0), b=b), np.log(3))
    assert_close(jax.jit(grad)(own(0.0, 900.0), b)[0], own(1.0, 0.0))


@on_ranks(shm(2), x64=True)
def test_signs():
    b = own(1.0, -3.0)
    assert_close(mpijax.logsumexp(0.0, b=b, return_sign=True), (np.log(2), -1))
    assert np.isnan(mpijax.logsumexp(0.0, b=b))
    assert mpijax.logsumexp(0.0, b=own(1.0, -1.0), return_sign=True) == (-INF, 0)
    a, b = jnp.array(own([0.0, -3.0], [0.0])), jnp.array(own([1.0, 1.0], [-1.0]))
    assert_close(mpijax.logsumexp(a, b=b), -3.0)


@on_ranks(shm(2), x64=True)
def test_a_masked_entry_changes_nothing():
    where = jnp.array([own(True, False)])
    for hidden in (900.0, np.nan):
        a = jnp.array([own(1.0, hidden)])
        both = mpijax.value_and_grad(lambda a: mpijax.logsumexp(a, where=where), replicated=False)
        assert_close(jax.jit(both)(a), (1.0, np.array([own(1.0, 0.0)])))
        assert mpijax.logmeanexp(a, where=where) == 1
        assert mpijax.softmax(a, where=where) == own(1, 0)
        assert mpijax.log_softmax(a, where=where) == own(0, -INF)


@on_ranks(shm(2))
def test_nan_and_infinity():
    a = jnp.array(own([np.nan, 1, INF, 1, INF], [1, np.nan, 1, INF, INF]))
    assert_close(mpijax.logsumexp(a, axis=()), np.array([np.nan, np.nan, INF, INF, INF]))


@on_ranks(shm(3), x64=True)
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_factors_match_scipy(dtype):
    a, b = 300 * random((12, 5), dtype), random((12, 5), dtype, seed=1)
    options = {"axis": 0, "keepdims": True, "return_sign": True}
    expected = scipy.special.logsumexp(a, b=b, **options)
    assert_close(mpijax.logsumexp(uneven(a), b=uneven(b), **options), expected, 1e-12)
