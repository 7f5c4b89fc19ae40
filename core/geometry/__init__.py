"""Poses, cameras, radial velocity and boxes."""
