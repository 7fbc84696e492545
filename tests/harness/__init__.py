"""Starts real ranks for the tests."""
