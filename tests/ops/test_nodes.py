"""Two levels, on simulated nodes: interleaved, uneven, and with a rank on its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.catalogue import catalogue
from harness.jobs import hosts, nodes, on_ranks
from harness.launch import IS_OPEN_MPI, run, write_script
from harness.ranks import (
    assert_close,
    assert_same_on_all_ranks,
    everyones,
    mpijax,
    own,
    random,
    uneven,
)

on_nodes = on_ranks(nodes("0,1,0,1", "5,2,2,2"))


@on_ranks(nodes("0,1,0,1", "5,2,2,2") + hosts(4))
@pytest.mark.parametrize("members", [None, [3, 0, 1]])
def test_every_operation(members):
    comm = mpijax.world().group(members) if members else mpijax.world()
    if comm is None:
        return
    assert comm.transport == "two-level"
    xs = random((comm.size, comm.size, 40_001))
    entries = [entry for name, entry in catalogue(comm).items() if name != "function"]
    trees = mpijax.allgather, mpijax.reduce_scatter

    def ours(x):
        return [e.call(x) for e in entries], [f((x, x[:, 0]), comm=comm)[1] for f in trees]

    def model(xs):
        return [e.model(xs, comm.rank) for e in entries], [xs[:, :, 0], xs[:, comm.rank, 0].sum(0)]

    assert_close(jax.jit(ours)(xs[comm.rank]), jax.jit(model)(xs))


@on_nodes
def test_started_reductions_take_two_levels_and_finish_in_any_order():
    xs = everyones((40_001,))
    x, half = own(*xs), jnp.array(own(256, 1, 1, 0), jnp.bfloat16)
    trees = [x, (x[:3], x[0]), half, x[:0]]
    requests = [mpijax.iallreduce(tree, op) for op in ("mean", "max") for tree in trees]
    assert_close(mpijax.reduce_scatter(x[:4]), own(*xs[:, :4].sum(0)))
    results = [request.wait() for request in requests[:: own(1, -1, -1, 1)]][:: own(1, -1, -1, 1)]
    both = (xs.mean(0), 64.5), (xs.max(0), 256)
    assert_close(results, [y for r, h in both for y in (r, (r[:3], r[0]), h, r[:0])])
    assert_same_on_all_ranks(results)
    with mpijax.world().dup() as comm, pytest.raises(RuntimeError, match="mismatch"):
        mpijax.iallreduce(x[: own(1, 1, 1, 2)], comm=comm).wait()


@on_nodes
def test_order_precision_and_bits():
    x = np.array([0, 7, 0, 7, 0, 7])
    assert mpijax.argmax(uneven(x)) == 1
    assert mpijax.allreduce(jnp.array(own(256, 1, 1, 0), jnp.bfloat16)) == 258
    assert_close(mpijax.var(uneven(x)), x.var())
    assert_same_on_all_ranks(mpijax.allreduce(own(*everyones((999,)))))
    assert mpijax.local_rank() == own(0, 0, 1, 1 if mpijax.config.nodes[0] == 0 else 2)


@on_ranks(nodes("0,1,0,1"))
def test_a_mismatch_within_a_node_is_caught_and_the_switch_turns_it_off():
    with mpijax.world().split(0) as comm, pytest.raises(RuntimeError, match="mismatch"):
        mpijax.alltoall(jnp.ones((4, own(1, 1, 2, 2))), comm=comm)
    mpijax.config.two_level = False
    assert (mpijax.world().transport, mpijax.allreduce(1)) == ("mpi", 4)
    mpijax.config.two_level = True


@pytest.mark.extended
@pytest.mark.skipif(IS_OPEN_MPI, reason="only MPICH can report two nodes on one machine")
def test_nodes_are_those_that_mpi_reports(tmp_path):
    source = 'assert (mpijax.world().transport, mpijax.allreduce(rank)) == ("two-level", 3)'
    run(3, [write_script(tmp_path, source)], MPIR_CVAR_NUM_CLIQUES=2).succeeded()
