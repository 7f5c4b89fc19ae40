"""Label review: the queue, audits, sheet imports and verdict exchange."""
