"""The bytes, the arithmetic and the memory of ``lstsq`` are those of the manual's cost model."""

import os
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import threadpoolctl
from harness.jobs import on_ranks, shm
from harness.pool import Job
from harness.ranks import MPI, mpijax


@pytest.mark.extended
@on_ranks(shm(2, 4, 8), limit=120)
@pytest.mark.parametrize("rows, columns", [(2048, 4096), (4096, 2048)])
def test_counted_bytes_and_operations(rows, columns):
    from mpijax import _native

    ranks, order, length = mpijax.size(), min(rows, columns), max(rows, columns)
    a = np.random.default_rng(mpijax.rank()).standard_normal((rows // ranks, columns), "float32")
    before = _native.blas_operations()
    with mpijax.profile() as profile:
        mpijax.linalg.lstsq(a, a[:, 0], damping=1.0)
    operations = MPI.COMM_WORLD.allgather(_native.blas_operations() - before)

    expected_bytes = 4 * (order**2 / 2 + (rows < columns) * rows * columns / ranks)
    expected_operations = (order**2 * length + order**3 / 3) / ranks
    assert 1 <= sum(row.bytes for row in profile.rows) / expected_bytes < 1.02
    assert 1 <= np.mean(operations) / expected_operations < 1.01
    panel_width = np.clip(order / (4 * ranks), 64, 256)
    assert max(operations) < 1.01 * (expected_operations + order**2 * panel_width / 2)


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


# In this job, malloc returns freed memory at once, so the resident memory shows what is in use.
@pytest.mark.extended
@on_ranks([Job("no-reuse", 2, (("MALLOC_MMAP_THRESHOLD_", 65536),))], x64=True, limit=120)
@pytest.mark.parametrize("rows, columns", [(2048, 6740), (4096, 2048)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_peak_memory(rows, columns, dtype):
    rng = np.random.default_rng(mpijax.rank())
    jacobian = jax.device_put(rng.standard_normal((rows // 2, columns), dtype))
    energies = jacobian[:, 0]
    mpijax.linalg.sr(jacobian, energies, damping=0.1)  # This call compiles.
    Path("/proc/self/clear_refs").write_text("5")  # This resets the high-water mark.
    before = resident_bytes("VmRSS")
    assert mpijax.linalg.sr(jacobian, energies, damping=0.1)[1].converged
    growth = resident_bytes("VmHWM") - before
    matrix = min(rows, columns) ** 2 * jacobian.dtype.itemsize
    # The caller's Jacobian makes it 2.25 times in all. A rank holds half of one triangle.
    assert 0.4 * jacobian.nbytes < growth < 1.25 * jacobian.nbytes + matrix / 2


@on_ranks(shm(2))
def test_xla_keeps_no_copy_of_the_jacobian():
    def update(jacobian, energies):
        return mpijax.linalg.sr(jacobian, energies, damping=0.1, log_weights=energies)

    shapes = [(1024, 20, 320), (1024, 320), (1024,)]
    *jacobian, energies = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
    program = jax.jit(update).lower(jacobian, energies).compile()
    assert program.memory_analysis().temp_size_in_bytes < 0.05 * 4 * jacobian[0].size


@on_ranks(shm(3))
def test_ranks_that_share_cores_share_blas_threads():
    mpijax.linalg.gram(np.ones((1, 1), "float32"))
    share = max(len(os.sched_getaffinity(0)) // mpijax.size(), 1)
    libraries = [each for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"]
    assert libraries and all(each["num_threads"] <= share for each in libraries)
