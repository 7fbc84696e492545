"""Programs written for JAX's sharding, with XLA's collectives on our transports, against NumPy."""

import itertools
import math
import re
import resource
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import on_ranks, sharded
from harness.ranks import assert_close, assert_identical, assert_same_on_all_ranks, mpijax, random
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

TWO, FOUR = sharded(2), sharded(4)
ON_HOSTS = sharded(4, hosts=2)
EVERYWHERE = sharded(1, 2, 3, 4) + sharded(3, shm=0) + sharded(4, nodes="0,1,0,0") + ON_HOSTS


def mesh_of(order=None, **axes):
    devices = np.array(jax.devices())[list(order or range(mpijax.size()))]
    return Mesh(devices.reshape(list(axes.values()) or [-1]), tuple(axes) or ("i",))


def spread(x, mesh, *spec):
    return jax.make_array_from_callback(x.shape, NamedSharding(mesh, P(*spec)), x.__getitem__)


def assert_shard_is(y, expected):
    (shard,) = y.addressable_shards
    assert_close(shard.data, np.asarray(expected)[shard.index])


def mapped(function, mesh):
    """``function`` of each process's row of an array that has one for each."""
    each = P(mesh.axis_names)

    def on_row(x):
        return jax.tree.map(lambda y: y[None], function(x[0]))

    program = jax.jit(
        jax.shard_map(on_row, mesh=mesh, in_specs=each, out_specs=each, check_vma=False)
    )
    return lambda xs: program(spread(xs, mesh, *each))


def all_five(x, axis):
    size = lax.axis_size(axis)
    moved = {
        "gather": lax.all_gather(x, axis),
        "all to all": lax.all_to_all(x, axis, 0, 0),
        "ring": lax.ppermute(x, axis, [(i, (i + 1) % size) for i in range(size)]),
        "one pair": lax.ppermute(x, axis, [(size - 1, 0)]),
    }
    if x.dtype == bool:
        return moved | {"any": lax.pmax(x, axis)}
    return moved | {"sum": lax.psum(x, axis), "scatter": lax.psum_scatter(x, axis)}


def all_five_in_numpy(xs):
    """The first axis of ``xs`` runs over the processes of one group."""
    first = np.zeros_like(xs)
    first[0] = xs[-1]
    moved = {
        "gather": np.stack([xs] * len(xs)),
        "all to all": xs.swapaxes(0, 1),
        "ring": np.roll(xs, 1, 0),
        "one pair": first,
    }
    if xs.dtype == bool:
        return moved | {"any": np.stack([xs.any(0)] * len(xs))}
    total = xs.sum(0, xs.dtype)
    return moved | {"sum": np.stack([total] * len(xs)), "scatter": total}


def check_all_five(mesh, axis, dtype="float32", length=3):
    """Small integers, whose sums are exact in any dtype."""
    shape, at = mesh.devices.shape, mesh.axis_names.index(axis)
    xs = random((mesh.size, shape[at], length), "uint8") % 16
    xs = (xs + 1j * xs[::-1] if "complex" in dtype else xs % 2 if dtype == "bool" else xs).astype(
        dtype
    )
    if jax.local_devices()[0] not in mesh.devices:
        return
    results = mapped(lambda x: all_five(x, axis), mesh)(xs)
    place = list(mesh.devices.flat).index(jax.local_devices()[0])
    (group,) = (
        g
        for g in np.moveaxis(np.arange(mesh.size).reshape(shape), at, -1).reshape(-1, shape[at])
        if place in g
    )
    expected = {
        name: y[list(group).index(place)] for name, y in all_five_in_numpy(xs[group]).items()
    }
    assert_identical({name: y.addressable_data(0)[0] for name, y in results.items()}, expected)


@pytest.mark.extended
@on_ranks(EVERYWHERE)
@pytest.mark.parametrize("length", [3, 100_001])
def test_the_five_collectives(length):
    assert (jax.process_index(), jax.process_count()) == (mpijax.rank(), mpijax.size())
    check_all_five(mesh_of(), "i", length=length)


@on_ranks(TWO)
def test_blocks_so_large_that_mpi_moves_them():
    check_all_five(mesh_of(), "i", length=2**20 + 1)


@on_ranks(TWO, x64=True)
@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "int64", "bfloat16", "float64", "complex64", "complex128"]
)
def test_dtypes(dtype):
    check_all_five(mesh_of(), "i", dtype)


@on_ranks(TWO + FOUR)
@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_floats_are_reduced_in_float32_and_rounded_once(dtype):
    """XLA combines the two sums into one all-reduce of a tuple."""
    size = mpijax.size()
    xs = (random((size, size, 50), "uint8") / 8 - 16).astype(dtype)

    def reductions(x):
        extremes = lax.pmax(x, "i"), lax.pmin(x, "i")
        return lax.psum((x, x[0, 0]), "i"), extremes, lax.psum_scatter(x, "i")

    results = mapped(reductions, mesh_of())(xs)
    wide = xs.astype(np.float32)
    total = wide.sum(0)
    expected = (total, total[0, 0]), (wide.max(0), wide.min(0)), total[mpijax.rank()]
    assert_identical(
        jax.tree.map(lambda y: y.addressable_data(0)[0], results),
        jax.tree.map(lambda y: y.astype(dtype), expected),
    )
    check_all_five(mesh_of(x=size // 2, y=2), "y", dtype)


@on_ranks(FOUR)
def test_a_float16_sum_may_overflow_on_the_way():
    xs = np.array([60000, 60000, -60000, -59968], np.float16)
    assert_shard_is(mapped(lambda x: lax.psum(x, "i"), mesh_of())(xs), [32] * 4)


@on_ranks(TWO)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_gather_keeps_every_bit_pattern_of_float16(axis):
    bits = np.arange(2**16, dtype=np.uint16).reshape(2, 128, 256)
    gather = mapped(lambda x: lax.all_gather(x, "i", axis=axis, tiled=True), mesh_of())
    gathered = np.asarray(gather(bits.view(np.float16)).addressable_data(0))[0]
    assert_identical(gathered.view(np.uint16), np.concatenate(bits, axis))


@on_ranks(FOUR)
def test_the_compilers_own_float16_collectives_in_a_loop_with_a_donated_argument():
    """All values are small integers, so the order of the additions does not matter."""
    mesh, x = mesh_of(x=2, y=2), (random((8, 8), "uint8") % 8).astype(np.float16)
    weights = (np.arange(64).reshape(8, 8) % 3).astype(np.float16)

    def step(y):
        return (y.max(0) + (y * weights).sum(1, y.dtype)[:, None] + y.T + y @ weights) % 8

    def program(y):
        looped = lax.fori_loop(0, 3, lambda _, y: step(y), y)
        return looped, looped

    split, whole = NamedSharding(mesh, P("x", "y")), NamedSharding(mesh, P())
    argument = spread(x, mesh, "x", "y")
    compiled = jax.jit(program, out_shardings=(split, whole), donate_argnums=0)
    compiled = compiled.lower(argument).compile()
    assert re.search(r"u16\[\S+ all-gather\(", compiled.as_text())
    for y in compiled(argument):
        assert_shard_is(y, step(step(step(x))))
    if jax.__version_info__ >= (0, 12, 2):
        assert argument.is_deleted()
    else:  # The program gives up the donation, so its loop must not overwrite the argument.
        assert_shard_is(argument, x)


@on_ranks(TWO)
def test_a_float16_collective_updates_a_mutable_array():
    x = np.arange(8, dtype=np.float16).reshape(2, 4)
    ref = jax.new_ref(spread(x, mesh_of(), "i"))

    @jax.jit
    def add_largest(ref):
        ref[...] += ref[...].max(0)

    for _ in range(2):
        add_largest(ref)
        x = x + x.max(0)
    assert_shard_is(ref[...], x)


@on_ranks(sharded(3) + sharded(3, shm=0))
def test_max_and_min_keep_nan_and_all_get_the_same_bits():
    xs = random((3, 999))
    xs[[0, 1, 2], [0, 1, 2]] = np.nan
    results = mapped(lambda x: (lax.pmax(x, "i"), lax.pmin(x, "i"), lax.psum(x, "i")), mesh_of())(
        xs
    )
    own = [y.addressable_data(0)[0] for y in results]
    assert_close(own, [xs.max(0), xs.min(0), xs.sum(0)])
    assert_same_on_all_ranks(own)


@pytest.mark.extended
@on_ranks(FOUR + sharded(4, nodes="0,1,0,0") + ON_HOSTS)
def test_meshes_of_any_shape_and_order_and_on_some_processes():
    """In the second mesh, ranks 0 and 1 have their group from the first, and the others do not."""
    for order in [(0, 1, 2, 3), (0, 1, 3, 2), (3, 0, 2, 1)]:
        for axis in "yx":
            check_all_five(mesh_of(order, x=2, y=2), axis)
    check_all_five(mesh_of((2, 0, 3, 1), x=1, y=4), "x")
    check_all_five(mesh_of((3, 1, 2)), "i")
    check_all_five(mesh_of((0, 3)), "i")


@on_ranks(FOUR + ON_HOSTS)
def test_the_compilers_own_collectives_and_first_use_in_a_loop():
    mesh, x = mesh_of((1, 3, 0, 2), x=2, y=2), random((8, 8)) / 3
    specs = [P("x", "y"), P("y", "x"), P(("y", "x")), P(None, ("x", "y")), P("y"), P()]

    def program(x):
        def step(total, _):
            return total + jnp.tanh(total @ x).sum(0), None

        looped = lax.while_loop(lambda y: abs(y).max() < 50, lambda y: 2 * y, x)
        moved = [
            lax.with_sharding_constraint(lax.with_sharding_constraint(x, a) + 1, b)
            for a, b in pairs
        ]
        return lax.scan(step, x, length=3)[0], looped, moved

    pairs = list(itertools.permutations([NamedSharding(mesh, spec) for spec in specs], 2))
    scanned, looped, moved = jax.jit(program)(spread(x, mesh, "x", "y"))
    expected = x
    for _ in range(3):
        expected = expected + np.tanh(expected @ x).sum(0)
    assert_shard_is(scanned, expected)
    assert_shard_is(looped, x * 2 ** math.ceil(math.log2(50 / abs(x).max())))
    for y in moved:
        assert_shard_is(y, x + 1)


@on_ranks(TWO + sharded(3, shm=0))
def test_our_own_calls_go_between_sharded_programs():
    """The sharded program is slow on one rank, so the next call could overtake it."""
    size, mesh = mpijax.size(), mesh_of()

    def slow_sum(matrix):
        rounds = 10 * lax.axis_index("i")
        return lax.psum(
            1 + 0 * lax.fori_loop(0, rounds, lambda _, m: jnp.cos(m @ m), matrix)[0, 0], "i"
        )

    program, matrices = mapped(slow_sum, mesh), np.ones((size, 200, 200), np.float32)
    ways = [mpijax.allreduce, mpijax.jit(mpijax.allreduce), jax.jit(mpijax.allreduce)]
    for ours in 2 * ways:
        theirs = program(matrices)
        assert (ours(100.0), theirs.addressable_data(0)[0]) == (100 * size, size)
    theirs = program(matrices)
    with mpijax.world().split(0) as comm:
        assert mpijax.allreduce(1, comm=comm) == theirs.addressable_data(0)[0]

    x = random((size * 4, 50))
    shard = spread(x, mesh, "i").addressable_data(0)
    with jax.set_mesh(mesh):  # as NetKet does for the whole program
        mean, spread_of_all = mpijax.stats.chain_stats(shard).mean, mpijax.jit(mpijax.var)(shard)
    assert_close((mean, spread_of_all), (x.mean(), x.var()))


@pytest.mark.extended
@on_ranks(TWO + sharded(4, nodes="0,1,0,0"))
def test_no_memory_grows_with_the_message():
    size, mesh, mebibytes = mpijax.size(), mesh_of(), 128

    def peak():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    x = jax.jit(
        lambda: jnp.ones((size, size, mebibytes * 2**18 // size)),
        out_shardings=NamedSharding(mesh, P("i")),
    )()
    before = x.block_until_ready() is not None and peak()
    for call, part in [
        (lambda x: lax.psum_scatter(x[0], "i")[None], 1 / size),
        (lambda x: lax.psum(x, "i"), 1),
    ]:
        y = jax.jit(
            jax.shard_map(call, mesh=mesh, in_specs=P("i"), out_specs=P("i"), check_vma=False)
        )(x)
        assert y.addressable_data(0).min() == y.addressable_data(0).max() == size
        assert peak() - before < part * mebibytes + 80
        del y


@on_ranks(TWO)
def test_what_xla_cannot_send_is_refused_when_it_is_compiled():
    def compile_for(call, length, dtype):
        program = jax.shard_map(
            call, mesh=mesh_of(), in_specs=P("i"), out_specs=P("i"), check_vma=False
        )
        jax.jit(program).lower(jax.ShapeDtypeStruct((2, length), dtype)).compile()

    with pytest.raises(OverflowError, match="all-reduce has 4294967297 elements"):
        compile_for(lambda x: lax.psum(x, "i"), 2**32 + 1, "int8")
    with pytest.raises(OverflowError, match="collective-permute has 2147483648 bytes"):
        compile_for(lambda x: lax.ppermute(x, "i", [(0, 1)]), 2**29, "float32")
    compile_for(lambda x: lax.all_gather(x, "i"), 2**31 - 1, "int8")


@pytest.mark.extended
@on_ranks(sharded(3))
def test_a_slow_reader_of_one_permutation_is_no_deadlock_in_the_next():
    """Rank 0's mailbox is full of what rank 2 has not read, and rank 1 waits for rank 0."""
    to_last, to_next = (
        mapped(lambda x, dest=dest: lax.ppermute(x, "i", [(0, dest)]), mesh_of()) for dest in (2, 1)
    )
    xs = random((3, 2**16))
    for delay in (0, 3.5):
        time.sleep(delay * (mpijax.rank() == 2))
        first, second = to_last(xs), to_next(xs)
        assert_shard_is(first + second, [0 * xs[0], xs[0], xs[0]])


@on_ranks(sharded(3))
def test_a_mismatch_and_a_timeout_are_errors():
    """On groups of their own, since a group is not used again after that."""
    with pytest.raises(Exception, match=r"mismatch.*\n.*all-reduce\(float32\[\d\], op=sum\)"):
        xs = np.ones((3, 2 + (mpijax.rank() == 1)), np.float32)
        mapped(lambda x: lax.psum(x, "i"), mesh_of((2, 1, 0)))(xs).block_until_ready()

    mpijax.config.timeout = 0.5
    if mpijax.rank() != 1:
        with pytest.raises(
            Exception, match=r"timed out .* all-reduce.* for rank 0 \(world rank 1\)"
        ):
            mapped(lambda x: lax.psum(x, "i"), mesh_of((1, 2, 0)))(np.ones(3)).block_until_ready()
    mpijax.config.timeout = 0
    assert mpijax.allreduce(1) == 3


@pytest.mark.extended
@on_ranks(sharded(2, FRESH=1))
def test_calls_of_the_two_kinds_never_pair_up():
    """In a job of its own, since the communicators of all ranks are not used again."""
    program = mapped(lambda x: lax.psum(x, "i"), mesh_of())
    program(np.ones(2, np.float32)).block_until_ready()
    with pytest.raises(Exception, match=r"deadlock.*\n.*all-reduce.*\n.*allreduce"):
        jax.block_until_ready(
            mpijax.allreduce(1.0) if mpijax.rank() else program(np.ones(2, np.float32))
        )
