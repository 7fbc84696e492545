"""Partitions, gathers without counts, Python objects, and models with functions in them."""

import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import chunked, nodes, on_ranks, shm
from harness.ranks import MPI, assert_close, assert_identical, mpijax, own, random, uneven


@on_ranks(shm(1, 3))
def test_partitions_and_keys_do_not_depend_on_the_ranks():
    key = jax.random.key(3)
    for n in (0, 2, 7):
        part = mpijax.partition(n)
        runs = np.array_split(np.arange(n), mpijax.size())
        assert part.counts == tuple(map(len, runs))
        assert np.arange(n)[part.slice].tolist() == own(*runs).tolist()
        assert part == mpijax.partition(n) and len({part, mpijax.partition(n)}) == 1
        alone = mpijax.random.item_keys(key, mpijax.partition(9, comm=MPI.COMM_SELF))
        assert (jax.jit(mpijax.random.item_keys)(key, part) == alone[part.slice]).all()
    assert mpijax.bcast_object(part).slice == part.slice
    others = [*jax.random.split(key, 9), mpijax.random.rank_key(key)]
    assert len({tuple(jax.random.key_data(k).tolist()) for k in [*alone, *others]}) == 19
    with pytest.raises(ValueError, match="n=-1 is out of range"):
        mpijax.partition(-1)
    with pytest.raises(TypeError, match="part must come from mpijax.partition"):
        mpijax.random.item_keys(key, 7)


@on_ranks(shm(3))
def test_repartition_keeps_the_order_and_has_a_gradient():
    x, part = (
        {"x": random((8, 2)), "key": jax.random.split(jax.random.key(0), 8)},
        mpijax.partition(8),
    )
    for counts in [(8, 0, 0), (0, 1, 7), (4, 4, 0)]:
        rows = own(*np.split(np.arange(8), np.cumsum(counts)[:-1]))
        moved = mpijax.repartition(jax.tree.map(lambda a, rows=rows: a[rows], x), counts, part)
        assert_identical(moved["x"], x["x"][part.slice])
        assert (moved["key"] == x["key"][part.slice]).all()

    def loss(y):
        return mpijax.sum(mpijax.repartition(y, counts, part.counts) ** 2) / 2

    assert_close(jax.jit(mpijax.grad(loss, replicated=False))(x["x"][rows]), x["x"][rows])
    with pytest.raises(ValueError, match="new_counts add up to 3 rows, but must add up to 8"):
        mpijax.repartition(x["x"][rows], counts, (1, 1, 1))


@on_ranks(shm(3))
def test_eager_gathers_find_the_counts():
    x = random((7, 2))
    assert_identical(mpijax.allgatherv([uneven(x), uneven(x[:, 0])]), [x, x[:, 0]])
    assert_close(mpijax.gatherv(uneven(x), root=1), x * (mpijax.rank() == 1))
    with pytest.raises(TypeError, match="allgatherv needs counts.*mpijax.partition"):
        jax.jit(mpijax.allgatherv)(x)
    with pytest.raises(ValueError, match="first axis, of the same length"):
        mpijax.gatherv([x, x[1:]])


@dataclasses.dataclass
class Settings:
    name: str


@on_ranks(shm(1, 3) + chunked(3) + nodes("0,1,0,1"))
def test_objects_of_any_size_pass_a_receive_from_anyone():
    rank, size = mpijax.rank(), mpijax.size()
    waiting = mpijax.irecv(0, tag=mpijax.ANY_TAG)
    objects = [{"settings": Settings("x" * 10 ** (2 * r)), "none": None} for r in range(size)]
    assert mpijax.bcast_object(objects[rank], size - 1) == objects[-1]
    assert mpijax.bcast_object() is None
    assert mpijax.allgather_object(objects[rank]) == objects
    assert mpijax.gather_object(objects[rank], size - 1) == (objects if rank == size - 1 else None)

    unfit = (lambda: 0) if rank == size - 1 else 0
    for call in (
        mpijax.allgather_object,
        mpijax.gather_object,
        lambda x: mpijax.bcast_object(x, size - 1),
    ):
        with pytest.raises(
            pickle.PicklingError, match=f"cannot be pickled on rank {size - 1}.*lambda"
        ):
            call(unfit)
    assert (
        mpijax.bcast_object(unfit if rank else "only the root's counts") == "only the root's counts"
    )
    assert not waiting.test()
    mpijax.send(5, rank)
    assert waiting.wait() == 5


@on_ranks(shm(2))
def test_misused_objects_are_errors():
    for x in ("text", Settings("a"), functools.partial(jnp.add, jnp.ones(2))):
        with pytest.raises(TypeError, match="mpijax.bcast_object"):
            mpijax.bcast({"x": x, "f": jnp.tanh})
    with pytest.raises(RuntimeError, match=r"bcast_object\(\) cannot run under"):
        jax.jit(lambda: mpijax.bcast_object(1))()
    with mpijax.world().dup() as comm, pytest.raises(RuntimeError, match="mismatch"):
        mpijax.bcast_object(1, own(0, 1), comm=comm)


@pytest.mark.extended
@on_ranks(shm(2))
def test_an_equinox_model_goes_through_bcast_and_grad():
    import equinox as eqx

    def make(seed):
        return eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(seed))

    model, x = mpijax.bcast(make(mpijax.rank())), random((6, 3))
    assert eqx.tree_equal(model, make(0))
    gradient = mpijax.grad(lambda m: mpijax.mean(jax.vmap(m)(uneven(x)) ** 2), replicated=True)
    expected = eqx.filter_grad(lambda m: jnp.mean(jax.vmap(m)(x) ** 2))(model)
    assert_close([gradient(model), eqx.filter_jit(gradient)(model)], [expected] * 2)


@on_ranks(shm(2))
def test_holomorphic_functions_and_integers():
    z = own(1 + 2j, 3j)
    found = mpijax.grad(lambda w: w * w * z, replicated=True, holomorphic=True)(1j)
    assert_close(found, 1j * (1 + 5j))

    def scaled(p):
        return p["n"] * p["x"]

    for replicated, expected in [(True, 3), (False, 1.5)]:
        found = mpijax.grad(scaled, replicated=replicated, allow_int=True)({"n": 3, "x": 1.0})
        assert found["x"] == expected and found["n"].dtype == jax.dtypes.float0
    assert mpijax.grad(scaled, -1, replicated=True)({"n": 3, "x": 1.0}) == {"n": None, "x": 3}
    with pytest.raises(TypeError, match="allow_int"):
        mpijax.grad(lambda n: 1.0 * n, replicated=True)(3)
