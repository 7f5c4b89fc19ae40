"""The verdict schema, the append-only log, and labels with verdicts applied."""
