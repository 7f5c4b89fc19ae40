"""Failure causes: automatic suggestions, user annotations, and counts by weather."""
