"""Tests of single modules, and of the test harness itself."""
