"""Tells whether this process's threads have been asleep."""

import re
from pathlib import Path


def sleeps(of_progress_thread):
    """How often the progress thread has gone to sleep so far, or else all the others."""
    count = 0
    for task in Path("/proc/self/task").iterdir():
        status = (task / "status").read_text()
        if ("mpijax-progress" in status) == of_progress_thread:
            count += int(re.search(r"\svoluntary_ctxt_switches:\s+(\d+)", status)[1])
    return count
