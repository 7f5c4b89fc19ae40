"""The log format: a user's recordings as plain files in a directory."""
