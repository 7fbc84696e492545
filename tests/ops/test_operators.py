"""The values that reductions give: every operator and dtype, and the awkward inputs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import fake_gpu, hosts, mpi, on_ranks, shm
from harness.ranks import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    MPI,
    assert_close,
    assert_identical,
    assert_same_on_all_ranks,
    everyones,
    mpijax,
    own,
)

EXACT = ["bool", *INTEGERS]
INEXACT = FLOATS + COMPLEX
OPERATORS = {
    "sum": (np.add, EXACT + INEXACT),
    "mean": (np.add, INEXACT),
    "prod": (np.multiply, EXACT + INEXACT),
    "max": (np.maximum, EXACT + INEXACT),
    "min": (np.minimum, EXACT + INEXACT),
    "logaddexp": (lambda a, b: np.log(np.exp(a) + np.exp(b)), INEXACT),
    "land": (np.logical_and, EXACT),
    "lor": (np.logical_or, EXACT),
    "lxor": (np.logical_xor, EXACT),
    "band": (np.bitwise_and, EXACT),
    "bor": (np.bitwise_or, EXACT),
    "bxor": (np.bitwise_xor, EXACT),
}
TWO = shm(2) + mpi(2)


def fold(op, stacked):
    wide = stacked.astype(np.float32) if stacked.dtype.name in FLOATS[:2] else stacked
    result = functools.reduce(
        OPERATORS[op][0], wide != 0 if op in ("land", "lor", "lxor") else wide
    )
    return (result / len(stacked) if op == "mean" else result).astype(stacked.dtype)


@on_ranks(shm(1, 2, 3) + mpi(3) + hosts(4), x64=True)
@pytest.mark.parametrize("op", OPERATORS)
def test_every_dtype_matches_numpy(op):
    data = {dtype: everyones((1003,), dtype) for dtype in OPERATORS[op][1]}
    for dtype in set(data) & set(INTEGERS):
        data[dtype][:, ::3] *= everyones((335,), bool)  # zeros, for the logical operators
    result = mpijax.allreduce({dtype: own(*x) for dtype, x in data.items()}, op)
    assert_same_on_all_ranks(result)
    for dtype, x in data.items():
        assert result[dtype].dtype == x.dtype
        if dtype in EXACT or op in ("max", "min"):
            assert_identical(result[dtype], fold(op, x))
        else:
            roundings = 1 if dtype in FLOATS[:2] else 200
            assert_close(result[dtype], fold(op, x), roundings * float(jnp.finfo(dtype).eps))


@on_ranks(TWO, x64=True)
@pytest.mark.parametrize("dtype", COMPLEX)
def test_complex_products_are_not_fused(dtype):
    """A fused multiply-add would make the bits depend on the operands' order, and on the CPU."""
    a, b = everyones((1003,), dtype)
    product = np.asarray(mpijax.allreduce(own(a, b), "prod"))
    assert_identical(product.real, a.real * b.real - a.imag * b.imag)
    assert_identical(product.imag, a.real * b.imag + a.imag * b.real)


@on_ranks(TWO)
@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_half_precision_rounds_as_numpy_does_for_every_bit_pattern(dtype):
    every = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
    x = np.stack([every, np.random.default_rng(0).permutation(every)])
    for op in ("sum", "prod", "mean"):
        with np.errstate(all="ignore"):
            expected = fold(op, x).astype(np.float32)
        result = np.asarray(mpijax.allreduce(own(*x), op), np.float32)
        # XLA flushes the subnormals of float32, which are those of bfloat16 too.
        normal = ~(np.abs([*x.astype(np.float32), expected]) < 2.0**-125).any(0)
        kept = normal if dtype == "bfloat16" else slice(None)
        np.testing.assert_array_equal(result[kept], expected[kept])


@on_ranks(TWO)
def test_complex_numbers_are_reduced_whole():
    x = own(1 + 5j, 2 + 0j)
    results = [complex(mpijax.allreduce(x, op)) for op in ("max", "min", "prod", "sum")]
    assert results == [2 + 0j, 1 + 5j, 2 + 10j, 3 + 5j]
    assert mpijax.allreduce(own(1 + 5j, 1 + 7j), "max") == 1 + 7j


@on_ranks(TWO, x64=True)
@pytest.mark.parametrize("op", ["max", "min"])
def test_nan_wins_from_either_rank(op):
    values = [own(np.nan, 2), own(2, np.nan)]
    x = [np.full(n, v, jnp.dtype(d)) for n in (1, 1003) for v in values for d in INEXACT]
    x.append(np.array([own(complex(0, np.nan), 2), own(-2, complex(0, np.nan))]))
    result = mpijax.allreduce(x, op)
    assert all(np.isnan(np.asarray(leaf).astype(complex)).all() for leaf in result)
    assert_same_on_all_ranks(result)


@on_ranks(TWO, x64=True)
def test_negative_zero_is_below_zero():
    x = [np.array(own([0.0, -0.0], [-0.0, 0.0]) * 50, jnp.dtype(dtype)) for dtype in FLOATS]
    assert_identical(mpijax.allreduce(x, "max"), [np.zeros_like(leaf) for leaf in x])
    assert_identical(mpijax.allreduce(x, "min"), [-np.zeros_like(leaf) for leaf in x])


@on_ranks(TWO, x64=True)
def test_integers_keep_their_sign_and_wrap():
    x = np.uint64(own(2**63 + 1, 3))
    assert int(mpijax.allreduce(x, "min")) == 3
    assert int(mpijax.allreduce(x, "max")) == 2**63 + 1
    assert_identical(mpijax.allreduce(np.full(1003, 100, np.int8)), np.full(1003, -56, np.int8))
    assert mpijax.allreduce(jnp.array(7, jnp.int4)) == jnp.array(-2, jnp.int4)


@on_ranks(shm(3) + mpi(3))
@pytest.mark.parametrize("length", [1, 100_000])
def test_half_precision_accumulates_in_float32(length):
    x = jnp.full(length, own(256, 1, 1), jnp.bfloat16)
    assert_identical(mpijax.allreduce(x), jnp.full(length, 258, jnp.bfloat16))
    large = jnp.full(length, 60000, jnp.float16)
    assert_identical(mpijax.allreduce(large, "mean"), large)


@on_ranks(TWO)
def test_logaddexp_of_infinities():
    x = jnp.array(own([-np.inf, -np.inf, np.inf, 1000], [-np.inf, 2, np.inf, 1000]))
    assert_close(mpijax.allreduce(x, "logaddexp"), np.array([-np.inf, 2, np.inf, 1000 + np.log(2)]))


@on_ranks(shm(2))
def test_mpi4py_constants_name_the_same_operators():
    x = own(*everyones((9,), "int32"))
    for name in sorted(set(OPERATORS) - {"mean", "logaddexp"}):
        assert_identical(mpijax.allreduce(x, getattr(MPI, name.upper())), mpijax.allreduce(x, name))


@on_ranks(shm(2))
def test_bad_operators_and_dtypes_raise_while_tracing():
    for op, dtype in [
        ("land", "float32"),
        ("band", "complex64"),
        ("mean", "int32"),
        ("logaddexp", "bool"),
        ("sum", "float8_e4m3fn"),
        ("sum", jax.random.key(0).dtype),
    ]:
        with pytest.raises(TypeError, match=f"op='{op}' cannot reduce x of dtype"):
            jax.eval_shape(functools.partial(mpijax.allreduce, op=op), jnp.zeros(2, dtype))
    for op in ("median", MPI.MAXLOC, 3):
        with pytest.raises(ValueError, match="op=.* is not an operator"):
            mpijax.allreduce(1.0, op)


@on_ranks(fake_gpu("nccl"), x64=True)
@pytest.mark.parametrize("op", ["sum", "prod", "max", "min"])
def test_nccl_gets_only_what_it_does_our_way(op):
    data = [everyones((9,), dtype) for dtype in EXACT + ["float32", "float64", "complex64"]]
    data[-2][1, 0] = data[-3][2, 0] = np.nan
    one_by_one = jax.jit(lambda xs: [mpijax.allreduce(x, op) for x in xs])
    assert_close(one_by_one([own(*x) for x in data]), [fold(op, x) for x in data])
