"""The CUDA handlers against the doubles. test_transforms.py runs its matrix on them too."""

import importlib.util
import os
import re
import shutil
import subprocess
from pathlib import Path

import doubles
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness.catalogue import catalogue
from harness.jobs import fake_gpu, on_ranks, shm
from harness.launch import ROOT, TESTS, run, write_script
from harness.ranks import assert_close, collectives_in, everyones, mpijax, own

PRELUDE = """\
import os, doubles
doubles.install(os.environ["FEATURES"])
import jax, jax.numpy as jnp, mpijax
"""


def job(tmp_path, features, source, **settings):
    doubles.build()
    return run(2, [write_script(tmp_path, source, PRELUDE)], FEATURES=features, **settings)


STAGED = "staged over shm"


@pytest.mark.extended
@pytest.mark.parametrize(
    "features, wanted, routes",
    [
        ("nccl aware lying", "auto", ["nccl", "nccl", STAGED, STAGED, "nccl", "staged over mpi"]),
        ("nccl aware", "mpi", [*2 * ["CUDA-aware mpi"], STAGED, *2 * ["CUDA-aware mpi"], "mpi"]),
        ("nccl shared", "auto", 5 * [STAGED] + ["staged over mpi"]),
    ],
)
def test_the_route_is_chosen_for_each_call_and_logged(tmp_path, features, wanted, routes):
    source = """
        x, peer = jnp.ones(3), 1 - mpijax.rank()
        mpijax.allreduce([x, 1j * x]), mpijax.bcast(1j * x), mpijax.allreduce(x, "logaddexp")
        mpijax.scan(x), mpijax.shift(x), mpijax.sendrecv(x, dest=peer, source=peer)
    """
    log = job(tmp_path, features, source, log=1, gpu_transport=wanted).succeeded().stderr
    assert re.findall(r"rank 0: .* bytes, (.*), ", log) == routes
    assert ("ranks 0 and 1 share a GPU while another" in log) == ("shared" in features)


@pytest.mark.extended
@on_ranks(fake_gpu("staged"))
def test_a_route_that_is_not_there_is_an_error():
    mpijax.config.gpu_transport = "mpi"
    with pytest.raises(RuntimeError, match="the MPI library reports no CUDA support"):
        mpijax.allreduce(1.0)
    mpijax.config.gpu_transport = "staged"


@pytest.mark.extended
@on_ranks(fake_gpu("staged"))
def test_staging_is_bounded_and_a_missing_wait_is_caught():
    x = jnp.arange(100_000.0)
    assert_close(mpijax.allreduce(x), 3 * x)
    assert doubles.knob("pinned").value == 4 * mpijax.config.staging_bytes
    doubles.knob("skip event waits").value = 1
    assert not np.array_equal(mpijax.allreduce(x), 3 * x)
    doubles.knob("skip event waits").value = 0


@pytest.mark.extended
def test_staging_memory_that_cannot_grow_is_an_error_and_grows_later(tmp_path):
    source = """
        import pytest
        assert mpijax.allreduce(1) == 2
        mpijax.config.staging_bytes *= 2
        for fails in (mpijax.rank() == 0, True):
            doubles.knob("cannot pin").value = fails
            with pytest.raises(RuntimeError, match="lower MPIJAX_STAGING_BYTES"):
                mpijax.allreduce(1)
            doubles.knob("cannot pin").value = 0
            mpijax.recover()
            assert mpijax.allreduce(1) == 2
            mpijax.config.staging_bytes *= 2
    """
    job(tmp_path, "", source, gpu_transport="staged", staging_bytes=4096).succeeded()


@pytest.mark.extended
@pytest.mark.parametrize(
    "pips_copy, preloads, chosen",
    [("works", False, "pip"), ("works", True, "system"), ("broken", False, "system")]
    + [("missing", False, "system")],
)
def test_nccl_is_the_copy_that_jax_would_load_and_is_loaded_late(
    tmp_path, pips_copy, preloads, chosen
):
    copies = {
        "pip": tmp_path / "site/nvidia/nccl/lib/libnccl.so.2",
        "system": tmp_path / "lib/libnccl.so.2",
    }
    for copy in copies.values():
        copy.parent.mkdir(parents=True)
        shutil.copy(doubles.build() / copy.name, copy)
    if pips_copy == "broken":
        copies["pip"].write_text("not a library")
    elif pips_copy == "missing":
        shutil.rmtree(tmp_path / "site/nvidia")
    source = f"""
        import ctypes
        from mpijax.__main__ import _describe_nccl
        from mpijax._platform import cuda

        def loaded():
            return {{line.split()[-1] for line in open("/proc/self/maps") if "libnccl" in line}}

        assert cuda.job.has_nccl and not loaded()
        if {preloads}:  # An MPI library may load NCCL, and XLA then gets that copy too.
            ctypes.CDLL("libnccl.so.2")
        assert mpijax.allreduce(1) == 1 and doubles.knob("nccl comms").value == 1
        assert loaded() == {{"{copies[chosen]}"}}
        assert _describe_nccl() == "2.27.7 from {copies[chosen]}"
    """
    script = write_script(
        tmp_path, source, f"import sys; sys.path[:0] = ['{tmp_path}/site']\n" + PRELUDE
    )
    folders = filter(None, [str(copies["system"].parent), os.environ.get("LD_LIBRARY_PATH")])
    run(1, [script], FEATURES="", LD_LIBRARY_PATH=os.pathsep.join(folders)).succeeded()


@pytest.mark.extended
def test_a_missing_wait_before_mpi_is_caught(tmp_path):
    source = "doubles.knob('skip stream waits').value = 1; mpijax.allreduce(jnp.ones(3))"
    assert (
        "MPI got a device pointer before a wait"
        in job(tmp_path, "aware", source, gpu_transport="mpi").stderr
    )


@pytest.mark.extended
@on_ranks(fake_gpu("nccl"))
def test_nccl_is_queued_in_one_group_without_a_wait():
    counters = [*map(doubles.knob, ("waits", "nccl groups", "nccl comms", "nccl destroys"))]
    with mpijax.world().split(0) as comm:
        before = np.array([counter.value for counter in counters])
        for _ in range(2):
            assert mpijax.allreduce([1, 2.0, 3j], comm=comm) == [3, 6, 9j]
    assert ([counter.value for counter in counters] - before).tolist() == [0, 2, 1, 1]
    with mpijax.world().split(0) as comm, pytest.raises(RuntimeError, match="mismatch"):
        mpijax.allreduce(jnp.ones(own(1, 2, 2)), comm=comm)


@on_ranks(fake_gpu("staged", "nccl"))
def test_requests_and_statistics():
    rank, x = mpijax.rank(), jnp.arange(3000.0)
    requests = [mpijax.isend(x + rank, (rank + 1) % 3), mpijax.irecv(x), mpijax.iallreduce(x)]
    assert_close(mpijax.wait_all(requests), [None, x + (rank - 1) % 3, 3 * x])
    assert_close((mpijax.var(x + rank), mpijax.argmax(x + rank)), (np.var(x) + 2 / 3, 8999))


@pytest.mark.extended
def test_use_local_gpu(tmp_path):
    source = """
        import pytest
        rank = mpijax.rank()
        assert mpijax.use_local_gpu() == rank
        assert jax.config.values["jax_cuda_visible_devices"] == str(rank)
        assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ
        doubles.knob("gpus").value = 1
        assert mpijax.use_local_gpu() == 0
        assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
        jax.devices()
        with pytest.raises(RuntimeError, match="JAX has already started"):
            mpijax.use_local_gpu()
    """
    job(tmp_path, "", source).succeeded()


@pytest.mark.extended
def test_a_gpu_that_only_one_task_sees_is_not_shared(tmp_path):
    own_gpu = "import os\nfrom mpi4py import MPI\n"
    own_gpu += "os.environ['CUDA_VISIBLE_DEVICES'] = str(MPI.COMM_WORLD.rank)\n"
    source = """
        doubles.knob("gpus").value = 1
        assert mpijax.use_local_gpu() == 0 and "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ
    """
    run(2, [write_script(tmp_path, source, own_gpu + PRELUDE)], FEATURES="").succeeded()


@pytest.mark.extended
def test_no_wait_on_the_stream_is_blind(tmp_path):
    source = """
        import pytest
        from mpi4py import MPI
        rank, x = mpijax.rank(), jnp.ones(2**20)
        doubles.knob("nccl cannot start").value = 1
        assert mpijax.allreduce(1, comm=mpijax.world().dup()) == 2
        doubles.knob("nccl cannot start").value = 0

        # The message must move while rank 0 waits for NCCL, which rank 1 enters only after it.
        mpijax.allreduce(1)
        pending = mpijax.isend([x, x], 1) if rank == 0 else mpijax.recv([x, x], 0)
        assert mpijax.allreduce(1) == 2 and (rank == 1 or pending.wait() is None)

        mpijax.scan(1), mpijax.allreduce(1)
        mpijax.config.timeout = 1.5
        for call in (mpijax.scan, mpijax.allreduce):  # staged, and by NCCL
            doubles.knob("own work").value = 2500
            assert call(1) > 0

        if rank == 0:
            with pytest.raises(RuntimeError, match="timed out after 1.[5-9] s in NCCL's allreduce"):
                mpijax.allreduce(1)
        mpijax.config.timeout = None
        MPI.COMM_WORLD.Barrier()
        mpijax.recover()
        assert mpijax.allreduce(1) == 2

        doubles.knob("nccl error").value = 6
        with pytest.raises(RuntimeError, match="allreduce.* failed with NCCL error 6"):
            mpijax.allreduce(1)
        doubles.knob("nccl error").value = 0
        with pytest.raises(RuntimeError, match="NCCL error 6"):
            mpijax.allreduce(1)
        mpijax.recover()
        assert mpijax.allreduce(1) == 2

        # Rank 1 must announce its exit, although rank 0 will never destroy its communicator.
        if rank == 0:
            with pytest.raises(RuntimeError, match="rank 1 exited without making"):
                mpijax.recv(0, 1)
    """
    # As between nodes, the receiver cannot fetch the message by itself.
    apart = {"shm": 0, "MPIR_CVAR_CH4_CMA_ENABLE": 0, "OMPI_MCA_smsc": "^cma"}
    log = job(tmp_path, "nccl", source, **apart).succeeded().stderr
    assert log.count("NCCL failed to start, so calls on GPUs go through the host") == 1


@pytest.mark.extended
def test_nccl_work_whose_partner_never_comes_is_reported_and_ends(tmp_path):
    source = """
        import pytest, time
        from mpi4py import MPI
        rank, total = mpijax.rank(), mpijax.jit(mpijax.allreduce)
        assert total(1) == 2
        mpijax.config.warn_after = 0.3
        time.sleep(1.5 * rank)
        assert total(2) == 4
        mpijax.config.warn_after = 60

        with pytest.raises(Exception, match=["out of step: rank 1 has", "op"][rank]):
            mpijax.allreduce(1, ["sum", "no such op"][rank])
        mpijax.recover()
        assert total(3) == 6

        if rank == 0:
            total(4).block_until_ready()  # which cannot raise, so the job must fail instead
    """
    result = job(tmp_path, "nccl", source, shm=0)
    assert re.search(r"rank 0 has waited .* in NCCL's allreduce.*for rank 1", result.stderr)
    assert re.search("NCCL's allreduce.* rank 1 exited without making", result.stderr)
    assert "rank 0 may have used the results of a GPU call" in result.stderr
    assert result.status == 1


@pytest.mark.extended
@pytest.mark.parametrize("version", [22105, 22200])  # NCCL 2.22 added aborts in a group.
def test_two_stuck_communicators_are_aborted_together(tmp_path, version):
    source = f"""
        import runpy, time
        doubles.knob("nccl version").value = {version}
        runpy.run_path("{TESTS / "abort_on_gpu.py"}", run_name="__main__")
        while doubles.knob("nccl aborts").value != 2:
            time.sleep(0.01)
    """
    job(tmp_path, "nccl", source, shm=0).succeeded()


@pytest.mark.extended
def test_a_peer_learns_that_a_call_was_aborted_with_another_communicator(tmp_path):
    source = """
        import pytest
        from mpi4py import MPI
        rank = mpijax.rank()
        # Rank 0 shares `first` with rank 1 and `second` with rank 2. `idle` has no call under way.
        first, second = (mpijax.world().split(int(rank == other)) for other in (2, 1))
        idle = MPI.COMM_WORLD.Dup()

        def sums():
            return [int(mpijax.allreduce(1, comm=comm)) for comm in (first, second, idle)]

        both = mpijax.jit(lambda x: [mpijax.allreduce(x, comm=comm) for comm in (first, second)])
        before = sums()
        if rank == 0:
            doubles.knob("run ahead").value = 1
            mpijax.config.timeout = 0.5
            with pytest.raises(RuntimeError, match="aborted.*timed out"):
                both(1), mpijax.synchronize()
            mpijax.config.timeout = None
        elif rank == 2:
            with pytest.raises(RuntimeError, match="rank 0 has failed"):
                mpijax.allreduce(1, comm=second)
        MPI.COMM_WORLD.Barrier()
        mpijax.recover()
        assert sums() == before
    """
    doubles.build()
    run(3, [write_script(tmp_path, source, PRELUDE)], FEATURES="nccl", shm=0).succeeded()


@pytest.mark.extended
def test_a_failed_check_that_was_only_logged_fails_the_job(tmp_path):
    source = """
        jax.jit(lambda x: mpijax.var(x, ddof=mpijax.rank()))(jnp.ones(3))
        assert jax.jit(mpijax.allreduce)(1) == 2
    """
    result = job(tmp_path, "nccl", source)
    assert re.search("An earlier call failed.*different values of ddof", result.stderr)
    assert "may have used the results of a GPU call" in result.stderr
    assert result.status == 1


def test_the_watchdog_outlives_the_gpus_context(tmp_path):
    source = """
        import time
        doubles.knob("hold events").value = 1
        assert mpijax.allreduce(1) == 2
        doubles.knob("context is gone").value = 1
        time.sleep(0.5)
    """
    job(tmp_path, "nccl", source).succeeded()


@pytest.mark.extended
@on_ranks(fake_gpu("staged", "nccl"))
def test_unified_memory():
    xs, entries = everyones((3, 2)), catalogue().values()
    doubles.knob("unified").value = 1
    found = jax.block_until_ready(jax.jit(lambda x: [e.call(x) for e in entries])(own(*xs)))
    doubles.knob("unified").value = 0
    assert_close(found, jax.jit(lambda xs: [e.model(xs, mpijax.rank()) for e in entries])(xs))


@pytest.mark.extended
@on_ranks(shm(2))
def test_every_operation_and_its_gradient_lowers_for_cuda():
    def loss(x):
        return sum(entry.call(x).sum() for entry in catalogue().values())

    def request(x):
        pending = [mpijax.isend(x, 0), mpijax.irecv(x), mpijax.iallreduce(x)]
        return pending[0].test(), mpijax.wait_all(pending), mpijax.barrier()

    for function in (jax.value_and_grad(loss), request):
        x = jnp.ones((2, 2))
        text = jax.jit(function).trace(x).lower(lowering_platforms=("cuda",)).as_text()
        assert re.findall(r"custom_call @mpijax_(\w+)", text) == collectives_in(function, x) != []


def test_declarations_match_nvidias_headers():
    nvidia = importlib.util.find_spec("nvidia")
    folders = [
        f
        for root in (nvidia.submodule_search_locations if nvidia else [])
        for f in Path(root).glob("*/include")
    ]
    if not any((folder / "nccl.h").exists() for folder in folders):
        pytest.skip("NVIDIA's headers are not installed; `make test-headers` fetches them")
    includes = [f"-I{folder}" for folder in (ROOT / "csrc", *folders)]
    command = [
        "c++",
        "-std=c++20",
        "-fsyntax-only",
        *includes,
        TESTS / "native/cuda_declarations.cc",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
