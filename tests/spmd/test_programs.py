"""The compiled programs have few collectives, gather no samples, and need nothing of mpijax's."""

import jax
import numpy as np
import pytest
from harness.jobs import DEVICES, on_ranks
from harness.meshes import mesh_of, xla_collectives
from harness.ranks import mpijax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from .programs import programs
from .test_shards import calls_and_models

pytestmark = pytest.mark.extended


def samples_on(mesh):
    """Each device has the same share, which is 512 KiB."""
    shape, sharding = (2048 * mesh.size, 64), NamedSharding(mesh, P("i"))
    return jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding)


@on_ranks(DEVICES, limit=240)
def test_collectives_and_memory_do_not_grow_with_the_devices():
    too_costly = {}
    for name, (function, expected) in programs().items():
        two, four = (jax.jit(function).lower(samples_on(mesh_of(n))).compile() for n in (2, 4))
        growth = (
            four.memory_analysis().temp_size_in_bytes - two.memory_analysis().temp_size_in_bytes
        )
        # Gathering the samples would add 1 MiB. The ranks' summaries add a few KiB.
        if len(xla_collectives(four)) > expected + 1 or growth > 64 << 10:
            too_costly[name] = xla_collectives(four), growth
    assert not too_costly


@on_ranks(DEVICES, limit=240)
def test_programs_lower_for_cuda_and_tpu_without_calls_to_the_host():
    mesh = mesh_of()

    def everything(x):
        solutions = [solve(lambda v: x * v, x) for solve in (mpijax.linalg.cg, mpijax.linalg.gmres)]
        shards = calls_and_models(mesh)[0](x[:4, :8].reshape(4, 4, 2))
        return [function(x) for function, _ in programs().values()], solutions, shards

    traced = jax.jit(everything).trace(samples_on(mesh))
    assert not traced.jaxpr.effects
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "stablehlo.all_gather" in text
        assert "@mpijax" not in text and "callback" not in text and "stablehlo.send" not in text
