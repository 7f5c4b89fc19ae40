"""Dock panels, tables and status widgets."""
