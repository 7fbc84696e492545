"""mpijax.jit: jax.jit's behaviour, without its cost for effects."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.jobs import on_ranks, shm
from harness.ranks import MPI, assert_close, compilations, mpijax

on_two = on_ranks(shm(2))


@on_two
def test_it_takes_the_arguments_of_jax_jit():
    placed = jax.sharding.SingleDeviceSharding(jax.devices()[0])

    @mpijax.jit(static_argnames="op", donate_argnums=0, out_shardings=placed)
    def combine(x, scale=1, *, op):
        """Documented."""
        return {"y": scale * mpijax.allreduce(x, op), "nothing": None}

    x, again = jnp.full(3, 3.0), jnp.full(3, 3.0)
    assert_close(combine(x, scale=2, op="prod"), {"y": np.full(3, 18), "nothing": None})
    assert x.is_deleted() and combine.__doc__ == "Documented."
    assert "mpijax_allreduce" in combine.lower(again, op="sum").as_text()
    with compilations() as seen:
        combine(again, scale=5, op="prod")
    assert not seen

    class Model:
        @functools.partial(mpijax.jit, static_argnums=0)
        def total(self, x):
            return mpijax.allreduce(x)

    assert (Model().total(1), mpijax.jit(lambda x: x + 1)(1)) == (2, 2)


@on_two
def test_it_nests_and_keeps_other_effects():
    square = mpijax.jit(lambda x: mpijax.allreduce(x) ** 2)
    assert jax.jit(square)(1.0) == mpijax.jit(square)(1.0) == 4
    assert jax.grad(square)(1.0) == 8
    assert jax.vmap(square)(jnp.arange(3.0)).tolist() == [0, 4, 16]

    seen = []
    mpijax.jit(lambda x: jax.debug.callback(seen.append, mpijax.allreduce(x), ordered=True))(3)
    jax.effects_barrier()
    assert seen == [6]


@on_two
def test_mixed_calls_without_results_keep_program_order():
    def send(number, matrix):
        delay = 0 * jnp.sin(matrix @ matrix).sum()
        mpijax.send(number + delay, 1)

    ways = [mpijax.jit(send), jax.jit(send), send]
    matrices = [jnp.ones((1, 1)), jnp.ones((200, 200))]  # run inline, and on XLA's threads
    rng = np.random.default_rng(0)
    if mpijax.rank() == 0:
        for number in range(300):
            ways[rng.integers(3)](float(number), matrices[rng.integers(2)])
    else:
        assert [float(mpijax.recv(0.0, 0)) for _ in range(300)] == list(range(300))


@on_two
def test_a_step_that_takes_the_last_ones_result_does_not_wait_for_it():
    step = mpijax.jit(lambda matrix: mpijax.allreduce(matrix @ matrix, "mean"))
    matrix = step(jnp.eye(200)).block_until_ready()
    if mpijax.rank() == 1:  # which joins in only once rank 0 has queued all its steps
        MPI.COMM_WORLD.Barrier()
    for _ in range(3):
        matrix = step(matrix)
    if mpijax.rank() == 0:
        MPI.COMM_WORLD.Barrier()
    assert_close(matrix, np.eye(200))


@on_two
def test_a_failure_without_results_is_not_lost():
    send = mpijax.jit(lambda peer, matrix: mpijax.send(matrix @ matrix, peer))
    for _ in range(2):
        with pytest.raises(jax.errors.JaxRuntimeError, match="dest=5 is not a rank"):
            send(5, jnp.ones((200, 200)))
            mpijax.synchronize()


@on_two
def test_a_function_compiled_ahead_of_time_runs_more_than_once():
    for jit in (jax.jit, mpijax.jit):
        compiled = jit(mpijax.allreduce).lower(1.0).compile()
        assert [compiled(x) for x in (1.0, 2.0, 3.0)] == [2, 4, 6]


@on_two
def test_a_function_that_does_not_communicate_runs_in_any_thread():
    @mpijax.jit(static_argnums=1)
    def add(x, across):
        return mpijax.allreduce(x) if across else x + 1

    with ThreadPoolExecutor(1) as other:
        mpijax.synchronize()
        assert other.submit(mpijax.jit(lambda x: x + 1), 1).result() == 2
        assert add(3, True) == 6
        assert other.submit(add, 1, False).result() == 2
        with pytest.raises(RuntimeError, match="cannot communicate while"):
            other.submit(add, 1, True).result()


@on_two
def test_a_hand_over_keeps_the_tokens_of_other_effects():
    seen = []

    def slowly(_):
        time.sleep(0.5)
        seen.append(True)

    total, matrix = mpijax.jit(mpijax.allreduce), jnp.ones((300, 300))
    total(1), mpijax.synchronize()
    jax.jit(lambda m: jax.debug.callback(slowly, m @ m))(matrix)
    from mpijax._runtime import queue  # a real call would queue behind the callback

    queue.claim()
    jax.effects_barrier()
    assert seen == [True]
