"""The inputs that the checks share: cached dataset reads, a query's 3D point, smoothed tracks and Doppler."""

from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import (
    CameraRecord,
    Frame,
    RadarRecord,
    ReturnQuality,
    Scene,
    SceneData,
)
from dopplerlens.core.datasets.sensor_files import read_image
from dopplerlens.core.evaluation.tasks import RADIAL
from dopplerlens.core.failures.causes.annotations import Finding
from dopplerlens.core.failures.records import Case
from dopplerlens.core.geometry.boxes import NO_BOXES, Boxes
from dopplerlens.core.geometry.poses import transform_points
from dopplerlens.core.geometry.velocity import compute_radial_speed, compute_unit_directions, wrap_speed
from dopplerlens.core.labels.filters import VELOCITY_TOLERANCE_MPS
from dopplerlens.core.labels.frames import LabelledFrame, compute_box_radial_velocities, label_frame
from dopplerlens.core.labels.records import LabelId
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.questions.records import format_speed
from dopplerlens.core.radar.peaks import extract_peaks
from dopplerlens.core.scenes.labels import list_radar_frame_objects
from dopplerlens.core.scenes.ontology import RadarFrameObject
from dopplerlens.core.utils.arrays import Bools, Floats, Image, select_rows
from dopplerlens.core.utils.errors import SensorFileError

_SCENE_CACHE_SIZE = 16
_FRAME_CACHE_SIZE = 32
_SWEEP_CACHE_SIZE = 256
_SAMPLED_SWEEP_COUNT = 12  # per scene, to find a radar's maximum speed

BOX_MARGIN_M = 0.7  # a return can lie this far outside its object's box
PERIOD_TOLERANCE_MPS = 0.4  # around a multiple of the Doppler period
_RELATIVE_SPEED_TOLERANCE = (
    0.1  # a track and a return of the same object can differ by this fraction of its speed
)

_TIME_RADIUS_S = 0.55  # a frame's neighbours are those within this time
_MIN_FRAME_RADIUS = 2  # or within this many frames
_MIN_OBSERVATIONS = 3  # of a track, to smooth it


class WorldFrameReturns(NamedTuple):
    """One sweep's peaks in the world frame, excluding returns with ambiguous Doppler."""

    radar_record: RadarRecord
    world_m: Floats
    contrast_db: Floats  # over the noise; infinite where the radar lists detections and not raw power
    relative_mps: Floats  # wrapped, if the radar's is
    ground_mps: Floats  # NaN without poses, and meaningless if wrapped


class DatasetCache:
    """Cached dataset reads. `get_grey_image` and `get_returns` raise `SensorFileError`."""

    def __init__(self, dataset: Dataset, settings: LabelSettings) -> None:
        self.dataset = dataset
        self.settings = settings
        self.get_scene_data = lru_cache(_SCENE_CACHE_SIZE)(self._load_scene_data)
        self.get_objects = lru_cache(_SCENE_CACHE_SIZE)(
            lambda scene_data: list_radar_frame_objects(scene_data, dataset.radars[0])
        )
        self.get_max_speed_mps = lru_cache(_SCENE_CACHE_SIZE)(self._compute_max_speed_mps)
        self.get_labelled_frame = lru_cache(_FRAME_CACHE_SIZE)(self._label_frame)
        self.get_grey_image = lru_cache(_FRAME_CACHE_SIZE)(_read_grey_image)
        self.get_returns = lru_cache(_SWEEP_CACHE_SIZE)(self._read_returns)

    def list_readable_returns(self, radar_records: list[RadarRecord]) -> list[WorldFrameReturns]:
        """Return the returns of each of `radar_records`, skipping unreadable files."""
        returns = []
        for radar_record in radar_records:
            with suppress(SensorFileError):
                returns.append(self.get_returns(radar_record))
        return returns

    def _load_scene_data(self, scene: Scene) -> SceneData:
        (scene_data,) = self.dataset.drives([scene])
        return scene_data

    def _label_frame(self, scene_data: SceneData, frame: Frame, camera: str) -> LabelledFrame:
        return label_frame(self.dataset, scene_data, frame, camera, self.settings, "always")

    def _read_returns(self, radar_record: RadarRecord) -> WorldFrameReturns:
        sweep = self.dataset.read_sweep(radar_record)
        if not (is_unambiguous := sweep.quality < ReturnQuality.AMBIGUOUS.value).all():
            sweep = select_rows(sweep, np.flatnonzero(is_unambiguous))
        peaks = extract_peaks(radar_record, sweep)[0]
        ground_mps = (
            peaks.doppler_mps + compute_unit_directions(peaks.xyz_m) @ radar_record.local_velocity_mps
        )
        world_m = transform_points(radar_record.world_from_radar, peaks.xyz_m.astype(float))
        contrast_db = peaks.contrast_db + (np.inf if sweep.power is None else 0)
        return WorldFrameReturns(radar_record, world_m, contrast_db, peaks.doppler_mps, ground_mps)

    def _compute_max_speed_mps(self, scene_data: SceneData, radar: str) -> float:
        """Return the maximum relative speed that `radar` reports, in sweeps sampled across the scene."""
        radar_records = scene_data.radar_records[radar]
        returns = self.list_readable_returns(
            radar_records[:: max(len(radar_records) // _SAMPLED_SWEEP_COUNT, 1)]
        )
        return max(
            (
                float(np.nan_to_num(abs(sweep_returns.relative_mps)).max(initial=0))
                for sweep_returns in returns
            ),
            default=0,
        )


def _read_grey_image(camera_record: CameraRecord) -> Image:
    """Return the half-size grey image, blurred so that sensor noise is not measured as contrast."""
    import cv2

    return np.asarray(
        cv2.blur(cv2.cvtColor(read_image(camera_record, half_size=True), cv2.COLOR_RGB2GRAY), (2, 2))
    )


def format_mps(speed_mps: float) -> str:
    return f"{format_speed(speed_mps)} m/s"


def are_speeds_different(first_mps: float, second_mps: float) -> bool:
    """Return whether two speeds differ by more than the absolute plus the relative tolerance."""
    return abs(first_mps - second_mps) > VELOCITY_TOLERANCE_MPS + _RELATIVE_SPEED_TOLERANCE * min(
        abs(first_mps), abs(second_mps)
    )


def is_on_box(boxes: Boxes, box_index: int, world_m: Floats) -> Bools:
    """Return an (N,) mask of the `world_m` points within `BOX_MARGIN_M` of a box's footprint."""
    local_m = (world_m - boxes.centres_m[box_index]) @ boxes.world_from_box[box_index, :3, :2]
    is_inside: Bools = (np.abs(local_m) <= boxes.size_m[box_index, :2] / 2 + BOX_MARGIN_M).all(axis=1)
    return is_inside


def compute_doppler_residuals(returns: WorldFrameReturns, boxes: Boxes, box_index: int) -> Floats:
    """Return each on-box peak's Doppler minus the track's radial velocity at that point, in m/s."""
    boxes = boxes.extrapolate_to(returns.radar_record.timestamp_us)
    is_inside = is_on_box(boxes, box_index, returns.world_m)
    track_mps = compute_box_radial_velocities(
        returns.radar_record, returns.world_m[is_inside], boxes, np.full(is_inside.sum(), box_index)
    )[0]
    residuals_mps = returns.relative_mps[is_inside] - track_mps
    return np.asarray(residuals_mps[np.isfinite(residuals_mps)])


def check_known_wrap(predicted_mps: float, true_mps: float, period_mps: float) -> Finding:
    """Check whether the error is a whole multiple of the radar's known Doppler period."""
    error_mps = predicted_mps - true_mps
    period_count = abs(error_mps) / period_mps
    text = (
        f"{format_mps(predicted_mps)} is off by {period_count:.2f} Doppler periods of {period_mps:.2f} m/s."
    )
    is_period_multiple = (
        period_count > 0.5 and abs(wrap_speed(np.array(error_mps), period_mps)) <= PERIOD_TOLERANCE_MPS
    )
    return Finding("doppler_wrap" if is_period_multiple else None, text)


def check_undeclared_wrap(measured_mps: float, true_mps: float, max_speed_mps: float) -> Finding | None:
    """Detect a Doppler wrap that the dataset does not declare. All speeds are relative.

    A radar that wraps at some speed never reports more, and shifts faster targets by twice that speed.
    """
    limit_mps = max(max_speed_mps, abs(measured_mps))
    shift_mps = (true_mps - measured_mps) * np.sign(true_mps)
    tolerance_mps = VELOCITY_TOLERANCE_MPS + _RELATIVE_SPEED_TOLERANCE * abs(true_mps)
    if min(shift_mps, 2 * abs(true_mps)) < 2 * limit_mps - tolerance_mps or not are_speeds_different(
        measured_mps, true_mps
    ):
        return None
    return Finding(
        "doppler_wrap",
        f"The radar reads {format_mps(measured_mps)} relative where {format_mps(true_mps)} is expected. It "
        f"reports nothing beyond ±{limit_mps:.1f} m/s in this scene, so the Doppler seems to wrap there.",
    )


@dataclass(frozen=True, eq=False)
class QueryPoint:
    """The 3D point of a pixel case, with its labelled frame and radar record."""

    case: Case
    labelled: LabelledFrame
    radar_record: RadarRecord  # of the radar that the label's speed is measured from
    world_m: Floats  # NaN where the pixel has no depth
    box_index: int | None  # the labelled object
    radar_row: int | None  # among the frame's radar labels, if the label is one

    @property
    def source(self) -> str:
        return LabelId.from_string(self.case.id).source

    @property
    def has_position(self) -> bool:
        return bool(np.isfinite(self.world_m).all())

    @property
    def boxes(self) -> Boxes:
        return self.labelled.boxes or NO_BOXES

    @property
    def camera_position_m(self) -> Floats:
        return self.labelled.shot.world_from_camera[:3, 3]

    @property
    def true_mps(self) -> float:
        return float(self.case.truth.get(RADIAL, np.nan))

    @property
    def predicted_mps(self) -> float:
        return float(self.case.predicted.get(RADIAL, np.nan))

    @property
    def ego_radial_mps(self) -> float:
        """The radar's velocity towards the point; NaN if unknown."""
        return self.project_velocity(self.radar_record.velocity_mps)

    @property
    def stationary_mps(self) -> float:
        """The radial velocity of a stationary object at the point, in the velocity frame `Case.target`."""
        return self.to_target_mps(-self.ego_radial_mps)

    def project_velocity(self, velocity_mps: Floats) -> float:
        """Return the component of `velocity_mps` along the ray from the radar to the point."""
        return float(
            compute_radial_speed(
                (self.world_m - self.radar_record.world_from_radar[:3, 3])[None], velocity_mps
            )[0]
        )

    def to_target_mps(self, relative_mps: float) -> float:
        """Convert a relative radial velocity to the velocity frame `Case.target`."""
        return relative_mps + (self.ego_radial_mps if self.case.target == "ground" else 0)

    def to_relative_mps(self, target_mps: float) -> float:
        """Convert a radial velocity in the frame `Case.target` to a relative one."""
        return target_mps - self.to_target_mps(0)

    def compute_track_mps(self, box_index: int) -> float:
        """Return the radial velocity of a box at the point, in the velocity frame `Case.target`."""
        relative_mps, ground_mps = compute_box_radial_velocities(
            self.radar_record, self.world_m[None], self.boxes, np.array([box_index])
        )
        return float((ground_mps if self.case.target == "ground" else relative_mps)[0])


def find_query_point(case: Case, labelled: LabelledFrame) -> QueryPoint:
    """Locate a case in 3D from its box or radar label, or else by casting its pixel's ray."""
    label_id = LabelId.from_string(case.id)
    boxes = labelled.boxes or NO_BOXES
    camera_record = labelled.shot
    radar_record = next(
        (radar_record for radar_record in labelled.radar_records if radar_record.sensor == label_id.radar),
        labelled.radar_records[0],
    )
    if label_id.source == "boxes" and label_id.key in boxes.tracks:
        box_index = boxes.tracks.index(label_id.key)
        return QueryPoint(case, labelled, radar_record, boxes.centres_m[box_index], box_index, None)
    if label_id.source == "radar" and label_id.key in labelled.radar_labels.keys:
        row = labelled.radar_labels.keys.index(label_id.key)
        world_m = labelled.radar_labels.world_m[row]
        return QueryPoint(
            case,
            labelled,
            radar_record,
            world_m,
            find_containing_box(boxes.extrapolate_to(radar_record.timestamp_us), world_m),
            row,
        )
    if case.pixel is None or not camera_record.camera.calibrated:
        return QueryPoint(case, labelled, radar_record, np.full(3, np.nan), None, None)
    camera_position_m = camera_record.world_from_camera[:3, 3]
    ray = (
        camera_record.camera.compute_rays(np.array([case.pixel], float))
        @ camera_record.world_from_camera[:3, :3].T
    )
    depths_m = boxes.compute_entry_distances(camera_position_m, ray)[:, 0]
    if np.isfinite(depths_m).any():
        return QueryPoint(
            case,
            labelled,
            radar_record,
            camera_position_m + ray[0] * depths_m.min(),
            int(depths_m.argmin()),
            None,
        )
    return QueryPoint(
        case, labelled, radar_record, camera_position_m + ray[0] * (case.range_m or np.nan), None, None
    )


def find_containing_box(boxes: Boxes, world_m: Floats) -> int | None:
    """Return the index of the box that contains the point `world_m`, or None."""
    if not len(boxes):
        return None
    nearest_index = int(boxes.compute_footprint_distances(world_m[None]).argmin())
    return nearest_index if is_on_box(boxes, nearest_index, world_m[None])[0] else None


def list_neighbouring_frames(scene_data: SceneData, frame: Frame) -> list[Frame]:
    """Return the frame and its neighbours, in time order."""
    return [
        neighbour
        for neighbour in scene_data.frames
        if abs(neighbour.index - frame.index) <= _MIN_FRAME_RADIUS
        or abs(neighbour.timestamp_us - frame.timestamp_us) <= _TIME_RADIUS_S * 1e6
    ]


def smooth_track(scene_data: SceneData, frame: Frame, track: str) -> tuple[Floats, Floats] | None:
    """Return a track's median-smoothed (3,) world centre and velocity in `frame`; None if it is too short."""
    rows = []
    for neighbour in list_neighbouring_frames(scene_data, frame):
        if (boxes := neighbour.boxes) and track in boxes.tracks:
            box_index = boxes.tracks.index(track)
            velocity_mps = (boxes.velocity_mps if boxes.relative_mps is None else boxes.relative_mps)[
                box_index
            ]
            rows.append(
                [(boxes.timestamp_us - frame.timestamp_us) * 1e-6, *boxes.centres_m[box_index], *velocity_mps]
            )
    observations = np.array(rows).reshape(-1, 7)
    observations = observations[np.isfinite(observations).all(axis=1)]
    if len(observations) < _MIN_OBSERVATIONS:
        return None
    time_offsets_s, centres_m, velocities_mps = np.hsplit(observations, [1, 4])
    velocity_mps = np.median(velocities_mps, axis=0)
    return np.median(centres_m - time_offsets_s * velocity_mps, axis=0), velocity_mps


def smooth_objects(
    scene_data: SceneData, frame: Frame, objects_by_frame: list[list[RadarFrameObject]]
) -> list[RadarFrameObject]:
    """Return a frame's objects smoothed over its neighbours, filling gaps in their tracks."""
    observations: defaultdict[str, dict[int, RadarFrameObject]] = defaultdict(dict)
    for neighbour in list_neighbouring_frames(scene_data, frame):
        for observation in objects_by_frame[neighbour.index]:
            observations[observation.track][neighbour.index] = observation
    annotated_tracks = frame.boxes.tracks if frame.boxes else []
    objects = []
    for track, observations_by_frame in observations.items():
        frame_radius = min(frame.index - min(observations_by_frame), max(observations_by_frame) - frame.index)
        if frame.index not in observations_by_frame and (track in annotated_tracks or frame_radius < 1):
            continue
        # Use a symmetric window, since the range rate of a passing car changes quickly.
        frame_radius = max(frame_radius, _MIN_FRAME_RADIUS)
        window_observations = {
            frame_index: observation
            for frame_index, observation in observations_by_frame.items()
            if abs(frame_index - frame.index) <= frame_radius
        }
        rates_mps = [
            observation.range_rate_mps
            for observation in window_observations.values()
            if np.isfinite(observation.range_rate_mps)
        ]
        smoothed_object = window_observations[
            min(window_observations, key=lambda frame_index: abs(frame_index - frame.index))
        ]
        if len(rates_mps) >= _MIN_OBSERVATIONS:
            ((category, _),) = Counter(
                observation.category for observation in window_observations.values()
            ).most_common(1)
            x_m, y_m = _smooth_position(window_observations, frame.index).tolist()
            smoothed_object = RadarFrameObject(x_m, y_m, float(np.median(rates_mps)), category, track)
        objects.append(smoothed_object)
    return objects


def _smooth_position(observations: dict[int, RadarFrameObject], frame_index: int) -> Floats:
    """Return the (2,) position at frame `frame_index` on a median-slope line through `observations`."""
    frame_offsets = np.array(list(observations))[:, None] - frame_index
    positions_m = np.array([(observation.x_m, observation.y_m) for observation in observations.values()])
    step_m = np.median(np.diff(positions_m, axis=0) / np.diff(frame_offsets, axis=0), axis=0)
    return np.asarray(np.median(positions_m - frame_offsets * step_m, axis=0))
