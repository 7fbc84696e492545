"""Drop-in replacements for other libraries' interfaces, implemented with mpijax."""

import importlib
import sys
from types import ModuleType

__all__ = ["install"]


def install() -> None:
    """Makes ``import mpi4jax`` load ``mpijax.compat.mpi4jax`` in this process.

    Call it before anything imports mpi4jax, so that dependencies use the replacement too.

    Raises:
        RuntimeError: If the real mpi4jax has already been imported.

    Communication:
        None.
    """
    ours = importlib.import_module(f"{__name__}.mpi4jax")
    if sys.modules.setdefault("mpi4jax", ours) is not ours:
        raise RuntimeError("mpijax: mpi4jax has already been imported; call compat.install() first")


def __getattr__(name: str) -> ModuleType:
    # Import the submodule only on first use, because importing it applies mpi4jax's environment
    # variables to mpijax's settings.
    if name == "mpi4jax":
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
