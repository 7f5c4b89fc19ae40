"""The manual and the set-up scripts."""
