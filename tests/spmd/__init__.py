"""Tests of calls on global arrays, and inside shard_map."""
