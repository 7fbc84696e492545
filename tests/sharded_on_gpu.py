"""Checks calls on global arrays and inside shard_map, on all devices of one process.

.ci/check-gpu runs this script, whose collectives are XLA's own.
"""

import jax
import numpy as np
from harness.meshes import mesh_of, put
from harness.ranks import assert_close, mpijax, random
from spmd.programs import programs
from spmd.test_shards import calls_and_models, with_derivatives

jax.config.update("jax_enable_x64", True)
mesh = mesh_of()
calls, models = calls_and_models(mesh)
xs = random((mesh.size, mesh.size, 2), "float64")
assert_close(with_derivatives(calls)(xs), with_derivatives(models)(xs), 1e-10)

# The reference is mpijax's own kernels, on the whole array in the host's memory.
x = random((16 * mesh.size, 8), "float64")
assert_close(mpijax.var(x, comm=mesh), np.var(x))
for name, (function, _) in programs().items():
    found = jax.jit(function)(put(x, mesh, "i"))
    assert_close(found, jax.jit(function)(jax.device_put(x, jax.devices("cpu")[0])), 1e-8)
    print(name, flush=True)
print(f"devices: {mesh.size} of the platform {jax.default_backend()}")
