"""Point-to-point calls and requests."""

import resource
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import chunked, mpi, on_ranks, shm
from harness.launch import run, write_script
from harness.pool import Job
from harness.ranks import MPI, assert_close, assert_identical, compilations, everyones, mpijax, own
from jax import lax

on_two = on_ranks(shm(2))
MEGABYTE = 2**18  # float32s


def peer():
    return 1 - mpijax.rank()


def fails(message):
    return pytest.raises(jax.errors.JaxRuntimeError, match=message)


@on_two
def test_send_then_receive_in_one_program():
    @jax.jit
    def exchange(x):
        if mpijax.rank() == 0:
            mpijax.send(x, 1)
        y = mpijax.recv(x, peer())
        if mpijax.rank() == 1:
            mpijax.send(x, 0)
        return y

    xs = everyones((MEGABYTE,))
    assert_identical(exchange(own(*xs)), xs[peer()])


@on_ranks(shm(3))
def test_a_status_is_usable_inside_jit():
    @jax.jit
    def serve():
        for _ in range(2):
            like = jax.ShapeDtypeStruct((), jnp.int32)
            x, status = mpijax.recv(like, tag=mpijax.ANY_TAG, return_status=True)
            mpijax.send(x * status.tag, status.source, tag=status.tag)

    rank = mpijax.rank()
    if rank == 0:
        serve()
    else:
        assert mpijax.sendrecv(10 * rank, dest=0, source=0, tag=rank + 4) == 10 * rank * (rank + 4)


@on_two
def test_nobody():
    x = jnp.ones(3)
    for nobody in (None, MPI.PROC_NULL, jnp.asarray(MPI.PROC_NULL)):
        mpijax.send(x, nobody)
        y, status = mpijax.recv(x, nobody, return_status=True)
        assert (y.tolist(), status.source) == ([0, 0, 0], MPI.PROC_NULL)
        assert mpijax.irecv(x, nobody).wait().tolist() == [0, 0, 0]
        assert mpijax.isend(x, nobody).wait() is None
    assert mpijax.shift(x, 2, periodic=False).tolist() == [0, 0, 0]


@on_ranks(shm(1))
def test_a_send_to_oneself_does_not_block():
    x = everyones((MEGABYTE,))[0]
    mpijax.send(x, 0)
    assert_identical(mpijax.recv(x, 0), x)


@on_two
def test_new_peers_and_tags_do_not_recompile():
    x = np.ones(17, np.float32)
    with compilations() as seen:
        for tag, partner in enumerate([peer(), mpijax.rank(), peer()]):
            mpijax.sendrecv(x, dest=partner, source=partner, tag=tag)
    assert len(seen) == 1


@on_ranks(shm(2) + chunked(3))
@pytest.mark.parametrize("length", [4, 12, 100, MEGABYTE])
@pytest.mark.parametrize("expected", [8, 80])  # Open MPI receives these in different ways
def test_a_message_of_the_wrong_size_is_an_error(length, expected):
    for receive in (mpijax.recv, lambda like, source: mpijax.irecv(like, source).wait()):
        for like in (jnp.zeros(expected), [jnp.zeros(2), jnp.zeros(expected - 2)]):
            if mpijax.rank() == 0:
                mpijax.send(jnp.ones(length), 1)
            elif mpijax.rank() == 1:
                with fails(f"wrong message size: `like` has {4 * expected} bytes, but rank 0 sent"):
                    receive(like, 0)
    mpijax.barrier()


@on_two
def test_bad_peers_and_tags():
    with pytest.raises(ValueError, match="dest=-7 is not a rank"):
        jax.eval_shape(lambda: mpijax.send(1.0, -7))
    with pytest.raises(ValueError, match="recv_tag=-1 is out of range"):
        mpijax.sendrecv(1.0, dest=0, source=0, recv_tag=-1)
    with pytest.raises(TypeError, match="dest must be a Python integer.*ANY_SOURCE"):
        mpijax.send(1.0, mpijax.ANY_SOURCE)
    with pytest.raises(TypeError, match="source must be integers of shape"):
        mpijax.recv(1.0, jnp.zeros(()))
    for bad in (jnp.int32(2), jnp.int8(MPI.ANY_SOURCE), jnp.uint32(2**32 + MPI.PROC_NULL)):
        with fails("source=.* is not a rank"):
            mpijax.recv(1.0, bad)
    with fails("tag=-3 is out of range"):
        mpijax.send(1.0, 0, tag=jnp.asarray(-3))


@on_two
def test_a_receive_stays_inside_a_differentiated_scan():
    def loss(w):
        return w * lax.scan(lambda total, _: (total + mpijax.recv(0.0, 0), None), 0.0, length=3)[0]

    for grad in (jax.grad(loss), jax.jit(jax.grad(loss))):
        if mpijax.rank() == 0:
            for value in (1.0, 2.0, 3.0):
                mpijax.send(value, 1)
        else:
            assert grad(1.0) == 6


@on_two
def test_a_gradient_travels_back_through_a_send():
    def loss(x):
        if mpijax.rank() == 1:
            return 2 * mpijax.recv({"y": x, "n": 0}, 0)["y"]
        mpijax.send({"y": x**2, "n": 7}, 1)
        return 0.0

    for grad in (jax.grad(loss), jax.jit(jax.grad(loss)), jax.grad(jax.jit(loss))):
        assert grad(3.0) == own(12, 0)


@on_two
def test_a_backward_message_never_meets_a_forward_receive():
    """Rank 1 sends its derivative and then a value, both with tag 0."""

    def loss(x):
        return 2 * mpijax.sendrecv(x, dest=own(1, None), source=own(None, 0))

    _, pull_back = jax.vjp(loss, 3.0)
    if mpijax.rank() == 1:
        pull_back(1.0)
        mpijax.send(99.0, 0)
    else:
        assert mpijax.recv(0.0, 1) == 99
        assert pull_back(1.0) == (2,)


@on_two
def test_what_cannot_be_differentiated_says_why():
    for function, message in [
        (mpijax.recv, "name the source and the tag"),
        (lambda x: mpijax.recv(x, 0, tag=mpijax.ANY_TAG), "name the source and the tag"),
        (lambda x: mpijax.isend(x, 0).wait(), "use the blocking mpijax.send"),
        (lambda x: mpijax.irecv(x, 0).wait(), "use the blocking mpijax.recv"),
        (lambda x: mpijax.iallreduce(x).wait(), "use the blocking mpijax.allreduce"),
    ]:
        with pytest.raises(TypeError, match=message):
            jax.grad(function)(1.0)


@on_ranks(shm(2) + mpi(2))
def test_requests_overlap_a_collective():
    xs = everyones((4 * MEGABYTE,))

    @jax.jit
    def both_ways(x):
        requests = [mpijax.isend(x, peer()), mpijax.irecv(x, peer())]
        return mpijax.allreduce(1), mpijax.wait_all(requests)

    @jax.jit
    def one_way(x):
        pending = mpijax.isend(x, 1) if mpijax.rank() == 0 else mpijax.recv(x, 0)
        mpijax.allreduce(1)
        return pending.wait() if mpijax.rank() == 0 else pending

    assert_close(both_ways(own(*xs)), (2, [None, xs[peer()]]))
    assert_close(one_way(own(*xs)), own(None, xs[0]))


@on_ranks(shm(2) + chunked(3))
def test_a_request_owns_its_memory_and_does_not_block():
    """Rank 0 starts alone, overwrites its operand, and only then lets the others start."""
    xs = everyones((MEGABYTE,))
    start = jax.jit(lambda x: (mpijax.iallreduce(x, "mean"), 0 * x), donate_argnums=0)
    if mpijax.rank() > 0:
        mpijax.recv((), 0)
    request, _ = start(jnp.array(own(*xs)))
    if mpijax.rank() == 0:
        assert not request.test()
        for rank in range(1, mpijax.size()):
            mpijax.send((), rank)
    jax.jit(lambda r: lax.while_loop(lambda _: ~r.test(), lambda _: None, None))(request)
    assert_close(jax.jit(mpijax.Request.wait)(request), xs.mean(0))
    for again in (request.wait, request.test):
        with fails("already been waited for"):
            again()


@on_two
def test_requests_pass_through_loops_and_vmap():
    def pipeline(xs):
        def step(request, x):
            return mpijax.iallreduce(x), request.wait()

        last, totals = lax.scan(step, mpijax.iallreduce(xs[0]), xs[1:])
        return jnp.append(totals, last.wait())

    xs = everyones((4,))
    x, wait = own(*xs), mpijax.Request.wait
    assert_close(jax.jit(pipeline)(x), xs.sum(0))
    assert_close(jax.vmap(lambda x: mpijax.iallreduce(x).wait())(x), xs.sum(0))
    assert_close(jax.vmap(wait)(jax.vmap(mpijax.iallreduce)(x)), xs.sum(0))
    assert_close(lax.map(mpijax.iallreduce, x).wait(), xs.sum(0))

    receiving = mpijax.irecv(jax.random.key(0), tag=mpijax.ANY_TAG)
    mpijax.send(jax.random.key(mpijax.rank()), peer(), tag=5)
    assert receiving.wait(return_status=True) == (jax.random.key(peer()), (peer(), 5))


@pytest.mark.extended
def test_exit_delivers_a_last_send_and_reports_a_forgotten_request(tmp_path):
    script = """
        if rank == 0:
            mpijax.irecv(jnp.ones(3), 1, tag=9)
            jax.jit(lambda: mpijax.send(jnp.ones(10**6), 1))()
        else:
            time.sleep(0.5)
            print(int(mpijax.recv(jnp.zeros(10**6), 0).sum()))
    """
    outcome = run(2, [write_script(tmp_path, script)]).succeeded()
    assert outcome.stdout == "1000000\n"
    assert "rank 0 never waited for irecv(float32[3]) at job.py:8" in outcome.stderr


# Without the progress thread, whose naps and whose hold on MPI's lock would count as sleeps.
@pytest.mark.extended
@on_ranks([Job("shm-serialized", 2, (("MPI4PY_RC_THREAD_LEVEL", "serialized"),))])
def test_a_wait_keeps_polling_while_a_large_message_is_in_flight():
    def sleeps_in_a_late_barrier():
        time.sleep(0.4 * mpijax.rank())
        before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
        mpijax.barrier()
        return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before

    x = jnp.ones(2**20)
    mpijax.barrier()
    request = mpijax.isend(x, 1) if mpijax.rank() == 0 else None
    during = sleeps_in_a_late_barrier()
    request.wait() if request else mpijax.recv(x, 0)
    after = sleeps_in_a_late_barrier()
    assert mpijax.rank() == 1 or during < after / 3
