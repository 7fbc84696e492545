"""Turns mpijax's operations into JAX primitives, and runs them eagerly or under ``mpijax.jit``."""
