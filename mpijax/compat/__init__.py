"""Other libraries' interfaces, on mpijax's kernels."""

import importlib
import sys
from types import ModuleType

__all__ = ["install"]


def install() -> None:
    """Makes ``import mpi4jax`` give ``mpijax.compat.mpi4jax``. Call it before that import."""
    ours = importlib.import_module(f"{__name__}.mpi4jax")
    if sys.modules.setdefault("mpi4jax", ours) is not ours:
        raise RuntimeError("mpijax: mpi4jax has already been imported; call compat.install() first")


def __getattr__(name: str) -> ModuleType:
    # On demand, since that module obeys mpi4jax's environment variables.
    if name == "mpi4jax":
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
