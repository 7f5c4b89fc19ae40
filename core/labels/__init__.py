"""Pixel labels from radar returns or 3D boxes, and the filters that keep or drop them."""
