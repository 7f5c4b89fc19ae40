"""Start, monitor, stop and reattach to job processes. A job's run directory holds all of its state."""
