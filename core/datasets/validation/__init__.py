"""Sensor validation: check the declared settings against the data, for every format."""
