"""The parts of mpijax that depend on the operating system or the processor."""

import tempfile
from decimal import Decimal

import numpy as np
import pytest
from harness.jobs import mpi, on_ranks, shm
from harness.ranks import mpijax
from harness.system import IS_POSIX


@on_ranks(shm(2))
@pytest.mark.parametrize("is_posix", [IS_POSIX])  # The ranks do not get the MPIJAX_* variables.
def test_the_build_uses_the_layer_that_was_asked_for(is_posix):
    from mpijax._platform import system

    assert system.IS_LINUX is not is_posix
    assert mpijax.config.shm_dir == (tempfile.gettempdir() if is_posix else "/dev/shm")
    assert mpijax.world().transport == "shm"


@on_ranks(shm(3) + mpi(3), x64=True)
@pytest.mark.parametrize(
    "values, weights",
    [
        ([1e308, -1e308, 5e307], [1, 1, 1]),  # The differences of the means overflow.
        ([1e-300, 3e-300, 2.5e-300], [1, 1, 1]),  # The squares underflow.
        ([1, 2, 4], [1.5e308, 1e308, 1.7e308]),  # The total weight overflows.
        ([0, 1e300, 0], [1e200, 1e-200, 1e199]),  # The ratio of the weights underflows.
    ],
)
def test_moments_are_merged_beyond_the_range_of_a_double(values, weights):
    """Each rank has one sample, so the merge does all the work. It has no wider type to use."""
    pairs = [(Decimal(x), Decimal(w)) for x, w in zip(values, weights, strict=True)]
    total = sum(w for _, w in pairs)
    mean = sum(x * w for x, w in pairs) / total
    std = (sum((x - mean) ** 2 * w for x, w in pairs) / total).sqrt()
    x, w = (np.array([each[mpijax.rank()]], float) for each in (values, weights))
    if set(weights) == {1}:
        np.testing.assert_allclose(mpijax.std(x), float(std), 1e-14)
    else:
        moments = mpijax.stats.Moments.of(x, weights=w).allreduce()
        np.testing.assert_allclose(moments.mean, float(mean), 1e-14)
        np.testing.assert_allclose(moments.variance, float(std**2), 1e-14)
