"""MPI collectives inside ``jax.jit``.

This module exports the public API: collectives and point-to-point calls on pytrees, reductions over
distributed data, gradients, and communicators. ``mpijax.stats``, ``mpijax.linalg`` and
``mpijax.random`` build on them, and ``mpijax.compat`` provides mpi4jax's interface.
"""

import pkgutil

# When Python runs from a source checkout, this folder shadows the installed package, and only the
# installed package contains the compiled extension. Search both folders for submodules.
__path__ = pkgutil.extend_path(__path__, __name__)

from ._platform.settings import config as _config

# For sharded programs, jaxlib must be told to use mpijax's MPI bridge. It reads that setting once,
# as it loads, so this step must come before the imports below, which import JAX.
if _config.sharding:
    from ._xla_bridge import bridge_library as _bridge_library

    _bridge_library.import_jaxlib()

from . import _lifecycle, compat, linalg, random, stats
from ._lifecycle import init, is_initialized
from ._ops.envelopes import ANY_SOURCE, ANY_TAG, Status
from ._primitive import rejections as _rejections
from ._primitive.fast_dispatch import jit
from ._runtime.recovery import recover
from .autodiff import grad, replicated, value_and_grad
from .collectives import (
    allgather,
    allreduce,
    alltoall,
    barrier,
    bcast,
    gather,
    reduce,
    reduce_scatter,
    scan,
    scatter,
)
from .comm import Comm, local_rank, rank, size, synchronize, world
from .config import config
from .extremes import argmax, argmin, max, min
from .gpu import use_local_gpu
from .grids import Grid
from .logspace import log_softmax, logmeanexp, logsumexp, softmax
from .objects import allgather_object, bcast_object, gather_object
from .p2p import recv, send, sendrecv, shift
from .partitions import Partition, partition
from .profiling import Profile, ProfileRow, profile
from .ragged import allgatherv, alltoallv, gatherv, repartition, scatterv
from .reductions import all, any, average, cov, mean, prod, std, sum, var
from .replicas import assert_replicated
from .requests import Request, iallreduce, irecv, isend, wait_all

__version__ = "0.1.0"

__all__ = [
    "ANY_SOURCE",
    "ANY_TAG",
    "Comm",
    "Grid",
    "Partition",
    "Profile",
    "ProfileRow",
    "Request",
    "Status",
    "all",
    "allgather",
    "allgather_object",
    "allgatherv",
    "allreduce",
    "alltoall",
    "alltoallv",
    "any",
    "argmax",
    "argmin",
    "assert_replicated",
    "average",
    "barrier",
    "bcast",
    "bcast_object",
    "compat",
    "config",
    "cov",
    "gather",
    "gather_object",
    "gatherv",
    "grad",
    "iallreduce",
    "init",
    "irecv",
    "is_initialized",
    "isend",
    "jit",
    "linalg",
    "local_rank",
    "log_softmax",
    "logmeanexp",
    "logsumexp",
    "max",
    "mean",
    "min",
    "partition",
    "prod",
    "profile",
    "random",
    "rank",
    "recover",
    "recv",
    "reduce",
    "reduce_scatter",
    "repartition",
    "replicated",
    "scan",
    "scatter",
    "scatterv",
    "send",
    "sendrecv",
    "shift",
    "size",
    "softmax",
    "stats",
    "std",
    "sum",
    "synchronize",
    "use_local_gpu",
    "value_and_grad",
    "var",
    "wait_all",
    "world",
]

_rejections.cover(__name__)
_rejections.cover(linalg.__name__)
_rejections.cover(random.__name__)
_rejections.cover(stats.__name__)

_lifecycle.on_import()
