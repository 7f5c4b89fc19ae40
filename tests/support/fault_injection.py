"""Inject faults into the files of simulated scenes.

Each injector takes a project on the files to corrupt. It returns a function that maps a failure case to a
description of the fault's severity, or to None if the fault does not affect that case.
"""

import json
from pathlib import Path

import cv2
import numpy as np
from support.data import edit_table

from dopplerlens.core.datasets.sensor_files import decode_pcd
from dopplerlens.core.geometry.poses import transform_points
from dopplerlens.core.geometry.velocity import wrap_speed
from dopplerlens.core.labels.frames import label_frame
from dopplerlens.core.labels.records import LabelId
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.scenes.labels import list_radar_frame_objects
from dopplerlens.core.scenes.ontology import COUNT, select_moving_objects
from dopplerlens.core.simulator.scenery.raycasting import create_scene_builder
from dopplerlens.core.simulator.sensors.rig import CAMERA_MOUNT, compute_keyframe_times_us
from dopplerlens.core.simulator.world.drive import plan_drive

VISIBILITY_RANGE_M = (300, 40)
REMOVED_FRACTIONS = (0.7, 0.9, 1.0)
DOPPLER_PERIOD_RANGE_MPS = (8, 30)
BOX_OFFSET_RANGES_M = {"nuscenes": (1, 4), "kradar": (0.3, 1.5)}  # For 2 Hz and 10 Hz.
DOPPLER_OFFSET_RANGE_MPS = (2, 8)
_BOX_MARGIN_M = 1.0


def load_all_scenes(project):
    return list(project.dataset.drives(project.dataset.scenes))


def format_bin(value, edges, unit):
    """Return the name of the bin of `value`, such as "under 80 m", for ascending `edges`."""
    index = int(np.searchsorted(edges, value))
    return f"under {edges[index]:g} {unit}" if index < len(edges) else f"over {edges[-1]:g} {unit}"


def add_fog_to_image(path, distance_m, visibility_m):
    """Overwrite the image at `path` with fog added by Koschmieder's law, in linear intensity."""
    radiance = (cv2.imread(path) / 255.0) ** 2
    transmittance = np.exp(-3 * cv2.resize(distance_m, radiance.shape[1::-1]) / visibility_m)[..., None]
    radiance = radiance * transmittance + np.percentile(radiance[::8, ::8], 85) * (1 - transmittance)
    cv2.imwrite(path, np.rint(255 * np.sqrt(radiance)).astype(np.uint8))


def inject_fog(project, rng, keys):
    """Add fog whose visibility rises or falls over each scene. `keys` are the scenes' simulation keys."""
    severities = {}
    for scene_data, key in zip(load_all_scenes(project), keys, strict=True):
        scene_builder = create_scene_builder(world := plan_drive(key))
        visibilities_m = np.geomspace(*rng.permutation(VISIBILITY_RANGE_M), len(scene_data.frames))
        for frame, time_us, visibility_m in zip(
            scene_data.frames, compute_keyframe_times_us(key), visibilities_m, strict=True
        ):
            camera_record = frame.camera_records[CAMERA_MOUNT.channel]
            time_s = time_us * 1e-6
            pose = world.get_ego_state(time_s).world_from_ego @ CAMERA_MOUNT.ego_from_sensor
            v, u = np.mgrid[1 : camera_record.camera.height : 2, 1 : camera_record.camera.width : 2]
            rays = pose[:3, :3] @ camera_record.camera.compute_rays(np.column_stack([u.ravel(), v.ravel()])).T
            rays /= np.linalg.norm(rays, axis=0)
            distance_m = scene_builder.build_scene(time_s, pose[:3, 3]).cast_rays(np.zeros((3, 1)), rays)[0]
            add_fog_to_image(camera_record.path, np.minimum(distance_m, 2000).reshape(u.shape), visibility_m)
            severities[frame.id] = "visibility " + format_bin(visibility_m, (80, 160), "m")
    return lambda case: severities.get(case.frame)


def edit_returns(radar_record, edit):
    """Rewrite a nuScenes sweep as `edit(records, world_m)`, where `world_m` is (N, 3) positions."""
    content = Path(radar_record.path).read_bytes()
    records = decode_pcd(content).copy()
    header = content[: content.index(b"DATA binary\n")]
    point_count = len(records)
    records = edit(
        records,
        transform_points(radar_record.world_from_radar, np.array([records[axis] for axis in "xyz"]).T),
    )
    for field in (b"WIDTH", b"POINTS"):
        header = header.replace(b"%b %d\n" % (field, point_count), b"%b %d\n" % (field, len(records)))
    Path(radar_record.path).write_bytes(header + b"DATA binary\n" + records.tobytes() + b"\n")


def _compute_relative_mps(records):
    return (records["vx"] * records["x"] + records["vy"] * records["y"]) / np.hypot(
        records["x"], records["y"]
    )


def _add_radial_velocity(records, offset_mps):
    for axis in "xy":
        component_mps = offset_mps * records[axis] / np.hypot(records["x"], records["y"])
        records[f"v{axis}"] += component_mps
        records[f"v{axis}_comp"] += component_mps
    return records


def _find_nearest_frame(scene_data, radar_record):
    return min(scene_data.frames, key=lambda frame: abs(frame.timestamp_us - radar_record.timestamp_us))


def _assign_track_values(scene_data, radar_record, world_m, values):
    """Return (N,) values: `values[track]` for a point on a track's box, and zero elsewhere."""
    boxes = _find_nearest_frame(scene_data, radar_record).boxes.extrapolate_to(radar_record.timestamp_us)
    track_values = np.array([values.get(track, 0) for track in boxes.tracks], float).reshape(-1, 1)
    point_values = (boxes.compute_footprint_distances(world_m) < _BOX_MARGIN_M) * track_values
    return (
        point_values[np.abs(point_values).argmax(axis=0), np.arange(len(world_m))]
        if len(point_values)
        else np.zeros(len(world_m))
    )


def _sample_tracks(scene_data, rng, fraction):
    tracks = dict.fromkeys(track for frame in scene_data.frames for track in frame.boxes.tracks)
    return [track for track in tracks if rng.random() < fraction]


def _make_severity_lookup(project, severities):
    """Return a function from a case to its severity in `severities`, keyed by (frame, track).

    A scene question takes the severity of the moving objects that determine its answer.
    """
    moving_tracks = {
        frame.id: [mover.track for mover in select_moving_objects(objects)]
        for scene_data in load_all_scenes(project)
        for frame, objects in zip(
            scene_data.frames, list_radar_frame_objects(scene_data, project.dataset.radars[0]), strict=True
        )
    }

    def get_severity(case):
        tracks = [LabelId.from_string(case.id).key]
        if case.kind == "scene":
            tracks = moving_tracks[case.frame][: None if case.task.field == COUNT else 1]
        return next(
            (severities[case.frame, track] for track in tracks if (case.frame, track) in severities), None
        )

    return get_severity


def remove_track_returns(project, scene_data, fractions, rng):
    """Remove `fractions[track]` of each track's returns.

    In a dense K-Radar sweep, remove the strongest, to model a weaker reflection.
    """
    for radar_record in scene_data.radar_records[project.dataset.radars[0]]:
        if project.dataset.format == "kradar":
            rows = np.load(radar_record.path)
            point_fractions = _assign_track_values(
                scene_data,
                radar_record,
                transform_points(radar_record.world_from_radar, rows[:, :3]),
                fractions,
            )
            for fraction in set(fractions.values()) & set(point_fractions):
                indices = np.flatnonzero(point_fractions == fraction)
                point_fractions[indices[rows[indices, 3] < np.quantile(rows[indices, 3], 1 - fraction)]] = 0
            np.save(radar_record.path, rows[point_fractions == 0])
        else:
            edit_returns(
                radar_record,
                lambda records, world_m, radar_record=radar_record: records[
                    rng.random(len(records))
                    >= _assign_track_values(scene_data, radar_record, world_m, fractions)
                ],
            )


def remove_returns(project, rng):
    """Remove most or all of the returns of 40% of the tracks."""
    severities = {}
    for scene_data in load_all_scenes(project):
        fractions = {track: rng.choice(REMOVED_FRACTIONS) for track in _sample_tracks(scene_data, rng, 0.4)}
        remove_track_returns(project, scene_data, fractions, rng)
        severities |= {
            (frame.id, track): f"{fraction:.0%} removed"
            for frame in scene_data.frames
            for track, fraction in fractions.items()
        }
    return _make_severity_lookup(project, severities)


def wrap_scene_doppler(project, scene_data, period_mps):
    def wrap_records(records, _):
        return _add_radial_velocity(
            records, wrap_speed(_compute_relative_mps(records), period_mps) - _compute_relative_mps(records)
        )

    for radar_record in scene_data.radar_records[project.dataset.radars[0]]:
        edit_returns(radar_record, wrap_records)


def wrap_doppler(project, rng):
    """Wrap each scene's Doppler with a random period that the dataset does not declare."""
    severities = {}
    dataset = project.dataset
    for scene_data in load_all_scenes(project):
        period_mps = rng.uniform(*DOPPLER_PERIOD_RANGE_MPS)
        for frame in scene_data.frames:
            labelled = label_frame(
                dataset, scene_data, frame, dataset.cameras[0], LabelSettings(source="boxes")
            )
            for label in (*labelled.labels.rows(), *labelled.radar_labels.rows()):
                if abs(label.radial_relative_mps or 0) > period_mps / 2:
                    severities[label.id] = "period " + format_bin(period_mps, (15, 22), "m/s")
        wrap_scene_doppler(project, scene_data, period_mps)
    return lambda case: severities.get(case.id)


def add_doppler_offsets(project, scene_data, frame, offsets_mps):
    """Offset each track's Doppler in every sweep nearest to `frame`, so that the filter keeps it."""
    for radar_record in scene_data.radar_records[project.dataset.radars[0]]:
        if _find_nearest_frame(scene_data, radar_record) is frame:
            edit_returns(
                radar_record,
                lambda records, world_m, radar_record=radar_record: _add_radial_velocity(
                    records, _assign_track_values(scene_data, radar_record, world_m, offsets_mps)
                ),
            )


def corrupt_radar_labels(project, rng):
    """Offset the Doppler of 20% of the tracks in each frame."""
    severities = {}
    for scene_data in load_all_scenes(project):
        for frame in scene_data.frames:
            selected_tracks = [track for track in frame.boxes.tracks if rng.random() < 0.2]
            offsets_mps = {
                track: rng.uniform(*DOPPLER_OFFSET_RANGE_MPS) * rng.choice([-1, 1])
                for track in selected_tracks
            }
            radar_record = frame.radar_records[project.dataset.radars[0]]
            world_m = transform_points(
                radar_record.world_from_radar, project.dataset.read_sweep(radar_record).xyz_m
            )
            for row, offset_mps in enumerate(
                _assign_track_values(scene_data, radar_record, world_m, offsets_mps)
            ):
                if offset_mps:
                    severities[frame.id, f"{radar_record.sensor}:{row}"] = "Doppler offset " + format_bin(
                        abs(offset_mps), (4,), "m/s"
                    )
            add_doppler_offsets(project, scene_data, frame, offsets_mps)
    return lambda case: severities.get((case.frame, LabelId.from_string(case.id).key))


def move_boxes(project, offsets_m):
    """Translate annotated boxes. `offsets_m` maps (frame, track) to an offset in x and y."""
    root = project.dataset.root
    if project.dataset.format != "kradar":

        def translate_rows(rows):
            for row in rows:
                offset_m = offsets_m.get((row["sample_token"], row["instance_token"]), (0, 0))
                row["translation"][:2] = np.add(row["translation"][:2], offset_m).tolist()

        return edit_table(root, "sample_annotation", translate_rows)
    for (frame, track), offset_m in offsets_m.items():
        (path,) = root.glob(f"kradar_revised_label_v2_1/*/{frame}_*.txt")
        rows = [line.split(", ") for line in path.read_text().splitlines()]
        for row in rows[1:]:
            if row[2] == track.rpartition("/")[2].partition(".")[0]:
                row[4:6] = (
                    f"{float(text) + axis_offset_m:.4f}"
                    for text, axis_offset_m in zip(row[4:6], offset_m, strict=True)
                )
        path.write_text("".join(", ".join(row) + "\n" for row in rows))
    return None


def corrupt_boxes(project, rng):
    """Translate one box in twelve in a random direction.

    This also corrupts the track's velocity in the adjacent frames.
    """
    severities = {}
    offsets_m = {}
    (min_offset_m, max_offset_m) = BOX_OFFSET_RANGES_M[project.dataset.format]
    for scene_data in load_all_scenes(project):
        for frame in scene_data.frames:
            for track in (track for track in frame.boxes.tracks if rng.random() < 1 / 12):
                distance_m = rng.uniform(min_offset_m, max_offset_m)
                angle = rng.uniform(0, 2 * np.pi)
                offsets_m[frame.id, track] = distance_m * np.array([np.cos(angle), np.sin(angle)])
                for neighbor_frame in scene_data.frames[max(frame.index - 1, 0) : frame.index + 2]:
                    severities[neighbor_frame.id, track] = "box moved " + format_bin(
                        distance_m, ((min_offset_m + max_offset_m) / 2,), "m"
                    )
    get_severity = _make_severity_lookup(project, severities)
    move_boxes(project, offsets_m)
    return get_severity


def flip_attributes(project, rng):
    """Swap the moving and parked attributes of a fifth of the tracks."""
    scenes = load_all_scenes(project)
    root = project.dataset.root
    tracks = {track for scene_data in scenes for track in _sample_tracks(scene_data, rng, 0.2)}
    tokens = {
        row["name"]: row["token"] for row in json.loads(next(root.glob("v*/attribute.json")).read_text())
    }
    moving_tokens = {token for name, token in tokens.items() if name.endswith(".moving")}

    def flip_rows(rows):
        for row in (row for row in rows if row["instance_token"] in tracks):
            is_moving = moving_tokens.intersection(row["attribute_tokens"])
            row["attribute_tokens"] = [tokens["vehicle.parked" if is_moving else "vehicle.moving"]]

    edit_table(root, "sample_annotation", flip_rows)
    return lambda case: "flipped" if LabelId.from_string(case.id).key in tracks else None
