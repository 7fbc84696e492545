"""Jobs in which something goes wrong: their status, their message, and how soon they end."""

import os
import re
import signal
import time

import pytest
from harness.faults import (
    READY,
    both_transports,
    fails,
    seconds_until_ended,
    started,
    state_and_parent,
)
from harness.launch import QUICK, finish, run, write_script


@pytest.mark.extended
@pytest.mark.parametrize(
    "settings, call",
    [
        ({}, "barrier()"),
        ({"shm": 0}, "barrier()"),
        ({}, "recv(0)"),
        ({"shm_dir": "gone"}, "barrier()"),
    ],
)
def test_a_rank_that_exits_leaves_nobody_waiting(tmp_path, settings, call):
    outcome = fails(tmp_path, f"rank == 0 and mpijax.{call}", within=6, **settings)
    assert "but rank 1 exited without making the matching call" in outcome.stderr


def test_a_killed_rank_leaves_nobody_waiting_and_nothing_behind(tmp_path):
    """The launcher is paused meanwhile, so that it is mpijax that notices."""
    (segments := tmp_path / "segments").mkdir()
    source = """
        assert mpijax.world().transport == "shm"
        time.sleep(60 * rank)
        try:
            mpijax.barrier()
        except RuntimeError as error:
            with open("error", "w") as report:
                print(error, file=report)
        os._exit(1)
    """
    job, pids = started(tmp_path, source, shm_dir=segments, cwd=tmp_path)
    assert list(segments.iterdir()) == []
    launcher = int(state_and_parent(pids[1])[1])
    os.kill(launcher, signal.SIGSTOP)
    try:
        os.kill(pids[1], signal.SIGKILL)
        seconds = seconds_until_ended(pids)
    finally:
        os.kill(launcher, signal.SIGCONT)
    assert finish(job).status != 0
    assert "but rank 1 died" in (tmp_path / "error").read_text()
    assert seconds < 5 and list(segments.iterdir()) == []


@pytest.mark.extended
@both_transports
def test_a_long_wait_is_reported_once_and_goes_on(tmp_path, shm):
    source = """
        time.sleep(2 * (rank == 2))
        before = time.process_time()
        mpijax.barrier()
        assert not mpijax.config.shm or time.process_time() - before < 0.5, "the wait burnt a core"
    """
    outcome = run(3, [write_script(tmp_path, source, READY)], shm=shm, warn_after=0.5).succeeded()
    report = r"rank (\d) has waited \S+ s in barrier\(\) at job.py:\d+, on the .*, for rank 2\."
    assert sorted(re.findall(report, outcome.stderr)) == ["0", "1"]


@pytest.mark.extended
@pytest.mark.parametrize(
    "shm, call", [(1, "barrier()"), (0, "barrier()"), (1, "send(jnp.ones(10**6), 1)")]
)
def test_a_timeout_is_an_error_with_the_last_operations(tmp_path, shm, call):
    source = f"""
        mpijax.allreduce(jnp.ones(5))
        time.sleep(60 * rank)
        mpijax.{call}
    """
    outcome = fails(tmp_path, source, within=8, shm=shm, timeout=2)
    assert re.search(r"rank 0 timed out after 2\S* s in \w+\(.*for rank 1", outcome.stderr)
    assert "allreduce(float32[5], op=sum) at job.py" in outcome.stderr


@pytest.mark.extended
def test_suspended_time_does_not_count_toward_a_timeout(tmp_path):
    source = """
        while rank == 1 and not os.path.exists("continued"):
            time.sleep(0.02)
        mpijax.barrier()
    """
    job, pids = started(tmp_path, source, timeout=3, warn_after=3, cwd=tmp_path)
    for number, seconds in ((0, 0.3), (signal.SIGSTOP, 3.2), (signal.SIGCONT, 0.3)):
        for pid in pids:
            os.kill(pid, number)
        time.sleep(seconds)
    (tmp_path / "continued").touch()
    assert "has waited" not in finish(job).succeeded().stderr


@pytest.mark.extended
def test_faults_are_found_after_thousands_of_communicators(tmp_path):
    """Two ranks form too few lists of ranks, so the status table is filled with invented lists."""
    source = """
        import pytest
        from mpijax import _native
        from mpijax._platform.mpi import handle

        def fill_table(others):
            for other in others:
                own, members = handle(MPI.COMM_SELF), [rank, other]
                id = _native.add_communicator(own, 0, members, [0, -1], 0, other, False)
                _native.set_recovering(id, True)

        fill_table(range(2, 4000, 2))
        skipped, abandoned = (mpijax.world().group([1, 0]) for _ in range(2))
        if rank == 1:
            with pytest.raises(TypeError):
                mpijax.allreduce("1", comm=skipped)
        fill_table(range(4000, 8000, 2))
        MPI.COMM_WORLD.Barrier()
        if rank == 0:
            with pytest.raises(RuntimeError, match="out of step"):
                mpijax.allreduce(1, comm=skipped)
            mpijax.barrier(comm=abandoned)
    """
    outcome = fails(tmp_path, source, within=20)
    assert "(world rank 1) exited without making the matching call" in outcome.stderr


@pytest.mark.extended
def test_too_little_shared_memory_on_one_rank_means_mpi_on_all(tmp_path):
    source = """
        import resource
        if rank == 0:  # which creates the segments; to it the file system now seems full
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        with mpijax.world().split(0) as comm:
            assert (comm.transport, mpijax.allreduce(1, comm=comm)) == ("mpi", 2)
    """
    run(2, [write_script(tmp_path, source)]).succeeded()


def test_the_log_has_each_operation(tmp_path):
    source = "mpijax.allreduce(jnp.ones(3)); mpijax.sendrecv(1, dest=rank, source=rank)"
    log = run(2, [write_script(tmp_path, source)], log=1).succeeded().stderr
    for rank in "01":
        assert re.search(rf"rank {rank}: allreduce\(.* at job.py:6: 12 bytes, shm, [\d.]+ us", log)
        assert re.search(rf"rank {rank}: sendrecv\(.* 8 bytes, mpi, ", log)


@pytest.mark.extended
def test_a_second_run_hits_the_cache_and_reaches_the_right_communicator(tmp_path):
    source = """
        jax.config.update("jax_compilation_cache_dir", f"{sys.argv[1]}/{rank}")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        hits = []
        jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))
        def total(comm):
            hits.clear()
            return int(jax.jit(lambda: mpijax.allreduce(rank + 1, comm=comm))()), any(hits)
        order = [MPI.COMM_SELF, MPI.COMM_WORLD][:: int(sys.argv[2])]
        results = [total(comm) for comm in (None, *map(mpijax.Comm, order))]
        if rank == 0:
            print(results)
    """
    script = write_script(tmp_path, source)
    first, second = (run(2, [script, tmp_path, step]).succeeded().stdout for step in (1, -1))
    assert first == "[(3, False), (1, False), (3, False)]\n"
    assert second == "[(3, True), (3, False), (1, False)]\n"


@pytest.mark.extended
def test_a_short_soak():
    outcome = run(3, ["soak.py", "--operations", 4000], limit=120, UCX_MEM_EVENTS="no", **QUICK)
    assert "memory flat" in outcome.succeeded().stdout
