"""Tells the other ranks of calls that an error has kept this one from making.

csrc/health/desync.h says what they do about it.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable

from .. import _native
from .._jax.private import CallEffect, reports_nan

_NOTED = "_mpijax_noted"


def mark_reported(error: BaseException) -> None:
    """For an error that is accounted for, on its way through further ``except`` clauses."""
    setattr(error, _NOTED, True)


def report(uses: Iterable[CallEffect], error: BaseException) -> None:
    """The calls of a program have been lost, or any number of them."""
    has_run = isinstance(error, FloatingPointError) or reports_nan(error)
    if has_run or hasattr(error, _NOTED):
        return
    mark_reported(error)
    lost = defaultdict(list)
    for use in uses:
        # A message that is refused, say for its size, is no loss to ranks that it does not concern.
        is_refused = use.is_message and f"mpijax {use.name} at {use.site}" in str(error)
        if use.comm_id is not None and not is_refused:
            lost[use.comm_id].append(use)
    for comm_id, calls in lost.items():
        collectives = sorted(use.name for use in calls if not use.is_message)
        digest = zlib.crc32(repr(collectives).encode())
        _native.report_skipped_calls(comm_id, digest, any(use.is_message for use in calls))
