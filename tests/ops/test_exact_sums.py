"""``exact=True``, against ``math.fsum`` and exact fractions."""

import functools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import fake_gpu, mpi, on_ranks, shm
from harness.ranks import assert_close, assert_identical, collectives_in, mpijax, random, uneven


def nearest(values):
    """The correctly rounded sum, in their dtype. ``fsum`` alone would round a float32 twice."""
    kind, exact = values.dtype.type, sum(map(Fraction, values.tolist()))
    guess = kind(math.fsum(values))
    around = [guess, *(np.nextafter(guess, kind(end)) for end in (-np.inf, np.inf))]
    return min(
        around, key=lambda y: (abs(Fraction(float(y)) - exact), y.view(f"u{y.itemsize}") & 1)
    )


def hard_columns(dtype, rows):
    info, rng = np.finfo(dtype), np.random.default_rng(rows)
    normal = rng.normal(size=rows)
    wide = np.ldexp(normal, rng.integers(info.minexp - info.nmant, info.maxexp - 20, rows))
    cancelling = rng.permutation(
        np.concatenate([wide[: rows // 2 - 1], -wide[: rows // 2 - 1], normal[:2]])
    )
    subnormal = rng.integers(-9, 99, rows) * float(info.smallest_subnormal)
    half, tiny = float(info.eps) / 2, float(info.smallest_subnormal)
    ties = [[1, half], [1, half, tiny], [-1, -half, tiny], [1 + 2 * half, half], [1, -1]]
    full = np.full(rows, 2 - 2 * half)
    columns = [normal, wide, cancelling, subnormal, full, -full, 0 * full]
    return np.stack(columns + [np.pad(np.array(t), (rows - len(t), 0)) for t in ties], 1).astype(
        dtype
    )


@on_ranks(shm(1, 3) + mpi(2) + fake_gpu("nccl"), x64=True)
@pytest.mark.parametrize("rows", [10, 9000])
def test_sums_and_means_are_correctly_rounded(rows):
    x = {dtype: hard_columns(dtype, rows) for dtype in ("float32", "float64")}
    expected = {dtype: np.array([*map(nearest, a.T)]) for dtype, a in x.items()}
    assert expected["float64"].tolist() == [*map(math.fsum, x["float64"].T)]
    assert_identical(mpijax.sum(jax.tree.map(uneven, x), 0, exact=True), expected)
    means = mpijax.mean(jax.tree.map(uneven, x), 0, exact=True)
    assert_identical(means, {dtype: total / rows for dtype, total in expected.items()})


@on_ranks(shm(3), x64=True)
def test_axes_masks_complex_numbers_and_integers():
    z, mask = random((7, 5000, 2), "complex128"), random((7, 5000, 2), bool, 1)
    mask[0] = True
    kept = np.where(mask, z, 0).transpose(1, 0, 2).reshape(5000, 14)
    expected = np.array([complex(math.fsum(row.real), math.fsum(row.imag)) for row in kept])
    options = {"where": uneven(mask), "exact": True, "keepdims": True}
    assert_identical(mpijax.sum(uneven(z), (2, 0), **options), expected[None, :, None])
    means = mpijax.mean(uneven(z), (2, 0), **options).ravel()
    assert_identical(means.imag, expected.imag / mask.sum((0, 2)))

    tree = {"n": np.arange(9), "x": np.array([1e30, 1, -1e30] * 3), "h": np.ones(9, jnp.bfloat16)}
    found = mpijax.sum(jax.tree.map(uneven, tree), exact=True)
    assert_identical(found, {"n": np.int64(36), "x": np.float64(3), "h": jnp.bfloat16(9)})
    for large in (np.array([2**24 + 1, -(2**24)], "int32"), np.array([-(2**62), 2**62 + 1])):
        assert mpijax.mean(uneven(large), exact=True) == 0.5
    for reduction in (mpijax.mean, mpijax.sum):
        assert collectives_in(functools.partial(reduction, exact=True), tree) == ["exact_sum"]
    with pytest.raises(TypeError, match="exact must be True or False"):
        mpijax.sum(1.0, exact="yes")


@on_ranks(shm(3) + mpi(2) + fake_gpu("nccl"), x64=True)
def test_integers_ride_with_floats():
    tree = {dtype: random((7, 3), dtype) for dtype in ("bool", "int8", "uint32", "int64")}
    tree |= {"many": np.ones((7, 5000)), "none": np.ones((7, 0), int)}
    expected, mine = jax.tree.map(lambda x: x.sum(0), tree), jax.tree.map(uneven, tree)

    def total(x, axis=0):
        return mpijax.sum(x, axis, exact=True)

    assert_identical(total(mine), expected)
    assert_identical(jax.vmap(total, 1)(mine["int8"]), expected["int8"])

    def beside_integers(x):
        return total([x, mine["int64"]])[0]

    x = np.ones(2)
    assert jax.grad(beside_integers)(x).tolist() == [mpijax.size()] * 2
    assert jax.linear_transpose(beside_integers, x)(1.0)[0].tolist() == [mpijax.size()] * 2


@on_ranks(shm(2))
def test_ranks_compare_the_keys():
    with pytest.raises(RuntimeError, match="mismatch"):
        mpijax.sum({"ab"[mpijax.rank()]: 1.0}, exact=True)
    mpijax.recover()


@on_ranks(shm(2), x64=True)
@pytest.mark.parametrize("rows", [4, 9000])
def test_infinities_nan_and_overflow(rows):
    for dtype in (np.float32, np.float64):
        top, inf, nan = np.finfo(dtype).max, np.inf, np.nan
        cases = [
            ([inf, 1], inf),
            ([top, -inf], -inf),
            ([inf, -inf], nan),
            ([1, nan], nan),
            ([top, top], inf),
            ([-top, -top], -inf),
        ]
        x = np.zeros((rows, len(cases) + 1), dtype)
        x[[0, -1], :-1] = np.transpose([ends for ends, _ in cases])
        x[:, -1] = np.repeat([top, -top], rows // 2)
        expected = [total for _, total in cases] + [0]
        np.testing.assert_array_equal(mpijax.sum(uneven(x), 0, exact=True), expected)
    assert np.isnan(mpijax.mean(x[:0], exact=True)) and mpijax.sum(x[:0], exact=True) == 0


@on_ranks(shm(3), x64=True)
def test_derivatives_and_batches():
    x, mask = random((6, 2), "complex128"), np.arange(6) != 2

    def loss(module, x, mask, **options):
        return (module.sum(x**2, **options) * module.mean(x**3, where=mask, **options)).real

    def derivatives(gradient, x):
        return jax.jit(jax.vmap(lambda x: jax.jvp(gradient, (x,), (x * x,)), 1, 1))(x)

    ours = mpijax.grad(lambda x: loss(mpijax, x, uneven(mask), exact=True), replicated=False)
    expected = derivatives(jax.grad(lambda x: loss(jnp, x, mask)), x)
    assert_close(derivatives(ours, uneven(x)), jax.tree.map(uneven, expected), 1e-12)
