"""Two hosts on this machine: network namespaces with their own names and /dev/shm, on one link.

MPICH starts its ranks there by running this file in place of ssh.
"""

import contextlib
import os
import subprocess
import sys

ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # reserved for documentation, and known only on the link


def _ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True, timeout=20)


def _enter(prefix, address, command):
    name = f"{prefix}-{ADDRESSES.index(address)}"
    settle = f"hostname {name} && mount -t tmpfs none /dev/shm && {command}"
    return ["ip", "netns", "exec", name, "unshare", "-uim", "sh", "-c", settle]


@contextlib.contextmanager
def two_hosts(folder):
    """Gives ``launch(mpiexec, ranks)``, the start of a command line, or skips the test."""
    import pytest

    prefix = f"mpijax{os.getpid()}"
    with contextlib.ExitStack() as stack:
        try:
            for i in range(2):
                _ip(f"netns add {prefix}-{i}")
                stack.callback(_ip, f"netns delete {prefix}-{i}")
            _ip(f"-n {prefix}-0 link add link0 type veth peer name link0 netns {prefix}-1")
            for i, address in enumerate(ADDRESSES):
                _ip(f"-n {prefix}-{i} address add {address}/30 dev link0")
                for device in ("lo", "link0"):
                    _ip(f"-n {prefix}-{i} link set {device} up")
            subprocess.run(_enter(prefix, ADDRESSES[0], "true"), check=True, timeout=20)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces need root and iproute2: {error}")
        shell = folder / "remote-shell"
        shell.write_text(f'#!/bin/sh\nexec {sys.executable} {__file__} {prefix} "$@"\n')
        shell.chmod(0o755)

        def launch(mpiexec, ranks):
            hosts = ",".join(f"{address}:{ranks // 2}" for address in ADDRESSES)
            return [
                *("ip", "netns", "exec", f"{prefix}-0"),
                *("env", "UCX_TLS=tcp,self,sm", "UCX_NET_DEVICES=link0", mpiexec),
                *("-launcher", "ssh", "-launcher-exec", str(shell), "-localhost", ADDRESSES[0]),
                *("-hosts", hosts, "-n", str(ranks)),
            ]

        yield launch


if __name__ == "__main__":
    prefix, *words = sys.argv[1:]
    at = next(i for i, word in enumerate(words) if word in ADDRESSES)
    os.execvp("ip", _enter(prefix, words[at], " ".join(words[at + 1 :])))
