"""Real arrays past 2**31 elements and 2**32 bytes. Each rank needs up to 9 GiB."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import mpi, on_ranks, shm
from harness.ranks import mpijax, own

pytestmark = pytest.mark.slow
on_two = on_ranks(shm(2) + mpi(2), limit=600)
LONG, LONGER = 2**31 + 16, 2**32 + 16


def filled(value, *shape):
    return jax.jit(lambda: jnp.full(shape, value, jnp.uint8))()


def assert_filled(x, *values):
    for row, value in zip(np.asarray(x).reshape(len(values), -1), values, strict=True):
        assert row.min() == row.max() == value


@on_two
@pytest.mark.parametrize("length", [LONG, LONGER])
@pytest.mark.parametrize(
    "name, results",
    [
        ("allreduce", (3, 3)),
        ("bcast", (1, 1)),
        ("reduce", (3, 0)),
        ("scan", (1, 3)),
        ("shift", (2, 1)),
    ],
)
def test_whole_arrays(name, results, length):
    call = jax.jit(getattr(mpijax, name), donate_argnums=() if name == "shift" else 0)
    assert_filled(call(filled(own(1, 2), length)), own(*results))


@on_two
def test_rows():
    assert_filled(mpijax.allgather(filled(own(1, 2), LONG)), 1, 2)
    assert_filled(mpijax.gather(filled(own(1, 2), LONG)), *own((1, 2), (0, 0)))
    assert_filled(mpijax.allgatherv(filled(own(1, 2), own(LONGER, 0)), (LONGER, 0)), 1)
    assert_filled(mpijax.scatter(filled(own(1, 2), 2, LONG)), 1)
    assert_filled(mpijax.reduce_scatter(filled(own(1, 2), 2, LONG)), 3)
    assert_filled(mpijax.alltoall(filled(own(1, 2), 2, LONG)), 1, 2)
    assert_filled(mpijax.alltoallv(filled(own(1, 2), 2, LONG), [1, 1], capacity=2)[0], 1, 2)


@on_ranks(shm(2), limit=600)
def test_messages_and_requests():
    like = jax.ShapeDtypeStruct((LONGER,), jnp.uint8)
    if mpijax.rank() == 0:
        mpijax.send(filled(7, LONGER), 1)
        mpijax.isend(filled(8, LONGER), 1).wait()
    else:
        assert_filled(mpijax.recv(like, 0), 7)
        assert_filled(mpijax.irecv(like, 0).wait(), 8)
    assert_filled(mpijax.iallreduce(filled(own(1, 2), LONG)).wait(), 3)


@on_ranks(shm(2), limit=600)
def test_an_index_past_int32_raises():
    with pytest.raises(jax.errors.JaxRuntimeError, match="overflow int32; enable jax_enable_x64"):
        mpijax.argmax(filled(1, 2**30 + 1))
