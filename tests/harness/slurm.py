"""A Slurm cluster of one node, in a temporary folder and on the loopback of a network namespace.

It needs root, iproute2 and Slurm. To try commands by hand, open a shell on the cluster:

    cd tests && python -m harness.slurm bash
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .hosts import Unavailable

PROGRAMS = ["ip", "munged", "slurmctld", "slurmd", "srun", "sbatch", "scancel", "scontrol", "sinfo"]

# The settings that concern the end of a job, such as KillOnBadExit, keep their defaults.
CONFIGURATION = """\
ClusterName=mpijax
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
TmpFS={folder}
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core,CR_ONE_TASK_PER_CORE
SchedulerParameters=batch_sched_delay=0
MessageTimeout=60
NodeName=localhost {hardware}
PartitionName=main Nodes=localhost Default=YES DefaultTime=10
"""

# The node gets its own /dev/shm, so that killed jobs leave nothing behind. Its host name must be
# its name in Slurm, or else PMIx tells the ranks that they are on different nodes.
ON_THE_NODE = [
    *("unshare", "-uim", "sh", "-c"),
    *('hostname localhost && mount -t tmpfs none /dev/shm && exec "$@"', "sh"),
]


def wait_until(condition, what, limit=60):
    deadline = time.monotonic() + limit
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {limit} s for {what}"
        time.sleep(0.2)
    return result


def _run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=90).stdout


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.enter = ["ip", "netns", "exec", folder.name, "env", f"SLURM_CONF={folder}/slurm.conf"]

    def ask(self, *command):
        """Runs one of Slurm's commands that return at once, and returns its output."""
        return _run(*self.enter, *map(str, command)).strip()

    def job(self, number):
        """Returns the fields of ``scontrol show job``."""
        return dict(re.findall(r"(\S+?)=(\S*)", self.ask("scontrol", "show", "job", number)))

    def logs(self):
        return "\n".join(f"{log.name}:\n{log.read_text()}" for log in self.folder.glob("*.log"))

    @contextlib.contextmanager
    def _daemon(self, name, *options, prefix=()):
        with open(self.folder / f"{name}.log", "w") as log:
            process = subprocess.Popen(
                [*self.enter, *prefix, name, *options],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            yield
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            process.wait()

    def _kill_jobs(self):
        """Kills what is left in the namespace, because job steps outlive slurmd by design."""
        for pid in _run("ip", "netns", "pids", self.folder.name).split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)


@contextlib.contextmanager
def one_node():
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        raise Unavailable(f"install slurm-wlm and iproute2; not on the path: {', '.join(missing)}")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mpijax-slurm-")))
        cluster = Cluster(folder)
        try:
            _run("ip", "netns", "add", folder.name)
        except subprocess.CalledProcessError as error:
            raise Unavailable(f"a network namespace needs root: {error.stderr}") from error
        stack.callback(_run, "ip", "netns", "delete", folder.name)
        stack.callback(cluster._kill_jobs)
        _run("ip", "-n", folder.name, "link", "set", "lo", "up")
        # Slurm resolves names with AI_ADDRCONFIG, which fails if 127.0.0.1 is the only address.
        _run("ip", "-n", folder.name, "address", "add", "127.0.0.2/8", "dev", "lo")

        folder.chmod(0o755)  # munged refuses a socket that not every user can reach.
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        socket = folder / "munge.socket"
        hardware = re.search(r"CPUs=.*ThreadsPerCore=\d+", _run("slurmd", "-C")).group()
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, hardware=hardware))
        # No plugin above uses cgroups, but slurmd would fail to detect their version, because
        # `ip netns exec` hides /sys/fs/cgroup.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "spool").mkdir()
        try:
            stack.enter_context(cluster._daemon("munged", "-F", f"--socket={socket}", *files))
            wait_until(socket.exists, "munged")
            stack.enter_context(cluster._daemon("slurmctld", "-D"))
            stack.enter_context(cluster._daemon("slurmd", "-D", prefix=ON_THE_NODE))
            wait_until(lambda: cluster.ask("sinfo", "-h", "-o", "%T") == "idle", "an idle node")
        except (AssertionError, subprocess.SubprocessError) as error:
            raise RuntimeError(f"Slurm did not start: {error}\n{cluster.logs()}") from error
        yield cluster


if __name__ == "__main__":
    with one_node() as cluster:
        sys.exit(subprocess.call([*cluster.enter, *sys.argv[1:]]))
