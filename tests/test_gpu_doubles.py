"""The CUDA handlers against the doubles. test_transforms.py runs its matrix on them too."""

import importlib.util
import re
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
from harness.ranks import assert_close, collectives_in, mpijax, own

PRELUDE = """\
import os, doubles
doubles.install(os.environ["FEATURES"])
import jax, jax.numpy as jnp, mpijax
"""


def job(tmp_path, features, source, **settings):
    doubles.build()
    return run(2, [write_script(tmp_path, source, PRELUDE)], FEATURES=features, **settings)


@pytest.mark.parametrize(
    "features, routes",
    [
        ("nccl aware", ["nccl", "nccl", "staged over shm", "CUDA-aware mpi", "nccl", "mpi"]),
        ("nccl shared", 5 * ["staged over shm"] + ["staged over mpi"]),
    ],
)
def test_the_route_is_chosen_for_each_call_and_logged(tmp_path, features, routes):
    source = """
        x = jnp.ones(3)
        mpijax.allreduce([x, 1j * x]), mpijax.bcast(1j * x), mpijax.allreduce(x, "max")
        mpijax.scan(x), mpijax.shift(x), mpijax.sendrecv(x, dest=None, source=None)
    """
    log = job(tmp_path, features, source, log=1).succeeded().stderr
    assert re.findall(r"rank 0: .* bytes, (.*), ", log) == routes
    assert ("ranks 0 and 1 share a GPU while another" in log) == ("shared" in features)


@on_ranks(fake_gpu("staged"))
def test_a_route_that_is_not_there_is_an_error():
    mpijax.config.gpu_transport = "mpi"
    with pytest.raises(RuntimeError, match="the MPI library reports no CUDA support"):
        mpijax.allreduce(1.0)
    mpijax.config.gpu_transport = "staged"


@on_ranks(fake_gpu("staged"))
def test_staging_is_bounded_and_a_missing_wait_is_caught():
    x = jnp.arange(100_000.0)
    assert_close(mpijax.allreduce(x), 3 * x)
    assert doubles.knob("pinned").value == 4 * mpijax.config.staging_bytes
    doubles.knob("skip event waits").value = 1
    assert not np.array_equal(mpijax.allreduce(x), 3 * x)
    doubles.knob("skip event waits").value = 0


def test_a_missing_wait_before_mpi_is_caught(tmp_path):
    source = "doubles.knob('skip stream waits').value = 1; mpijax.allreduce(jnp.ones(3))"
    assert "MPI got a device pointer before a wait" in job(tmp_path, "aware", source).stderr


@on_ranks(fake_gpu("nccl"))
def test_nccl_is_queued_in_one_group_without_a_wait():
    waits, groups, comms = map(doubles.knob, ("waits", "nccl groups", "nccl comms"))
    with mpijax.world().split(0) as comm:
        before = np.array([waits.value, groups.value, comms.value])
        for _ in range(2):
            assert mpijax.allreduce([1, 2.0, 3j], comm=comm) == [3, 6, 9j]
        assert ([waits.value, groups.value, comms.value] - before).tolist() == [0, 2, 1]
        doubles.knob("nccl error").value = 6
        with pytest.raises(RuntimeError, match="an earlier operation failed with NCCL error 6"):
            mpijax.allreduce(1, comm=comm)
        doubles.knob("nccl error").value = 0
    assert comms.value == before[2]
    with mpijax.world().split(0) as comm, pytest.raises(RuntimeError, match="mismatch"):
        mpijax.allreduce(jnp.ones(own(1, 2, 2)), comm=comm)


@on_ranks(fake_gpu("staged", "nccl"))
def test_requests_and_statistics():
    rank, x = mpijax.rank(), jnp.arange(3000.0)
    requests = [mpijax.isend(x + rank, (rank + 1) % 3), mpijax.irecv(x), mpijax.iallreduce(x)]
    assert_close(mpijax.wait_all(requests), [None, x + (rank - 1) % 3, 3 * x])
    assert_close((mpijax.var(x + rank), mpijax.argmax(x + rank)), (np.var(x) + 2 / 3, 8999))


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
