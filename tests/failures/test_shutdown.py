"""How a rank ends: failures, signals, forks and exit handlers."""

import os
import signal
import subprocess
import time

import pytest
from harness.faults import WARM, fails, seconds_until_ended, started
from harness.launch import PRELUDE, TESTS, finish, run, write_script
from harness.system import IS_POSIX

pytestmark = pytest.mark.extended

MPI4PY_FIRST = "from mpi4py import MPI\n"  # which then finalizes MPI itself


@pytest.mark.parametrize(
    "before, fault, message, status",
    [
        ("", "1 / 0", "ZeroDivisionError: division by zero", 1),
        ("", "sys.exit(3)", "rank 1 exited with status 3", 3),
        (MPI4PY_FIRST, "sys.exit(3)", "rank 1 exited with status 3", 3),
        pytest.param(
            *("", "raise SystemExit('no input')", "no input", 1),
            marks=pytest.mark.skipif(IS_POSIX, reason="POSIX hides the status; see the test below"),
        ),
    ],
)
def test_one_rank_fails_and_the_job_ends(tmp_path, before, fault, message, status):
    source = f"""
        try:
            sys.exit(9)
        except SystemExit as caught:
            assert caught.code == 9
        if rank == 1:
            {fault}
        time.sleep(60)
    """
    outcome = fails(tmp_path, source, within=5, before=before)
    assert message in outcome.stderr
    assert outcome.status == status


def test_an_exit_that_is_caught_ends_nothing(tmp_path):
    source = """
        try:
            sys.exit(2)
        except SystemExit:
            raise SystemExit(0)
    """
    run(2, [write_script(tmp_path, source, MPI4PY_FIRST + PRELUDE)]).succeeded()


def test_aborting_can_be_turned_off(tmp_path):
    source = """
        if rank == 1:
            1 / 0
        time.sleep(2.5)
        print("still here", flush=True)
    """
    assert "still here" in fails(tmp_path, source, within=9, abort_on_error=0).stdout


SAVES_ITS_WORK = """
import atexit, os, threading, time
log = open(f"log{os.getpid()}", "w")
atexit.register(log.write, " handler")

def write_slowly(seconds):
    time.sleep(seconds)
    log.write(" thread")
"""


@pytest.mark.parametrize(
    "before, fault, status",
    [
        ("", "1 / 0 if rank else mpijax.barrier()", 1),
        (MPI4PY_FIRST, "1 / 0 if rank else mpijax.barrier()", 1),
        ("", "sys.exit(3)", 3),
    ],
)
def test_failing_ranks_shut_down_as_python_does(tmp_path, before, fault, status):
    """The ranks take different times over it, so that neither may cut the other off."""
    source = f"""
        log.write("main")
        threading.Thread(target=write_slowly, args=[2.5 * (rank == 0)]).start()
        {fault}
    """
    outcome = fails(tmp_path, source, within=9, before=before + SAVES_ITS_WORK, cwd=tmp_path)
    assert outcome.status == status
    assert [log.read_text() for log in tmp_path.glob("log*")] == 2 * ["main thread handler"]


@pytest.mark.parametrize("fault", ["1 / 0", "sys.exit(3)"])
def test_a_shutdown_that_never_ends_is_cut_off(tmp_path, fault):
    source = f"""
        import threading
        if rank == 1:
            threading.Thread(target=time.sleep, args=[60]).start()
            {fault}
        mpijax.barrier()
    """
    assert "MPIJAX_EXIT_GRACE" in fails(tmp_path, source, within=7, exit_grace=1).stderr


@pytest.mark.parametrize("before", [MPI4PY_FIRST, ""] if IS_POSIX else [MPI4PY_FIRST])
def test_a_hidden_exit_status_is_noticed_by_those_who_wait(tmp_path, before):
    source = """
        if rank == 1:
            raise SystemExit(3)
        mpijax.barrier()
    """
    assert "but rank 1 exited" in fails(tmp_path, source, within=6, before=before).stderr


def test_an_exit_handler_from_before_the_import_may_communicate(tmp_path):
    source = """
        import atexit, time

        @atexit.register
        def total():
            time.sleep(0.6 * mpijax.rank())
            print(mpijax.allreduce(1), end="")

        import mpijax
    """
    assert run(2, [write_script(tmp_path, source, "")]).succeeded().stdout == "22"


@pytest.mark.parametrize("shm, call", [(1, "barrier()"), (0, "barrier()"), (1, "allreduce(large)")])
def test_ctrl_c_ends_a_blocked_job(tmp_path, shm, call):
    """JAX runs a small call on the main thread, and a large one on another."""
    source = f"large = np.ones(10**6); time.sleep(60 * rank); mpijax.{call}"
    job, pids = started(tmp_path, source, shm=shm)
    time.sleep(1)
    os.kill(pids[0], signal.SIGINT)
    assert seconds_until_ended(pids) < 2
    outcome = finish(job)
    assert outcome.status != 0 and "interrupted" in outcome.stderr


def test_a_checkpoint_after_ctrl_c_takes_its_time_and_a_second_one_stops_it(tmp_path):
    source = """
        try:
            say_ready()
            for _ in range(6000):  # a signal just before one long sleep would not end it
                time.sleep(0.01)
        except KeyboardInterrupt:
            time.sleep(0.8 * rank)
            saved = mpijax.gather(rank + 5)
            rank or print(saved, flush=True)
            time.sleep(60 * rank)
            mpijax.gather(rank)
    """
    job, pids = started(tmp_path, source, prelude=WARM)
    for pid in pids:
        os.kill(pid, signal.SIGINT)
    assert job.stdout.readline() == "[5 6]\n"
    time.sleep(0.3)
    for pid in pids:
        os.kill(pid, signal.SIGINT)
    assert seconds_until_ended(pids) < 3 and finish(job).status != 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_rank_that_is_done_lets_another_finish_its_checkpoint(tmp_path, number):
    source = f"""
        import signal
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            os.kill(os.getpid(), {int(number)})
            time.sleep(60)
        finally:
            saved = mpijax.gather(rank + 5)
            if rank == 0:
                time.sleep(2.5)
                np.save("checkpoint", saved)
    """
    assert fails(tmp_path, source, within=9, cwd=tmp_path).status == 128 + number
    assert (tmp_path / "checkpoint.npy").exists()


@pytest.mark.parametrize("before", ["", MPI4PY_FIRST])
def test_a_forked_child_leaves_the_job_alone(tmp_path, before):
    source = f"""
        def child(ending):
            if (pid := os.fork()) == 0:
                assert (mpijax.rank(), mpijax.is_initialized()) == (rank, False)
                ending()
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

        if rank == 1:
            assert [child(f) for f in (sys.exit, lambda: sys.exit(3), mpijax.barrier)] == [0, 3, 1]
            assert child(lambda: sys.exit(MPI.Finalize())) == 0
            assert {bool(before)} or child(lambda: exit(4)) == 4
            time.sleep(0.5)
        assert mpijax.allreduce(1) == 2
    """
    outcome = run(2, [write_script(tmp_path, source, before + PRELUDE)]).succeeded()
    assert "is a fork of a rank" in outcome.stderr and "ending the job" not in outcome.stderr


@pytest.fixture(scope="module")
def finalize_spy(tmp_path_factory):
    library = tmp_path_factory.mktemp("spy") / "libspy.so"
    command = ["c++", "-shared", "-fPIC", TESTS / "native/finalize_spy.cc", "-o", library]
    subprocess.run(command, check=True, timeout=300)
    return library


# Without a status table, the ranks ask for each other's status as ranks on different nodes do.
WITH_STATUS_THREAD = """
import ctypes, os
os.environ["MPIJAX_AUTO_INIT"] = "0"
import mpijax
mpijax._native.open_status_table = lambda *_: False
mpijax.init()
"""
EARLY_REFERENCE = "from mpi4py.MPI import Finalize\n"


@pytest.mark.parametrize(
    "before, ending",
    [("", ""), (MPI4PY_FIRST, ""), ("", "MPI.Finalize()"), (EARLY_REFERENCE, "Finalize()")],
    ids=["by-mpijax", "by-mpi4py", "by-the-program", "unannounced"],
)
def test_no_thread_is_inside_mpi_when_it_is_finalized(tmp_path, finalize_spy, before, ending):
    """The forgotten requests keep the progress thread polling, and are reported by source line."""
    source = f"""
        for _ in range(100):
            mpijax.irecv(np.float32(0), 1 - rank)
        mpijax.irecv(np.float32(0), 1 - rank)
        mpijax.synchronize()
        while ctypes.CDLL(None).spy_background_calls() < 20:
            time.sleep(0.01)
        {ending}
    """
    script = write_script(tmp_path, source, before + WITH_STATUS_THREAD + PRELUDE)
    stderr = run(2, [script], LD_PRELOAD=finalize_spy).succeeded().stderr
    assert stderr.count("MPI_Finalize has begun") == 2
    assert "beside the callback" not in stderr
    assert before == EARLY_REFERENCE or "during MPI_Finalize" not in stderr
    assert stderr.count("never waited for irecv") == 4
    assert stderr.count("nor for 99 more from that line") == 2


def test_a_rank_inside_mpi_finalize_still_tells_remote_ranks_that_it_has_left(tmp_path):
    """Rank 0 is then waiting for rank 1's profile, and its status thread has ended."""
    source = """
        try:
            rank and mpijax.recv(0.0, 0).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            print(error)
        Finalize()
    """
    script = write_script(tmp_path, source, EARLY_REFERENCE + WITH_STATUS_THREAD + PRELUDE)
    assert "but rank 0 exited" in run(2, [script], profile=1).succeeded().stdout


def test_a_failed_rank_inside_mpi_finalize_ends_the_job_without_mpi(tmp_path, finalize_spy):
    source = """
        if rank == 1:
            atexit.register(Finalize)
            1 / 0
        time.sleep(60)
    """
    before = EARLY_REFERENCE + "import atexit\n"
    outcome = fails(
        tmp_path, source, within=20, before=before, exit_grace=2, LD_PRELOAD=finalize_spy
    )
    assert "MPIJAX_EXIT_GRACE" in outcome.stderr and "inside MPI" not in outcome.stderr


# The C library then overwrites the memory that it frees. Python's own allocator is turned off.
POISON_FREED_MEMORY = {"MALLOC_PERTURB_": 85, "PYTHONMALLOC": "malloc"}


def test_a_large_profile_outlives_the_python_that_sent_it(tmp_path):
    """Rank 0 receives the profile only after rank 1 has freed the objects of its modules."""
    source = """
        from collections import Counter
        from mpijax._runtime import profiler

        class ReportsItsEnd:
            def __del__(self, create=os.mkdir):
                create("freed")

        if rank == 1:
            lines = {(f"job.py:{i}", "allreduce"): Counter(calls=1) for i in range(5000)}
            profiler.Recording.stop = lambda _: (lines, 1.0)
            profiler.last_object = ReportsItsEnd()
        while rank == 0 and not os.path.exists("freed"):
            time.sleep(0.01)
        time.sleep(0.5 * (rank == 0))
    """
    outcome = run(
        2, [write_script(tmp_path, source)], cwd=tmp_path, profile=1, **POISON_FREED_MEMORY
    )
    assert outcome.succeeded().stderr.count("allreduce") == 5000


def test_a_sharded_rank_that_ends_after_another_has_failed(tmp_path):
    """Rank 1 leaves the first exit barrier unfinished, and MPI completes it after Python's end."""
    source = """
        if rank == 1:
            1 / 0
        time.sleep(1)
    """
    before = "import mpijax\n"
    outcome = fails(tmp_path, source, within=20, before=before, sharding=1, **POISON_FREED_MEMORY)
    assert outcome.status == 1 and "ZeroDivisionError" in outcome.stderr
    assert "MPIJAX_EXIT_GRACE" not in outcome.stderr
