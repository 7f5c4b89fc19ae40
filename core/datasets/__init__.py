"""One Dataset protocol, and a reader for each format."""
