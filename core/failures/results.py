"""A pixel or scene model's predictions as arrays, with a row for each question.

Label ids are stored as two integers each, since ten million strings would take a gigabyte.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dopplerlens.core.datasets.records import Scene
from dopplerlens.core.evaluation.metrics import compute_losses
from dopplerlens.core.evaluation.predictions import STATIC, PredictionMetadata
from dopplerlens.core.evaluation.slices import compute_band_indices, get_conditions
from dopplerlens.core.evaluation.tasks import MOTION, TASKS, Kind, Task
from dopplerlens.core.failures.records import SensorModality
from dopplerlens.core.labels.filters import VELOCITY_TOLERANCE_MPS
from dopplerlens.core.labels.settings import LabelSettings
from dopplerlens.core.questions.radar_answers import RADAR
from dopplerlens.core.questions.records import CAMERA
from dopplerlens.core.scenes.labels import SceneWindow
from dopplerlens.core.utils.arrays import Bools, Floats, Ints
from dopplerlens.core.utils.database import connect, load_rows, to_sql_literal

# SQL on a predictions file for the stem that `_split_id` returns.
STEM_SQL = "left(id, instr(id, ':')) || substr(id, instr(id, ':') + length(frame) + 1)"

OTHER = "other"  # the compared run's key in `FieldArrays.references`
_BLOCK_ROWS = 200_000  # rows per block of `Results.iter_blocks`, rounded up to whole scenes


class LabelIdIndex:
    """The label id of each row, split into a frame and a stem.

    A stem, such as `radar::CAM_FRONT:RADAR_FRONT:12`, is shared by many frames.
    """

    def __init__(
        self, frames: Sequence[str], row_frames: Ints, stems: Sequence[str], row_stems: Ints
    ) -> None:
        """`row_frames` and `row_stems` are each row's indices in the distinct `frames` and `stems`."""
        self._frames = frames
        self._row_frames = row_frames
        self._stems = stems
        self._row_stems = row_stems
        self._frame_indices = _index_strings(frames)
        self._stem_indices = _index_strings(stems)
        # A frame's rows are adjacent, so a lookup scans only that range.
        rows = np.arange(len(row_frames), dtype=np.int32)
        self._first_rows = np.full(len(frames), len(rows), np.int32)
        self._last_rows = np.zeros(len(frames), np.int32)
        np.minimum.at(self._first_rows, row_frames, rows)
        np.maximum.at(self._last_rows, row_frames, rows)

    @classmethod
    def from_ids(cls, ids: Iterable[str]) -> "LabelIdIndex":
        (frames, row_frames), (stems, row_stems) = (
            np.unique(id_parts, return_inverse=True) for id_parts in zip(*map(_split_id, ids), strict=True)
        )
        return cls(frames.tolist(), row_frames, stems.tolist(), row_stems)

    def get_ids(self, rows: Ints) -> list[str]:
        index_pairs = zip(self._row_frames[rows].tolist(), self._row_stems[rows].tolist(), strict=True)
        return [self._stems[stem].replace(":", f":{self._frames[frame]}", 1) for frame, stem in index_pairs]

    def find_rows(self, ids: Iterable[str]) -> dict[str, int]:
        """Return the row of each of `ids` that is in this index."""
        ids_by_frame_and_stem: dict[int, dict[int, str]] = defaultdict(dict)
        for label_id in ids:
            frame_id, stem_text = _split_id(label_id)
            if frame_id in self._frame_indices and stem_text in self._stem_indices:
                ids_by_frame_and_stem[self._frame_indices[frame_id]][self._stem_indices[stem_text]] = label_id
        rows_by_id = {}
        for frame, ids_by_stem in ids_by_frame_and_stem.items():
            first_row = self._first_rows[frame]
            rows = first_row + np.flatnonzero(
                self._row_frames[first_row : self._last_rows[frame] + 1] == frame
            )
            stem_row_pairs = zip(self._row_stems[rows].tolist(), rows.tolist(), strict=True)
            rows_by_id.update({ids_by_stem[stem]: row for stem, row in stem_row_pairs if stem in ids_by_stem})
        return rows_by_id

    def match_rows(self, other: "LabelIdIndex") -> Ints:
        """Return each row's index in `other`, or -1 if its id is absent there."""
        # A frame or stem missing from `other` gets an index that none of its rows has.
        frames = np.array([other._frame_indices.get(name, len(other._frames)) for name in self._frames])
        stems = np.array([other._stem_indices.get(name, len(other._stems)) for name in self._stems])
        stem_count = len(other._stems) + 1
        keys = frames[self._row_frames] * stem_count + stems[self._row_stems]
        other_keys = other._row_frames.astype(np.int64) * stem_count + other._row_stems
        order = np.argsort(other_keys)
        other_rows: Ints = order.take(other_keys.searchsorted(keys, sorter=order), mode="clip")
        other_rows[other_keys[other_rows] != keys] = -1
        return other_rows

    def save_ids(self, rows: Ints, path: Path) -> None:
        """Write the ids of `rows` as Parquet. DuckDB builds the strings, so the GIL is released."""
        with connect() as database:
            for id_part, texts in (("frame", self._frames), ("stem", self._stems)):
                table_rows = ({id_part: index, "text": text} for index, text in enumerate(texts))
                load_rows(database, f"{id_part}s", {id_part: "INTEGER", "text": "VARCHAR"}, table_rows)
            database.register("saved_rows", {"frame": self._row_frames[rows], "stem": self._row_stems[rows]})
            source_end = "instr(stems.text, ':')"
            database.execute(
                f"""COPY (
                    SELECT left(stems.text, {source_end}) || frames.text
                        || substr(stems.text, {source_end} + 1) AS id
                    FROM saved_rows JOIN frames USING (frame) JOIN stems USING (stem)
                ) TO {to_sql_literal(path)}"""
            )


def _split_id(label_id: str) -> tuple[str, str]:
    """Return the frame id in `label_id`, and the stem: the id with its frame part left empty."""
    source, _, rest = label_id.partition(":")
    frame, colon, rest = rest.partition(":")
    return frame, f"{source}:{colon}{rest}"


def _index_strings(texts: Sequence[str]) -> dict[str, int]:
    return {text: index for index, text in enumerate(texts)}


@dataclass(frozen=True, eq=False)
class FieldArrays:
    """One output field for all questions. A class is its index in the task's classes; NaN is unknown."""

    truth: Floats
    predicted: Floats
    references: Mapping[str, Floats]  # the predictions of each baseline, and of `OTHER`
    is_class: bool
    uncertainty: tuple[Floats, ...] = ()  # the second class's probability, or the bounds of a 90% interval

    def select_rows(self, rows: Ints) -> "FieldArrays":
        references = {predictor: predicted[rows] for predictor, predicted in self.references.items()}
        return FieldArrays(self.truth[rows], self.predicted[rows], references, self.is_class)

    def compute_loss(self, predicted: Floats) -> Floats:
        """Return 1 for a wrong class, or the absolute error. A NaN number scores as `STATIC`."""
        return compute_losses(self.truth, predicted, self.references[STATIC], is_class=self.is_class)

    def find_failures(self, predicted: Floats) -> Bools:
        """Return a mask of the labelled rows where `predicted` is missing, the wrong class or too far off."""
        exceeds_threshold = self.compute_loss(predicted) > (0 if self.is_class else VELOCITY_TOLERANCE_MPS)
        is_failure: Bools = (exceeds_threshold | np.isnan(predicted)) & ~np.isnan(self.truth)
        return is_failure

    @cached_property
    def is_wrong(self) -> Bools:
        return self.find_failures(self.predicted)


def normalize_track_numbers(track_ids: Ints) -> Ints:
    """Renumber arbitrary `track_ids` consecutively from 1, keeping 0 for no track."""
    numbers: Ints = np.unique(np.append(track_ids, 0), return_inverse=True)[1]
    return numbers[:-1].astype(np.int32)


class CameraFrame(NamedTuple):
    """A frame on one camera."""

    scene_index: int  # in `Results.scenes`
    frame: str
    frame_index: int
    time_s: float
    camera: str
    width_px: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Results:
    """One run's predictions and labels. Each array has one row per question, unless its comment differs."""

    run: Path
    metadata: PredictionMetadata
    kind: Kind
    caveats: Sequence[str]  # sentences that qualify the scores
    view: str  # the loaded label source or prediction path; see `Choice.view`
    view_titles: Mapping[str, str]  # by each `view` that the run has
    settings: LabelSettings
    scenes: Sequence[Scene]
    camera_frames: Sequence[CameraFrame]
    ids: LabelIdIndex
    camera_frame_indices: Ints  # each row's index in `camera_frames`
    uv: Floats  # (2, questions); NaN without a pixel
    range_m: Floats  # a pixel's depth, or the range of a scene's nearest mover
    speed_mps: Floats  # the label's magnitude: over ground for a pixel, relative for a scene's mover
    track_numbers: Ints  # the number of each label's object, from 1; 0 if it has no track
    fields: Mapping[str, FieldArrays]  # by `Task.field`
    windows: Sequence[SceneWindow | None] = ()  # a scene model's, derived from the current tracks
    proposals: Mapping[str, Floats] = field(default_factory=dict)  # by frame
    events: Mapping[str, Ints] = field(default_factory=dict)  # by field, each row's event number
    uncorrected: "Results | None" = None  # the same without the corrections made since the run
    corrected_count: int = 0
    disputed_rows: Set[int] = frozenset()  # labels since rejected or marked unsure, which still count
    verdict_offset: int = 0  # the count of verdict log events already applied
    other_metadata: PredictionMetadata | None = None  # of the compared run

    @property
    def disputed_count(self) -> int:
        return len(self.disputed_rows)

    @cached_property
    def tasks(self) -> list[Task]:
        """The tasks in `fields` that both compared runs answer, and that have a scored row."""
        if self.uncorrected:
            return self.uncorrected.tasks
        run_metadata = [
            metadata for metadata in (self.metadata, self.other_metadata) if metadata and self.kind == "pixel"
        ]
        loaded_tasks = [task for task in TASKS[self.kind] if task.field in self.fields]
        answered_tasks = [
            task for task in loaded_tasks if all(task.field in metadata.tasks for metadata in run_metadata)
        ]
        return [task for task in answered_tasks if self.get_scored_mask(task).any()]

    def get_task(self, name: str) -> Task:
        """Return the task called `name`, or else the first task."""
        return next((task for task in self.tasks if task.name == name), self.tasks[0])

    @property
    def senses(self) -> frozenset[SensorModality]:
        """The model's input modalities; both if they are unknown."""
        card = self.metadata.card
        if sensor := card.sensor if card else "radar" if self.metadata.name == RADAR else None:
            return frozenset([sensor])
        return frozenset(
            ["camera"] if self.metadata.untuned or self.metadata.name == CAMERA else ["camera", "radar"]
        )

    @cached_property
    def scene_indices(self) -> Ints:
        """Each row's index in `scenes`."""
        return np.array([camera_frame.scene_index for camera_frame in self.camera_frames], np.int32)[
            self.camera_frame_indices
        ]

    def iter_blocks(self) -> Iterator[Ints]:
        """Yield row indices in blocks of whole scenes, to bound memory use."""
        scene_end_rows = np.bincount(self.scene_indices).cumsum()
        block_end_rows = np.unique(
            scene_end_rows[
                scene_end_rows.searchsorted(np.arange(_BLOCK_ROWS, scene_end_rows[-1], _BLOCK_ROWS))
            ]
        )
        yield from np.split(
            np.argsort(self.scene_indices, kind="stable"), block_end_rows[block_end_rows < scene_end_rows[-1]]
        )

    @cached_property
    def has_label(self) -> Bools:
        """A mask of the rows that have a label. In a comparison, rows missing from a run have none."""
        return np.asarray(np.any([~np.isnan(arrays.truth) for arrays in self.fields.values()], axis=0))

    @cached_property
    def scene_has_label(self) -> Bools:
        return np.bincount(self.scene_indices[self.has_label], minlength=len(self.scenes)) > 0

    @property
    def labelled_scenes(self) -> list[Scene]:
        return list(compress(self.scenes, self.scene_has_label))

    @cached_property
    def conditions(self) -> NDArray[np.str_]:
        """A (2, scenes) array of the weathers and the times of day."""
        return np.array(list(map(get_conditions, self.scenes))).T

    @property
    def weathers(self) -> list[str]:
        return sorted(set(self.conditions[0, self.scene_has_label].tolist()))

    @cached_property
    def bands(self) -> dict[str, Ints]:
        """Each row's band index, by "range" and "speed"."""
        values = {"range": self.range_m, "speed": self.speed_mps}
        return {
            kind: compute_band_indices(kind, band_values).astype(np.int8)
            for kind, band_values in values.items()
        }

    def get_scored_mask(self, task: Task) -> Bools:
        """Return a mask of the rows that count towards the score of `task`."""
        has_truth: Bools = ~np.isnan(self.fields[task.field].truth)
        return has_truth & (self.fields[MOTION].truth == 1) if task.movers_only else has_truth
