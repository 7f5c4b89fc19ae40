"""Reading every sweep of a scene, and selecting the returns that are tracked and labelled."""

from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from dopplerlens.core.datasets.availability import require_available
from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import (
    RadarRecord,
    RadarSweep,
    ReturnQuality,
    SceneData,
    build_sweep,
    compute_strength_db,
    concatenate_sweeps,
    select_strongest,
)
from dopplerlens.core.radar.detections import Returns, SweepPoses
from dopplerlens.core.radar.peaks import MAX_SPARSE_RETURN_COUNT, RadarPeaks, extract_peaks
from dopplerlens.core.utils.arrays import Ints, select_rows
from dopplerlens.core.utils.errors import SensorFileError

MAX_LABELLED_RETURNS = 3000  # per sweep; the weaker returns are mostly sidelobes and noise
_MIN_RANGE_M, _MAX_RANGE_M = 0.3, 1000.0
_MAX_RADIAL_MPS = 200.0

SweepKey = tuple[str, int]  # a radar and a timestamp


class SceneReturns(NamedTuple):
    """The selected returns of a scene's readable sweeps, by radar and then by time."""

    records: list[RadarRecord]
    counts: Ints  # of each sweep's returns
    row_index: Ints  # of each return, in its file
    sweep: RadarSweep  # all returns, concatenated
    peaks: list[RadarPeaks]  # of each sweep if the Doppler wraps; otherwise empty
    errors: dict[SweepKey, SensorFileError]  # of the unreadable sweeps


def get_sweep_key(radar_record: RadarRecord) -> SweepKey:
    return radar_record.sensor, radar_record.timestamp_us


def select_labelled_rows(sweep: RadarSweep) -> Ints:
    """Return the rows of the `MAX_LABELLED_RETURNS` strongest returns."""
    if len(sweep.xyz_m) <= MAX_LABELLED_RETURNS:
        return np.arange(len(sweep.xyz_m))
    return select_strongest(compute_strength_db(sweep), MAX_LABELLED_RETURNS)


def read_scene_returns(dataset: Dataset, scene_data: SceneData) -> SceneReturns:
    """Read the sweeps of every radar in `scene_data`. A dense sweep with wrapped Doppler gives its peaks."""
    records: list[RadarRecord] = []
    counts: list[int] = []
    rows = [np.zeros(0, int)]
    sweeps: list[RadarSweep] = []
    peaks: list[RadarPeaks] = []
    errors: dict[SweepKey, SensorFileError] = {}
    # Only readers for which a batch is faster implement `read_sweep_batch`.
    read_batch = getattr(dataset, "read_sweep_batch", lambda _: None)
    for history in filter(None, map(scene_data.radar_records.get, dataset.radars)):
        if (batch := read_batch(history)) and batch.counts.max() <= MAX_LABELLED_RETURNS:
            records += history
            counts += batch.counts.tolist()
            rows.append(
                np.arange(batch.counts.sum()) - (batch.counts.cumsum() - batch.counts).repeat(batch.counts)
            )
            sweeps.append(batch.sweep)
            continue
        for record in history:
            try:
                sweep = dataset.read_sweep(record)
            except SensorFileError as error:
                errors[get_sweep_key(record)] = error.with_traceback(None)
                continue
            if not dataset.has_unambiguous_doppler:
                peaks.append(extract_peaks(record, sweep)[0])
            row_index, sweep = _select_returns(sweep, peaks[-1] if peaks else None)
            if sweep.power is not None:  # another radar may have a cross-section instead
                sweep = structs.replace(sweep, rcs_dbsm=compute_strength_db(sweep), power=None)
            records.append(record)
            counts.append(len(row_index))
            rows.append(row_index)
            sweeps.append(sweep)
    if errors:
        require_available(dataset.root)
    return SceneReturns(
        records, np.array(counts, int), np.concatenate(rows), concatenate_sweeps(sweeps), peaks, errors
    )


def _select_returns(sweep: RadarSweep, peaks: RadarPeaks | None) -> tuple[Ints, RadarSweep]:
    """Return the rows of `sweep` to track, and their values."""
    if peaks and peaks.row_indices is not None and len(sweep.xyz_m) > MAX_SPARSE_RETURN_COUNT:
        return peaks.row_indices, build_sweep(
            peaks.xyz_m, rcs_dbsm=peaks.strength_db, wrapped_mps=peaks.doppler_mps
        )
    rows = select_labelled_rows(sweep)
    if len(rows) < len(sweep.xyz_m):
        sweep = select_rows(sweep, rows)
    return rows, sweep


def select_usable_returns(
    sweep: RadarSweep, counts: Ints, poses: SweepPoses, period_mps: float | None
) -> tuple[Returns, Ints]:
    """Select the returns of `sweep` with a valid position and a known radar motion, and their indices."""
    relative_mps = sweep.radial_relative_mps if sweep.wrapped_mps is None else sweep.wrapped_mps
    sweep_index = np.arange(len(counts)).repeat(counts)
    range_m2 = np.einsum("ij,ij->i", sweep.xyz_m, sweep.xyz_m)
    has_doppler = np.abs(relative_mps) < _MAX_RADIAL_MPS
    has_motion = np.isfinite(poses.velocity_mps).all(axis=1)[sweep_index] | (
        np.abs(sweep.radial_ground_mps) < _MAX_RADIAL_MPS
    )
    usable_indices = np.flatnonzero(
        (sweep.quality != ReturnQuality.INVALID.value)
        & (range_m2 > _MIN_RANGE_M**2)
        & (range_m2 < _MAX_RANGE_M**2)
        & (has_doppler | bool(period_mps))
        & has_motion
        & np.isfinite(poses.tracking_from_radar).all(axis=(1, 2))[sweep_index]
    )
    is_ambiguous = ~has_doppler if period_mps else sweep.quality == ReturnQuality.AMBIGUOUS.value
    columns: tuple[Any, ...] = (
        sweep.xyz_m,
        relative_mps,
        sweep.radial_ground_mps,
        compute_strength_db(sweep),
        is_ambiguous,
    )
    return Returns(
        np.bincount(sweep_index[usable_indices], minlength=len(counts)),
        *(column.take(usable_indices, axis=0) for column in columns),
    ), usable_indices
