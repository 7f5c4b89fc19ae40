"""Domain-independent utilities for errors, progress, files, databases and tables."""
