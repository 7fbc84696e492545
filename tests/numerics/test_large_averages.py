"""A weighted average of large arrays tries plain sums first, and stays right and linear."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import DEVICES, on_ranks, shm
from harness.meshes import mesh_of, put
from harness.ranks import assert_close, mpijax, own, random, uneven

pytestmark = pytest.mark.extended
ROWS = 30_000


@on_ranks(shm(2))
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_products_in_range_and_out_of_range(dtype):
    noise, spread = 2 + 2j + random((ROWS, 2), "complex128"), abs(random((ROWS,), "float64", 1))
    noise, first = noise if dtype == "complex64" else noise.real, np.arange(ROWS) < ROWS // 3
    # The plain products fit, underflow in part or altogether, or overflow alone or in their sum.
    cases = list(itertools.product([1e-30, 1e-8, 1, 1e6, 1e30], [1e-30, 1, 1e30, 1e36]))
    # The ranks take different branches, and a tiny weight meets a huge value.
    cases += [(1e10, np.where(first, 1e30, 1e25)), (np.array([1, 1e-30]), 1e-20)]
    cases += [(np.where(first, 1e30, 1e-30)[:, None], np.where(first, 1e-30, 1e30)), (0, 1)]
    for x_scale, w_scale in cases:
        x, w = (noise * x_scale).astype(dtype), np.float32(spread * w_scale)
        expected = np.average(x.astype(noise.dtype), 0, w.astype(float))
        found = mpijax.average(uneven(x), 0, weights=uneven(w))
        np.testing.assert_allclose(found, expected, rtol=1e-5)

    x, w = noise.astype(dtype), np.float32(spread)
    x[5] = np.inf, np.nan
    found = mpijax.average(uneven(x), 0, weights=uneven(w))
    assert found[0].real == np.inf and np.isnan(found[1])


@on_ranks(shm(2))
def test_transposes_and_gradients():
    x, w = random((ROWS,)), abs(random((ROWS,), seed=1))
    p = w / w.sum(dtype=float)

    def average(x):
        return mpijax.average(x, weights=uneven(np.float32(1e30) * w))

    def transposed(function):
        return jax.linear_transpose(function, uneven(x))(np.float32(own(0.25, 0.75)))[0]

    for found in (transposed(jax.jit(average)), jax.jit(lambda: transposed(average))()):
        assert_close(ROWS * found, ROWS * uneven(p))
    batch = jax.vmap(lambda x, w: mpijax.average(x, weights=w))
    both = np.stack([uneven(w), 1e30 * uneven(w)])
    (found,) = jax.linear_transpose(lambda x: batch(x, both), both)(jnp.full(2, 0.5))
    assert_close(ROWS * found, ROWS * np.stack([uneven(p)] * 2))

    gradient = mpijax.grad(lambda x, w: mpijax.average(x, weights=w), (0, 1), replicated=False)
    by_x, by_w = jax.jit(gradient)(uneven(x), uneven(w))
    assert_close((ROWS * by_x, w.sum() * by_w), (ROWS * uneven(p), uneven(x - p @ x)))


@on_ranks(DEVICES)
def test_a_batch_of_global_arrays_with_both_branches():
    x, w = 2 + random((2, 40_000)), abs(random((40_000,), seed=1)) * np.float32(1e20)
    x[1] *= 1e30
    mesh, average = mesh_of(), jax.vmap(lambda x, w: mpijax.average(x, weights=w), (0, None))
    found = jax.jit(average)(put(x, mesh, None, "i"), put(w, mesh, "i"))
    np.testing.assert_allclose(found, np.average(x.astype(float), 1, w.astype(float)), rtol=1e-5)
    (slopes,) = jax.linear_transpose(lambda x: average(x, put(w, mesh, "i")), x)(jnp.ones(2))
    np.testing.assert_allclose(slopes[1], w / w.sum(dtype=float), rtol=1e-5)
