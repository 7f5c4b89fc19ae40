"""The demo's simulated dataset, generated once and cached in the user's data directory."""

from pathlib import Path

from dopplerlens.core.projects.directory import get_demo_directory
from dopplerlens.core.simulator import simulate_nuscenes
from dopplerlens.core.utils.progress import Progress


def ensure_demo_dataset(progress: Progress) -> Path:
    directory = get_demo_directory()
    if not any(directory.glob("v1.0-*")):
        simulate_nuscenes(directory, scenes=5, seed=0, seconds=8, image_width=1280, progress=progress)
    return directory
