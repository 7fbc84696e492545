"""Communicators, the order in which a rank's calls run, recovery after errors, and profiling."""
