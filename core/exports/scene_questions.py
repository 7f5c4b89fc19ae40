"""Export of reviewed scene answers, as one table row per window or one record per question."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from dopplerlens.core.datasets.protocol import Dataset, get_primary_radar
from dopplerlens.core.datasets.records import WINDOW_SWEEPS, Scene, find_record_index
from dopplerlens.core.datasets.time_gaps import GAP_REASON, find_held_out_spans, select_same_recording
from dopplerlens.core.exports.export import (
    TABLE_FORMATS,
    check_export,
    write_file_with_manifest,
    write_window_rows,
)
from dopplerlens.core.exports.manifest import (
    ExportEstimate,
    Manifest,
    build_provenance,
    format_missing_warnings,
    group_scenes_by_split,
    sort_nonzero_counts,
)
from dopplerlens.core.exports.named_sets import NamedSet
from dopplerlens.core.scenes import ontology
from dopplerlens.core.scenes.labels import WINDOW_COLUMNS, SceneWindow, WindowRow, build_window_row
from dopplerlens.core.scenes.ontology import CLASSES, COUNT, FIELDS, NONE, VELOCITY, AnswerValue
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.core.verdicts.application import ActiveVerdicts
from dopplerlens.core.verdicts.overwrite_guard import FIELD_VERDICT_COLUMNS
from dopplerlens.core.verdicts.scene_answers import (
    ReviewedWindow,
    get_judged_frame_ids,
    review_window,
    summarize_window_verdicts,
)

SCENE_FORMATS = (*TABLE_FORMATS, "jsonl")
_COLUMNS = WINDOW_COLUMNS | dict.fromkeys(("split", *FIELD_VERDICT_COLUMNS.values(), "note"), "VARCHAR")
_UNREVIEWED_CELLS = dict.fromkeys(FIELD_VERDICT_COLUMNS.values(), "unreviewed")
_ESTIMATE_WINDOW_COUNT = 3000


def check_scene_export(export_format: str, output_path: Path | None = None) -> None:
    if export_format not in SCENE_FORMATS:
        raise UserError(
            f"Scene questions have no format {export_format!r}. Choose one of {', '.join(SCENE_FORMATS)}."
        )
    check_export(export_format, output_path)


@dataclass(frozen=True)
class SceneExport:
    """An export of the answers in `windows`, with `verdicts` applied."""

    dataset: Dataset
    scenes: Sequence[Scene]
    windows: Sequence[SceneWindow]  # all windows of `scenes`, or of `named_set`
    verdicts: ActiveVerdicts  # restricted to `windows` if `named_set` is given
    export_format: str
    named_set: NamedSet | None = None

    def write_export(self, output_path: Path, progress: Progress = ignore_progress) -> Manifest:
        if not self._count_rows(self.windows):
            raise UserError(
                f"There is nothing to export: no frame ends {WINDOW_SWEEPS} consecutive sweeps, "
                "or every answer is left out."
            )
        return write_file_with_manifest(
            output_path,
            lambda temporary_path: self._write_windows(self.windows, temporary_path, progress),
            self._build_manifest,
        )

    def estimate_size(self) -> ExportEstimate:
        """Return the exact row count, and a file size extrapolated from a sample of the windows."""
        sample_windows = self.windows[:: len(self.windows) // _ESTIMATE_WINDOW_COUNT + 1]
        row_count = self._count_rows(self.windows)
        with TemporaryDirectory() as temporary_directory:
            sample_path = Path(temporary_directory) / "sample"
            self._write_windows(sample_windows, sample_path, ignore_progress)
            return ExportEstimate(
                row_count, sample_path.stat().st_size * row_count // max(self._count_rows(sample_windows), 1)
            )

    @cached_property
    def _reviewed_windows(self) -> dict[str, ReviewedWindow]:
        frames = get_judged_frame_ids(self.verdicts)
        return {
            window.frame: review_window(window, self.verdicts)
            for window in self.windows
            if window.frame in frames
        }

    @cached_property
    def _gap_frames(self) -> set[str]:
        """Ids of training frames near a held-out scene of the same recording; empty for table formats."""
        if self.export_format in TABLE_FORMATS:
            return set()
        train_scenes = [scene for scene in self.scenes if scene.split == "train"]
        val_scenes = [scene for scene in self.dataset.scenes if scene.split == "val"]
        held_out = find_held_out_spans(self.dataset, train_scenes, val_scenes)
        scenes = select_same_recording(train_scenes, val_scenes)
        return {
            frame.id
            for scene_data in (
                self.dataset.drives(scenes, self.dataset.radars[:1], boxes=False) if scenes else ()
            )
            for frame in scene_data.frames
            if held_out.is_near(scene_data.scene, frame.timestamp_us, frame.timestamp_us)
        }

    def _get_kept_answers(self, window: SceneWindow) -> dict[str, AnswerValue]:
        if window.frame not in self._reviewed_windows:
            return window.answers.to_dict()
        answers = self._reviewed_windows[window.frame].answers.values()
        return {
            answer.field: answer.value
            for answer in answers
            if answer.value is not None and not answer.exclusion_reason
        }

    def _get_exported_answers(self, window: SceneWindow) -> dict[str, AnswerValue]:
        """Return the kept answers, except in a gap frame and for the velocity when no object moves."""
        if window.frame in self._gap_frames:
            return {}
        return {
            name: value
            for name, value in self._get_kept_answers(window).items()
            if (name, value) != (VELOCITY, NONE)
        }

    def _count_rows(self, windows: Sequence[SceneWindow]) -> int:
        answer_counts = (len(self._get_exported_answers(window)) for window in windows)
        return sum(map(bool, answer_counts) if self.export_format in TABLE_FORMATS else answer_counts)

    def _write_windows(self, windows: Sequence[SceneWindow], output_path: Path, progress: Progress) -> None:
        if self.export_format in TABLE_FORMATS:
            write_window_rows(
                map(self._build_row, filter(self._get_exported_answers, windows)),
                _COLUMNS,
                output_path,
                progress,
                self.export_format,
            )
            return
        with output_path.open("wb") as file:
            for window_index, (window, sweep_paths) in enumerate(self._iter_window_sweeps(windows)):
                progress("Writing", window_index / len(windows))
                file.write(self._encode_records(window, sweep_paths))

    def _build_row(self, window: SceneWindow) -> WindowRow:
        row = build_window_row(window) | _UNREVIEWED_CELLS | {"split": window.scene.split}
        if reviewed := self._reviewed_windows.get(window.frame):
            answers = reviewed.answers.values()
            exported_answers = self._get_exported_answers(window)
            row |= {field: exported_answers.get(field) for field in FIELDS}
            row |= {
                FIELD_VERDICT_COLUMNS[answer.field]: answer.exclusion_reason or answer.status
                for answer in answers
            }
            notes = dict.fromkeys(verdict.note for answer in answers for verdict in answer.active_verdicts)
            row["note"] = "; ".join(filter(None, notes)) or None
            if exported_answers.get(COUNT) == 0 or reviewed.answers["sector"].value != window.answers.sector:
                row |= dict.fromkeys(("track", "x_m", "y_m"))  # the answers are no longer about that track
        return row

    def _iter_window_sweeps(self, windows: Sequence[SceneWindow]) -> Iterator[tuple[SceneWindow, list[str]]]:
        radar = get_primary_radar(self.dataset)
        windows_by_frame = {window.frame: window for window in windows}
        for scene_data in self.dataset.drives(self.scenes, [radar], boxes=False):
            for frame in scene_data.frames:
                if frame.id in windows_by_frame:
                    radar_records = scene_data.radar_records[radar]
                    stop = find_record_index(radar_records, frame.radar_records[radar].timestamp_us) + 1
                    yield (
                        windows_by_frame[frame.id],
                        [record.path for record in radar_records[stop - WINDOW_SWEEPS : stop]],
                    )

    def _encode_records(self, window: SceneWindow, sweep_paths: list[str]) -> bytes:
        common_fields = {"scene": window.scene.name, "frame": window.frame, "split": window.scene.split}
        reviewed = self._reviewed_windows.get(window.frame)
        records = [
            {
                "id": window.get_label_id(field),
                "task": field,
                "question": ontology.format_scene_question(field),
                "answer": ontology.format_scene_answer(field, value),
                "verdict": reviewed.answers[field].status if reviewed else "unreviewed",
                **common_fields,
                "sweeps": sweep_paths,
            }
            for field, value in self._get_exported_answers(window).items()
        ]
        return msgspec.json.Encoder().encode_lines(records)

    def _build_manifest(self) -> Manifest:
        status = summarize_window_verdicts(self.dataset, self.scenes, self.windows, self.verdicts)
        answers = (
            answer for reviewed in self._reviewed_windows.values() for answer in reviewed.answers.values()
        )
        excluded_counts = Counter(answer.exclusion_reason for answer in answers if answer.exclusion_reason)
        if gap_count := sum(window.frame in self._gap_frames for window in self.windows):
            excluded_counts[f"frames_{GAP_REASON}"] = gap_count
        return build_provenance(self.dataset, self.export_format, self.named_set) | {
            "kind": "scene",
            "convention": {
                "radial_velocity": "m/s relative to the radar, positive when receding",
                "radar": get_primary_radar(self.dataset),
                "window_sweeps": WINDOW_SWEEPS,
                "classes": CLASSES,
                **ontology.THRESHOLDS,
            },
            "rows": self._count_rows(self.windows),
            "windows": len(self.windows),
            "verdicts": status.verdicts,
            "left_out": sort_nonzero_counts(excluded_counts),
            "warnings": format_missing_warnings(
                self.named_set.metadata.count - len(self.windows) if self.named_set else 0
            ),
            "splits": group_scenes_by_split(self.scenes),
        }
