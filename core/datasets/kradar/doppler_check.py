"""Infer a download's Doppler encoding by comparing it with the range rates of its tracks."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from dopplerlens.core.datasets.kradar.calibration import read_radar_extrinsics
from dopplerlens.core.datasets.kradar.discovery import DOPPLER_CUBE
from dopplerlens.core.datasets.kradar.index import Table
from dopplerlens.core.datasets.kradar.radar_files import PERIOD_MPS, TENSOR_PRODUCTS, Points, read_product
from dopplerlens.core.datasets.kradar.sequences import RADAR, Recording
from dopplerlens.core.geometry.velocity import wrap_speed
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.errors import SensorFileError
from dopplerlens.core.utils.files import compute_digest, get_or_build_cache_entry
from dopplerlens.core.utils.progress import Progress

DEFAULT_ENCODING = "+rate + half a period"
# stored = wrap(sign × range rate + offset × period)
DOPPLER_ENCODINGS = {
    DEFAULT_ENCODING: (1, 0.5),
    "-rate": (-1, 0.0),
    "-rate + half a period": (-1, 0.5),
    "+rate": (1, 0.0),
}
_FORMAT = 1
_SAMPLED_SEQUENCE_COUNT = 12
_SAMPLED_FRAME_COUNT = 60
_SAMPLED_TENSOR_FRAME_COUNT = 12
_MIN_BOX_COUNT = 30
_ACCEPT_ERROR_MPS = 0.5
_REJECT_ERROR_MPS = 0.7
_MIN_ERROR_GAP_MPS = 0.25  # chance level: 0.97
_DIFFERENCE_FRAMES = 2  # frames on each side that give a range rate
_MAX_RANGE_RATE_MPS = 12.0  # beyond this, the ends of a box differ too much in range rate
_MARGIN_MPS = 0.3
_MAX_RETURNS_PER_BOX = 10


class DopplerCheck(msgspec.Struct, frozen=True):
    verdict: Literal["confirmed", "differs", "unconfirmed", "no fit"]
    decoded_as: str | None
    boxes: int  # the number of boxes compared. The field names are keys of `info --json`.
    median_error_mps: dict[str, float]

    def format_message(self) -> str:
        errors = ", ".join(f"{name} {error:.2f}" for name, error in self.median_error_mps.items())
        evidence = f"median error in m/s over {self.boxes} boxes: {errors}" if errors else "no usable boxes"
        return {
            "confirmed": f"Doppler is decoded as {DEFAULT_ENCODING}, which the tracks confirm ({evidence}).",
            "differs": f"Doppler is decoded as {self.decoded_as}, which fits the tracks better than "
            f"the usual {DEFAULT_ENCODING} ({evidence}).",
            "unconfirmed": (
                f"Doppler is decoded as {DEFAULT_ENCODING}, which the tracks cannot confirm ({evidence})."
            ),
            "no fit": f"No Doppler is given, since no decoding fits the tracks ({evidence}). "
            "Check that the radar files and the labels are of the same sequences.",
        }[self.verdict]


def decode_doppler(stored_mps: Floats, encoding: str) -> Floats:
    """Return the range rate modulo the period."""
    sign, offset = DOPPLER_ENCODINGS[encoding]
    return wrap_speed(sign * (stored_mps - offset * PERIOD_MPS), PERIOD_MPS)


def infer_doppler_encoding(stored_mps: Floats, rates_mps: Floats) -> DopplerCheck:
    """Select the encoding whose decoded `stored_mps` best matches the range rates `rates_mps`."""
    errors = {
        name: round(
            float(np.median(np.abs(wrap_speed(decode_doppler(stored_mps, name) - rates_mps, PERIOD_MPS)))), 3
        )
        for name in DOPPLER_ENCODINGS
        if len(rates_mps)
    }
    if (box_count := len(rates_mps)) >= _MIN_BOX_COUNT:
        best, second, *_ = sorted(errors, key=errors.__getitem__)
        if errors[best] > _REJECT_ERROR_MPS:
            return DopplerCheck("no fit", None, box_count, errors)
        if errors[best] <= min(_ACCEPT_ERROR_MPS, errors[second] - _MIN_ERROR_GAP_MPS):
            return DopplerCheck(
                "confirmed" if best == DEFAULT_ENCODING else "differs", best, box_count, errors
            )
        if errors[DEFAULT_ENCODING] > max(_REJECT_ERROR_MPS, errors[best] + _MIN_ERROR_GAP_MPS):
            return DopplerCheck("no fit", None, box_count, errors)
    return DopplerCheck("unconfirmed", DEFAULT_ENCODING, box_count, errors)


def check_doppler(
    recordings: Sequence[Recording], cache_directory: Path, progress: Progress
) -> DopplerCheck | None:
    """Return the cached check of a sample of `recordings`; None if no radar product has Doppler."""
    usable_recordings = [recording for recording in recordings if recording.has_doppler]
    usable_recordings = [
        recording
        for recording in usable_recordings
        if recording.file_groups[RADAR].kind not in TENSOR_PRODUCTS
    ] or usable_recordings
    if not usable_recordings:
        return None
    sampled_recordings = usable_recordings[:: -(-len(usable_recordings) // _SAMPLED_SEQUENCE_COUNT)]
    frames_per_sequence = (
        _SAMPLED_TENSOR_FRAME_COUNT
        if sampled_recordings[0].file_groups[RADAR].kind in TENSOR_PRODUCTS
        else _SAMPLED_FRAME_COUNT
    ) // len(sampled_recordings)

    def write_check(output_directory: Path) -> None:
        pairs: list[tuple[float, float]] = []
        for index, recording in enumerate(sampled_recordings):
            progress("Checking Doppler", index / len(sampled_recordings))
            pairs += _sample_doppler_pairs(recording, frames_per_sequence, cache_directory)
        (output_directory / "check.json").write_bytes(
            msgspec.json.encode(infer_doppler_encoding(*np.reshape(pairs, (-1, 2)).T))
        )

    state = [
        (recording.labels.index.name, recording.hash_files([RADAR, DOPPLER_CUBE, "radar offset"]))
        for recording in sampled_recordings
    ]
    directory = get_or_build_cache_entry(
        cache_directory / "doppler", compute_digest((_FORMAT, state)), write_check
    )
    return msgspec.json.decode((directory / "check.json").read_bytes(), type=DopplerCheck)


def _sample_doppler_pairs(
    recording: Recording, max_frames: int, cache_directory: Path
) -> Iterator[tuple[float, float]]:
    """Yield (stored Doppler, range rate) per box, from the frames with the most informative boxes."""
    frames = recording.labels.load_frames()
    (boxes, _, _) = recording.labels.load_boxes()
    product = recording.file_groups[RADAR]
    boxes["box"][:, :3] -= read_radar_extrinsics(recording.file_groups.get("radar offset"), [])[:3, 3]
    rates_mps = _compute_range_rates_mps(boxes, recording.get_clock_us(frames)[boxes["frame"]] * 1e-6)
    # Near a multiple of half the period, the sign is ambiguous and the published Doppler is biased.
    is_informative = np.abs(wrap_speed(rates_mps, PERIOD_MPS / 2)) > _MARGIN_MPS
    x_m, y_m = boxes["box"][:, :2].T
    is_informative &= (np.abs(y_m) < x_m) & (x_m < 80) & (boxes["visible"] | ~boxes["visible"].any())
    file_names = product.list_file_names()
    counts = np.bincount(boxes["frame"][is_informative], minlength=len(frames))
    counts *= [product.get_file_name(index) in file_names for index in frames["radar"].tolist()]
    for segment in np.array_split(np.flatnonzero(counts), max_frames):
        if not len(segment):
            continue
        frame = segment[counts[segment].argmax()]
        with suppress(SensorFileError):
            (path,) = product.get_file_paths([frames["radar"][frame]])
            points = read_product(path, recording.file_groups.get(DOPPLER_CUBE), cache_directory)
            for row in np.flatnonzero(is_informative & (boxes["frame"] == frame)):
                if (stored_mps := _compute_box_doppler_mps(points, boxes["box"][row])) is not None:
                    yield stored_mps, rates_mps[row]


def _compute_range_rates_mps(boxes: Table, times_s: Floats) -> Floats:
    """Return each box's range rate; NaN unless it is low and nearly constant around that frame."""
    range_m = np.linalg.norm(boxes["box"][:, :3], axis=1)
    rates_mps = np.full(len(boxes), np.nan)
    indices = np.arange(_DIFFERENCE_FRAMES, len(boxes) - _DIFFERENCE_FRAMES)
    indices = indices[
        boxes["track"][indices - _DIFFERENCE_FRAMES] == boxes["track"][indices + _DIFFERENCE_FRAMES]
    ]
    backward_mps, forward_mps = (
        (range_m[indices + offset] - range_m[indices]) / (times_s[indices + offset] - times_s[indices])
        for offset in (-_DIFFERENCE_FRAMES, _DIFFERENCE_FRAMES)
    )
    is_steady = (np.abs(forward_mps - backward_mps) < 1) & (np.abs(forward_mps) < _MAX_RANGE_RATE_MPS)
    rates_mps[indices[is_steady]] = (backward_mps + forward_mps)[is_steady] / 2
    return rates_mps


def _compute_box_doppler_mps(points: Points, box: Floats) -> float | None:
    """Return the circular mean Doppler of the strongest returns within 0.3 m of `box`, or None."""
    if points.stored_mps is None:
        return None
    candidate_indices = np.flatnonzero(np.abs(points.xyz_m[:, 0] - box[0]) < np.hypot(*box[4:6]) + 1)
    x_m, y_m, z_m = (points.xyz_m[candidate_indices] - box[:3]).T
    cos = np.cos(np.radians(box[3]))
    sin = np.sin(np.radians(box[3]))
    local_m = np.column_stack([cos * x_m + sin * y_m, cos * y_m - sin * x_m, z_m])
    box_indices = candidate_indices[
        (np.abs(local_m) < np.abs(box[4:]) + 0.3).all(axis=1)
        & np.isfinite(points.stored_mps[candidate_indices])
    ]
    if len(box_indices) < 2:
        return None
    cycles = (
        points.stored_mps[box_indices[np.argsort(points.power[box_indices])[-_MAX_RETURNS_PER_BOX:]]]
        / PERIOD_MPS
    )
    return float(np.angle(np.exp(2j * np.pi * cycles).sum())) / (2 * np.pi) * PERIOD_MPS
