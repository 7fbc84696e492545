"""Runs the sharded programs of all Python threads in the order in which they were dispatched.

XLA's CPU client runs the programs of one execution stream in order, and by default each thread has
a stream of its own. A program that one thread has left running could therefore overlap with the
next thread's programs, and waiting in one thread would not cover the other thread's programs. So a
thread joins one shared stream before its first sharded program. Other threads, such as those that
run host callbacks, keep their own streams.

Only a sharded program imports this module.
"""

import itertools
from typing import Any

import jax
import numpy as np
from jax._src.config import config_ext
from jax._src.interpreters.pxla import ExecuteReplicated
from jax._src.lib import _jax

from .features import expect

_STREAM_ID = 1  # By default a thread uses its own id, which is never this small.

# JAX's C++ dispatch path runs no Python code, so it must not serve a thread that has yet to join.
# This option is part of the key of that path's cache. It is True in a thread that has joined. In
# other threads it is a number that changes whenever a thread joins, which discards the cache entry
# that the joining thread's call creates.
_generations = itertools.count(2)
_membership = config_ext.Config("mpijax_shared_stream", 0, include_in_jit_key=True)


def join() -> None:
    """Makes the calling thread dispatch all its later programs on the shared stream."""
    if _membership.value is not True:
        _jax.set_execution_stream_id(_STREAM_ID)  # type: ignore[attr-defined, unused-ignore]
        _membership.set_local(True)
        _membership.set_global(next(_generations))


class _ExecuteOnSharedStream(ExecuteReplicated):
    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        join()
        return super().__call__(*args, **kwargs)


def join_before_running(executable: Any) -> None:
    """Makes every thread join the shared stream before it runs this ``MeshExecutable``."""
    executable.unsafe_call.__class__ = _ExecuteOnSharedStream


def probe(device: Any) -> None:
    """Checks that running a program makes a thread join, even if the C++ path has the program."""
    x = jax.device_put(np.float32(0), device)
    program = jax.jit(lambda x: -x).lower(x).compile()
    join_before_running(program._executable)
    for _ in range(2):
        _membership.set_local(config_ext.unset)
        program(x)
        expect(_membership.value is True, "a new thread can run a program without mpijax's hook")
