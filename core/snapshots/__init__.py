"""Splits, and the immutable pixel and radar label snapshots of a run."""
