"""Inside shard_map and pmap the shards are the ranks, and the collectives are XLA's own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.catalogue import catalogue, chain
from harness.jobs import DEVICES, on_ranks, sharded
from harness.meshes import mesh_of, per_shard, put, whole
from harness.ranks import assert_close, assert_identical, mpijax, random
from jax.sharding import PartitionSpec as P

ONLY_MPI = {"allgatherv", "gatherv", "scatterv", "alltoallv", "sendrecv", "send and recv"}
extended = pytest.mark.extended


def calls_and_models(mesh, names="i", **options):
    """Two functions of all shards' stacked operands: every operation, and the model of each."""
    entries = {}

    def calls(x):
        entries.update({k: v for k, v in catalogue(names).items() if k not in ONLY_MPI})
        return {name: entry.call(x) for name, entry in entries.items()}

    def models(xs):
        return {n: jnp.stack([e.model(xs, r) for r in range(len(xs))]) for n, e in entries.items()}

    return per_shard(calls, mesh, names, **options), models


def with_derivatives(function):
    def loss(xs):
        return sum(jnp.sin(y + i).sum() for i, y in enumerate(jax.tree.leaves(function(xs))))

    return jax.jit(lambda xs: (jax.jvp(function, (xs,), (jnp.cos(xs),)), jax.grad(loss)(xs)))


@on_ranks(DEVICES, x64=True, limit=120)
@pytest.mark.parametrize(
    ("shape", "names", "check_vma"),
    [
        ((4,), "i", True),
        pytest.param((1,), "i", True, marks=extended),
        pytest.param((2,), "i", False, marks=extended),
        pytest.param((2, 2), ("j", "i"), True, marks=extended),
    ],
)
def test_the_catalogue_and_its_derivatives(shape, names, check_vma):
    mesh = mesh_of(*shape)
    calls, models = calls_and_models(mesh, names, check_vma=check_vma)
    xs = random((mesh.size, mesh.size, 2), "float64")
    assert_close(with_derivatives(calls)(xs), with_derivatives(models)(xs), 1e-12)


@on_ranks(DEVICES + sharded(2))
def test_the_catalogue_under_vmap_and_scan():
    mesh = mesh_of()
    calls, models = calls_and_models(mesh)
    xs = random((2, 3, mesh.size, mesh.size, 2))
    found = jax.jit(lambda xs: jax.lax.map(jax.vmap(calls), xs))(put(xs, mesh))
    assert_close(whole(found), jax.jit(jax.vmap(jax.vmap(models)))(xs))


@on_ranks(DEVICES)
def test_transformations_inside_the_map_and_along_one_of_two_axes():
    def loss(w, rows):
        def step(total, row):
            top = jax.vmap(lambda x: mpijax.allreduce(x, "max", comm="i"))(w * row)
            return total + mpijax.logsumexp(top * row, comm=("i", "j")), None

        return jax.lax.scan(step, 0.0, rows)[0]

    def model(w, x):
        x = x.reshape(2, 2, 3, 5)
        return jax.nn.logsumexp((w * x).max(0) * x, (0, 1, 3)).sum()

    w, x = random((5,)), random((4, 3, 5), seed=1)
    mapped = jax.shard_map(
        lambda w, x: jax.value_and_grad(loss)(w, x[0]),
        mesh=mesh_of(2, 2),
        in_specs=(P(), P(("i", "j"))),
        out_specs=P(),  # With check_vma, JAX verifies that the results are replicated.
    )
    assert_close(jax.jit(mapped)(w, x), jax.value_and_grad(model)(w, x), 1e-5)


@on_ranks(DEVICES + sharded(2))
@pytest.mark.parametrize("length", [3, 40_000])  # The longer operands are merged by chunks.
def test_operators_that_xla_lacks(length):
    mesh = mesh_of()
    z, n = random((mesh.size, length), "complex64"), random((mesh.size, length), "int8")
    x = z.real.copy()
    x[0, 0], x[-1, 1], x[:, 2], z[:, 0] = np.nan, np.nan, -0.0, 1 + 1j * z[:, 0].imag

    def calls(x, z, n):
        ops = [(x, "max"), (x, "min"), (z, "max"), (n, "bxor"), (n > 0, "lor"), (n, "sum")]
        return [mpijax.allreduce(*pair) for pair in ops], mpijax.bcast((x, n > 0), mesh.size - 1)

    found = whole(jax.jit(per_shard(calls, mesh))(*put((x, z, n), mesh, "i")))
    reduced = [x.max(0), x.min(0), z.max(0), np.bitwise_xor.reduce(n), (n > 0).any(0)]
    expected = [*reduced, n.sum(0, "int8")], (x[-1], n[-1] > 0)
    for rank in (0, -1):
        assert_identical(jax.tree.map(lambda y, rank=rank: y[rank], found), expected)


@on_ranks(DEVICES)
def test_functions_as_operators_and_identities():
    def calls(x):
        return (
            mpijax.reduce(x, chain, 2),
            mpijax.scan(x, chain, exclusive=True, identity=jnp.array([1.0, 0.0])),
            mpijax.scan(x, "max", exclusive=True),
            mpijax.scan(x, "mean"),
            jax.random.key_data(
                mpijax.random.shared_key(mpijax.random.rank_key(jax.random.key(0)))
            ),
            jax.random.bits(mpijax.random.rank_key(jax.random.key(0))),
        )

    x = random((4, 2))
    prefixes = [np.array([1.0, 0.0], "float32")]
    for row in x:
        prefixes.append(chain(prefixes[-1], row))
    on_root, before, top, mean, keys, bits = jax.jit(per_shard(calls, mesh_of()))(x)
    assert_close(on_root, np.outer([0, 0, 1, 0], prefixes[-1]))
    assert_close(before, np.stack(prefixes[:-1]))
    assert_close(top, np.vstack([np.full(2, -np.inf), np.maximum.accumulate(x)[:-1]]))
    assert_close(mean, x.cumsum(0) / np.arange(1, 5)[:, None])
    assert (keys == keys[0]).all() and len(set(bits.tolist())) == 4


@on_ranks(DEVICES)
def test_pmap_and_an_eager_shard_map():
    x = random((4, 3), "complex64")
    found = jax.pmap(lambda x: (mpijax.max(x, comm="p"), mpijax.rank(comm="p")), "p")(x)
    assert_close(found, (np.full(4, x.max()), np.arange(4)))
    eager = per_shard(lambda x: (mpijax.mean(x), mpijax.shift(x), mpijax.size(comm="i")), mesh_of())
    assert_close(eager(x), (np.full(4, x.mean()), np.roll(x, 1, 0), np.full(4, 4)))


@on_ranks(DEVICES)
@pytest.mark.parametrize("periodic", [(True, False), (False, False), (False, True)])
def test_a_grid_of_mesh_axes(periodic):
    grid, widths = mpijax.Grid(("i", "j"), periodic=periodic), (1, 2)
    assert grid == mpijax.Grid(["i", "j"], periodic=periodic) and grid.axis(1) == "j"

    def exchanged(grid, block):
        assert grid.shape == (2, 2)
        return grid.exchange(jnp.pad(block, [(1, 1), (2, 2), (0, 0)], constant_values=7), widths)

    def model(x):
        for axis, (width, wraps) in enumerate(zip(widths, periodic, strict=True)):
            pads = [(width, width) if i == axis else (0, 0) for i in range(3)]
            x = jnp.pad(x, pads, "wrap") if wraps else jnp.pad(x, pads, constant_values=7)
        blocks = [[x[3 * i : 3 * i + 5, 2 * j : 2 * j + 6] for j in (0, 1)] for i in (0, 1)]
        return jnp.concatenate([jnp.concatenate(row, 1) for row in blocks])

    spec = P("i", "j")
    mapped = jax.shard_map(exchanged, mesh=mesh_of(2, 2), in_specs=(None, spec), out_specs=spec)
    x = random((6, 4, 2))
    assert_close(with_derivatives(lambda x: mapped(grid, x))(x), with_derivatives(model)(x))


@on_ranks(DEVICES)
def test_what_has_no_meaning_among_shards_says_what_to_use():
    mesh, x = mesh_of(), np.ones((4, 4), "float32")
    for call, message in [
        (lambda x: mpijax.send(x, 0), "use collectives such as shift"),
        (lambda x: mpijax.isend(x, 0, comm="i"), "use shift, allgather or alltoall"),
        (lambda x: mpijax.iallreduce(x), "use collectives such as shift"),
        (lambda x: mpijax.alltoallv(x, [1] * 4, capacity=4, comm="i"), "use shift, allgather"),
        (lambda x: mpijax.allgatherv(x, [4]), "use collectives such as shift"),
        (lambda x: mpijax.allreduce(x, comm=mpijax.world()), "with the mesh axes as comm"),
        (lambda x: mpijax.barrier(), "barrier has no meaning among the shards"),
        (lambda x: mpijax.grad(jnp.sum, replicated=True)(x), "plain jax.grad"),
        (lambda x: mpijax.sum(x, comm="k"), "the axes here are: 'i'"),
        (lambda x: mpijax.sum(x, comm=("i", "i")), "names an axis twice"),
        (lambda x: mpijax.bcast(x, root=4), "root=4"),
        (lambda x: mpijax.argmax(x[:0]), "no entries on any rank"),
        (lambda x: mpijax.stats.psis(jnp.tile(x, 9), max_tail=2), "too small for 144 weights"),
        (lambda x: mpijax.Grid("i").slices((8,)), "in_specs and out_specs"),
    ]:
        with pytest.raises((NotImplementedError, TypeError, ValueError), match=message):
            jax.eval_shape(per_shard(call, mesh), x)
    with pytest.raises(TypeError, match="only inside shard_map"):
        mpijax.sum(x, comm="i")


@extended
@on_ranks(DEVICES)
@pytest.mark.parametrize("explicit", [False, True])
def test_a_map_that_leaves_an_axis_to_jax(explicit):
    def calls(x):
        return mpijax.argmax(x), mpijax.cov(x), mpijax.allreduce(1j * x, "max")

    mesh, x = mesh_of(2, 2, explicit=explicit), random((4, 6))
    mapped = jax.shard_map(calls, mesh=mesh, in_specs=P("i"), out_specs=P(), axis_names={"i"})
    expected = x.argmax(), np.cov(x.T), 1j * x.reshape(2, 2, 6).max(0)
    assert_close(jax.jit(mapped)(put(x, mesh, "i", "j")), expected)
