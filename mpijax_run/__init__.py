"""Runs a program that was written for JAX's sharding, with the MPI ranks as its processes.

mpiexec -n 8 mpijax-run script.py ARGS
mpiexec -n 8 mpijax-run -m module ARGS
"""

# The docstring above is the command's help text. The command is a separate package because
# importing mpijax imports JAX. JAX must not be imported until the program imports it, because the
# program may first set variables such as JAX_ENABLE_X64.

import importlib
import importlib.abc
import importlib.machinery
import os
import runpy
import sys
from types import ModuleType
from typing import Any

from . import launcher


class _MpijaxFirstLoader(importlib.machinery.SourceFileLoader):
    """Turns the program's first import of JAX into ``import mpijax``, which imports JAX too."""

    def exec_module(self, module: ModuleType) -> None:
        # Remove the empty module that Python has prepared. The program's import statement then
        # returns the real module, which the imports below put in its place.
        del sys.modules[module.__name__]
        importlib.import_module("mpijax")
        importlib.import_module(module.__name__)


class _JaxImportHook(importlib.abc.MetaPathFinder):
    """Intercepts the import of ``jax`` or ``jaxlib`` as long as mpijax has not been imported."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name not in ("jax", "jaxlib") or "mpijax" in sys.modules:
            return None
        for finder in sys.meta_path:
            if finder is not self and (spec := finder.find_spec(name, None)):
                spec.loader = _MpijaxFirstLoader(name, spec.origin or "")
                return spec
        return None


def _run_as_main(target: str, as_module: bool) -> None:
    """Runs a script or a module as ``__main__``, as the ``python`` command does.

    runpy's public functions are not used, because they remove the program's ``__main__`` module
    before the exit handlers run.
    """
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


def _report_failure(error: BaseException) -> None:
    """Makes sure that the job ends when the program has raised ``error`` on this rank."""
    code = error.code if isinstance(error, SystemExit) else 1
    # A failed import of mpijax leaves its submodules behind, and must not be repeated.
    has_tried_import = any(name.startswith("mpijax.") for name in list(sys.modules))
    if code and launcher.has_launcher() and not has_tried_import:
        # The program has failed before it imported JAX. Join the job anyway, because the other
        # ranks would wait for this rank in MPI_Init for ever.
        importlib.import_module("mpijax")
    if isinstance(error, SystemExit):
        for callback in launcher.exit_callbacks:
            callback(code)


def main() -> None:
    """Runs the script or module that the command line names, with ``MPIJAX_SHARDING=1``."""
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
    sys.meta_path.insert(0, _JaxImportHook())
    sys.argv[:] = arguments
    try:
        _run_as_main(arguments[0], as_module)
    except (Exception, SystemExit) as error:
        _report_failure(error)
        raise
