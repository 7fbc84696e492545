"""Runs a program that was written for JAX's sharding, with the MPI ranks as its processes.

mpiexec -n 8 mpijax-run script.py ARGS
mpiexec -n 8 mpijax-run -m module ARGS
"""

# This is a package of its own because importing mpijax imports JAX. That has to wait for the
# program's own import, before which it may set variables such as JAX_ENABLE_X64.

import importlib
import importlib.abc
import importlib.machinery
import os
import runpy
import sys
from types import ModuleType
from typing import Any


class _MpijaxFirst(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Turns the program's first import of JAX into ``import mpijax``, which imports JAX too."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self)
        for finder in others if name in ("jax", "jaxlib") and "mpijax" not in sys.modules else ():
            if spec := finder.find_spec(name, None):
                spec.loader = self
                return spec
        return None

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]  # Python then returns the one that takes its place
        importlib.import_module("mpijax")
        importlib.import_module(module.__name__)


def main() -> None:
    arguments = sys.argv[1:]
    as_module = arguments[:1] == ["-m"]
    arguments = arguments[as_module:]
    if arguments[:1] in (["-h"], ["--help"]):
        return print(__doc__)
    if not arguments or arguments[0].startswith("-"):
        sys.exit(f"mpijax-run: name a script, or -m and a module.\n\n{__doc__}")
    if not as_module and not os.path.exists(arguments[0]):
        sys.exit(f"mpijax-run: there is no file {arguments[0]!r}")

    os.environ["MPIJAX_SHARDING"] = "1"
    sys.meta_path.insert(0, _MpijaxFirst())
    sys.argv[:] = arguments
    sys.path[0] = os.getcwd() if as_module else os.path.dirname(os.path.realpath(arguments[0]))
    try:
        if as_module:
            runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(arguments[0], run_name="__main__")
    except SystemExit as error:
        if lifecycle := sys.modules.get("mpijax._runtime.lifecycle"):
            lifecycle.exit_with(error.code)
        raise
