"""Canvases that paint the current frame."""
