"""Makes calls on two NCCL communicators hang at once, and recovers. .ci/check-gpu runs this.

Run it on two ranks with MPIJAX_SHM=0. With shared memory, the ranks compare each call on the host,
so a call that one rank skips never reaches NCCL.
"""

import sys

import jax.numpy as jnp
from mpi4py import MPI

import mpijax


def main():
    comms = mpijax.world().dup(), mpijax.world().dup()
    sums = mpijax.jit(lambda x: [mpijax.allreduce(x, comm=comm) for comm in comms])
    x = jnp.ones(())
    assert sums(x) == [2, 2]
    mpijax.synchronize()

    if mpijax.rank() == 0:  # Rank 1 skips this step.
        if doubles := sys.modules.get("doubles"):
            doubles.knob("run ahead").value = 1
        timeout, mpijax.config.timeout = mpijax.config.timeout, 0.5
        try:
            sums(x)
            mpijax.synchronize()
        except RuntimeError as error:
            assert "a call on the GPU was aborted" in str(error), error
        else:
            raise AssertionError("the calls that rank 1 skipped did not fail")
        mpijax.config.timeout = timeout
    # Rank 1 waits here, because rank 0 would not start its calls if rank 1 were recovering already.
    MPI.COMM_WORLD.Barrier()
    mpijax.recover()
    assert sums(x) == [2, 2]


if __name__ == "__main__":
    main()
