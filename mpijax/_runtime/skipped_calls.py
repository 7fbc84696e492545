"""Tells the other ranks about calls that this rank has skipped because of an error.

Without this report, the rank's next call would be matched with the call that the other ranks are
still waiting in. csrc/health/desync.h describes what the other ranks do with the report.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable

from .. import _native
from .._jax.nan_checks import is_nan_check_error
from .._jax.private import CallEffect

# The communicator's id, the name and the source line of a call whose C++ handler failed.
FailedCall = tuple[int, str, str]

_REPORTED = "_mpijax_reported"


def mark_reported(error: BaseException) -> None:
    """Makes ``report`` ignore this error, which may pass through more ``except`` clauses."""
    setattr(error, _REPORTED, True)


def report(
    calls: Iterable[CallEffect], error: BaseException, failed_call: FailedCall | None = None
) -> None:
    """Reports that ``error`` has made this rank skip some or all of a program's calls.

    Args:
        calls: All the calls of the program. It is not known how many of them were made.
        error: The program's error. Each error is reported only once.
        failed_call: The call that caused the error, if the cause was one of our calls.
    """
    # JAX checks for NaN after the program has finished, so that error skips no call.
    has_finished = isinstance(error, FloatingPointError) or is_nan_check_error(error)
    if has_finished or hasattr(error, _REPORTED):
        return
    mark_reported(error)
    by_communicator = defaultdict(list)
    for call in calls:
        # A message that was itself rejected, say for its size, does not concern the other ranks.
        is_rejected = call.is_message and (call.comm_id, call.name, call.site) == failed_call
        if call.comm_id is not None and not is_rejected:
            by_communicator[call.comm_id].append(call)
    for comm_id, skipped in by_communicator.items():
        # Ranks compare this digest to learn whether they have all skipped the same collectives.
        collectives = sorted(call.name for call in skipped if not call.is_message)
        digest = zlib.crc32(repr(collectives).encode())
        _native.report_skipped_calls(comm_id, digest, any(call.is_message for call in skipped))
