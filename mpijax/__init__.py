"""MPI collectives inside ``jax.jit``."""

import pkgutil

# In a checkout this folder shadows the installed package, which alone holds the extension.
__path__ = pkgutil.extend_path(__path__, __name__)

from . import random
from .autodiff import grad, replicated, value_and_grad
from .collectives import allreduce, barrier, bcast
from .comm import Comm, local_rank, rank, size, synchronize, world
from .config import config
from .logspace import log_softmax, logmeanexp, logsumexp, softmax
from .reductions import max, mean, min, sum, var

__version__ = "0.1.0"

__all__ = [
    "Comm",
    "allreduce",
    "barrier",
    "bcast",
    "config",
    "grad",
    "local_rank",
    "log_softmax",
    "logmeanexp",
    "logsumexp",
    "max",
    "mean",
    "min",
    "random",
    "rank",
    "replicated",
    "size",
    "softmax",
    "sum",
    "synchronize",
    "value_and_grad",
    "var",
    "world",
]
