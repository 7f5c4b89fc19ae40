"""Rendering of returns, boxes and legends, shared by the GUI and saved images."""
