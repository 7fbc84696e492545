"""The mechanism that makes a call a JAX primitive."""
