"""The private names and patches for sharded programs. No other program imports this module."""

import copy
import ctypes
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_compile_options, register_backend_factory

try:
    from jax._src import distributed
    from jax._src.interpreters import pxla
    from jax._src.lib import xla_client
    from jax._src.xla_bridge import make_cpu_client

    _STATE, _DeviceList = distributed.global_state, xla_client.DeviceList
    _Unloaded = pxla.UnloadedMeshExecutable
    _load, _start_preemption = _Unloaded.load, _STATE.initialize_preemption_sync_manager
    _ = [_Unloaded.__annotations__[field] for field in ("xla_executable", "device_list")]
except (ImportError, AttributeError, KeyError) as error:
    raise ImportError(
        f"mpijax cannot run sharded programs on jax {jax.__version__}, whose internals have "
        f"changed ({error}). Upgrade mpijax, or downgrade jax."
    ) from error


def observe_programs(observe: Callable[[Sequence[Any], Callable[[], str]], None]) -> None:
    """Calls ``observe(devices, hlo_text)`` for each program that is compiled or loaded."""

    @functools.wraps(_load)
    def load(self: Any, *args: Any, **kwargs: Any) -> Any:
        def text() -> str:
            return "\n".join(module.to_string() for module in self.xla_executable.hlo_modules())

        observe(tuple(self.device_list or ()), text)
        return _load(self, *args, **kwargs)

    _Unloaded.load = load  # type: ignore[method-assign]


def before_cpu_starts(prepare: Callable[[], None]) -> None:
    def make_client() -> Any:
        prepare()
        return make_cpu_client()

    register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def compile_replicated(module: str, devices: Sequence[Any]) -> Callable[[], Any]:
    """For StableHLO without arguments. No mesh, trace or setting of the caller's affects it.

    Gives a function that runs it, and gives this process's result.
    """
    options = get_compile_options(len(devices), 1, np.array(devices).reshape(-1, 1))
    program = devices[0].client.compile_and_load(module, _DeviceList(tuple(devices)), options)
    return lambda: program.execute_sharded([]).disassemble_into_single_device_arrays()[0][0]


def accept_initialize(check: Callable[[dict[str, Any]], None]) -> None:
    """Turns the program's own ``jax.distributed.initialize`` into ``check(its arguments)``.

    Its ``shutdown`` is put off until the exit.
    """
    original = distributed.initialize

    @functools.wraps(original)
    def initialize(*args: Any, **kwargs: Any) -> None:
        check(inspect.signature(original).bind(*args, **kwargs).arguments)
        if _STATE.client and _STATE.preemption_sync_manager is None:
            _start_preemption()

    distributed.initialize = jax.distributed.initialize = initialize
    # In a `finally`, the real one would hide a process's failure while it waits for the others.
    jax.distributed.shutdown = functools.wraps(distributed.shutdown)(lambda: None)


def take_connection() -> Callable[[], None]:
    """Keeps JAX's exit handler from waiting for all processes. Gives the function that does so."""
    taken = copy.copy(_STATE)
    _STATE.client = _STATE.service = _STATE.preemption_sync_manager = None
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(taken))  # its destructors would wait too
    return taken.shutdown
