"""Compare the labels of real scenes with those of the same scenes written as a bag in each container.

Usage: bag_equivalence.py OUTPUT_DIRECTORY DATA...    The bags are kept in OUTPUT_DIRECTORY.
"""

import os
import sys
from pathlib import Path

import numpy as np
from support.bags import CONTAINERS, collect_labels, convert_scene, write_bag

from dopplerlens.core import open_project
from dopplerlens.core.datasets.sensor_files import has_image
from dopplerlens.core.datasets.sensor_settings import ALL, Override, save_overrides


def compare_containers(data, output_directory):
    source = open_project(data)
    dataset = source.dataset
    scene_data = max(
        dataset.drives(dataset.scenes),
        key=lambda scene_data: sum(map(has_image, scene_data.camera_records[dataset.cameras[0]])),
    )
    expected_by_time = collect_labels(source, scenes=[scene_data.scene])
    expected = np.concatenate(list(expected_by_time.values()))
    print(f"{data}, {scene_data.scene.name}: {len(expected_by_time)} images, {len(expected):,} labels")
    messages = convert_scene(dataset, scene_data)
    project_directory = output_directory / "projects" / dataset.format
    if (height_m := dataset.get_rig(scene_data.scene).radars[dataset.radars[0]].height_m) is not None:
        save_overrides(
            project_directory, [Override(ALL, ALL, "height_m", height_m)]
        )  # as `validate` stores it
    for container in CONTAINERS:
        path = write_bag(output_directory / dataset.format / container, messages, container)
        labels_by_time = collect_labels(open_project(path, project_directory))
        actual = np.concatenate(list(labels_by_time.values()))
        if list(labels_by_time) != list(expected_by_time) or not np.array_equal(
            np.isnan(actual), np.isnan(expected)
        ):
            print(f"  {container}: DIFFERENT, {len(labels_by_time)} images and {len(actual):,} labels")
            continue
        errors = np.nan_to_num(np.abs(actual - expected))
        print(
            f"  {container}: largest differences {errors[:, :2].max():.4f} px and "
            f"{errors[:, 2:4].max():.5f} m/s, {errors[:, 4].sum():.0f} filter results differ"
        )


if __name__ == "__main__":
    os.environ["DOPPLERLENS_HOME"] = f"{sys.argv[1]}/home"
    for data in sys.argv[2:]:
        compare_containers(data, Path(sys.argv[1]))
