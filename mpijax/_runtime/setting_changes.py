"""Applies an assignment to ``mpijax.config`` while mpijax is running."""

from typing import Any

import jax

from .. import _native
from .._platform import cuda
from .._platform.settings import SETTINGS, config
from . import queue
from .communicator import under_watchdog, world


def change_setting(name: str, value: Any) -> None:
    """Changes a setting after start-up. This is collective if the ranks must agree on the value."""
    agree, what = SETTINGS[name].agree, f"config.{name} = ..."
    if not agree:
        queue.wait_for_all_programs()
        config._store(name, value)
        return
    comm = world()
    comm._checked_barrier(what)
    own = (value, _native.routes_balance())
    everyone = under_watchdog(what, lambda: comm._collectives.allgather(own))
    values, balances = zip(*everyone, strict=True)
    config._store(name, agree(list(values)))
    _native.forget_routes(sum(balances) % 2**64)
    if name == "strict" or (cuda.job.has_nccl and name in ("gpu_transport", "check")):
        # These settings change how calls are lowered, so the compiled programs are out of date.
        jax.clear_caches()
    comm._checked_barrier(what)
