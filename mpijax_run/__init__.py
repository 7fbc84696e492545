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


class _MpijaxFirst(importlib.machinery.SourceFileLoader):
    """Turns the program's first import of JAX into ``import mpijax``, which imports JAX too."""

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]  # Python then returns the one that takes its place
        importlib.import_module("mpijax")
        importlib.import_module(module.__name__)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name not in ("jax", "jaxlib") or "mpijax" in sys.modules:
            return None
        for finder in sys.meta_path:
            if finder is not self and (spec := finder.find_spec(name, None)):
                spec.loader = _MpijaxFirst(name, spec.origin or "")
                return spec
        return None


def _run_as_main(target: str, as_module: bool) -> None:
    """runpy's public functions would take ``__main__`` away before the exit handlers run."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    if as_module:
        sys.path[0] = os.getcwd()
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
    else:
        main.__file__ = os.path.abspath(target)
        sys.path[0] = os.path.dirname(os.path.realpath(target))
        with open(target, "rb") as script:
            code = compile(script.read(), main.__file__, "exec")
        exec(code, vars(main))


def _end_job(error: BaseException) -> None:
    """A rank that fails before it imports JAX still joins the others, who would wait for ever."""
    code = error.code if isinstance(error, SystemExit) else 1
    has_launcher = "PMI_RANK" in os.environ or "PMIX_RANK" in os.environ
    if code and has_launcher and "mpijax._native" not in sys.modules:
        importlib.import_module("mpijax")
    lifecycle = sys.modules.get("mpijax._lifecycle")
    if lifecycle and isinstance(error, SystemExit):
        lifecycle.exit_with(code)


def main() -> None:
    arguments = sys.argv[1:]
    as_module = arguments[:1] == ["-m"]
    arguments = arguments[as_module:]
    if arguments[:1] in (["-h"], ["--help"]):
        return print(__doc__)
    if not arguments or arguments[0].startswith("-"):
        sys.exit(f"mpijax-run: name a script, or -m and a module.\n\n{__doc__}")
    if not as_module and not os.path.isfile(arguments[0]):
        sys.exit(f"mpijax-run: there is no file {arguments[0]!r}")

    os.environ["MPIJAX_SHARDING"] = "1"
    sys.meta_path.insert(0, _Finder())
    sys.argv[:] = arguments
    try:
        _run_as_main(arguments[0], as_module)
    except (Exception, SystemExit) as error:
        _end_job(error)
        raise
