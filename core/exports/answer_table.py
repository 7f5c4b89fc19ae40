"""Batch queries: reading a table of pixels, and writing a model's answers in the order of its rows."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from math import isfinite
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from dopplerlens.core.datasets.availability import guard_dataset_read
from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import Frame, Scene, SceneData
from dopplerlens.core.exports.export import write_file_with_manifest
from dopplerlens.core.exports.manifest import Manifest, build_provenance
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.labels.frames import MissingRecordError
from dopplerlens.core.labels.settings import select_sensors
from dopplerlens.core.questions.clip import question_at
from dopplerlens.core.questions.records import Answer, Question
from dopplerlens.core.utils.database import (
    connect,
    enable_disk_spilling,
    get_table_format,
    load_rows,
    write_table,
)
from dopplerlens.core.utils.errors import SensorFileError, UserError
from dopplerlens.core.utils.progress import Progress
from dopplerlens.core.utils.sheets import RowError
from dopplerlens.core.utils.tables import Column, Schema, allow_blank, open_table, parse_frame_id, parse_text

_ANSWER_FIELDS = (
    *("radial_ground_mps", "radial_relative_mps", "ego_speed_mps"),
    *("velocity_x_mps", "velocity_y_mps", "speed_mps", "velocity_std_mps", "moving_probability"),
)
_NUMERIC_COLUMNS = (*_ANSWER_FIELDS, "radial_low_mps", "radial_high_mps", "ego_low_mps", "ego_high_mps")
ANSWER_TABLE_COLUMNS = {
    **dict.fromkeys(("id", "frame", "camera"), "VARCHAR"),
    **dict.fromkeys(("u", "v"), "DOUBLE"),
    **dict.fromkeys(("motion", "track"), "VARCHAR"),
    **dict.fromkeys(_NUMERIC_COLUMNS, "DOUBLE"),
    "note": "VARCHAR",
}
_PIXEL_UNIT_SUFFIX = re.compile(r"(?<=^[uv])_(px|pixels?)$")  # as in the header "u (px)"
_AMBIGUOUS_COMMA = re.compile(r"[1-8],\d{3}")  # both readings of 1,575 are inside the largest image

# Returns the answer to each question about one image. It appends warnings about the frame to the list.
FrameAnswerer = Callable[[SceneData, Frame, Sequence[Question], list[str]], Iterable[Answer]]


def parse_pixel_coordinate(column: str, cell: str) -> float:
    """Return the finite number in text such as 740.5, 740,5, 1,575.5, 1.575,5 or 1 575 px."""
    text = re.sub(r"\s|px$", "", cell.lower()).replace("−", "-")
    if _AMBIGUOUS_COMMA.fullmatch(text):
        raise UserError(
            f"{column} is {cell!r}, which is ambiguous. "
            f"Write {text.replace(',', '')} or {text.replace(',', '.')}."
        )
    if re.fullmatch(r"\d(,\d{3}\.|\.\d{3},)\d+", text):
        text = text[0] + text[2:]  # drops the thousands separator
    with suppress(ValueError):
        if isfinite(coordinate_px := float(text.replace(",", "."))):
            return coordinate_px
    raise UserError(
        f"{column} is {cell[:40]!r}. Write a pixel coordinate in the source image, such as 740.5."
    )


_SCHEMA = Schema(
    [
        Column("id", parse_text, required=True),
        Column("frame", parse_frame_id, required=True),
        Column("u", partial(parse_pixel_coordinate, "u"), required=True),
        Column("v", partial(parse_pixel_coordinate, "v"), required=True),
        Column("camera", allow_blank(parse_text, "")),
    ],
    "Reading pixels",
)


class PixelRow(NamedTuple):
    number: int  # of the row in its file
    id: str
    u: float
    v: float


class ImageKey(NamedTuple):
    frame_index: int  # in its scene
    camera: str


PixelsByScene = dict[Scene, dict[ImageKey, list[PixelRow]]]


def read_pixel_rows(dataset: Dataset, path: Path, default_camera: str, progress: Progress) -> PixelsByScene:
    """Return the rows of the table at `path`, grouped by scene and image.

    Raise `RowError` for an invalid cell, an unknown frame or camera, or a pixel outside its image.
    """
    table = open_table(path, _SCHEMA, alternative_columns=["u_px", "u_pixel", "u_pixels"])
    table = table.rename_columns([_PIXEL_UNIT_SUFFIX.sub("", name) for name in table.columns])
    if missing_columns := [name for name in _SCHEMA.required_names if name not in table.columns]:
        raise UserError(f"{path.name} needs the columns id, frame, u, v, and lacks {missing_columns[0]}.")
    pixels: PixelsByScene = {}
    rows_by_cells: dict[tuple[str, str], list[PixelRow]] = {}  # by the spelling of the frame and the camera
    for row_number, cells in table.read_rows(_SCHEMA, progress):
        key = cells["frame"], cells["camera"] or default_camera
        if key not in rows_by_cells:
            try:
                scene, frame_index = dataset.find_frame(cells["frame"])
                image_key = ImageKey(frame_index, select_sensors([key[1]], dataset.cameras, "camera")[0])
            except UserError as error:
                raise RowError(path, row_number, str(error)[:300]) from error
            rows_by_cells[key] = pixels.setdefault(scene, {}).setdefault(image_key, [])
        rows_by_cells[key].append(PixelRow(row_number, cells["id"], cells["u"], cells["v"]))
    if not pixels:
        raise UserError(f"{path.name} has no rows below its header.")
    _check_pixel_bounds(dataset, path, pixels)
    return pixels


def _check_pixel_bounds(dataset: Dataset, path: Path, pixels: PixelsByScene) -> None:
    """Raise `RowError` for the first row of the file whose pixel is outside its image."""
    cameras = {key.camera for images in pixels.values() for key in images}
    outside_rows = (
        (row, record.camera.width, record.camera.height)
        for scene_data in dataset.drives(list(pixels), cameras, boxes=False)
        for key, rows in pixels[scene_data.scene].items()
        if (record := scene_data.frames[key.frame_index].camera_records.get(key.camera))
        for row in rows
        if not (0 <= row.u < record.camera.width and 0 <= row.v < record.camera.height)
    )
    if first := min(outside_rows, default=None):
        row, width, height = first
        raise RowError(
            path, row.number, f"Pixel ({row.u:g}, {row.v:g}) is outside the {width}×{height} image."
        )


@dataclass
class _AnswerSummary:
    row_count: int = 0
    answered_count: int = 0  # of the rows with a motion class or a radial velocity
    is_untuned: bool = False
    warnings: list[str] = field(default_factory=list)


def write_answer_table(
    dataset: Dataset,
    pixels: PixelsByScene,
    answer_frame: FrameAnswerer,
    target: VelocityFrame,
    output_path: Path,
    manifest_fields: Manifest,
    progress: Progress,
) -> Manifest:
    """Write a row per pixel to `output_path`, as CSV or Parquet, and return its manifest.

    The manifest also lets a later query overwrite the table, as long as nobody has edited it.
    """
    table_format = get_table_format(output_path)
    summary = _AnswerSummary()

    def write_content(temporary_path: Path) -> None:
        with (
            connect() as database,
            enable_disk_spilling(database, temporary_path.parent),
            guard_dataset_read(dataset.root),
        ):
            rows = _iter_answer_rows(dataset, pixels, answer_frame, target, summary, progress)
            load_rows(database, "answers", {"number": "BIGINT"} | ANSWER_TABLE_COLUMNS, rows)
            query = "SELECT * EXCLUDE (number) FROM answers ORDER BY number"
            write_table(database, query, temporary_path, progress, table_format, text_columns=["id"])

    def build_manifest() -> Manifest:
        return build_provenance(dataset, table_format) | {
            **manifest_fields,
            "untuned": summary.is_untuned,
            "target": target,
            "rows": summary.row_count,
            "answered": summary.answered_count,
            "warnings": list(dict.fromkeys(summary.warnings)),
        }

    return write_file_with_manifest(output_path, write_content, build_manifest)


def _iter_answer_rows(
    dataset: Dataset,
    pixels: PixelsByScene,
    answer_frame: FrameAnswerer,
    target: VelocityFrame,
    summary: _AnswerSummary,
    progress: Progress,
) -> Iterator[dict[str, object]]:
    """Yield the table's rows by scene and frame, so that each scene is tracked once. Update `summary`."""
    total_count = sum(len(rows) for images in pixels.values() for rows in images.values())
    for scene_data in dataset.drives(list(pixels), boxes=False):
        summary.warnings += scene_data.limitations
        for (frame_index, camera), rows in sorted(pixels[scene_data.scene].items()):
            progress("Asking the model", summary.row_count / total_count)
            frame = scene_data.frames[frame_index]
            answers = _answer_image(scene_data, frame, camera, rows, answer_frame, target, summary.warnings)
            for row, answer in zip(rows, answers, strict=True):
                values = (answer.motion, answer.radial_ground_mps, answer.radial_relative_mps)
                summary.row_count += 1
                summary.answered_count += any(value is not None for value in values)
                summary.is_untuned |= answer.untuned
                location = {"id": row.id or None, "frame": frame.id, "camera": camera}
                yield row._asdict() | location | _get_answer_cells(answer)


def _answer_image(
    scene_data: SceneData,
    frame: Frame,
    camera: str,
    rows: Sequence[PixelRow],
    answer_frame: FrameAnswerer,
    target: VelocityFrame,
    warnings: list[str],
) -> list[Answer]:
    """Return an answer for each of `rows`. If the model lacks the frame's data, they are empty."""
    try:
        if camera not in frame.camera_records:
            raise MissingRecordError(f"The tables list no {camera} record with a pose for frame {frame.id}.")
        first = question_at(scene_data, frame.id, frame.camera_records[camera], rows[0].u, rows[0].v, target)
        questions = [structs.replace(first, u=row.u, v=row.v) for row in rows]
        # The input images are dropped at once, since they take megabytes for each answer.
        return [
            structs.replace(answer, images=())
            for answer in answer_frame(scene_data, frame, questions, warnings)
        ]
    except (MissingRecordError, SensorFileError) as error:
        warnings.append(str(error))
        return [Answer("", note=str(error))] * len(rows)


def _get_answer_cells(answer: Answer) -> dict[str, object]:
    numbers = (
        *(getattr(answer, name) for name in _ANSWER_FIELDS),
        *(answer.radial_interval_mps or (None, None)),
        *(answer.ego_interval_mps or (None, None)),
    )
    return {"motion": answer.motion, "track": answer.track, "note": answer.note or None} | {
        name: None if number is None else float(number)  # a model may return NumPy scalars
        for name, number in zip(_NUMERIC_COLUMNS, numbers, strict=True)
    }
