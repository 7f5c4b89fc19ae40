"""The `radar` model's answer for a pixel: the motion of the tracked object that the pixel shows."""

from collections.abc import Sequence
from math import hypot, isnan
from typing import TYPE_CHECKING

import numpy as np
from msgspec import structs

from dopplerlens.core.geometry.poses import invert_pose, transform_points
from dopplerlens.core.geometry.velocity import MOTION_NAMES, MOVING_THRESHOLD_MPS, Motion, VelocityFrame
from dopplerlens.core.labels.frames import LabelledFrame
from dopplerlens.core.labels.records import DECIMALS
from dopplerlens.core.labels.segmentation import FrameSegmentation
from dopplerlens.core.masks.instances import find_instance_index
from dopplerlens.core.masks.silhouettes import compute_world_rays
from dopplerlens.core.questions.mask_answers import Viewpoint, build_background_answer, build_object_answer
from dopplerlens.core.questions.records import Answer, round_speed
from dopplerlens.core.radar.objects import CLASS_NAMES, FrameObjects, ObjectClass, ObjectStates
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.verdicts.application import ActiveVerdicts, review_frame
from dopplerlens.core.verdicts.schema import ReviewedLabel, get_reviewed_ego_speed

if TYPE_CHECKING:
    from dopplerlens.core.radar.visibility import ObjectHit

RADAR = "radar"
_RETURN_RADIUS_PX = 2  # a return within this distance of the pixel answers instead of an object
_MARKER_RADIUS_PX = 12  # likewise for a corrected return, or where no object covers the pixel
# Errors that the smoother does not model: the body's rotation, and the choice of the object.
_MODEL_STD_MPS, _MODEL_STD_FRACTION = 0.12, 0.08
_SIGMAS_FOR_90_PERCENT = 1.645


def get_radar_answer(
    labelled_frame: LabelledFrame,
    verdicts: ActiveVerdicts,
    u: float,
    v: float,
    target: VelocityFrame = "ground",
) -> Answer:
    return get_radar_answers(labelled_frame, verdicts, np.array([[u, v]], float), target)[0]


def get_radar_answers(
    labelled_frame: LabelledFrame, verdicts: ActiveVerdicts, uv: Floats, target: VelocityFrame = "ground"
) -> list[Answer]:
    """Answer for each of the (N, 2) pixels `uv`. Label the frame with `tracking="always"`.

    Verdicts on an object's labels in this frame override its track. The interval is for `target`.
    """
    labels, objects = labelled_frame.radar_labels, labelled_frame.objects
    ego, *rows = review_frame(labels, verdicts)[: 1 + len(labels.keys)]
    empty_answer = Answer(RADAR, ego_speed_mps=get_reviewed_ego_speed(ego))
    if objects is None:
        return [structs.replace(empty_answer, note="The scene is still being tracked.")] * len(uv)
    from dopplerlens.core.radar.visibility import find_objects_at_pixels

    is_kept, answers = np.array([row.label.kept for row in rows], bool), []
    is_corrected = np.array([row.status == "corrected" for row in rows], bool)
    for pixel, hit in zip(uv, find_objects_at_pixels(objects, labelled_frame.shot, uv), strict=True):
        mask_answer = None
        if labelled_frame.segmentation and labelled_frame.frame.radar_records:
            hit, mask_answer = _apply_masks(
                labelled_frame, labelled_frame.segmentation, empty_answer, pixel, hit
            )
        distance_px = np.hypot(*(labels.uv - pixel).T)
        is_unexplained = hit is None and mask_answer is None
        is_near = is_kept & (
            distance_px <= np.where(is_corrected | is_unexplained, _MARKER_RADIUS_PX, _RETURN_RADIUS_PX)
        )
        is_on_hit_object = labels.objects.track == (hit and str(objects.states.track[hit.row]))
        if hit and not is_near.any():
            is_near = is_on_hit_object & is_corrected
        if is_near.any():
            index = int(np.where(is_near, distance_px, np.inf).argmin())
            answer = _answer_from_label(
                empty_answer,
                objects,
                rows[index],
                float(distance_px[index]),
                labels.world_m[index],
                labelled_frame,
            )
        elif hit is None:
            answer = mask_answer or structs.replace(
                empty_answer, note="No radar evidence: no object is certain to cover this pixel."
            )
        elif _is_rejected([rows[index] for index in np.flatnonzero(is_on_hit_object)]):
            answer = structs.replace(
                empty_answer, note="No radar evidence: this object's labels are rejected."
            )
        else:
            answer = mask_answer or _answer_from_object(
                empty_answer, labelled_frame, objects, hit.row, hit.point_m
            )
            answer.evidence["probability"] = round(hit.probability, 2)
            if (is_on_hit_object & is_kept).any():
                index = int(np.where(is_on_hit_object & is_kept, distance_px, np.inf).argmin())
                answer.evidence.update(_describe_label(rows[index], float(distance_px[index])))
        answers.append(_add_interval(answer, target))
    return answers


def _apply_masks(
    labelled_frame: LabelledFrame,
    segmentation: FrameSegmentation,
    empty_answer: Answer,
    pixel: Floats,
    hit: "ObjectHit | None",
) -> "tuple[ObjectHit | None, Answer | None]":
    """Return the tracked object that the masks show at `pixel`, which replaces `hit`, and an answer.

    The answer is None if that object's track should answer; otherwise it is estimated from the masks.
    """
    from dopplerlens.core.radar.visibility import ObjectHit

    objects, record, radar_record = segmentation.objects, labelled_frame.shot, labelled_frame.radar_records[0]
    assert objects
    viewpoint = Viewpoint(
        record,
        labelled_frame.frame.world_from_ego,
        radar_record.world_from_radar[:3, 3],
        radar_record.velocity_mps,
        empty_answer.ego_speed_mps,
        objects.assumed_ego_mps is None,
    )
    u, v = pixel.tolist()
    index = find_instance_index(segmentation.instances, u, v)
    row = -1 if index is None else int(segmentation.rows[index])
    # The detector misses objects, above all at night, so a track without a mask still answers.
    if row < 0 and hit and objects.is_listed[hit.row] and hit.row not in segmentation.rows:
        return hit, None
    if index is None:
        return None, build_background_answer(RADAR, viewpoint, u, v)
    (motion,) = segmentation.get_motions([index])
    note = f"A {motion.category} at about {motion.range_m:.0f} m, "
    if row < 0:
        if motion.image_count < 2:
            return None, structs.replace(empty_answer, note=f"{note}without a radar track or a second image.")
        note += f"without a radar track: estimated from {motion.image_count} images."
        return None, build_object_answer(RADAR, viewpoint, u, v, motion, note)
    world_m = record.world_from_camera[:3, 3] + compute_world_rays(record, pixel[None])[0] * motion.range_m
    mask_hit = ObjectHit(row, 1.0, transform_points(invert_pose(objects.world_from_ground), world_m))
    if segmentation.has_vehicle_track(index):
        return mask_hit, None
    track_id = segmentation.track_ids[index]
    source = f"track #{track_id}" if segmentation.has_moving_track(index) else "static returns"
    note += f"from {source} and its bearing in {motion.image_count} images."
    return mask_hit, build_object_answer(RADAR, viewpoint, u, v, motion, note, track_id)


def compute_velocity_std_mps(states: ObjectStates) -> Floats:
    """Return the standard deviation of each velocity component of each of `states`."""
    smoother_std_mps = np.sqrt(np.trace(states.velocity_covariance, axis1=1, axis2=2) / 2)
    std_mps: Floats = np.hypot(
        smoother_std_mps, _MODEL_STD_MPS + _MODEL_STD_FRACTION * np.abs(states.velocity_mps)
    )
    return std_mps


def _is_rejected(rows: Sequence[ReviewedLabel]) -> bool:
    return any(row.status == "rejected" for row in rows) and not any(row.label.kept for row in rows)


def _describe_label(row: ReviewedLabel, distance_px: float) -> dict[str, object]:
    label = row.label
    position = {"u": label.u, "v": label.v, "depth_m": label.depth_m, "distance_px": round(distance_px, 1)}
    return {"label": label.id, "verdict": row.status, **position}


def _answer_from_label(
    empty_answer: Answer,
    objects: FrameObjects,
    row: ReviewedLabel,
    distance_px: float,
    world_m: Floats,
    labelled_frame: LabelledFrame,
) -> Answer:
    """Answer with a return's own Doppler, and the velocity of its object unless a reviewer corrected it."""
    label, answer = row.label, structs.replace(empty_answer, track=row.label.track, evidence={})
    if label.track and label.velocity_x_mps is not None and row.status != "corrected":
        point_m = transform_points(invert_pose(objects.world_from_ground), world_m[None])[0]
        answer = _answer_from_object(
            empty_answer,
            labelled_frame,
            objects,
            int(objects.find_rows(np.array([int(label.track)]))[0]),
            point_m,
        )
    description = "corrected return" if row.status == "corrected" else "return"
    return structs.replace(
        answer,
        motion=label.motion,
        radial_ground_mps=label.radial_ground_mps,
        radial_relative_mps=label.radial_relative_mps,
        note=f"A {description} {distance_px:.0f} px off, at {label.depth_m:.1f} m.",
        evidence=answer.evidence | _describe_label(row, distance_px),
    )


def _answer_from_object(
    empty_answer: Answer, labelled_frame: LabelledFrame, objects: FrameObjects, row: int, point_m: Floats
) -> Answer:
    """Answer with the motion of the object in `row`, at `point_m` in the ground frame."""
    states, radar_record = objects.states, labelled_frame.radar_records[0]
    ground_from_world = invert_pose(objects.world_from_ground)
    offset_m = point_m - (ground_from_world @ radar_record.world_from_radar)[:3, 3]
    line_of_sight, velocity_mps = (
        offset_m / np.linalg.norm(offset_m),
        complex(objects.ground_velocity_mps[row]),
    )
    radial_mps = (states.velocity_mps[row] * complex(line_of_sight[0], -line_of_sight[1])).real
    if objects.assumed_ego_mps is None:
        sensor_mps = float(line_of_sight @ ground_from_world[:3, :3] @ radar_record.velocity_mps)
    else:
        sensor_mps = (objects.assumed_ego_mps * complex(line_of_sight[0], -line_of_sight[1])).real
    covariance = states.velocity_covariance[row]
    model_std_mps = _MODEL_STD_MPS + _MODEL_STD_FRACTION * abs(states.velocity_mps[row])
    is_moving = abs(states.velocity_mps[row]) > MOVING_THRESHOLD_MPS
    object_class, range_m = CLASS_NAMES[states.object_class[row]], float(np.linalg.norm(offset_m))
    subject = {ObjectClass.STATIC: "Static returns", ObjectClass.UNCONFIRMED: "One moving return"}.get(
        states.object_class[row], f"{str(object_class).capitalize()} #{states.track[row]}"
    )
    has_ground_velocity = objects.assumed_ego_mps is None
    return structs.replace(
        empty_answer,
        motion=MOTION_NAMES[(Motion.MOVING if is_moving else Motion.STATIONARY) * has_ground_velocity],
        radial_ground_mps=round_speed(radial_mps) if has_ground_velocity else None,
        radial_relative_mps=round_speed(radial_mps - sensor_mps),
        velocity_x_mps=round_speed(velocity_mps.real),
        velocity_y_mps=round_speed(velocity_mps.imag),
        speed_mps=round_speed(abs(velocity_mps)),
        velocity_std_mps=None
        if isnan(velocity_mps.real)
        else round_speed(compute_velocity_std_mps(states)[row]),
        track=str(states.track[row]),
        note=f"{subject} at {range_m:.1f} m.",
        evidence={
            "object_class": object_class,
            "range_m": round(range_m, 2),
            "radial_std_mps": round_speed(
                hypot(np.sqrt(line_of_sight[:2] @ covariance @ line_of_sight[:2]), model_std_mps)
            ),
        },
    )


def _add_interval(answer: Answer, target: VelocityFrame) -> Answer:
    radial_mps, std_mps = answer.get_radial_mps(target), answer.evidence.get("radial_std_mps")
    if radial_mps is None or std_mps is None:
        return answer
    low_mps, high_mps = (
        round(radial_mps + sign * _SIGMAS_FOR_90_PERCENT * std_mps, DECIMALS) for sign in (-1, 1)
    )
    return structs.replace(answer, radial_interval_mps=(low_mps, high_mps))
