"""A seeded random program of mixed operations, with every result checked.

    UCX_MEM_EVENTS=no mpiexec -n 4 python tests/soak.py --operations 1000000

Without that setting UCX, under MPI, keeps 150 bytes for every munmap in the process.
"""

import argparse
import random
import time

import numpy as np
from harness.memory import MOST_BYTES_PER_CALL, growth_per_call

import mpijax

# In int32s, around: the flag's cache line, the direct reduction, packing, and a slot.
LENGTHS = [1, 12, 13, 1024, 1366, 8193, 32768, 32769, 200_001]
PATTERN = np.random.default_rng(0).integers(-1000, 1000, 8 * max(LENGTHS) + 1024, np.int32)


def alltoallv(x, xs, comm):
    """Each rank sends its first rows to the next; how many depends on the data."""
    counts = np.zeros(comm.size, np.int32)
    counts[(comm.rank + 1) % comm.size] = x[0] % (len(x) + 1)
    expected = xs[comm.rank - 1].copy()
    expected[expected[0] % (len(x) + 1) :] = 0
    return mpijax.alltoallv(x, counts, capacity=len(x), comm=comm)[0], expected


def sendrecv(x, xs, comm):
    peers = {"dest": (comm.rank + 1) % comm.size, "source": (comm.rank - 1) % comm.size}
    return mpijax.sendrecv(x, **peers, comm=comm), xs[comm.rank - 1]


def by_rows(function):
    return lambda x, xs, comm: function(x[: len(x) // comm.size * comm.size], xs, comm)


def own_part(xs, comm):
    part = xs.shape[1] // comm.size
    return xs[:, comm.rank * part : (comm.rank + 1) * part]


OPERATIONS = [
    lambda x, xs, c: (mpijax.allreduce(x, comm=c), xs.sum(0)),
    lambda x, xs, c: (np.concatenate(mpijax.allreduce((x[:1], x[1:]), "max", comm=c)), xs.max(0)),
    lambda x, xs, c: (mpijax.reduce(x, root=1, comm=c), xs.sum(0) * (c.rank == 1)),
    lambda x, xs, c: (mpijax.bcast(x, 1, comm=c), xs[1]),
    lambda x, xs, c: (mpijax.scan(x, comm=c), xs[: c.rank + 1].sum(0)),
    lambda x, xs, c: (mpijax.allgather(x, comm=c), xs),
    lambda x, xs, c: (mpijax.shift(x, comm=c), xs[c.rank - 1]),
    by_rows(lambda x, xs, c: (mpijax.alltoall(x, tiled=True, comm=c), own_part(xs, c).ravel())),
    by_rows(
        lambda x, xs, c: (mpijax.reduce_scatter(x, tiled=True, comm=c), own_part(xs, c).sum(0))
    ),
    alltoallv,
    sendrecv,
]


def start_reduction(x, xs, comm):
    return [(mpijax.iallreduce(x, comm=comm), xs.sum(0))]


def start_messages(x, xs, comm):
    sending = mpijax.isend(x, (comm.rank + 1) % comm.size, tag=1, comm=comm)
    receiving = mpijax.irecv(x, (comm.rank - 1) % comm.size, tag=1, comm=comm)
    return [(sending, None), (receiving, xs[comm.rank - 1])]


class Program:
    def __init__(self, seed, kinds):
        self.shared, self.own = random.Random(seed), random.Random(f"{seed} {mpijax.rank()}")
        world, ranks = mpijax.world(), list(range(mpijax.size()))
        members = [ranks[::-1][: max(2, world.size - 1)], ranks[: world.size // 2 + 1]]
        groups = [world, *map(world.group, members)]
        calls = [*OPERATIONS, start_reduction, start_messages]
        every = [(call, length, group) for call in calls for length in LENGTHS for group in groups]
        # Each kind is one compiled program, so a short run takes a sample of them.
        self.kinds = self.shared.sample(every, min(kinds, len(every)))
        self.odds = [1 / (1 + length / 2000) for _, length, _ in self.kinds]
        self.pending = []

    def step(self, call, length, comm):
        offset, drain = self.shared.randrange(1024), self.shared.random() < 0.1
        if self.own.random() < 0.001:
            time.sleep(self.own.random() * 0.005)
        if comm:
            xs = PATTERN[offset : offset + comm.size * length].reshape(comm.size, length)
            outcome = call(xs[comm.rank], xs, comm)
            if call in OPERATIONS:
                assert np.array_equal(*outcome), (call, length, comm)
            else:
                self.pending += outcome
        if drain:
            self.drain()

    def drain(self):
        self.own.shuffle(self.pending)
        while self.pending:
            request, expected = self.pending.pop()
            assert np.array_equal(request.wait(), expected)

    def run(self, operations):
        for _ in range(operations):
            self.step(*self.shared.choices(self.kinds, self.odds)[0])
        self.drain()
        mpijax.barrier()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--operations", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    program = Program(args.seed, kinds=args.operations // 50)
    for kind in program.kinds:
        program.step(*kind)
    program.run(args.operations // 4)
    leak = growth_per_call(program.run, args.operations - args.operations // 4)
    leak = float(mpijax.allreduce(leak, "max"))
    assert leak < MOST_BYTES_PER_CALL, f"memory grows by {leak:.0f} bytes an operation"
    if mpijax.rank() == 0:
        print(f"{args.operations} operations, memory flat ({leak:+.1f} bytes an operation)")


if __name__ == "__main__":
    main()
