"""Radar4D-VLM's scene-level questions, with answers derived from tracks."""
