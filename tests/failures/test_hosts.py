"""Ranks on separate hosts, which see nothing of each other but their messages."""

import time

import pytest
from harness.faults import fails, seconds_until_ended, started
from harness.launch import QUICK, finish, hosts_or_skip, run, write_script

pytestmark = pytest.mark.extended


@pytest.fixture
def hosts():
    with hosts_or_skip() as found:
        yield found


FOR_EVER = "while True: mpijax.allreduce(np.ones(1000))"


def test_a_killed_host_ends_the_job(tmp_path, hosts):
    job, pids = started(tmp_path, FOR_EVER, hosts=hosts)
    hosts.kill(1)
    assert seconds_until_ended(pids) < 10
    assert finish(job).status != 0


def test_a_cut_link_times_out(tmp_path, hosts):
    """The launcher's own connection is cut too, so only what the ranks do is of interest."""
    job, pids = started(tmp_path, FOR_EVER, hosts=hosts, timeout=2, exit_grace=2)
    time.sleep(1)
    hosts.cut_link()
    assert seconds_until_ended(pids) < 10
    hosts.kill(1)
    job.terminate()
    assert "rank 0 timed out after" in job.communicate()[1]


def test_each_byte_crosses_once_for_a_host(tmp_path, hosts):
    source = """
        def traffic():
            mpijax.barrier()
            counters = "/sys/class/net/link0/statistics/{}x_bytes"
            counted = sum(int(open(counters.format(way)).read()) for way in "tr")
            mpijax.barrier()
            return counted / x.nbytes

        x = np.ones((4, 2**18), np.float32)
        started = lambda x: mpijax.iallreduce(x, "max").wait()
        for call, least in [(mpijax.reduce_scatter, 1), (mpijax.allreduce, 2), (started, 2)]:
            before = traffic()
            call(x)
            assert least < traffic() - before < 1.1 * least
    """
    run(4, [write_script(tmp_path, source)], hosts=hosts, **QUICK).succeeded()


@pytest.mark.parametrize("call", ["allreduce(1.0)", "recv(0.0, 1)"])
def test_a_rank_that_exits_is_noticed_from_another_host(tmp_path, hosts, call):
    source = f"rank == 0 and mpijax.{call}"
    outcome = fails(tmp_path, source, within=15, hosts=hosts, exit_grace=2)
    assert "but rank 1 exited without making the matching call" in outcome.stderr


def test_slow_ranks_and_shared_errors_go_on_and_a_lost_call_is_recovered_from(tmp_path, hosts):
    source = """
        import pytest
        assert mpijax.world().transport == "two-level"
        time.sleep(1.5 * (rank == 3))
        assert mpijax.allreduce(1) == 4
        with pytest.raises(TypeError):
            mpijax.allreduce("1")
        assert mpijax.allreduce(1) == 4

        mpijax.config.check = True
        if rank == 3:
            with pytest.raises(TypeError):
                mpijax.allreduce("1")
        with pytest.raises(RuntimeError, match="out of step"):
            mpijax.allreduce(1)
        mpijax.recover()
        assert mpijax.allreduce(rank) == 6

        if rank == 0:  # whose last partner has long left
            request = mpijax.irecv(0, 3)
            assert (mpijax.recv(0, 2), request.wait()) == (2, 3)
        elif rank > 1:
            time.sleep(2 * (rank == 2))
            mpijax.send(rank, 0)
    """
    outcome = run(4, [write_script(tmp_path, source)], hosts=hosts, **QUICK).succeeded()
    assert "mpijax:" not in outcome.stderr
