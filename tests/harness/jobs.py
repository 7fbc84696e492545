"""The marker that sends a test function to real ranks."""

import pytest

from .pool import Job


def shm(*counts):
    return [Job("shm", ranks) for ranks in counts]


def mpi(*counts):
    return [Job("mpi", ranks, (("shm", 0),)) for ranks in counts]


def fake_gpu(*routes):
    """The CUDA handlers on the doubles. In "mixed", rank 1 has no GPU."""
    jobs = {
        "staged": (3, "", "staged"),
        "nccl": (3, "nccl", "nccl"),
        "mpi": (2, "aware", "mpi"),
        "mixed": (2, "mixed nccl", "auto"),
    }
    return [
        Job(
            f"gpu-{name}",
            ranks,
            (("FEATURES", features), ("gpu_transport", route), ("staging_bytes", 2**14)),
        )
        for name, (ranks, features, route) in jobs.items()
        if name in routes
    ]


ALL_GPU_ROUTES = fake_gpu("staged", "nccl", "mpi", "mixed")


def nodes(*placements):
    return [Job(f"nodes-{p}", p.count(",") + 1, (("nodes", p),)) for p in placements]


def hosts(*counts):
    """Half of the ranks on each of two hosts, with TCP between them."""
    return [Job("hosts", ranks, (("hosts", 2),)) for ranks in counts]


def sharded(*counts, **settings):
    name = "-".join(["sharded", *settings])
    return [Job(name, ranks, (("sharding", 1), *settings.items())) for ranks in counts]


# One process with four CPU devices. The tests make meshes of one, two and four of them.
DEVICES = [Job("devices", 1, (("JAX_NUM_CPU_DEVICES", 4),))]


def checked(*counts):
    return [Job("checked", ranks, (("shm", 0), ("check", 1))) for ranks in counts]


def chunked(*counts):
    """MPI, with counts that seem to overflow at a thousand bytes."""
    return [Job("chunked", ranks, (("shm", 0), ("count_limit", 1000))) for ranks in counts]


ALL_TRANSPORTS = shm(1, 2, 3) + mpi(2, 3)


def on_ranks(jobs=ALL_TRANSPORTS, *, x64=False, limit=60):
    """Runs the test on every rank of each job. Its parameters must be picklable."""
    return pytest.mark.on_ranks(jobs=jobs, x64=x64, limit=limit)
