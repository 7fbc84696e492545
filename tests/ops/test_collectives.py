"""Axes, dtypes, sizes and bad arguments of the collectives."""

import functools
import resource

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.catalogue import catalogue, chain
from harness.jobs import ALL_GPU_ROUTES, chunked, fake_gpu, mpi, on_ranks, shm
from harness.ranks import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    assert_close,
    assert_identical,
    compilations,
    everyones,
    mpijax,
    own,
    random,
)
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from jax import lax

EXOTIC = ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4", "uint2"]
MOVABLE = ["bool", *INTEGERS, *FLOATS, *COMPLEX, *EXOTIC]
MOVES = ["bcast", "allgather", "gather", "scatter", "alltoall", "shift", "open shift", "sendrecv"]
MOVES += ["allgatherv", "gatherv", "scatterv", "alltoallv", "send and recv"]


@pytest.mark.extended
@on_ranks(shm(3), x64=True)
@pytest.mark.parametrize("dtype", [*EXOTIC, "bool", "key"])
def test_data_moves_in_any_dtype(dtype):
    """Each result is compared with where the same call moves the entries' numbers."""
    size = mpijax.size()
    numbers = 1 + np.arange(size * size * 2.0).reshape(size, size, 2)
    table = (
        random((numbers.size + 1, 2), "uint32")
        if dtype == "key"
        else random((numbers.size + 1,), dtype)
    )
    table[0] = 0
    encode, decode = (
        (jax.random.wrap_key_data, jax.random.key_data) if dtype == "key" else (jnp.asarray,) * 2
    )
    entries = {name: catalogue()[name] for name in MOVES}
    moved = jax.jit(lambda x: {name: decode(e.call(encode(x))) for name, e in entries.items()})
    origins = jax.jit(lambda xs: {name: e.model(xs, mpijax.rank()) for name, e in entries.items()})
    expected = {name: table[np.asarray(each, int)] for name, each in origins(numbers).items()}
    assert_identical(moved(table[own(*numbers).astype(int)]), expected)


@on_ranks(mpi(2), x64=True)
def test_every_operation_through_mpi():
    check_every_operation(1)


@on_ranks(shm(2, 3) + mpi(2) + ALL_GPU_ROUTES, x64=True)
def test_every_operation_at_length():
    """Past a slot of shared memory, MPI's short messages, and the staging buffers."""
    check_every_operation(40_001)


@pytest.mark.extended
@on_ranks(chunked(3), x64=True)
def test_every_operation_past_the_limit_on_counts():
    # Each row is three chunks and a remainder. With thousands of chunks, the test would take
    # minutes on a library that never yields a shared core.
    before, mpijax.config.count_limit = mpijax.config.count_limit, 200_001
    check_every_operation(40_001)
    mpijax.config.count_limit = before


def check_every_operation(width):
    xs = everyones((mpijax.size(), width, 2), "float64").reshape(mpijax.size(), mpijax.size(), -1)
    entries = {name: entry for name, entry in catalogue().items() if name != "function"}
    ours = jax.jit(lambda x: {name: entry.call(x) for name, entry in entries.items()})
    model = jax.jit(lambda xs: {name: e.model(xs, mpijax.rank()) for name, e in entries.items()})
    assert_close(ours(own(*xs)), model(xs))


def pytrees():
    leaf = st.tuples(
        st.lists(st.sampled_from([0, 1, 3, 100]), max_size=2).map(tuple), st.sampled_from(MOVABLE)
    )
    leaf = leaf.map(lambda kind: jax.ShapeDtypeStruct(kind[0], jnp.dtype(kind[1])))
    keys = st.sampled_from("abc")
    return st.recursive(
        leaf, lambda t: st.lists(t, max_size=4) | st.dictionaries(keys, t), max_leaves=6
    )


@pytest.mark.extended
@on_ranks(shm(3) + chunked(3) + fake_gpu("staged"), x64=True)
def test_random_pytrees():
    rank, size = mpijax.rank(), mpijax.size()

    # Derandomised, and without shrinking, so that all ranks draw the same examples.
    @settings(
        max_examples=15,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(pytrees(), st.integers(0, size - 1))
    def check(kinds, root):
        xs = jax.tree.map(lambda kind: everyones((size, *kind.shape), kind.dtype), kinds)

        def each(select, tree=xs):
            return jax.tree.map(select, tree)

        def ours(x):
            exact = [leaf for leaf in jax.tree.leaves(x) if leaf.dtype.name in INTEGERS]
            peers = {"dest": (rank + 1) % size, "source": (rank - 1) % size}
            request = mpijax.iallreduce(exact)
            return (
                (mpijax.bcast(x, root), mpijax.allgather(x), mpijax.scatter(x, root)),
                (mpijax.alltoall(x), mpijax.shift(x, root), mpijax.sendrecv(x, **peers)),
                (mpijax.reduce_scatter(exact), mpijax.scan(exact, "max"), request.wait()),
            )

        exact = [leaf for leaf in jax.tree.leaves(xs) if leaf.dtype.name in INTEGERS]
        expected = (
            (each(lambda a: a[root]), xs, each(lambda a: a[root, rank])),
            (
                each(lambda a: a[:, rank]),
                each(lambda a: a[rank - root]),
                each(lambda a: a[rank - 1]),
            ),
            (
                each(lambda a: a[:, rank].sum(0, a.dtype), exact),
                each(lambda a: a[: rank + 1].max(0), exact),
                each(lambda a: a.sum(0, a.dtype), exact),
            ),
        )
        assert_identical(jax.jit(ours)(each(lambda a: a[rank])), expected)

    check()


@on_ranks(shm(2))
@pytest.mark.parametrize("tiled", [False, True])
def test_axes_are_those_of_jax_lax(tiled):
    xs = everyones((6, 3, 4) if tiled else (2, 3, 2))
    both = functools.partial

    def calls(allgather, reduce_scatter, alltoall, x):
        return (
            [allgather(x, axis=axis, tiled=tiled) for axis in (0, 1, 2)],
            [reduce_scatter(x, axis) for axis in (0, 2)],
            [
                alltoall(x, split_axis=a, concat_axis=b, tiled=tiled)
                for a in (0, 2)
                for b in (0, 1, 2)
            ],
        )

    ours = both(
        calls,
        mpijax.allgather,
        lambda x, a: mpijax.reduce_scatter(x, axis=a, tiled=tiled),
        mpijax.alltoall,
    )
    theirs = both(
        calls,
        both(lax.all_gather, axis_name="i"),
        lambda x, a: lax.psum_scatter(x, "i", scatter_dimension=a, tiled=tiled),
        both(lax.all_to_all, axis_name="i"),
    )
    expected = jax.tree.map(lambda y: own(*y), jax.jit(jax.vmap(theirs, axis_name="i"))(xs))
    assert_close(jax.jit(ours)(own(*xs)), expected)
    assert_close(mpijax.gather(own(*xs), 1, axis=2, tiled=tiled), own(0, 1) * expected[0][2])
    part = np.split(xs[0], 2, axis=-1)[mpijax.rank()]
    placeholder = own(xs[0], jax.ShapeDtypeStruct(xs[0].shape, xs.dtype))
    assert_close(mpijax.scatter(placeholder, axis=-1, tiled=tiled), part if tiled else part[..., 0])


@on_ranks(shm(3) + mpi(3))
def test_function_operators_fold_in_rank_order():
    larger = lambda a, b: jnp.where(abs(a) >= abs(b), a, b)  # noqa: E731
    assert mpijax.allreduce(own(-5, 3, 4), larger) == -5
    xs = everyones((3, 2))
    prefixes = [xs[0], chain(xs[0], xs[1]), chain(chain(xs[0], xs[1]), xs[2])]
    x, unit = own(*xs), jnp.array([1.0, 0.0])
    assert_close(mpijax.reduce(x, chain, 1), own(0, 1, 0) * prefixes[2])
    assert_close(mpijax.reduce_scatter(x, chain), own(*prefixes[2]))
    assert_close(mpijax.iallreduce(x, chain).wait(), prefixes[2])
    assert_close(mpijax.scan(x, chain), own(*prefixes))
    before = mpijax.scan(x, chain, exclusive=True, identity=unit)
    assert_close(before, own(np.tile(unit, (3, 1)), *prefixes))
    with pytest.raises(ValueError, match="needs identity="):
        mpijax.scan(x, chain, exclusive=True)
    with pytest.raises(TypeError, match="op must keep the shape and dtype"):
        mpijax.allreduce(x, lambda a, b: (a + b).sum())


@on_ranks(shm(2))
def test_an_exclusive_scan_starts_from_the_identity():
    for op, dtype, identity in [
        ("max", "int8", -128),
        ("min", "uint8", 255),
        ("max", "float32", -np.inf),
        ("prod", "complex64", 1),
        ("logaddexp", "bfloat16", -np.inf),
        ("land", "int32", 1),
        ("band", "int16", -1),
        ("min", "bool", True),
        ("min", "int4", 7),
        ("band", "uint4", 15),
    ]:
        result = mpijax.scan(jnp.ones((), dtype), op, exclusive=True)
        assert_identical(result, np.array(own(identity, 1), jnp.dtype(dtype)))
    assert mpijax.scan(own(1.0, 2.0), "mean") == own(1, 1.5)


@on_ranks(shm(3) + mpi(3))
def test_half_precision_accumulates_in_float32_in_every_reduction():
    x = jnp.full(3, own(256, 1, 1), jnp.bfloat16)
    assert mpijax.reduce_scatter(x) == mpijax.iallreduce(x).wait()[0] == 258
    assert mpijax.scan(x)[0] == own(256, 256, 258)
    assert mpijax.reduce(x)[0] == own(258, 0, 0)


@on_ranks(shm(2) + mpi(2))
def test_ragged_rows():
    assert mpijax.allgatherv(jnp.array(own([1], [2, 3])), [1, 2]).tolist() == [1, 2, 3]
    assert mpijax.allgatherv(jnp.zeros((0, 2)), (0, 0)).shape == (0, 2)
    whole = own(jnp.arange(3), jax.ShapeDtypeStruct((3,), jnp.int32))
    assert mpijax.scatterv(whole, np.array([1, 2])).tolist() == own([0], [1, 2])


@on_ranks(shm(2) + mpi(2))
def test_alltoallv_takes_new_counts_and_drops_nothing():
    x = jnp.array(own([1, 2, 3], [4, 5]))
    route = jax.jit(functools.partial(mpijax.alltoallv, capacity=own(3, 4)))

    def routed(*counts):
        return [part.tolist() for part in route(x, np.array(own(*counts)))]

    assert routed([1, 2], [2, 0]) == own([[1, 4, 5], [1, 2]], [[2, 3, 0, 0], [2, 0]])
    with compilations() as seen:
        with pytest.raises(
            jax.errors.JaxRuntimeError, match="rank 0 would receive 4 rows, more than its capacity"
        ):
            routed([3, 0], [1, 1])
        for bad in ([2, 1], [-1, 1]):
            with pytest.raises(jax.errors.JaxRuntimeError, match="send_counts of rank 1"):
                routed([0, 0], bad)
        assert routed([0, 0], [0, 1]) == own([[0, 0, 0], [0, 0]], [[4, 0, 0, 0], [0, 1]])
    assert not seen


@on_ranks(shm(2))
def test_zeros_off_the_root_cost_no_memory():
    x = jnp.ones(2**24).block_until_ready()
    unused = jax.jit(lambda x: own(mpijax.gather(x), None)).lower(x).compile().memory_analysis()

    def resident():
        with open("/proc/self/statm") as pages:
            return int(pages.read().split()[1]) * resource.getpagesize()

    before = resident()
    result = mpijax.gather(x).block_until_ready()
    if mpijax.rank() == 1:
        assert unused.temp_size_in_bytes + unused.output_size_in_bytes < 2**20
        assert resident() - before < x.nbytes / 4
    assert (result.shape, result.min(), result.max()) == ((2, 2**24), own(1, 0), own(1, 0))


@on_ranks(shm(2))
def test_bad_shapes_and_counts_are_named():
    x = jnp.ones(3)
    for call, kind, message in [
        (lambda: mpijax.scatter(x), ValueError, "axis=0 of x has length 3"),
        (lambda: mpijax.alltoall(x, tiled=True), ValueError, "split_axis=0 .* a multiple of"),
        (lambda: mpijax.allgather(x, axis=2), ValueError, "axis=2 is out of range"),
        (lambda: mpijax.gather(x, root=2), ValueError, "root=2 is not a rank"),
        (
            lambda: mpijax.scatter(jax.ShapeDtypeStruct((2,), "int32"), mpijax.rank()),
            TypeError,
            "the root's x",
        ),
        (lambda: mpijax.allgatherv(x, [3]), ValueError, "one entry for each of the 2 ranks"),
        (lambda: mpijax.allgatherv(x, [2, 2]), ValueError, r"needs 2 rows, as counts\["),
        (lambda: mpijax.scatterv(x, [4, -1]), ValueError, "counts=-1"),
        (lambda: jax.jit(mpijax.gatherv)(x, [3, 3]), TypeError, "alltoallv takes traced counts"),
        (
            lambda: mpijax.alltoallv(x, [1.0, 1.0], capacity=2),
            TypeError,
            "send_counts must be integers",
        ),
        (lambda: mpijax.alltoallv(x, [1, 1], capacity=-1), ValueError, "capacity=-1"),
    ]:
        with pytest.raises(kind, match=message):
            call()
