"""Jobs under a real Slurm, with the `srun --mpi` plugin that suits this environment's MPI."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness.hosts import Unavailable
from harness.launch import IS_OPEN_MPI, QUICK, ROOT, environment, finish, write_script
from harness.slurm import one_node, wait_until

pytestmark = pytest.mark.slurm

PLUGIN, OTHER_PLUGIN = ("pmix", "pmi2") if IS_OPEN_MPI else ("pmi2", "pmix")
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


@pytest.fixture(scope="module")
def cluster():
    try:
        with one_node() as cluster:
            yield cluster
    except Unavailable as reason:
        pytest.fail(str(reason), pytrace=False)


def run(cluster, *command, **settings):
    return finish(
        subprocess.Popen(
            ["timeout", "-k", "5", "180", *cluster.enter, *map(str, command)],
            env=environment(PATH=PATH, **settings),
            cwd=ROOT,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
    )


def srun(cluster, *arguments, plugin=PLUGIN):
    return run(cluster, "srun", "--ntasks=2", f"--mpi={plugin}", *arguments, **QUICK)


def test_the_demo_lowers_the_energy(cluster):
    report = srun(cluster, "python", "examples/vmc_ising.py", "--steps", 20).succeeded().stdout
    (error,) = re.findall(r"relative error (\S+)", report)  # Only rank 0 of two ranks prints it.
    assert float(error) < 0.1  # It starts at 0.22.


def test_bound_ranks_have_their_own_cores_and_share_memory(cluster):
    report = srun(cluster, "--cpu-bind=cores", "python", "-m", "mpijax").succeeded().stdout
    for line in ("ranks: +2: 2 on each of 1 node", "transport: +shm", "checks: +passed"):
        assert re.search(line, report), report
    assert "ranks share cores" not in report


def test_a_rank_gets_the_cpus_that_it_asks_for(cluster):
    options = ["--ntasks=1", "--cpus-per-task=2", "--cpu-bind=cores"]
    count = "import os; print(len(os.sched_getaffinity(0)))"
    assert srun(cluster, *options, "python", "-c", count).succeeded().stdout == "2\n"


def test_a_sharded_program_runs(cluster):
    report = srun(cluster, "mpijax-run", "examples/sharded.py").succeeded().stdout
    (error,) = re.findall(r"2 processes, largest error (\S+)", report)
    assert float(error) < 1e-4


@pytest.mark.parametrize("program, collectives", [("mpijax-run", "mpi"), ("python", "gloo")])
def test_a_program_may_initialize_jax_distributed_itself(cluster, tmp_path, program, collectives):
    """Under plain Python, JAX's own detection of Slurm numbers the processes."""
    source = f"""
        import signal
        from jax.experimental.multihost_utils import process_allgather

        jax.distributed.initialize()
        assert (jax.process_index(), jax.process_count()) == (rank, 2)
        assert rank == int(os.environ["SLURM_PROCID"])
        assert jax.config.jax_cpu_collectives_implementation == "{collectives}"
        assert process_allgather(rank).tolist() == mpijax.allgather(rank).tolist() == [0, 1]

        # A handler that is set after initialize() replaces that of JAX's preemption service.
        signals = []
        signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
        signal.raise_signal(signal.SIGTERM)
        assert signals == [signal.SIGTERM]
    """
    srun(cluster, program, write_script(tmp_path, source)).succeeded()


def test_a_rank_that_raises_ends_the_job_step(cluster, tmp_path):
    source = """
        mpijax.barrier()
        if rank == 1:
            raise KeyError("on purpose")
        time.sleep(1000)
    """
    outcome = srun(cluster, "python", write_script(tmp_path, source))
    assert outcome.status != 0
    assert "KeyError: 'on purpose'" in outcome.stderr
    assert "rank 1 raised KeyError; ending the job" in outcome.stderr


def test_a_sharded_rank_that_fails_before_it_imports_jax_ends_the_job_step(cluster, tmp_path):
    source = """
        import os
        if os.environ["SLURM_PROCID"] == "1":
            raise KeyError("on purpose")
        import jax
        jax.devices()
    """
    outcome = srun(cluster, "mpijax-run", write_script(tmp_path, source, ""))
    assert outcome.status != 0 and "KeyError: 'on purpose'" in outcome.stderr


def test_a_killed_rank_ends_the_job_step_with_kill_on_bad_exit(cluster, tmp_path):
    source = """
        mpijax.barrier()
        if rank == 1:
            os.kill(os.getpid(), 9)
        time.sleep(1000)
    """
    outcome = srun(cluster, "--kill-on-bad-exit", "python", write_script(tmp_path, source))
    assert outcome.status != 0 and re.search(r"tasks? (1|0-1): Killed", outcome.stderr)


@pytest.mark.parametrize("plugin, program", [("none", "mpijax-run"), (OTHER_PLUGIN, "python")])
def test_a_plugin_that_does_not_match_the_library_is_an_error(cluster, tmp_path, plugin, program):
    outcome = srun(cluster, program, write_script(tmp_path, "print('started')"), plugin=plugin)
    assert outcome.status != 0 and "started" not in outcome.stdout
    if plugin == "pmix":  # MPICH ends the process inside MPI_Init.
        assert "unsupported PMI version PMIx" in outcome.stderr
    else:
        assert re.search(rf"srun started 2 processes.*Try `srun --mpi={PLUGIN}`", outcome.stderr)


def test_the_batch_script_saves_at_the_time_limit_and_the_next_job_continues(cluster, tmp_path):
    """The first job gets the script's early signal, and the second runs into the limit itself."""
    checkpoints, steps = tmp_path / "run", 10**6

    def submit():
        command = ["sbatch", "--parsable", f"--output={tmp_path}/%j.out"]
        command += ["examples/vmc_heisenberg.sbatch", "--checkpoints", checkpoints]
        command += ["--steps", steps, "--every", steps]
        return run(cluster, *command, SLURM_MPI_TYPE=PLUGIN).succeeded().stdout.strip()

    def output(job):
        path = tmp_path / f"{job}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def has_ended(job):
        return cluster.job(job)["JobState"] not in ("PENDING", "RUNNING", "COMPLETING")

    def run_until(job, limit):
        """Moves the job's limit once it runs. Returns its first step, last step and final state."""
        bar = rf" (\d+)/{steps} "
        wait_until(lambda: re.search(bar, output(job)) or has_ended(job), "the first step", 300)
        assert not has_ended(job), output(job)
        cluster.ask("scontrol", "update", f"JobId={job}", limit)
        wait_until(lambda: has_ended(job), "the end of the job", 300)
        stopped = re.search(r"stopped after step (\d+)", output(job))
        assert stopped, output(job)
        return int(re.search(bar, output(job))[1]), int(stopped[1]), cluster.job(job)["JobState"]

    first, second = submit(), submit()
    try:
        assert "singleton" in cluster.job(second)["Dependency"]
        began, warned, state = run_until(first, "EndTime=now+300")
        assert (began, state) == (0, "COMPLETED")
        began, ended, state = run_until(second, "EndTime=now+1")
        assert (began, state) == (warned, "TIMEOUT")
    finally:
        cluster.ask("scancel", "--quiet", first, second)
    assert sorted(int(path.name) for path in checkpoints.iterdir()) == [warned, ended]
