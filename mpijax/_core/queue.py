"""Tracks the calls that JAX has dispatched and may not have run yet.

A device runs one thread's programs in order, so it is enough to remember the last one.
"""

import logging
from typing import Any

import jax

from . import jax_internals

_log = logging.getLogger("mpijax")
_last: Any = None  # a token or an array that is ready when the last program is


def dispatched(marker: Any) -> None:
    global _last
    _last = marker


def finish() -> None:
    """Waits for the queued calls, and raises the error of the last one if it failed."""
    global _last
    marker = _last
    if marker is None:
        return
    try:
        marker.block_until_ready()
    except jax.errors.JaxRuntimeError:
        jax_internals.forget_tokens()
        _last = None
        raise
    _last = None


def drain() -> None:
    """Waits for the queued calls. One that failed raises through its results, not here."""
    try:
        finish()
    except jax.errors.JaxRuntimeError as error:
        # It may have had no results, or nobody may have looked at them.
        _log.warning("An earlier call failed: %s", error)


jax_internals.observe_jit_calls(before=drain, after=dispatched)
