"""Meshes and textures of the simulated world."""
