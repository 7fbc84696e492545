"""Runs XLA's own collectives on mpijax's transports. Importing this package does not import JAX."""
