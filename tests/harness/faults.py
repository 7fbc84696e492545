"""Jobs in which something goes wrong at a known moment."""

import re
import time

import pytest

from .launch import PRELUDE, run, start, write_script

both_transports = pytest.mark.parametrize("shm", [1, 0])

WARM = (
    PRELUDE
    + """
mpijax.barrier()
say_ready = lambda: os.write(1, f"ready {rank} {os.getpid()} {time.time()}\\n".encode())
"""
)
READY = WARM + "say_ready()\n"  # which tells when the fault begins


def fails(tmp_path, source, *, within, ranks=2, before="", **settings):
    outcome = run(ranks, [write_script(tmp_path, source, before + READY)], limit=40, **settings)
    began = min(map(float, re.findall(r"ready \d+ \d+ (\S+)", outcome.stdout)))
    assert outcome.status != 0, outcome.output
    assert outcome.ended - began < within, outcome.output
    return outcome


def started(tmp_path, source, prelude=READY, **settings):
    """A running job on two ranks, and their process ids."""
    job = start(2, [write_script(tmp_path, source, prelude)], limit=40, **settings)
    pids = dict(job.stdout.readline().split()[1:3] for _ in range(2))
    return job, [int(pids[rank]) for rank in "01"]


def state_and_parent(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[:2]
    except (FileNotFoundError, ProcessLookupError):
        return "Z", None


def seconds_until_ended(pids):
    began = time.time()
    while any(state_and_parent(pid)[0] != "Z" for pid in pids) and time.time() - began < 10:
        time.sleep(0.02)
    return time.time() - began
