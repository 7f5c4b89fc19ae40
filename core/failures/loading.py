"""Find a project's scored runs, and load one as `Results`, optionally paired with a second run.

Loading groups similar questions into events, so that a failure over consecutive frames is one case.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import duckdb
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.evaluation.predictions import PREDICTIONS_FILE, is_scene_predictions, read_metadata
from dopplerlens.core.evaluation.tasks import RADIAL
from dopplerlens.core.evaluation.text import format_caveats
from dopplerlens.core.failures.corrections import apply_corrections
from dopplerlens.core.failures.prediction_rows import list_label_sources, read_pixel_rows, read_scene_rows
from dopplerlens.core.failures.results import OTHER, CameraFrame, Results
from dopplerlens.core.failures.run_reports import read_any_scores
from dopplerlens.core.geometry.velocity import MOVING_THRESHOLD_MPS
from dopplerlens.core.jobs.records import list_runs, read_job
from dopplerlens.core.project import Project
from dopplerlens.core.questions.records import TARGET_TEXTS
from dopplerlens.core.utils.arrays import Floats, Ints
from dopplerlens.core.utils.database import PARQUET_ERRORS, build_file_source, connect, make_parquet_error
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import expand_user_path
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.core.verdicts.schema import STALE_TOLERANCE_PX

# Questions form one event if their cells touch in a grid over time, image column and log range.
_CELL_DURATION_S = 1.0
_CELL_COLUMNS = 20  # across the image width
_CELL_RANGE_RATIO = 1.4  # of a cell's far range to its near range
_GRID_SIZE = _CELL_COLUMNS + 2  # cells per spatial axis, with one padding cell on each side

_DEFAULT_WIDTH_PX = 1600  # of a camera that the first scene lacks


def join_results(results: Results, other: Results) -> Results:
    """Return `results` with `other` as a reference, restricted to the questions that both have.

    Both are scored against this run's labels, which must not have been corrected yet.
    """
    run_names = f"{results.metadata.name} and {other.metadata.name}"
    if results.kind != other.kind:
        raise UserError(f"{run_names} answer different questions: one about pixels, and one about scenes.")
    if results.metadata.target != other.metadata.target:
        velocity_frames = " and ".join(
            TARGET_TEXTS[run_results.metadata.target] for run_results in (results, other)
        )
        raise UserError(f"{run_names} answer with different velocities: {velocity_frames}.")
    other_rows = results.ids.match_rows(other.ids)
    is_shared = (other_rows >= 0) & ~(
        np.abs(results.uv - other.uv[:, other_rows]).max(axis=0) > STALE_TOLERANCE_PX
    )
    if not is_shared.any():
        raise UserError(f"{run_names} share no question. Evaluate both on scenes that neither trained on.")
    fields = {
        name: replace(
            arrays,
            truth=np.where(is_shared, arrays.truth, np.nan),
            references={**arrays.references, OTHER: other.fields[name].predicted[other_rows]},
        )
        for name, arrays in results.fields.items()
        if name in other.fields
    }
    other_caveats = [
        f"{other.metadata.name}: {text}" for text in other.caveats if text not in results.caveats
    ]
    joined = replace(
        results, fields=fields, other_metadata=other.metadata, caveats=[*results.caveats, *other_caveats]
    )
    if not joined.tasks:
        raise UserError(f"{run_names} answer no task in common.")
    return joined


def find_events(results: Results, field: str) -> Ints:
    """Return each question's event number.

    An event's questions are all correct or all wrong, belong to one track and are close in time. Questions
    without a track must also be close in the image and in range, and have the same direction of motion.
    """
    camera_frames = results.camera_frames
    is_wrong = results.fields[field].is_wrong
    time_cells = (
        np.array([camera_frame.time_s / _CELL_DURATION_S for camera_frame in camera_frames], np.int64) + 1
    )
    _, camera_indices = np.unique(
        [f"{camera_frame.scene_index} {camera_frame.camera}" for camera_frame in camera_frames],
        return_inverse=True,
    )
    widths_px = np.array([camera_frame.width_px for camera_frame in camera_frames])
    camera_count = camera_indices.max() + 1
    time_cell_count = time_cells.max() + 2
    row_events = np.empty(len(results.camera_frame_indices), np.int32)
    first_cells = []
    event_count = 0
    for rows in results.iter_blocks():
        camera_frame = results.camera_frame_indices[rows]
        track = results.track_numbers[rows].astype(np.int64)
        u = results.uv[0, rows]
        is_untracked_pixel = (track == 0) & ~np.isnan(u)
        column = _to_cell_indices(u / widths_px[camera_frame] * _CELL_COLUMNS) * is_untracked_pixel
        range_bin = (
            _to_cell_indices(np.log(np.maximum(results.range_m[rows], 1)) / np.log(_CELL_RANGE_RATIO))
            * is_untracked_pixel
        )
        direction = 0  # 1 for an approaching mover, and 2 for a receding one
        if RADIAL in results.fields:
            is_receding = results.fields[RADIAL].truth[rows] > 0
            direction = (
                (results.speed_mps[rows] > MOVING_THRESHOLD_MPS) * (1 + is_receding) * is_untracked_pixel
            )
        # Mixed-radix keys: the cells of one group differ only in the last three digits.
        group_key = ((track * camera_count + camera_indices[camera_frame]) * 3 + direction) * 2 + is_wrong[
            rows
        ]
        keys = (
            (group_key * time_cell_count + time_cells[camera_frame]) * _GRID_SIZE + column
        ) * _GRID_SIZE + range_bin
        cells, row_cells = np.unique(keys, return_inverse=True)
        components = _label_connected_cells(cells)
        row_events[rows] = event_count + components[row_cells]
        first_cells.append(cells[np.unique(components, return_index=True)[1]])
        event_count += len(first_cells[-1])
    # Numbered by their first cells, so that the order of equal cases does not depend on the blocks.
    event_numbers = np.empty(event_count, np.int32)
    event_numbers[np.argsort(np.concatenate(first_cells))] = np.arange(event_count)
    return event_numbers[row_events]


def _to_cell_indices(values: Floats) -> Ints:
    """Return the grid index of each of `values`, clipped so that the padding cells stay empty."""
    return np.nan_to_num(values).clip(0, _GRID_SIZE - 3).astype(np.int64) + 1


def _label_connected_cells(cells: Ints) -> Ints:
    """Return the connected component of each of the sorted `cells`, with 26-connectivity."""
    key_offsets = (
        (time * _GRID_SIZE + column) * _GRID_SIZE + range_bin
        for time, column, range_bin in product((-1, 0, 1), repeat=3)
    )
    pairs = []
    for key_offset in (key_offset for key_offset in key_offsets if key_offset > 0):
        neighbours = cells.searchsorted(cells + key_offset).clip(max=len(cells) - 1)
        adjacent = np.flatnonzero(cells[neighbours] == cells + key_offset)
        pairs.append((adjacent, neighbours[adjacent]))
    edges = np.concatenate(pairs, axis=1)
    graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(len(cells), len(cells)))
    components: Ints = connected_components(graph, directed=False)[1]
    return components


def list_scored_runs(project: Project) -> list[Path]:
    """Return the runs of this project that have predictions, the newest first."""
    runs = {run.resolve() for run in (project.folder / "runs").glob("[!.]*")}
    for run in list_runs():
        with suppress(UserError):
            if read_job(run).is_in_project(project.folder):
                runs.add(run)
    modified_times = {
        run: (run / PREDICTIONS_FILE).stat().st_mtime for run in runs if (run / PREDICTIONS_FILE).is_file()
    }
    return sorted(modified_times, key=modified_times.__getitem__, reverse=True)


def read_scored_scenes(run: Path) -> dict[str, str]:
    """Return the names of the scenes that a run has predictions on, by id."""
    query = f"SELECT DISTINCT scene_id, scene FROM {build_file_source(run / PREDICTIONS_FILE)}"
    try:
        with connect() as database:
            return dict(database.execute(query).fetchall())
    except duckdb.Error as error:
        raise make_parquet_error(run / PREDICTIONS_FILE) from error


def open_results(
    project: Project,
    run: Path | str,
    view: str | None = None,
    progress: Progress = ignore_progress,
    other: Path | None = None,
) -> Results:
    """Load a run's predictions under the current verdicts, paired with those of `other` if set.

    `view` is a label source or a prediction path, as in `Choice`.
    """
    run = expand_user_path(run).resolve()
    other = other and expand_user_path(other).resolve()
    if other and not view:
        view = _find_shared_label_source(run, other)
    results = _read_results(project, run, view, progress)
    progress("Finding events", 0.7)
    results = replace(results, events={field: find_events(results, field) for field in results.fields})
    if other:
        results = join_results(results, _read_results(project, other, view, progress))
    return apply_corrections(results, project.verdicts)


def _find_shared_label_source(run: Path, other: Path) -> str | None:
    """Return a label source of both runs if possible; the `radar` model is scored only against boxes.

    Return None for scene runs, and for unreadable files, which `_read_results` then reports.
    """
    with connect() as database, suppress(*PARQUET_ERRORS, IndexError):
        sources = list_label_sources(database, run)
        other_sources = list_label_sources(database, other)
        return other_sources[0] if other_sources[0] in sources else sources[0]
    return None


def _read_results(project: Project, run: Path, view: str | None, progress: Progress) -> Results:
    if not (run / PREDICTIONS_FILE).is_file():
        raise UserError(f"{run} has no predictions. Choose a finished training run or evaluation.")
    progress("Reading predictions", 0)
    with connect() as database:
        metadata = read_metadata(database, run)
        is_scene = is_scene_predictions(run / PREDICTIONS_FILE)
        scenes = _find_scored_scenes(project, run)
        locate_frames = partial(_build_camera_frames, project.dataset, scenes)
        try:
            row_fields = (
                read_scene_rows(project, run, view, locate_frames, progress)
                if is_scene
                else read_pixel_rows(database, run, metadata, view, locate_frames)
            )
        except duckdb.Error as error:
            raise make_parquet_error(run / PREDICTIONS_FILE) from error
    results = Results(
        run=run,
        metadata=metadata,
        kind="scene" if is_scene else "pixel",
        caveats=format_caveats(read_any_scores(run)),
        scenes=scenes,
        **row_fields,
    )
    if not results.tasks:
        raise UserError(f"{run.name} answers no task that these labels can score. Choose another run.")
    return results


def _find_scored_scenes(project: Project, run: Path) -> list[Scene]:
    scene_names = read_scored_scenes(run)
    scenes = [scene for scene in project.dataset.scenes if scene.id in scene_names]
    if missing_scene_ids := scene_names.keys() - {scene.id for scene in scenes}:
        raise UserError(
            f"{run.name} was scored on {scene_names[min(missing_scene_ids)]}, which this dataset lacks. "
            "Open the dataset that it was scored on, or evaluate the model on this one."
        )
    return scenes


def _build_camera_frames(
    dataset: Dataset, scenes: Sequence[Scene], frame_camera_pairs: Sequence[tuple[str, str]]
) -> list[CameraFrame]:
    """Return a `CameraFrame` for each frame id and camera.

    The frame period and image widths come from the first scene, since loading all scenes takes seconds.
    """
    frame_camera_pairs = [(frame, camera or dataset.cameras[0]) for frame, camera in frame_camera_pairs]
    (scene_data,) = dataset.drives(scenes[:1], {camera for _, camera in frame_camera_pairs}, boxes=False)
    frame_period_s = (
        (scene_data.frames[-1].timestamp_us - scene_data.frames[0].timestamp_us)
        * 1e-6
        / max(len(scene_data.frames) - 1, 1)
    )
    widths_px = {
        camera: camera_records[0].camera.width
        for camera, camera_records in scene_data.camera_records.items()
        if camera_records
    }
    scene_indices = {scene.id: index for index, scene in enumerate(scenes)}
    camera_frames = []
    for frame, camera in frame_camera_pairs:
        scene, frame_index = dataset.find_frame(frame)
        if scene.id not in scene_indices:
            raise UserError(f"Frame {frame} now belongs to {scene.name}. Evaluate the model again.")
        camera_frames.append(
            CameraFrame(
                scene_indices[scene.id],
                frame,
                frame_index,
                frame_index * frame_period_s,
                camera,
                widths_px.get(camera, _DEFAULT_WIDTH_PX),
            )
        )
    return camera_frames
