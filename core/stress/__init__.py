"""The weather stress test: repeat an evaluation with synthetic fog or snow at several severities."""
