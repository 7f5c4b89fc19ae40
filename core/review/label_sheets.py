"""Match the rows of a sheet to labels by id."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import structs

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import Scene, SceneData
from dopplerlens.core.labels.bulk import LabelStore
from dopplerlens.core.labels.frames import label_frame
from dopplerlens.core.labels.records import LABEL_COLUMNS, SOURCES, Label, LabelId, make_ego_label
from dopplerlens.core.labels.settings import LabelSettings, select_sensors
from dopplerlens.core.project import Project
from dopplerlens.core.utils.database import connect, fetch_rows, to_sql_literal
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.progress import Progress
from dopplerlens.core.utils.sheets import Row, RowError
from dopplerlens.core.utils.tables import add_row_context
from dopplerlens.core.verdicts.schema import Verdict, make_added_label

_MAX_BATCH_ROWS = 50_000
_MAX_BATCH_SCENES = 32
_decode_rows = msgspec.json.Decoder(tuple[int, list[Any]]).decode_lines


class _GroupKey(NamedTuple):
    """The key of the rows whose labels come from one call of `label_frame`."""

    frame_index: int
    source: str
    camera: str
    radar: str


_Batch = dict[Scene, dict[_GroupKey, list[Row]]]


class SheetRows:
    """A sheet's rows, kept as JSON lines until their scene is read: objects need 10 times the memory."""

    def __init__(self, project: Project, path: Path, rows: Iterable[Row]) -> None:
        self._project = project
        self._path = path
        self._buffers: dict[str, bytearray] = {}  # keyed by the label id without its last component
        self._columns: list[str] = []
        for row_number, cells in rows:
            self._columns = self._columns or list(cells)
            id_prefix = cells["id"].rpartition(":")[0]
            if (buffer := self._buffers.get(id_prefix)) is None:
                buffer = self._buffers[id_prefix] = bytearray()
            buffer += msgspec.json.encode((row_number, list(cells.values()))) + b"\n"

    def iter_labelled_batches(
        self, settings: LabelSettings, progress: Progress
    ) -> Iterator[list[tuple[Row, Label]]]:
        """Yield batches of (row, automatic label) pairs, each of whole scenes. This consumes the rows."""
        scenes = self._group_by_scene()
        store = self._load_label_store(scenes, settings, progress)
        scene_count = len(scenes)
        manual_verdicts = {
            label_id.lower(): verdicts[-1]
            for label_id, verdicts in self._project.verdicts.get_source_verdicts("manual").items()
        }
        while scenes:
            report_progress = partial(progress, "Checking rows", 1 - len(scenes) / scene_count)
            batch = self._pop_batch(scenes)
            pairs = list[tuple[Row, Label]]()
            try:
                pairs.extend(
                    self._match_rows(
                        batch, _query_labels(store, batch), manual_verdicts, settings, report_progress
                    )
                )
            except UserError:
                yield pairs  # lets the caller report an error in an earlier row first
                raise
            yield pairs

    def _group_by_scene(self) -> dict[Scene, dict[_GroupKey, bytearray]]:
        scenes: dict[Scene, dict[_GroupKey, bytearray]] = {}
        for id_prefix in list(self._buffers):
            buffer = self._buffers.pop(id_prefix)
            ((row_number, cells),) = self._unpack_rows(buffer[: buffer.index(b"\n")])
            label_id = LabelId.from_string(cells["id"].lower())
            with add_row_context(self._path, row_number):
                if label_id.source not in SOURCES:
                    raise UserError(f"{cells['id'][:120]!r} is not a label id.")
                scene, frame_index = self._project.dataset.find_frame(LabelId.from_string(cells["id"]).frame)
            group = _GroupKey(frame_index, label_id.source, label_id.camera, label_id.radar)
            scenes.setdefault(scene, {}).setdefault(group, bytearray()).extend(buffer)
        return scenes

    def _unpack_rows(self, buffer: bytearray) -> list[Row]:
        rows = sorted(_decode_rows(buffer))
        return [Row(row_number, dict(zip(self._columns, cells, strict=True))) for row_number, cells in rows]

    def _pop_batch(self, scenes: dict[Scene, dict[_GroupKey, bytearray]]) -> _Batch:
        batch: _Batch = {}
        row_count = 0
        while scenes and row_count < _MAX_BATCH_ROWS and len(batch) < _MAX_BATCH_SCENES:
            scene = next(iter(scenes))
            batch[scene] = {group: self._unpack_rows(buffer) for group, buffer in scenes.pop(scene).items()}
            row_count += sum(map(len, batch[scene].values()))
        return batch

    def _load_label_store(
        self, scenes: Mapping[Scene, Iterable[_GroupKey]], settings: LabelSettings, progress: Progress
    ) -> LabelStore | None:
        """Return the store for the sheet's most frequent source and sensors, which is often cached.

        Return None unless the sheet has rows for them in more than half of the dataset's frames.
        """
        dataset = self._project.dataset
        frame_counts = Counter(group[1:] for groups in scenes.values() for group in groups)
        for (source, camera, radar), frame_count in frame_counts.most_common(1):
            if source in ("radar", "boxes") and 2 * frame_count > sum(
                scene.frame_count for scene in dataset.scenes
            ):
                with suppress(UserError):  # the per-frame fallback then reports the invalid row
                    camera = select_sensors([camera], dataset.cameras, "camera")[0]
                    is_default_radar = [name.lower() for name in dataset.get_facing_radars(camera)] == [radar]
                    source_settings = _override_settings(
                        dataset, settings, source, "" if is_default_radar else radar
                    )
                    return self._project.label(
                        structs.replace(source_settings, cameras=(camera,)), (), progress
                    )
        return None

    def _match_rows(
        self,
        batch: _Batch,
        stored_labels: dict[str, Label],
        manual_verdicts: Mapping[str, Verdict],
        settings: LabelSettings,
        report_progress: Callable[[], None],
    ) -> Iterator[tuple[Row, Label]]:
        dataset = self._project.dataset
        uncached_scenes = [
            scene
            for scene in batch
            if not all(label_id in stored_labels for label_id in _list_label_ids(batch[scene]))
        ]
        data_by_scene = (
            {scene_data.scene: scene_data for scene_data in dataset.drives(uncached_scenes)}
            if uncached_scenes
            else {}
        )
        for scene, groups in batch.items():
            report_progress()
            for group, rows in groups.items():
                labels_by_id = stored_labels
                label_ids = [row.cells["id"].lower() for row in rows]
                if group.source == "manual":
                    labels_by_id = {
                        label_id: make_added_label(manual_verdicts[label_id], scene.name, None)
                        for label_id in label_ids
                        if label_id in manual_verdicts
                    }
                elif not all(label_id in stored_labels for label_id in label_ids):
                    with add_row_context(self._path, rows[0].number):
                        labels = _compute_automatic_labels(dataset, data_by_scene[scene], group, settings)
                    labels_by_id = {label.id.lower(): label for label in labels}
                for row, label_id in zip(rows, label_ids, strict=True):
                    if label_id not in labels_by_id:
                        cause = f"Its frame has no label {row.cells['id'][:120]}."
                        raise RowError(self._path, row.number, cause)
                    yield row, labels_by_id[label_id]


def _list_label_ids(groups: Mapping[_GroupKey, list[Row]]) -> list[str]:
    return [row.cells["id"].lower() for rows in groups.values() for row in rows]


def _query_labels(store: LabelStore | None, batch: _Batch) -> dict[str, Label]:
    if store is None:
        return {}
    query = f"""SELECT {", ".join(LABEL_COLUMNS)} FROM {store.table}
        WHERE scene IN ({", ".join(to_sql_literal(scene.name) for scene in batch)})
            AND lower(id) IN (SELECT unnest(string_split(?, chr(10))))"""
    label_ids = "\n".join(label_id for groups in batch.values() for label_id in _list_label_ids(groups))
    with connect() as database:
        return {row[0].lower(): Label(*row) for row in fetch_rows(database, query, label_ids)}


def _override_settings(dataset: Dataset, settings: LabelSettings, source: str, radar: str) -> LabelSettings:
    return structs.replace(settings.select_source(source, dataset), radars=(radar,) if radar else ())


def _compute_automatic_labels(
    dataset: Dataset, scene_data: SceneData, group: _GroupKey, settings: LabelSettings
) -> list[Label]:
    frame = scene_data.frames[group.frame_index]
    if group.source == "ego":
        return [make_ego_label(frame)]
    camera = select_sensors([group.camera], dataset.cameras, "camera")[0]
    labelled = label_frame(
        dataset, scene_data, frame, camera, _override_settings(dataset, settings, group.source, group.radar)
    )
    if group.source == "radar" and labelled.is_empty:
        raise UserError(labelled.warnings[0])
    return labelled.labels.rows()
