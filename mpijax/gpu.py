"""Gives each rank a GPU of its own."""

from ._runtime.local_gpu import use_local_gpu

__all__ = ["use_local_gpu"]
