"""What differs between MPI libraries. `make test-mpis` runs these tests on several of them."""

import os
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from harness.jobs import chunked, mpi, on_ranks
from harness.ranks import MPI, assert_identical, mpijax, own

LIBRARY_NAMES = ("libmpi", "libmpich", "libmpi_abi")


@pytest.mark.skipif("TEST_MPI_FILE" not in os.environ, reason="`make test-mpis` names the library")
@on_ranks(mpi(2))
def test_the_ranks_run_the_installed_wheel_on_the_named_library():
    assert Path(sys.modules["mpijax"].__file__).is_relative_to(sys.prefix)
    assert (mpijax.size(), mpijax.world().transport) == (2, "mpi")
    assert MPI.get_vendor()[0] == os.environ["TEST_MPI_VENDOR"]
    mapped = {Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}
    found = {path for path in mapped if path.name.split(".")[0] in LIBRARY_NAMES}
    assert found == {Path(os.environ["TEST_MPI_FILE"]).resolve()}


@on_ranks(mpi(2) + chunked(3), x64=True)
@pytest.mark.parametrize("op, ufunc", [("min", np.minimum), ("max", np.maximum)])
def test_every_reduction_compares_unsigned_integers_as_unsigned(op, ufunc):
    """The operators of some libraries take the highest bit for a sign."""
    rank, size = mpijax.rank(), mpijax.size()
    # Each element has its highest bit set on one rank. The rows are too long for reduce_scatter to
    # become an allreduce.
    is_high = np.arange(size * 600).reshape(size, -1) % size == np.arange(size)[:, None, None]
    dtypes = (np.uint8, np.uint16, np.uint32, np.uint64)
    xs = [np.where(is_high, dtype(np.iinfo(dtype).max - 1), dtype(3)) for dtype in dtypes]

    @jax.jit
    def reductions(x):
        calls = (mpijax.allreduce, mpijax.reduce, mpijax.reduce_scatter, mpijax.scan)
        return [call(x, op) for call in calls] + [mpijax.iallreduce(x, op).wait()]

    whole = [ufunc.reduce(x) for x in xs]
    expected = [
        whole,
        [x if rank == 0 else np.zeros_like(x) for x in whole],
        [x[rank] for x in whole],
        [ufunc.reduce(x[: rank + 1]) for x in xs],
        whole,
    ]
    assert_identical(reductions([own(*x) for x in xs]), expected)
