"""Data checks for a failure case. Each yields findings, which `causes.diagnosis` ranks."""
