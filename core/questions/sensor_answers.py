"""The reference answer for a pixel from 3D boxes, and probes for a model's answer.

A probe perturbs a question's input. An answer that stays the same was not inferred from motion.
"""

from typing import NamedTuple

import numpy as np
from msgspec import structs

from dopplerlens.core.datasets.records import CameraRecord, SceneData, find_record_index
from dopplerlens.core.datasets.sensor_files import has_image
from dopplerlens.core.geometry.velocity import MOTION_NAMES
from dopplerlens.core.labels.frames import (
    LabelledFrame,
    classify_box_motion,
    compute_box_radial_velocities,
)
from dopplerlens.core.questions.records import Answer, Question, round_speed

_ARROW_SHIFT_FRACTION = 0.25  # of the image's width


def get_box_answer(labelled_frame: LabelledFrame, u: float, v: float) -> Answer:
    """Answer from the first box that the ray through pixel (u, v) intersects."""
    boxes, camera_record = labelled_frame.boxes, labelled_frame.shot
    if boxes is None:
        return Answer("box", note="This dataset has no boxes.")
    if not camera_record.camera.calibrated:
        return Answer("box", note="This camera has no calibration, so boxes cannot be projected.")
    camera_position_m = camera_record.world_from_camera[:3, 3]
    ray = camera_record.camera.compute_rays(np.array([[u, v]])) @ camera_record.world_from_camera[:3, :3].T
    depths_m = boxes.compute_entry_distances(camera_position_m, ray)[:, 0]
    if not np.isfinite(depths_m).any():
        return Answer("box", note="No box covers this pixel.")
    box_index = int(depths_m.argmin())
    speeds_mps = compute_box_radial_velocities(
        labelled_frame.radar_records[0],
        camera_position_m + ray * depths_m[box_index],
        boxes,
        np.array([box_index]),
    )
    velocity_mps = boxes.velocity_mps[box_index] @ labelled_frame.frame.world_from_ego[:3, :2]
    relative_mps, ground_mps, velocity_x_mps, velocity_y_mps, speed_mps = map(
        round_speed, (*np.concatenate(speeds_mps), *velocity_mps, np.hypot(*velocity_mps))
    )
    return Answer(
        "box",
        MOTION_NAMES[classify_box_motion(boxes)[0][box_index]],
        ground_mps,
        relative_mps,
        velocity_x_mps=velocity_x_mps,
        velocity_y_mps=velocity_y_mps,
        speed_mps=speed_mps,
        track=boxes.tracks[box_index],
        note=f"A {boxes.categories[box_index]} track, at {depths_m[box_index]:.1f} m.",
        evidence={"track": boxes.tracks[box_index], "category": boxes.categories[box_index]},
    )


class Probe(NamedTuple):
    """A perturbed question, and a description of how the answer should change."""

    name: str
    expected: str
    question: Question


def build_probes(scene_data: SceneData, question: Question) -> list[Probe]:
    """Return the probes for `question`. Time reversal is included only if later images exist."""
    last_record = question.clip[-1]
    shift_px = (
        _ARROW_SHIFT_FRACTION
        * last_record.camera.width
        * (1 if question.u < last_record.camera.width / 2 else -1)
    )
    probes = [Probe("frame repeated", "nothing moves", repeat_last_image(question))]
    if reversed_clip := _build_reversed_clip(scene_data, question.clip):
        probes.append(Probe("time reversed", "the sign flips", question.replace_clip(reversed_clip)))
    return [
        *probes,
        Probe("arrow moved", "another object", structs.replace(question, u=question.u + shift_px)),
    ]


def repeat_last_image(question: Question) -> Question:
    """Return `question` with every image replaced by the last one, keeping the timestamps."""
    last_record = question.clip[-1]
    return question.replace_clip(
        tuple(
            structs.replace(last_record, timestamp_us=camera_record.timestamp_us)
            for camera_record in question.clip
        )
    )


def _build_reversed_clip(scene_data: SceneData, clip: tuple[CameraRecord, ...]) -> tuple[CameraRecord, ...]:
    """Return the images after `clip` in reverse order, ending on its last image, or () if none exist."""
    last_record, records = clip[-1], scene_data.camera_records[clip[-1].sensor]
    reversed_clip = [last_record]
    for camera_record in reversed(clip[:-1]):
        target_us = 2 * last_record.timestamp_us - camera_record.timestamp_us
        index = find_record_index(records, target_us)
        later_record = min(
            records[max(index - 1, 0) : index + 1], key=lambda other: abs(other.timestamp_us - target_us)
        )
        mirrored_us = 2 * last_record.timestamp_us - later_record.timestamp_us
        if mirrored_us >= reversed_clip[0].timestamp_us or not has_image(later_record):
            break
        reversed_clip.insert(0, structs.replace(later_record, timestamp_us=mirrored_us))
    return tuple(reversed_clip) if len(reversed_clip) > 1 else ()
