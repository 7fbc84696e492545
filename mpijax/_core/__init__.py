"""The machinery under the public functions."""
