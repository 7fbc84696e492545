"""Makes every public function tell the other ranks when it rejects a collective call.

A rank that catches such an error and continues has skipped a call, and its next call would be
matched with the call that the other ranks are still waiting in. ``cover`` therefore wraps every
function and method that a module exports, unless it is listed below as no collective.
"""

import contextlib
import dataclasses
import functools
import inspect
import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from .._jax.private import CallEffect, is_eager
from .._platform.mpi import MPI
from .._runtime import queue
from .._runtime.communicator import Comm, is_open, resolve
from .modes import strict_modes_off

Function = TypeVar("Function", bound=Callable[..., Any])

# The functions that no other rank waits for, so that an error in them concerns only its own rank.
# An eager `replicated` returns its argument, and `free` may be tried again after it has raised.
LOCAL = {
    *("init", "is_initialized", "use_local_gpu", "synchronize", "recover", "jit"),
    *("world", "rank", "size", "local_rank", "partition", "replicated", "rank_key", "item_keys"),
    *("Comm.to_world", "Comm.from_world", "Comm.free", "Grid.axis", "Grid.slices", "Grid.free"),
    *("Moments.of", "Moments.update", "Moments.merge", "RunningChains.of", "RunningChains.update"),
    *("Population.reweight", "Population.replace"),
    *("log_jacobian", "has_cuda_support", "has_sycl_support"),
}
# The calls that involve only a peer or an existing request. They may be tried again after an error.
POINT_TO_POINT = {
    *("send", "recv", "sendrecv", "isend", "irecv"),
    *("wait_all", "Request.wait", "Request.test", "Request.overlap"),
}
# The functions whose result is a collective function too.
_FACTORIES = {"grad", "value_and_grad"}

_LIBRARIES = {"mpijax", "jax", "jaxlib", "numpy", "scipy", "mpi4py", *sys.stdlib_module_names}
_MARK = "_mpijax_reports_rejections"


def _comm_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns the communicator that a rejected call was meant for, or None for the world."""
    if "comm" in kwargs:
        return kwargs["comm"]
    # Look for the `self` of a method, and for a communicator in the wrong place or under a misspelt
    # keyword. A Comm has no id while it is being constructed.
    of_self = [getattr(first, "__dict__", {}).get("comm") for first in args[:1]]
    for value in (*of_self, *args, *kwargs.values()):
        if isinstance(value, MPI.Comm) or (isinstance(value, Comm) and hasattr(value, "_id")):
            return value
    return None


def report(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception) -> None:
    """Tells the other ranks that this rank has skipped a collective, because the function raised.

    An error while a program is being staged out skips no call, since nothing runs yet. But under
    plain ``grad`` or ``vmap``, calls run at once. Only staging turns a new constant into a tracer.
    """
    if not is_open():  # MPI has not been started, or this is a forked process.
        return
    # If the communicator itself is invalid, there is nobody to tell.
    with contextlib.suppress(RuntimeError, TypeError, ValueError), strict_modes_off():
        call = CallEffect(resolve(_comm_of(args, kwargs))._id, name.lstrip("_"))
        if is_eager() or not isinstance(jax.lax.iota("int32", 1), jax.core.Tracer):
            queue.report_rejected_call(call, error)


def mark(function: Function) -> Function:
    """Records that the function calls ``report`` itself, so that ``cover`` does not wrap it."""
    setattr(function, _MARK, True)
    return function


def _is_from_users_function(error: Exception) -> bool:
    """Returns whether the error has passed through the user's code on its way out of a call."""
    frames = traceback.walk_tb(error.__traceback__)
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames)
    return not _LIBRARIES.issuperset(packages)


def _reporting(function: Function, name: str, fixed: dict[str, Any] | None = None) -> Function:
    """Wraps a collective function. ``fixed`` has the keywords of the factory that made it."""
    is_factory = fixed is None and name in _FACTORIES

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            if fixed is None:
                report(name, args, kwargs, error)
            # `grad` calls the user's function before it communicates. The user may therefore handle
            # that function's error and repeat the call, while the other ranks are still waiting.
            elif not _is_from_users_function(error):
                report(name, (), fixed, error)
            raise
        return _reporting(result, name, kwargs) if is_factory else result

    return mark(cast(Function, call))


def _covered(function: Function) -> Function:
    """Returns the function itself if it needs no wrapper, and otherwise wraps it."""
    name = function.__qualname__
    if name in LOCAL or name in POINT_TO_POINT or hasattr(function, _MARK):
        return function
    return _reporting(function, name.removesuffix(".__init__").rpartition(".")[2])


def _cover_methods(cls: type) -> None:
    # The constructor of a dataclass only stores its fields.
    constructor = () if dataclasses.is_dataclass(cls) else ("__init__",)
    for name, member in list(vars(cls).items()):
        if name.startswith("_") and name not in constructor:
            continue
        if isinstance(member, staticmethod | classmethod):
            setattr(cls, name, type(member)(_covered(member.__func__)))
        elif inspect.isfunction(member):
            setattr(cls, name, _covered(member))


def cover(module_name: str) -> None:
    """Wraps the collective functions in the module's ``__all__``, and those of its classes.

    A function is also replaced in the module that defines it, where pickle looks it up.
    """
    module = sys.modules[module_name]
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value):
            _cover_methods(value)
        elif callable(value):
            covered = _covered(value)
            setattr(module, name, covered)
            setattr(sys.modules[value.__module__], value.__name__, covered)
