"""What mpijax does about an error depends neither on its text nor on the name of its class."""

import jax
import jax.numpy as jnp
import pytest
from harness.jobs import on_ranks, shm
from harness.ranks import MPI, mpijax

on_two = on_ranks(shm(2))


def check_that_rank_0_skipped_a_call():
    try:
        with pytest.raises(RuntimeError, match="out of step"):
            mpijax.allreduce(1.0)
    finally:
        mpijax.recover()


@on_two
@pytest.mark.parametrize("error_type", [ValueError, RuntimeError])
@pytest.mark.parametrize("text", ["NOTE: too large", "NOTE: mpijax needs an array"])
def test_a_users_error_passes_through_jit_unchanged(error_type, text):
    traces = []

    @mpijax.jit
    def step(x):
        traces.append(mpijax.allreduce(x))
        raise error_type(text)

    with pytest.raises(error_type, match=text) as caught:
        step(1.0)
    assert (caught.type, len(traces)) == (error_type, 1)
    assert mpijax.allreduce(1.0) == 2


@on_two
def test_a_rejected_message_on_line_12_does_not_excuse_a_skipped_one_on_line_1():
    source = "def skipped(): mpijax.send(1, 1)" + "\n" * 11 + "def rejected(p): mpijax.send(1, p)"
    exec(compile(source, "job.py", "exec"), job := {"mpijax": mpijax})
    step = mpijax.jit(lambda peer: (job["rejected"](peer), job["skipped"]()))
    if mpijax.rank() == 0:
        with pytest.raises(RuntimeError, match="send at job.py:12: dest=9 is not a rank"):
            step(9), mpijax.synchronize()
    check_that_rank_0_skipped_a_call()


@on_two
def test_a_rejected_message_alone_is_no_skipped_call():
    def send(peer):
        mpijax.send(1, peer)

    for step in (send, jax.jit(send), mpijax.jit(send)):
        step(jnp.int32(MPI.PROC_NULL))  # The next call takes JAX's fast path, where there is one.
        if mpijax.rank() == 0:
            with pytest.raises(jax.errors.JaxRuntimeError, match="dest=9 is not a rank"):
                step(jnp.int32(9)), mpijax.synchronize()
        assert mpijax.allreduce(1.0) == 2


@on_two
def test_a_users_class_is_not_taken_for_that_of_the_nan_checker():
    class InternalFloatingPointError(Exception):
        pass

    try:
        raise InternalFloatingPointError
    except InternalFloatingPointError:
        assert mpijax.allreduce(1.0) == 2
