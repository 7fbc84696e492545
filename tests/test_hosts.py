"""Ranks on separate hosts, which see nothing of each other but their messages."""

import pytest
from harness.faults import fails
from harness.hosts import two_hosts
from harness.launch import IS_OPEN_MPI, QUICK, run, write_script

pytestmark = pytest.mark.skipif(IS_OPEN_MPI, reason="only MPICH is started on the test hosts")


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts")) as launch:
        yield launch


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
