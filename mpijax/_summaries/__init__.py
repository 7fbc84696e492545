"""Summaries of each rank's samples, and the code that merges them over all ranks.

The reductions and the statistics are built on these. records.py explains what a summary is.
"""
