"""The marker that sends a test function to real ranks."""

import pytest

from .pool import Job


def shm(*counts):
    return [Job("shm", ranks) for ranks in counts]


def mpi(*counts):
    return [Job("mpi", ranks, (("shm", 0),)) for ranks in counts]


def nodes(*placements):
    return [Job(f"nodes-{p}", p.count(",") + 1, (("nodes", p),)) for p in placements]


def checked(*counts):
    return [Job("checked", ranks, (("shm", 0), ("check", 1))) for ranks in counts]


def chunked(*counts):
    """MPI, with counts that seem to overflow at a thousand bytes."""
    return [Job("chunked", ranks, (("shm", 0), ("count_limit", 1000))) for ranks in counts]


ALL_TRANSPORTS = shm(1, 2, 3) + mpi(2, 3)


def on_ranks(jobs=ALL_TRANSPORTS, *, x64=False, limit=60):
    """Runs the test on every rank of each job. Its parameters must be picklable."""
    return pytest.mark.on_ranks(jobs=jobs, x64=x64, limit=limit)
