"""Communicators, and the order in which a rank's calls run."""
