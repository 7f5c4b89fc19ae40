"""Simulated drives with ground truth, written in real dataset formats.

`world` plans a drive, `scenery` builds its meshes, and `sensors` models the sensors. For the nuScenes
layout, `recording` runs them and `nuscenes` writes the result. `kradar` does both for K-Radar's.
"""

from dopplerlens.core.simulator.simulation import simulate_kradar, simulate_nuscenes

__all__ = ["simulate_kradar", "simulate_nuscenes"]
