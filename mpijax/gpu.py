"""The public import path of ``use_local_gpu``, which assigns each rank its own GPU."""

from ._runtime.local_gpu import use_local_gpu

__all__ = ["use_local_gpu"]
