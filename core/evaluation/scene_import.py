"""Import of external scene predictions: a table with a row per frame, or a run's predictions file.

They are scored against the tracks, under the current verdicts. No sensor file is read.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from math import isnan
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from dopplerlens.core.datasets.protocol import Dataset, get_primary_radar
from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.evaluation.model_card import ModelCard
from dopplerlens.core.evaluation.predictions import (
    ANSWER_COLUMNS,
    PredictionMetadata,
    find_metadata,
    is_scene_predictions,
)
from dopplerlens.core.evaluation.scene_predictions import (
    PREDICTION_PATHS,
    AnsweredWindow,
    get_target_positions,
    read_proposals,
    read_scene_predictions,
)
from dopplerlens.core.evaluation.scene_scoring import score_scenes, select_scene_caveats
from dopplerlens.core.evaluation.scores import SceneScores
from dopplerlens.core.labels.records import SOURCES
from dopplerlens.core.project import Project
from dopplerlens.core.scenes.labels import (
    SceneWindow,
    label_scene_windows,
    list_radar_frame_objects,
    require_tracks,
)
from dopplerlens.core.scenes.ontology import (
    CLASSES,
    COUNT,
    FIELDS,
    NONE,
    VELOCITY,
    AnswerValue,
    format_scene_answer,
)
from dopplerlens.core.scenes.predictions import DIRECT, RULES
from dopplerlens.core.snapshots.radar_builder import select_kept_answers
from dopplerlens.core.utils.arrays import Floats
from dopplerlens.core.utils.database import check_parquet, connect, is_parquet
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import compute_digest
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.core.utils.sheets import is_blank
from dopplerlens.core.utils.tables import (
    Column,
    DuplicateCheck,
    Schema,
    locate_frames,
    open_table,
    parse_frame_id,
)
from dopplerlens.core.verdicts.scene_answers import check_answer, parse_scene_answer, review_window

_SCENE_ONLY_COLUMNS = {*FIELDS} - {*ANSWER_COLUMNS, "category"}  # a pixel's object may have a category too
_PIXEL_ONLY_COLUMNS = {*ANSWER_COLUMNS, "u", "v"} - {*FIELDS}
_PIXEL_ID_PREFIXES = tuple(f"{source}:" for source in SOURCES)


class ScenePredictionRow(NamedTuple):
    row_number: int
    frame: str  # as spelled in the file
    answers: dict[str, dict[str, AnswerValue]]  # by prediction path, and then by field
    proposals: Floats | None = None


@dataclass(frozen=True)
class ImportedScenePredictions:
    path: Path
    fields: tuple[str, ...]  # those with a column. A blank cell is wrong; a missing column is not scored.
    rows: list[ScenePredictionRow]
    metadata: PredictionMetadata | None = None  # if Dopplerlens wrote the file


def _parse_answer(field: str, cell: str) -> AnswerValue | None:
    """Return the predicted value, or `None` for no answer. A blank velocity means that nothing moves."""
    if (word := cell.lower()) != NONE and (is_blank(word) or word == "unknown"):
        return NONE if field == VELOCITY else None
    value = parse_scene_answer(field, cell)
    # Unlike a reviewer, a model may give the count 3+, or a velocity below the threshold for a mover.
    if field == VELOCITY or (field, value) == (COUNT, CLASSES[COUNT][-1]):
        return value
    check_answer(field, value)
    return format_scene_answer(field, value)


_SCHEMA = Schema(
    [
        Column("frame", parse_frame_id, required=True),
        *(Column(field, partial(_parse_answer, field)) for field in FIELDS),
    ]
)


def is_scene_table(path: Path) -> bool:
    """Return whether `path` has scene predictions, as opposed to pixel predictions.

    Both may have only the columns id, frame, motion and a velocity. The first row's id then decides.
    """
    if is_parquet(path) and is_scene_predictions(path):
        return True
    try:
        table = open_table(path, _SCHEMA, sorted(_SCENE_ONLY_COLUMNS))
    except UserError:  # `read_pixel_table` reports the cause
        return False
    columns = set(table.columns)
    if columns & (_SCENE_ONLY_COLUMNS | _PIXEL_ONLY_COLUMNS):
        return bool(columns & _SCENE_ONLY_COLUMNS)
    text_schema = Schema([Column(name, required=name == "frame") for name in columns if name])
    first_row = next(table.read_rows(text_schema), None)
    return not (first_row and first_row.cells.get("id", "").lower().startswith(_PIXEL_ID_PREFIXES))


def read_scene_table(path: Path) -> ImportedScenePredictions:
    """Read all scene predictions in `path`, or raise a `UserError` that names the invalid row."""
    if is_parquet(path) and is_scene_predictions(path):
        return _read_run_predictions(path)
    table = open_table(path, _SCHEMA)
    fields = tuple(field for field in FIELDS if field in table.columns)
    if not fields:
        raise UserError(f"{path.name} needs the column frame, and one or more of {', '.join(FIELDS)}.")
    rows = []
    for row_number, cells in table.read_rows(_SCHEMA):
        answers = {field: cells[field] for field in fields if cells[field] is not None}
        rows.append(ScenePredictionRow(row_number, cells["frame"], {DIRECT: answers}))
    return ImportedScenePredictions(path, fields, rows)


def _read_run_predictions(path: Path) -> ImportedScenePredictions:
    with connect() as database:
        check_parquet(database, path)
        metadata = find_metadata(database, path)
    windows = read_scene_predictions(path)
    proposals = read_proposals(path)
    columns = {name: column.tolist() for name, column in windows.columns.items()}

    def decode_answers(predictor: str, index: int) -> dict[str, AnswerValue]:
        codes = {field: columns[f"{predictor}_{field}"][index] for field in CLASSES}
        velocity_mps = columns[f"{predictor}_{VELOCITY}"][index]
        classes: dict[str, AnswerValue] = {
            field: CLASSES[field][code] for field, code in codes.items() if code >= 0
        }
        return classes if isnan(velocity_mps) else classes | {VELOCITY: velocity_mps}

    rows = [
        ScenePredictionRow(
            index + 1,
            frame,
            {
                predictor: decode_answers(predictor, index)
                for predictor in PREDICTION_PATHS
                if columns[f"has_{predictor}"][index]
            },
            proposals.get(frame),
        )
        for index, frame in enumerate(columns["frame"])
    ]
    predicted_fields = {field for row in rows for field in row.answers.get(DIRECT, ())}
    return ImportedScenePredictions(
        path, tuple(filter(predicted_fields.__contains__, FIELDS)), rows, metadata
    )


_EMPTY_PREDICTION = ScenePredictionRow(0, "", {DIRECT: {}})


def score_imported_scenes(
    project: Project,
    imported: ImportedScenePredictions,
    name: str,
    card: ModelCard | None,
    scenes: Mapping[Scene, frozenset[str] | None],
    left_out: Mapping[str, int],
    run: Path,
    progress: Progress = ignore_progress,
) -> SceneScores:
    """Score every window of `scenes` (from the scene selection), including unanswered ones."""
    dataset = project.dataset
    verdicts = project.verdicts.get_source_verdicts("scene")
    excluded_counts = Counter(left_out)
    windows = []
    require_tracks(dataset)
    unmatched_rows = _index_by_frame(dataset, imported, excluded_counts)
    radar = get_primary_radar(dataset)
    located_count = len(unmatched_rows)
    for scene_index, scene_data in enumerate(dataset.drives(list(scenes), [radar])):
        progress("Answering scene questions", scene_index / len(scenes))
        frames = scenes[scene_data.scene]
        for index, (window, objects) in enumerate(
            zip(
                label_scene_windows(scene_data, radar),
                list_radar_frame_objects(scene_data, radar),
                strict=True,
            )
        ):
            if isinstance(window, SceneWindow) and (frames is None or window.frame in frames):
                prediction = unmatched_rows.pop((scene_data.scene, index), _EMPTY_PREDICTION)
                truth = select_kept_answers(review_window(window, verdicts), excluded_counts)
                windows.append(
                    AnsweredWindow(
                        scene_data.scene,
                        window.frame,
                        truth,
                        prediction.answers,
                        get_target_positions(objects),
                        prediction.proposals,
                    )
                )
    if windows and len(unmatched_rows) == located_count:
        raise UserError(
            f"No frame in {imported.path.name} ends a window in the scenes to score. Choose its scenes with "
            f"--split, and write frames as `dopplerlens label --kind scene` does, like {windows[0].frame}."
        )
    if any(RULES not in window.answers for window in windows):  # a partial baseline would score low
        windows = [structs.replace(window, answers=_drop_rules_answers(window.answers)) for window in windows]
    excluded_counts["rows_not_asked"] = len(unmatched_rows)
    caveats = select_scene_caveats(dataset.simulated, scenes, card)
    snapshot_hash = compute_digest([(window.frame, window.truth) for window in windows])
    return score_scenes(run, windows, name, snapshot_hash, caveats, +excluded_counts, card, imported.fields)


def _drop_rules_answers(answers: Mapping[str, dict[str, AnswerValue]]) -> dict[str, dict[str, AnswerValue]]:
    return {
        prediction_path: values for prediction_path, values in answers.items() if prediction_path != RULES
    }


def _index_by_frame(
    dataset: Dataset, imported: ImportedScenePredictions, excluded_counts: Counter[str]
) -> dict[tuple[Scene, int], ScenePredictionRow]:
    """Return the rows by scene and frame index.

    A row of an unknown frame is only counted in `excluded_counts`, since `dataset` may be a partial download.
    """
    locations, _ = locate_frames((row.frame for row in imported.rows), dataset.find_frame)
    known_rows = [row for row in imported.rows if row.frame in locations]
    excluded_counts["rows_of_unknown_frames"] += len(imported.rows) - len(known_rows)
    duplicates = DuplicateCheck(imported.path, "frame", "answer")
    return {
        locations[row.frame]: row
        for row in known_rows
        if duplicates.add_row(row.row_number, locations[row.frame], row.answers)
    }
