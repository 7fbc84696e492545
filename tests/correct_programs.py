"""Seeded random programs that are correct but look deadlocked. None of their calls may raise.

Each step of a program makes ranks wait for longer than the deadlock detector's delay. The tests run
one seed on each transport. To run more seeds, on two or more ranks:

    mpiexec -n 4 python tests/correct_programs.py --seeds 100

Set MPIJAX_SHM=0 for plain MPI, or MPIJAX_NODES=0,0,1,1 for simulated nodes. Warnings of a possible
deadlock are expected.
"""

import argparse
import contextlib
import functools
import importlib
import os
import random
import subprocess
import threading
import time

import jax
import numpy as np
from harness.ranks import MPI, mpijax

SHORT_DELAY = 0.25
LENGTHS = [1, 100_000]  # In int32s: a message that MPI buffers, and one that needs its receiver.


@contextlib.contextmanager
def deadlock_delay(seconds=SHORT_DELAY):
    """Makes the detector judge ranks that have been blocked for this long."""
    native = importlib.import_module("mpijax._native")
    previous = native.set_deadlock_delay(seconds)
    try:
        yield
    finally:
        native.set_deadlock_delay(previous)


@functools.cache
def _slow_count(comm):
    # XLA runs a cheap program on the calling thread. The product makes this program expensive.
    return jax.jit(lambda m: mpijax.allreduce((m @ m)[0, 0], comm=comm))


def dispatch_count(comm):
    """Queues an allreduce whose result is the size of ``comm``, and returns without waiting."""
    return _slow_count(comm)(np.eye(64, dtype=np.float32))


class Step:
    """The random choices of one step, which are the same on all ranks."""

    def __init__(self, rng, comms, pause):
        self.rng, self.pause = rng, pause
        self.comm, self.other_comm = rng.sample(comms, 2)
        self.message_comm = rng.choice([self.comm.mpi, MPI.COMM_WORLD])
        self.rank, self.size = self.comm.rank, self.comm.size
        self.sender, self.receiver = rng.sample(range(self.size), 2)
        self.data = np.full(rng.choice(LENGTHS), rng.randrange(1000), np.int32)

    def sleep_on(self, rank):
        time.sleep(self.pause * (self.rank == rank))

    def receive(self, tag=0):
        if self.rank == self.receiver:
            got = mpijax.recv(self.data, self.sender, tag=tag, comm=self.message_comm)
            np.testing.assert_array_equal(got, self.data)

    def collective(self):
        """Makes a random collective, and checks its result."""
        x, comm, root = self.data + self.rank, self.comm, self.rng.randrange(self.size)
        call, offset = self.rng.choice(
            [
                (lambda: mpijax.allreduce(x, "max", comm=comm), self.size - 1),
                (lambda: mpijax.iallreduce(x, "max", comm=comm).wait(), self.size - 1),
                (lambda: mpijax.bcast(x, root, comm=comm), root),
                (lambda: mpijax.shift(x, comm=comm), (self.rank - 1) % self.size),
            ]
        )
        np.testing.assert_array_equal(call(), self.data + offset)

    def count(self):
        assert dispatch_count(self.comm) == self.size

    @contextlib.contextmanager
    def stopping(self, rank):
        """Stops a rank with SIGSTOP after one pause, and continues the rank after three pauses."""
        pid, pause = os.getpid(), self.pause
        script = f"sleep {pause}; kill -STOP {pid}; sleep {2 * pause}; kill -CONT {pid}"
        with (
            subprocess.Popen(["sh", "-c", script]) if self.rank == rank else contextlib.ExitStack()
        ):
            yield


def a_rank_is_late(s):
    s.sleep_on(s.sender)
    s.collective()
    s.collective()


def a_subgroup_is_late(s):
    with s.comm.split(int(s.rank in (s.sender, s.receiver))) as part:
        s.sleep_on(s.sender)
        assert mpijax.allreduce(1, comm=part) == part.size
        s.collective()


def a_rank_is_late_for_mpi4py(s):
    s.sleep_on(s.sender)
    assert MPI.COMM_WORLD.allreduce(1) == s.size
    s.collective()


def python_sends_behind_a_queued_program(s):
    s.receive()
    count = dispatch_count(s.comm)
    if s.rank == s.sender:
        time.sleep(s.pause)
        s.message_comm.Send(s.data, s.receiver)
    assert count == s.size


def another_thread_receives(s):
    """The sender's large message blocks until a thread of the receiver takes the message."""
    data, got = np.arange(max(LENGTHS), dtype=np.int32), np.empty(max(LENGTHS), np.int32)
    thread = threading.Timer(s.pause, s.message_comm.Recv, [got, s.sender, 0])
    if s.rank == s.sender:
        mpijax.send(data, s.receiver, comm=s.message_comm)
    if s.rank == s.receiver:
        thread.start()
    s.count()
    if s.rank == s.receiver:
        thread.join()
        np.testing.assert_array_equal(got, data)


def many_requests_are_received_backwards(s):
    s.data, tags, uses_mpi4py = s.data[:1], range(s.rng.randrange(200, 2000)), s.rng.random() < 0.5
    requests = []
    if s.rank == s.sender and uses_mpi4py:
        requests = [s.message_comm.Isend(s.data, s.receiver, tag) for tag in tags]
    elif s.rank == s.sender:
        requests = [mpijax.isend(s.data, s.receiver, tag=tag, comm=s.message_comm) for tag in tags]
    s.sleep_on(s.receiver)
    s.receive(tags[-1])
    s.count()
    for tag in tags[:-1]:
        s.receive(tag)
    for request in requests:
        request.wait()


def requests_start_in_different_orders(s):
    first, second = (s.comm, s.other_comm)[:: 1 if s.rank == s.sender else -1]
    requests = [mpijax.iallreduce(s.data, "max", comm=first)]
    s.sleep_on(s.receiver)
    requests.append(mpijax.iallreduce(s.data, "max", comm=second))
    for request in reversed(requests):
        np.testing.assert_array_equal(request.wait(), s.data)


def a_waiting_rank_is_stopped(s):
    """The call of the stopped rank can finish, and the other ranks go on to the next call."""
    is_message = s.rng.random() < 0.5
    MPI.COMM_WORLD.Barrier()
    with s.stopping(s.receiver):
        time.sleep(1.5 * s.pause * (s.rank == s.sender))
        if not is_message:
            s.collective()
        elif s.rank == s.sender:
            mpijax.send(s.data, s.receiver, comm=s.message_comm)
        else:
            s.receive()
        assert dispatch_count(s.other_comm) == s.size


STEPS = [
    a_rank_is_late,
    a_subgroup_is_late,
    a_rank_is_late_for_mpi4py,
    python_sends_behind_a_queued_program,
    another_thread_receives,
    many_requests_are_received_backwards,
    requests_start_in_different_orders,
    a_waiting_rank_is_stopped,
]


def run_program(seed, delay=SHORT_DELAY):
    """Runs every kind of step once, in random order, with the detector's delay set to ``delay``."""
    rng = random.Random(seed)
    with deadlock_delay(delay), mpijax.world().dup() as duplicate:
        comms = [mpijax.world(), duplicate]
        for comm in comms:  # The first dispatch compiles, and may wait for the program.
            assert dispatch_count(comm) == comm.size
        for step in rng.sample(STEPS, len(STEPS)):
            step(Step(rng, comms, pause=2 * delay + 0.1))
    _slow_count.cache_clear()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=10, help="the number of programs")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--delay", type=float, default=SHORT_DELAY, help="the detector's delay")
    options = parser.parse_args()
    for seed in range(options.first, options.first + options.seeds):
        run_program(seed, options.delay)
        if mpijax.rank() == 0:
            print(f"seed {seed} passed", flush=True)


if __name__ == "__main__":
    main()
