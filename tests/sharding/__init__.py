"""Programs that are written for JAX's sharding."""
