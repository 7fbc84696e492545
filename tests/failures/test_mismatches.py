"""Ranks that disagree about a call all raise, and the communicator is not used again."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import checked, mpi, on_ranks, shm
from harness.ranks import mpijax, own

X = jax.ShapeDtypeStruct


def allreduce(x, op="sum"):
    return lambda comm: mpijax.allreduce(
        jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), x), op, comm=comm
    )


def floats(*shape):
    return X(shape, "float32")


def gradient_first(comm):
    return jax.grad(lambda x: mpijax.allreduce(x, comm=comm))(1.0)


def forward_twice(comm):
    return mpijax.allreduce(mpijax.allreduce(1.0, comm=comm), comm=comm)


def many(odd_one):
    return allreduce([floats(7 if i == odd_one else 1) for i in range(300)])


CASES = {
    "length": (allreduce(floats(2)), allreduce(floats(3)), r"float32\[2\]", r"float32\[3\]"),
    "long": (allreduce(floats(2)), allreduce(floats(10**6)), r"\[2\]", r"\[1000000\]"),
    "shape": (allreduce(floats(2, 3)), allreduce(floats(3, 2)), r"\[2, 3\]", r"\[3, 2\]"),
    "dtype": (allreduce(floats()), allreduce(X((), "int32")), "float32", "int32"),
    "operator": (allreduce(floats()), allreduce(floats(), "max"), "op=sum", "op=max"),
    "function": (
        allreduce(floats(), lambda a, b: a + b),
        allreduce(floats(), lambda a, b: a * b),
        "op=<lambda> #",
        "op=<lambda> #",
    ),
    "tree": (allreduce({"a": floats()}), allreduce({"b": floats()}), "'a'", "'b'"),
    "one of many leaves": (many(None), many(200), r"\[200\] float32\[1\]", r"\[200\] float32\[7\]"),
    "root": (
        lambda c: mpijax.bcast(1, 0, comm=c),
        lambda c: mpijax.bcast(1, 1, comm=c),
        "root=0",
        "root=1",
    ),
    "operation": (allreduce(floats()), lambda c: mpijax.bcast(1.0, comm=c), "allreduce", "bcast"),
    "split": (lambda c: c.split(0), lambda c: mpijax.barrier(comm=c), "split", "barrier"),
    "derivative": (gradient_first, forward_twice, "backward pass of allreduce", "allreduce"),
}


@on_ranks(shm(3) + checked(3))
@pytest.mark.parametrize("case", CASES)
def test_all_ranks_raise_and_see_both_sides(case):
    first, others, first_says, others_say = CASES[case]
    line = r"at test_mismatches.py:\d+"
    table = rf"mismatch.*\n  rank 0: .*{first_says}.*{line}\n  ranks 1-2: .*{others_say}.*{line}"
    with mpijax.world().split(0) as comm:
        with pytest.raises(RuntimeError, match=table):
            own(first, others, others)(comm)
        with pytest.raises(RuntimeError, match="an earlier call on it failed"):
            mpijax.barrier(comm=comm)
    assert mpijax.allreduce(1) == 3


@on_ranks(shm(2))
def test_mismatches_inside_jit_and_in_requests():
    with (
        mpijax.world().split(0) as comm,
        pytest.raises(RuntimeError, match="mismatch.*\n.*test_mismatches.py"),
    ):
        jax.jit(lambda: mpijax.allgather(jnp.ones(own(2, 3)), comm=comm))().block_until_ready()
    assert jax.jit(mpijax.allreduce)(1) == 2
    with (
        mpijax.world().split(0) as comm,
        pytest.raises(RuntimeError, match="mismatch: the ranks started"),
    ):
        mpijax.iallreduce(1.0, own("max", "min"), comm=comm).wait()


@on_ranks(shm(2) + mpi(2) + checked(2))
def test_a_request_that_only_one_rank_starts_is_a_mismatch():
    with mpijax.world().dup() as comm:
        with pytest.raises(RuntimeError, match="mismatch"):
            if comm.rank == 0:
                mpijax.iallreduce(111.0, comm=comm)
            mpijax.allreduce(1.0, comm=comm)
            mpijax.iallreduce(1.0, comm=comm).wait()
        mpijax.recover()
        assert mpijax.iallreduce(1.0, comm=comm).wait() == 2


@on_ranks(shm(2) + mpi(2))
@pytest.mark.parametrize("faces", [((3,), (4,)), ((2, 3), (3, 2))])
def test_faces_of_different_shapes_are_a_mismatch(faces):
    face = own(*faces)
    with mpijax.Grid((2, *[1] * len(face))) as grid:
        with pytest.raises(RuntimeError, match="mismatch"):
            grid.exchange(np.ones((3, *face), "int8"), (1, *[0] * len(face)))
        mpijax.recover()


@on_ranks(shm(2))
def test_threads_take_turns_or_are_refused():
    results = []

    def in_thread(function):
        def run():
            try:
                results.append(function())
            except RuntimeError as error:
                results.append(str(error))

        thread = threading.Thread(target=run)
        thread.start()
        thread.join()

    @jax.jit
    def slow(matrix):
        matrix = jax.lax.fori_loop(0, 30 * mpijax.rank(), lambda _, m: jnp.cos(m @ m), matrix)
        return mpijax.allreduce(1 + 0 * matrix[0])

    quick = jax.jit(lambda: mpijax.allreduce(5))
    assert quick() == 10
    in_thread(quick)
    assert "cannot communicate while 'MainThread' does" in results.pop()
    mpijax.synchronize()
    in_thread(lambda: slow(jnp.ones((300, 300))))  # which ends with its call still queued
    in_thread(quick)
    assert (results[0][0], results[1], quick()) == (2, 10, 10)


@on_ranks(shm(2))
def test_settings_can_be_assigned():
    def route():
        return mpijax.world().transport

    mpijax.config.shm = own(True, False)
    assert (mpijax.config.shm, route(), mpijax.allreduce(1)) == (False, "mpi", 2)
    mpijax.config.update("shm", True)
    assert (route(), mpijax.allreduce(1)) == ("shm", 2)
    with pytest.raises(ValueError, match="config.timeout is -1; set it to a number of seconds"):
        mpijax.config.timeout = -1
    with pytest.raises(AttributeError, match="no setting 'timeuot'"):
        mpijax.config.timeuot = 1
