"""Calls in JAX's sharded programs: mesh axes as a communicator, and calls on global arrays."""
