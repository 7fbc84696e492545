"""The private names of JAX and the patches that sharded programs need.

Only a sharded program imports this module, so no other program gets these patches.
"""

import copy
import ctypes
import functools
import inspect
import io
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_compile_options, register_backend_factory
from jax.extend.mlir import ir
from jax.extend.xla import register_hlo_module_transformation

from .features import Feature, expect, is_probing, probe_for, require

try:
    from jax._src import compiler, distributed
    from jax._src.interpreters import pxla
    from jax._src.lib import xla_client
    from jax._src.xla_bridge import make_cpu_client

    from . import shared_stream

    _STATE, _DeviceList = distributed.global_state, xla_client.DeviceList
    _Unloaded = pxla.UnloadedMeshExecutable
    _cache_read, _compile = compiler._cache_read, compiler.backend_compile_and_load
    _load, _start_preemption = _Unloaded.load, _STATE.initialize_preemption_sync_manager
    _ = [_Unloaded.__annotations__[field] for field in ("xla_executable", "device_list")]
except (ImportError, AttributeError, KeyError) as error:
    raise ImportError(
        f"mpijax cannot run sharded programs on jax {jax.__version__}, whose internals have "
        f"changed ({error}). Upgrade mpijax, or downgrade jax."
    ) from error

# When a pass changes a program, older versions of XLA forget which arguments are donated. The
# program would still overwrite those arguments, although it no longer owns their buffers.
PASSES_KEEP_DONATION = jax.__version_info__ >= (0, 12, 2)
# The attributes that mark an argument of a StableHLO function as donated.
_DONATION = ("jax.buffer_donor", "tf.aliasing_output")

# The devices and the HLO text of the programs that the probe has compiled.
_probed_programs: list[tuple[Sequence[Any], str]] = []
_has_started_cpu = False


def _hlo_text(executable: Any) -> str:
    return "\n".join(module.to_string() for module in executable.hlo_modules())


def observe_programs(observe: Callable[[Sequence[Any], Callable[[], str]], None]) -> None:
    """Calls ``observe(devices, hlo_text)`` for each program that is compiled or loaded.

    A program on several CPU devices also gets to run on the shared execution stream.
    """

    @functools.wraps(_load)
    def load(self: Any, *args: Any, **kwargs: Any) -> Any:
        text = functools.partial(_hlo_text, self.xla_executable)
        devices = tuple(self.device_list or ())
        if is_probing():
            _probed_programs.append((devices, text()))
        else:
            if len(devices) > 1:
                require(Feature.SHARDING)
            observe(devices, text)
        executable = _load(self, *args, **kwargs)
        if len(devices) > 1 and devices[0].platform == "cpu":
            shared_stream.join_before_running(executable)
        return executable

    _Unloaded.load = load  # type: ignore[method-assign]


def _holds_for_cpu_program(condition: Callable[[str], bool], executable: Any) -> bool:
    return executable.client.platform == "cpu" and condition(_hlo_text(executable))


def bypass_compilation_cache(must_compile: Callable[[str], bool]) -> None:
    """Makes JAX compile a CPU program afresh if ``must_compile`` holds for its cached HLO text."""

    @functools.wraps(_cache_read)
    def cache_read(*args: Any, **kwargs: Any) -> Any:
        executable, compile_time = _cache_read(*args, **kwargs)
        if executable is not None and _holds_for_cpu_program(must_compile, executable):
            return None, None
        return executable, compile_time

    compiler._cache_read = cache_read


def _without_donation(module: Any) -> Any:
    """Returns a copy of a StableHLO module in which no argument is donated."""
    bytecode = io.BytesIO()
    module.operation.write_bytecode(bytecode)
    with module.context:
        module = ir.Module.parse(bytecode.getvalue())
        attributes: Any = ir.SymbolTable(module.operation)["main"].attributes
        if "arg_attrs" in attributes:
            arguments = [
                {named.name: named.attr for named in argument if named.name not in _DONATION}
                for argument in attributes["arg_attrs"]
            ]
            attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(a) for a in arguments])
    return module


def add_pass_on_demand(
    transform: Callable[[bytes], bytes | None], is_needed: Callable[[str], bool]
) -> None:
    """Adds a pass to XLA's CPU compiler once ``is_needed`` holds for a program's HLO text.

    That program is then compiled again, before JAX writes it to the persistent cache. The pass is
    not added from the start, because XLA serializes every program for it, constants included.

    Unless ``PASSES_KEEP_DONATION``, the pass must leave alone a program that reuses the buffer of a
    donated argument. Such a program is then compiled again without donation.
    """
    lock = threading.Lock()

    @functools.cache
    def add_pass() -> None:
        register_hlo_module_transformation(transform, name="mpijax", platforms="cpu")

    @functools.wraps(_compile)
    def compile_and_load(backend: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        executable = _compile(backend, module, *args, **kwargs)
        if not _holds_for_cpu_program(is_needed, executable):
            return executable
        with lock:
            add_pass()
        module = module if PASSES_KEEP_DONATION else _without_donation(module)
        return _compile(backend, module, *args, **kwargs)

    compiler.backend_compile_and_load = compile_and_load


def before_cpu_starts(prepare: Callable[[], None]) -> None:
    """Calls ``prepare()`` just before JAX starts its CPU back end."""

    def make_client() -> Any:
        global _has_started_cpu
        prepare()
        _has_started_cpu = True
        return make_cpu_client()

    register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)


def compile_replicated(module: str, devices: Sequence[Any]) -> Callable[[], Any]:
    """Compiles a StableHLO module without arguments, with one replica on each device.

    Returns a function that runs the program and returns this process's result. The program bypasses
    ``jax.jit``, so the caller's mesh, trace and settings do not affect it.
    """
    options = get_compile_options(len(devices), 1, np.array(devices).reshape(-1, 1))
    program = devices[0].client.compile_and_load(module, _DeviceList(tuple(devices)), options)
    return lambda: program.execute_sharded([]).disassemble_into_single_device_arrays()[0][0]


def accept_initialize(check: Callable[[dict[str, Any]], None]) -> None:
    """Lets the user's program call ``jax.distributed.initialize`` after mpijax has done so.

    That call then passes its arguments to ``check``, and starts JAX's preemption service.
    ``jax.distributed.shutdown`` does nothing, because mpijax shuts down when the process exits.
    """
    original = distributed.initialize

    @functools.wraps(original)
    def initialize(*args: Any, **kwargs: Any) -> None:
        check(inspect.signature(original).bind(*args, **kwargs).arguments)
        if _STATE.client and _STATE.preemption_sync_manager is None:
            _start_preemption()

    distributed.initialize = jax.distributed.initialize = initialize
    # The real shutdown waits for all processes. In a `finally` clause, that would hide a failure.
    jax.distributed.shutdown = functools.wraps(distributed.shutdown)(lambda: None)


def _clear_connection(state: Any) -> None:
    state.client = state.service = state.preemption_sync_manager = None


def take_connection() -> Callable[[], None]:
    """Takes the connection to the coordinator away from JAX, and returns its shutdown function.

    The shutdown waits for all processes. JAX's exit handler would run it even after a failure.
    """
    taken = copy.copy(_STATE)
    _clear_connection(_STATE)
    # Leak the connection, because its destructors would also wait for all processes.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(taken))
    return taken.shutdown


@probe_for(Feature.SHARDING, needs_backend=True)
def _probe() -> None:
    """Tries what one process can try alone. It runs when the first sharded program is loaded."""
    expect(_has_started_cpu, "the CPU back end has started without mpijax's factory")

    device = jax.local_devices(backend="cpu")[0]
    x = jax.ShapeDtypeStruct((3,), np.int32, sharding=jax.sharding.SingleDeviceSharding(device))
    _probed_programs.clear()
    jax.jit(lambda x: -x).lower(x).compile()
    expect(_probed_programs, "compiling bypasses the load function that mpijax wraps")
    devices, text = _probed_programs.pop()
    expect(devices == (device,), "a compiled program does not list its devices")
    expect(" = s32[3]{0} negate(" in text, "the text of a compiled program has another format")

    shared_stream.probe(device)

    state = copy.copy(_STATE)
    _clear_connection(state)
    remaining = [name for name, value in vars(state).items() if hasattr(value, "shutdown")]
    expect(not remaining, f"jax.distributed also shuts down {remaining}")
