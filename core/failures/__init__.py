"""Failure analysis of a run's saved predictions: slices, cases and causes."""
