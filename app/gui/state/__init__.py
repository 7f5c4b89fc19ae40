"""The GUI's state and controllers, which depend on no widget."""
