"""The JAX primitives, grouped in families that share their options, shape rules and transposes.

Each primitive is an ``Operation`` (see _primitive/operation.py). The public functions validate
their arguments, and then bind these primitives.
"""
