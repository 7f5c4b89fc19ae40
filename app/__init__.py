"""The GUI and the command-line interface."""
