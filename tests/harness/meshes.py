"""Helpers for tests on meshes of devices."""

import math
import re

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def mesh_of(*shape, explicit=False):
    """A mesh with the axes "i" and perhaps "j". Without a shape, "i" has all the job's devices."""
    shape = shape or (jax.device_count(),)
    devices = np.array(jax.devices()[: math.prod(shape)]).reshape(shape)
    kind = AxisType.Explicit if explicit else AxisType.Auto
    return Mesh(devices, ("i", "j")[: len(shape)], axis_types=(kind,) * len(shape))


def put(x, mesh, *spec):
    """The global array with these values and this spec."""
    sharding = NamedSharding(mesh, P(*spec))
    # device_put would compare the processes' values, and find that NaN differs from itself.
    return jax.tree.map(lambda a: jax.make_array_from_callback(a.shape, sharding, a.__getitem__), x)


def whole(x):
    """The values of global arrays, which may lie in several processes."""

    def of_leaf(leaf):
        if not isinstance(leaf, jax.Array) or leaf.is_fully_addressable:
            return np.asarray(leaf)
        return np.asarray(jax.device_put(leaf, NamedSharding(leaf.sharding.mesh, P())))

    return jax.tree.map(of_leaf, x)


def per_shard(function, mesh, names="i", **options):
    """Runs ``function`` on each shard's row of its arguments, and stacks the shards' results."""

    def on_row(*rows):
        results = function(*jax.tree.map(lambda leaf: leaf[0], rows))
        return jax.tree.map(lambda leaf: jax.numpy.asarray(leaf)[None], results)

    return jax.shard_map(on_row, mesh=mesh, in_specs=P(names), out_specs=P(names), **options)


def xla_collectives(compiled):
    """The kinds of the collectives in a compiled program. One inside a loop counts once."""
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    return re.findall(rf" ({kinds})(?:-start)?\(", compiled.as_text())
