"""Registers the replica groups of a sharded program with the C++ bridge, before the program runs.

XLA keeps a communicator for each group of processes, but does not name the members when it asks for
a new communicator (see csrc/xla_bridge/backend.h). So this module reads the groups from the
compiled program. For each new group, it announces the members to the bridge, and then runs a
warm-up program that makes XLA ask for the communicator. The warm-up program is a single all-gather,
for which the bridge moves no data.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .. import _native
from .._jax.distributed import compile_replicated, shared_stream
from .._jax.private import backends_are_initialized
from .hlo_text import Collective, collectives_in, itemsize

_WARM_UP_PROGRAM = """
module attributes {mhlo.num_replicas = REPLICAS : i32} {
  func.func @main() -> tensor<REPLICASxui32> {
    %id = stablehlo.replica_id : tensor<ui32>
    %own = stablehlo.reshape %id : (tensor<ui32>) -> tensor<1xui32>
    %all = "stablehlo.all_gather"(%own) {
      all_gather_dim = 0 : i64, replica_groups = dense<[GROUP]> : tensor<1xREPLICASxi64>
    } : (tensor<1xui32>) -> tensor<REPLICASxui32>
    return %all : tensor<REPLICASxui32>
  }
}
"""
_EMPTY_PROGRAM = """
func.func @main() -> tensor<i1> {
  %true = stablehlo.constant dense<true> : tensor<i1>
  return %true : tensor<i1>
}
"""

# The bridge holds one announced group at a time, and several threads may compile at once.
_announcement_lock = threading.Lock()


def _check(collective: Collective) -> None:
    """Raises for a collective that XLA cannot pass through its MPI interface.

    XLA would truncate a large count to an int. A float16 collective remains only in a program that
    was compiled without the pass in float16.py.
    """
    name, size, in_bytes = collective.name, len(collective.groups[0]), collective.is_in_bytes
    if collective.needs_float16:
        raise TypeError(
            f"mpijax: this executable's {name} of float16 or float8 was compiled without mpijax's "
            "compiler pass. Compile it under mpijax-run, or convert the array to float32 first."
        )
    for dtype, count in collective.results:
        width = itemsize(dtype) if in_bytes else 1
        if (count := count * width // (size if name == "all-gather" else 1)) >= 2**31:
            unit = "bytes" if in_bytes else "elements"
            raise OverflowError(
                f"mpijax: this program's {name} has {count} {unit} for each process, but XLA "
                "counts only up to 2**31 - 1. Split the array."
            )


@functools.cache
def _warm_up(devices: tuple[Any, ...]) -> None:
    """Makes XLA create its communicator for these devices. No other process takes part."""
    module = _WARM_UP_PROGRAM.replace("GROUP", str(list(range(len(devices)))))
    run = compile_replicated(module.replace("REPLICAS", str(len(devices))), devices)
    _native.announce_clique([device.process_index for device in devices])
    try:
        run().block_until_ready()
    finally:
        _native.announce_clique([])


def prepare(devices: Sequence[Any], hlo_text: Callable[[], str]) -> None:
    """Checks a newly loaded program, and registers those of its groups that include this rank."""
    if not devices or devices[0].platform != "cpu" or not _native.xla_bridge_is_started():
        return
    (local,) = devices[0].client.local_devices()
    with _announcement_lock:
        for collective in collectives_in(hlo_text(), len(devices)) if local in devices else ():
            _check(collective)
            for group in collective.groups:
                if local in (members := tuple(devices[i] for i in group)):
                    _warm_up(members)


@functools.cache
def _empty_program_on(device: Any) -> Callable[[], Any]:
    return compile_replicated(_EMPTY_PROGRAM, [device])


def marker() -> Any:
    """Returns an array that is ready once all dispatched sharded programs have finished.

    The array is the result of an empty program on the stream that all sharded programs share. The
    calling thread stays on that stream, so its later calls follow sharded programs too. Returns
    None if no sharded program can have started yet.
    """
    shared_stream.join()
    if _native.xla_bridge_is_started() and backends_are_initialized():
        return _empty_program_on(jax.local_devices(backend="cpu")[0])()
    return None


def forget() -> None:
    """Drops the cached programs and devices, which would keep JAX's back end alive at exit."""
    _warm_up.cache_clear()
    _empty_program_on.cache_clear()
