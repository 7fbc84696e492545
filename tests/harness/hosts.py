"""Two hosts on this machine: network namespaces with their own names and /dev/shm, on one link.

MPICH starts its ranks there by running this file in place of ssh.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # reserved for documentation, and known only on the link


class Unavailable(Exception):
    pass


def _run(command):
    done = subprocess.run(command.split(), check=True, capture_output=True, text=True, timeout=20)
    return done.stdout


def _await_link(name):
    """The kernel takes up to a second to mark a link as running, and UCX ignores it until then."""
    deadline = time.monotonic() + 20
    while "state UP" not in _run(f"ip -n {name} link show link0"):
        if time.monotonic() > deadline:
            raise RuntimeError(f"the link of {name} did not come up")
        time.sleep(0.05)


def _enter(prefix, address, command):
    name = f"{prefix}-{ADDRESSES.index(address)}"
    settle = f"hostname {name} && mount -t tmpfs none /dev/shm && {command}"
    return ["ip", "netns", "exec", name, "unshare", "-uim", "sh", "-c", settle]


class Hosts:
    def __init__(self, prefix, shell):
        self._names, self._shell = [f"{prefix}-{i}" for i in range(2)], shell

    def launcher(self, mpiexec, ranks):
        """The start of a command line. The first half of the ranks run on host 0."""
        hosts = ",".join(f"{address}:{ranks // 2}" for address in ADDRESSES)
        return [
            *("ip", "netns", "exec", self._names[0]),
            *("env", "UCX_TLS=tcp,self,sm", "UCX_NET_DEVICES=link0", mpiexec),
            *("-launcher", "ssh", "-launcher-exec", str(self._shell), "-localhost", ADDRESSES[0]),
            *("-hosts", hosts, "-n", str(ranks)),
        ]

    def shape(self, rate):
        for name in self._names:
            _run(
                f"tc -n {name} qdisc replace dev link0 root tbf rate {rate} burst 256k latency 50ms"
            )

    def cut_link(self):
        _run(f"ip -n {self._names[1]} link set link0 down")

    def kill(self, host):
        """All that runs there, which only this object's launcher can have started."""
        for pid in _run(f"ip netns pids {self._names[host]}").split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)


@contextlib.contextmanager
def two_hosts():
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mpijax")))
        prefix, shell = folder.name.replace("_", "x"), folder / "remote-shell"
        shell.write_text(f'#!/bin/sh\nexec {sys.executable} {__file__} {prefix} "$@"\n')
        shell.chmod(0o755)
        hosts = Hosts(prefix, shell)
        try:
            for i in range(2):
                _run(f"ip netns add {prefix}-{i}")
                stack.callback(_run, f"ip netns delete {prefix}-{i}")
                stack.callback(hosts.kill, i)
            _run(f"ip -n {prefix}-0 link add link0 type veth peer name link0 netns {prefix}-1")
            for i, address in enumerate(ADDRESSES):
                _run(f"ip -n {prefix}-{i} address add {address}/30 dev link0")
                for device in ("lo", "link0"):
                    _run(f"ip -n {prefix}-{i} link set {device} up")
            subprocess.run(_enter(prefix, ADDRESSES[0], "true"), check=True, timeout=20)
        except (OSError, subprocess.CalledProcessError) as error:
            raise Unavailable(f"network namespaces need root and iproute2: {error}") from error
        for i in range(2):
            _await_link(f"{prefix}-{i}")
        yield hosts


if __name__ == "__main__":
    prefix, *words = sys.argv[1:]
    at = next(i for i, word in enumerate(words) if word in ADDRESSES)
    os.execvp("ip", _enter(prefix, words[at], " ".join(words[at + 1 :])))
