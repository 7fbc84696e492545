"""Tells the bridge which groups of processes a sharded program uses, before it runs.

XLA keeps a communicator for each group, and asks for a new one without naming its members
(csrc/xla_bridge/backend.h). So we find the groups in the compiled program, and have XLA ask for
each new one in a drill: a program of one collective, which the bridge expects and only pretends
to carry out.
"""

import functools
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .. import _native
from .._jax.distributed import compile_replicated
from .._jax.private import backends_are_initialized
from .hlo_text import Collective, collectives_in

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
_NOTHING = """
func.func @main() -> tensor<i1> {
  %true = stablehlo.constant dense<true> : tensor<i1>
  return %true : tensor<i1>
}
"""

_one_at_a_time = threading.Lock()


def _check(collective: Collective) -> None:
    """XLA would cut a large count down to an int, and has no MPI type for half precision."""
    name, size = collective.name, len(collective.groups[0])
    in_bytes = name in ("all-to-all", "collective-permute")
    for dtype, count in collective.results:
        if dtype == "f16" and not in_bytes:
            raise TypeError(
                f"mpijax: XLA cannot hand us an {name} of float16 or float8. Convert the array to "
                "float32 or bfloat16 first."
            )
        width = max(int(re.sub(r"\D", "", dtype) or 8) // 8, 1) if in_bytes else 1
        if (count := count * width // (size if name == "all-gather" else 1)) >= 2**31:
            unit = "bytes" if in_bytes else "elements"
            raise OverflowError(
                f"mpijax: this program's {name} has {count} {unit} for each process, but XLA "
                "counts only up to 2**31 - 1. Split the array."
            )


@functools.cache
def _warm_up(devices: tuple[Any, ...]) -> None:
    module = _WARM_UP_PROGRAM.replace("GROUP", str(list(range(len(devices)))))
    run = compile_replicated(module.replace("REPLICAS", str(len(devices))), devices)
    _native.announce_clique([device.process_index for device in devices])
    try:
        run().block_until_ready()
    finally:
        _native.announce_clique([])


def prepare(devices: Sequence[Any], hlo_text: Callable[[], str]) -> None:
    if not devices or devices[0].platform != "cpu" or not _native.xla_bridge_is_started():
        return
    (own,) = devices[0].client.local_devices()
    with _one_at_a_time:
        for collective in collectives_in(hlo_text(), len(devices)) if own in devices else ():
            _check(collective)
            for group in collective.groups:
                if own in (members := tuple(devices[i] for i in group)):
                    _warm_up(members)


@functools.cache
def _nothing_on(device: Any) -> Callable[[], Any]:
    return compile_replicated(_NOTHING, [device])


def marker() -> Any:
    """An array that is ready when the sharded programs that have been dispatched are, or None."""
    if _native.xla_bridge_is_started() and backends_are_initialized():
        return _nothing_on(jax.local_devices(backend="cpu")[0])()
    return None


def forget() -> None:
    """Lets go of JAX's back end."""
    _warm_up.cache_clear()
    _nothing_on.cache_clear()
