"""Helpers for pytrees, dtypes and floating-point ranges. Nothing in this package communicates."""
