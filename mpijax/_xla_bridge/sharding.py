"""Runs sharded JAX programs on the MPI ranks, for ``mpijax-run`` and ``MPIJAX_SHARDING=1``.

Each rank becomes one process of ``jax.distributed``, and the collectives that XLA generates for the
CPU run on mpijax's transports.
"""

import os
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .. import _native
from .._jax import distributed
from .._jax.private import backends_are_initialized
from .._platform import call_sites, cuda
from .._runtime import queue
from .._runtime.communicator import Comm, under_watchdog, world
from .._runtime.local_gpu import use_local_gpu
from . import bridge_library, coordinator, float16, hlo_text, replica_groups


def check() -> None:
    """Raises if this process cannot run a sharded program."""
    if bridge_library.load_error:
        raise ImportError(f"mpijax: {bridge_library.load_error}")
    if backends_are_initialized() or jax.distributed.is_initialized():
        raise RuntimeError("mpijax: with MPIJAX_SHARDING=1, call mpijax.init() before JAX starts")
    _check_one_device()


def _check_one_device() -> None:
    forced = re.findall(r"host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    given = jax.config.values["jax_num_cpu_devices"]
    count = given if given > 0 else int(forced[-1] if forced else 1)
    if count > 1:
        raise RuntimeError(
            f"mpijax: a sharded program needs one CPU device in each process, not {count}. Remove "
            "jax_num_cpu_devices and --xla_force_host_platform_device_count, and start more ranks."
        )


def _check_initialize(arguments: dict[str, Any]) -> None:
    """Handles the program's own call of ``jax.distributed.initialize``, given its arguments.

    mpijax has already initialized ``jax.distributed``, so the arguments only have to agree with the
    ranks. ``local_device_ids`` still selects the GPUs.
    """
    for name, value in {"num_processes": world().size, "process_id": world().rank}.items():
        if arguments.get(name) not in (None, value):
            raise ValueError(
                f"mpijax: jax.distributed.initialize got {name}={arguments[name]}, but the ranks "
                f"are the processes, and here it is {value}. Leave the argument out."
            )
    if (ids := arguments.get("local_device_ids")) is not None:
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, np.atleast_1d(ids))))


def _is_unusable_from_cache(text: str) -> bool:
    """Returns whether a program from the persistent cache must be compiled again, given its HLO."""
    # Older versions of XLA lose the order between the collectives of different computations, such
    # as a loop and its caller, when they load a cached executable.
    if jax.__version_info__ < (0, 12, 2) and hlo_text.has_collectives_in_several_computations(text):
        return True
    # Compiler passes are not part of the cache's key, so a job without mpijax may have written it.
    return hlo_text.has_float16_collectives(text)


class Sharding:
    """Sets up ``jax.distributed`` on all ranks, and shuts it down at exit.

    The constructor is collective over the world, and must run before JAX starts its back ends. At
    exit, ``detach`` must run before JAX's exit handlers, and ``end`` after all exit handlers.
    """

    def __init__(self) -> None:
        self._comm = Comm(world())
        # recover() skips this communicator, because jax.distributed cannot recover from a failure.
        self._comm._is_recoverable = False
        self._disconnect: Callable[[], None] | None = None
        bridge_library.connect(_native.open_xla_bridge(self._comm._id))
        if cuda.is_expected():
            use_local_gpu()
        under_watchdog("jax.distributed.initialize()", self._connect)
        distributed.accept_initialize(_check_initialize)
        distributed.observe_programs(replica_groups.prepare)
        distributed.add_pass_on_demand(
            float16.replace_in_collectives, hlo_text.has_float16_collectives
        )
        distributed.bypass_compilation_cache(_is_unusable_from_cache)
        distributed.shared_stream.join()
        distributed.before_cpu_starts(self._prepare_cpu)
        queue.sharded_marker = replica_groups.marker

    def _prepare_cpu(self) -> None:
        """Selects the bridge's collectives just before JAX starts its CPU back end.

        The program may have chosen Gloo or more devices since the import, so this cannot happen
        earlier.
        """
        _check_one_device()
        jax.config.update("jax_cpu_collectives_implementation", "mpi")
        if not _native.xla_bridge_is_started() and not self._disconnect:
            # JAX is about to wait for all processes in a way that the watchdog cannot see. Wait in
            # a barrier first, so that a missing rank is reported.
            _native.checked_barrier(self._comm._id, "the start of JAX", call_sites.caller())

    def _connect(self) -> None:
        address, bound = coordinator.choose(self._comm)
        # JAX's preemption service catches SIGTERM, and the process then keeps running. Turn the
        # service off, unless the program calls jax.distributed.initialize() itself.
        preemption = jax.config.values["jax_enable_preemption_service"]
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(
            address,
            self._comm.size,
            self._comm.rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=bound,
        )
        jax.config.update("jax_enable_preemption_service", preemption)

    def detach(self) -> None:
        """Takes the connection to the coordinator away from JAX, before JAX's exit handlers run.

        JAX's handler would close the connection, which waits for all processes. A rank that has
        failed must not wait there.
        """
        queue.sharded_marker = None
        replica_groups.forget()
        self._disconnect = self._disconnect or distributed.take_connection()

    def end(self) -> None:
        """Shuts ``jax.distributed`` down once all ranks are here, unless a rank has failed."""
        self.detach()
        if _native.all_ranks_exit_cleanly() and self._disconnect:
            self._disconnect()
