"""Export of kept pixel labels, with verdicts applied and a provenance manifest.

The formats are a CSV or Parquet table, MCAP, question-answer JSONL that references the dataset's images,
and trainer directories. `write_label_table` and `write_windows` write automatic labels, without verdicts.
"""

import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import msgspec

from dopplerlens.core.datasets.availability import guard_dataset_read, require_available
from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.summary import INFO_HINT
from dopplerlens.core.exports import trainer_formats
from dopplerlens.core.exports.manifest import (
    ExportEstimate,
    Manifest,
    build_export_manifest,
    require_disk_space,
    save_manifest,
)
from dopplerlens.core.exports.named_sets import NamedSet
from dopplerlens.core.exports.selection import (
    DEFAULT_OPTIONS,
    NO_GROUND_SPEED,
    ExportOptions,
    ExportSample,
    ExportSelection,
    format_relative_only_warning,
    select_labels,
)
from dopplerlens.core.exports.trainer_directory import TrainerDirectoryWriter
from dopplerlens.core.geometry.velocity import VelocityFrame
from dopplerlens.core.labels.bulk import LabelStore
from dopplerlens.core.labels.records import Label
from dopplerlens.core.scenes.labels import WINDOW_COLUMNS, SceneWindow, WindowRow, build_window_row
from dopplerlens.core.utils.database import connect, enable_disk_spilling, load_rows, write_table
from dopplerlens.core.utils.errors import UserError
from dopplerlens.core.utils.files import atomic_write, require_replaceable
from dopplerlens.core.utils.progress import Progress, ignore_progress
from dopplerlens.core.verdicts.log import VerdictLog
from dopplerlens.core.verdicts.overwrite_guard import check_safe_to_overwrite, get_manifest_path

_ESTIMATE_SAMPLE_COUNT = 50

_ORDER_BY_SQL = (
    "ORDER BY scene, frame, camera, length(id), id"  # by length first, so that row 9 precedes row 10
)
_ESTIMATE_ROW_COUNT = 120_000  # about one Parquet row group

_TRAINERS = {
    "llamafactory": trainer_formats.LLAMAFACTORY_TRAINER,
    "ms-swift": trainer_formats.MS_SWIFT_TRAINER,
    "trl": trainer_formats.TRL_TRAINER,
    "qwen-vl-finetune": trainer_formats.QWEN_VL_FINETUNE_TRAINER,
}
TABLE_FORMATS = ("csv", "parquet")
TRAINER_FORMATS = tuple(_TRAINERS)
_QUESTION_FORMATS = ("jsonl", *TRAINER_FORMATS)
FORMATS = (*TABLE_FORMATS, "mcap", *_QUESTION_FORMATS)
DEFAULT_MAX_LABELS = 5_000  # for trainer formats, where a label costs one or two images of about 1 MB
_MANIFEST_FILENAME = "manifest.json"


def write_question_answers(selection: ExportSelection, output_path: Path, progress: Progress) -> None:
    with output_path.open("wb") as file:
        for sample_index, (sample, labels) in enumerate(selection.iter_samples()):
            progress("Writing", sample_index / len(selection.samples))
            file.write(_encode_records(selection, sample, labels))


def estimate_question_answer_bytes(selection: ExportSelection) -> int:
    sample_indices = list(selection.samples)[:: len(selection.samples) // _ESTIMATE_SAMPLE_COUNT + 1]
    sample_bytes = b"".join(
        _encode_records(selection, sample, labels)
        for sample, labels in selection.iter_samples(sample_indices)
    )
    return round(len(sample_bytes) * selection.row_count / max(sample_bytes.count(b"\n"), 1))


def _encode_records(selection: ExportSelection, sample: ExportSample, labels: list[Label]) -> bytes:
    clip = sample.clip
    common_fields = {
        "scene": sample.scene.name,
        "split": sample.scene.split,
        "camera": clip[-1].sensor,
        "images": [record.path for record in clip],
        "seconds_ago": [round((clip[-1].timestamp_us - record.timestamp_us) * 1e-6, 6) for record in clip],
        "target": selection.target,
    }
    records = [
        {"id": label.id, "task": task, "question": question, "answer": answer, "frame": label.frame}
        | {"pixel": None if label.u is None else (label.u, label.v), **common_fields}
        for label in ([sample.ego, *labels] if sample.ego else labels)
        for task, question, answer in selection.build_pairs(sample, label)
    ]
    return msgspec.json.Encoder().encode_lines(records)


def write_selection_table(
    selection: ExportSelection, export_format: str, output_path: Path, progress: Progress
) -> None:
    write_table(
        selection.database, f"FROM selected_labels {_ORDER_BY_SQL}", output_path, progress, export_format
    )


def estimate_table_bytes(selection: ExportSelection, export_format: str) -> int:
    """Return the table's size, extrapolated from a sample of whole scenes, which compress alike."""
    sample_fraction = min(_ESTIMATE_ROW_COUNT / max(selection.row_count, 1), 1)
    selection.database.execute(
        f"""CREATE TABLE sampled_scenes AS SELECT scene FROM selected_labels GROUP BY 1
        QUALIFY percent_rank() OVER (ORDER BY md5(scene)) <= {sample_fraction}"""
    )
    query = f"FROM selected_labels SEMI JOIN sampled_scenes USING (scene) {_ORDER_BY_SQL}"
    with tempfile.TemporaryDirectory() as temporary_directory:
        sample_path = Path(temporary_directory) / "sample"
        row_count = write_table(selection.database, query, sample_path, ignore_progress, export_format)
        return round(sample_path.stat().st_size * (selection.row_count / row_count if row_count else 1))


def locate_manifest(output_path: Path) -> Path:
    """Return the manifest path of an export: inside a directory, or next to a file."""
    return output_path / _MANIFEST_FILENAME if output_path.is_dir() else get_manifest_path(output_path)


def check_export(export_format: str, output_path: Path | None = None, max_labels: int | None = None) -> None:
    """Raise `UserError` for invalid export arguments. It is fast, so call it before labelling."""
    if export_format not in FORMATS:
        raise UserError(f"There is no export format {export_format!r}. Choose one of {', '.join(FORMATS)}.")
    if max_labels is not None and max_labels < 1:
        raise UserError(f"--max-labels must be at least 1, not {max_labels}.")
    if output_path is None:
        return
    if export_format in TRAINER_FORMATS:
        require_replaceable(output_path)
    else:
        check_output_file(output_path)
    if output_path.suffix[1:].lower() in {*TABLE_FORMATS, "mcap"} - {export_format}:
        raise UserError(
            f"{output_path.name} does not match the format {export_format}. Change its suffix or the format."
        )


def export_labels(
    dataset: Dataset,
    store: LabelStore,
    log: VerdictLog,
    export_format: str,
    output_path: Path,
    target: VelocityFrame,
    progress: Progress,
    max_labels: int | None = None,
    named_set: NamedSet | None = None,
    *,
    filter_name: str,
    options: ExportOptions = DEFAULT_OPTIONS,
) -> Manifest:
    """Write the export to `output_path`, a directory for trainer formats, and return its manifest.

    If `max_labels` is None, only trainer formats are capped, at `DEFAULT_MAX_LABELS`.
    """
    check_export(export_format, output_path, max_labels)
    with _open_selection(
        dataset, store, log, export_format, target, max_labels, progress, named_set, options
    ) as selection:
        require_available(dataset.root)  # otherwise all its images would be reported as missing
        if options.balance and not selection.pixel_label_count:
            raise UserError(
                "There is nothing to balance: it needs a moving and a stationary label, and --max-labels "
                "of at least 2."
            )
        if options.reviewed_only and not selection.row_count:
            raise UserError(
                "No exportable label is accepted or corrected. Review some, or omit --reviewed-only."
            )
        if export_format in _QUESTION_FORMATS and not selection.row_count:
            cause = "no frame has its image and an earlier one."
            if not store.summary.kept:
                cause = f"no label is kept. {INFO_HINT}"
            elif named_set and not selection.excluded_counts[NO_GROUND_SPEED]:
                cause = "none of the set's labels is kept and has its image and an earlier one."
            elif relative_only_count := selection.excluded_counts[NO_GROUND_SPEED]:
                cause = format_relative_only_warning(relative_only_count)
            raise UserError(f"There are no questions to export: {cause}")

        def build_manifest(exported_selection: ExportSelection) -> Manifest:
            require_available(dataset.root)
            return build_export_manifest(dataset, store, export_format, exported_selection, filter_name)

        if export_format == "mcap":
            from dopplerlens.core.exports.mcap_file import write_mcap

            cameras = store.settings.resolve_cameras(dataset)
            write_content = partial(write_mcap, selection, dataset, store.scenes, cameras, progress=progress)
            with guard_dataset_read(dataset.root):
                return write_file_with_manifest(
                    output_path, write_content, partial(build_manifest, selection)
                )
        write_export = (
            _export_trainer_directory if export_format in TRAINER_FORMATS else _export_selection_file
        )
        with guard_dataset_read(dataset.root):
            return write_export(selection, export_format, output_path, build_manifest, progress)


def estimate_export(
    dataset: Dataset,
    store: LabelStore,
    log: VerdictLog,
    export_format: str,
    target: VelocityFrame,
    max_labels: int | None = None,
    progress: Progress = ignore_progress,
    named_set: NamedSet | None = None,
    options: ExportOptions = DEFAULT_OPTIONS,
) -> ExportEstimate:
    """Return the exact row count, and a size extrapolated from a sample."""
    check_export(export_format, max_labels=max_labels)
    with _open_selection(
        dataset, store, log, export_format, target, max_labels, progress, named_set, options
    ) as selection:
        image_count = 0
        if export_format in TRAINER_FORMATS:
            writer = TrainerDirectoryWriter(selection, _TRAINERS[export_format])
            size_bytes = writer.estimate_size_bytes()
            image_count = writer.image_count
        elif export_format in TABLE_FORMATS:
            size_bytes = estimate_table_bytes(selection, export_format)
        elif export_format == "mcap":
            from dopplerlens.core.exports.mcap_file import estimate_mcap_bytes

            cameras = store.settings.resolve_cameras(dataset)
            size_bytes = estimate_mcap_bytes(selection, dataset, store.scenes, cameras, progress)
        else:
            size_bytes = estimate_question_answer_bytes(selection)
        excluded_counts = selection.excluded_counts
        return ExportEstimate(
            selection.row_count,
            size_bytes,
            image_count,
            excluded_counts["over_cap"],
            excluded_counts[NO_GROUND_SPEED],
        )


@contextmanager
def _open_selection(
    dataset: Dataset,
    store: LabelStore,
    log: VerdictLog,
    export_format: str,
    target: VelocityFrame,
    max_labels: int | None,
    progress: Progress,
    named_set: NamedSet | None,
    options: ExportOptions,
) -> Iterator[ExportSelection]:
    if max_labels is None and export_format in TRAINER_FORMATS:
        max_labels = DEFAULT_MAX_LABELS
    as_questions = export_format in _QUESTION_FORMATS
    if options.heading and not as_questions:
        raise UserError(
            "--heading adds a question. A table has velocity_x_mps and velocity_y_mps without it."
        )
    if options.mask_pixels and (options.reviewed_only or not as_questions):
        raise UserError("--mask-pixels applies only to question formats, and not with --reviewed-only.")
    with connect() as database, enable_disk_spilling(database, store.directory.parent):
        yield select_labels(
            database,
            dataset,
            store,
            log,
            target,
            max_labels,
            progress,
            as_questions=as_questions,
            named_set=named_set,
            options=options,
        )


def _export_selection_file(
    selection: ExportSelection,
    export_format: str,
    output_path: Path,
    build_manifest: Callable[[ExportSelection], Manifest],
    progress: Progress,
) -> Manifest:
    def write_content(temporary_path: Path) -> None:
        if export_format in TABLE_FORMATS:
            write_selection_table(selection, export_format, temporary_path, progress)
        else:
            write_question_answers(selection, temporary_path, progress)

    return write_file_with_manifest(output_path, write_content, partial(build_manifest, selection))


def write_file_with_manifest(
    output_path: Path, write_content: Callable[[Path], None], build_manifest: Callable[[], Manifest]
) -> Manifest:
    """Write `output_path` with `write_content`, and its manifest with the file's SHA-256 added."""
    # Delete the old file, then rename the manifest, then the new file, so that they never mismatch.
    with (
        atomic_write(output_path) as temporary_path,
        atomic_write(locate_manifest(output_path)) as temporary_manifest_path,
    ):
        write_content(temporary_path)
        with temporary_path.open("rb") as file:
            hashes = {output_path.name: hashlib.file_digest(file, "sha256").hexdigest()}
        manifest = build_manifest() | {"sha256": hashes}
        save_manifest(manifest, temporary_manifest_path)
        check_safe_to_overwrite(locate_manifest(output_path))
        check_safe_to_overwrite(output_path)  # it may have been saved since the export began
        output_path.unlink(missing_ok=True)
    return manifest


def _export_trainer_directory(
    selection: ExportSelection,
    export_format: str,
    output_directory: Path,
    build_manifest: Callable[[ExportSelection], Manifest],
    progress: Progress,
) -> Manifest:
    writer = TrainerDirectoryWriter(selection, _TRAINERS[export_format])
    output_directory = output_directory.resolve()
    with atomic_write(output_directory) as temporary_path:
        require_disk_space(writer.estimate_size_bytes(), temporary_path.parent)
        result = writer.write_directory(temporary_path, progress)
        manifest = build_manifest(selection) | result.details
        manifest |= {"rows": result.row_count, "sha256": dict(sorted(result.hashes.items()))}
        manifest["warnings"] += result.warnings
        save_manifest(manifest, temporary_path / _MANIFEST_FILENAME)
        if output_directory.exists():
            output_directory.rmdir()  # Windows cannot rename onto a directory, even an empty one
    return manifest


def check_output_file(output_path: Path) -> None:
    """Raise `UserError` if `output_path` or the path of its manifest is a directory."""
    try:
        for path in (output_path, locate_manifest(output_path)):
            if path.is_dir():
                raise UserError(f"{path} is a directory, and this format writes a file. Choose another name.")
    except OSError as error:
        raise UserError(f"Cannot write {output_path}: {error.strerror}.") from error


def write_label_table(store: LabelStore, output_path: Path, progress: Progress = ignore_progress) -> None:
    """Write the pixel labels of `store` as CSV or Parquet, by the suffix of `output_path`."""
    check_safe_to_overwrite(output_path)
    with (
        connect() as database,
        enable_disk_spilling(database, store.directory.parent),
        atomic_write(output_path) as temporary_path,
    ):
        query = f"FROM {store.table} WHERE reason IS DISTINCT FROM 'masked'"
        write_table(database, query, temporary_path, progress)


def write_window_rows(
    rows: Iterable[WindowRow],
    columns: Mapping[str, str],
    output_path: Path,
    progress: Progress,
    table_format: str | None = None,
) -> int:
    with connect() as database:
        load_rows(database, "windows", columns, rows)
        return write_table(database, "FROM windows", output_path, progress, table_format)


def write_windows(
    windows: Iterable[SceneWindow], output_path: Path, progress: Progress = ignore_progress
) -> None:
    """Write the automatic answers of `windows` as CSV or Parquet, by the suffix of `output_path`."""
    check_safe_to_overwrite(output_path)
    with atomic_write(output_path) as temporary_path:
        write_window_rows(map(build_window_row, windows), WINDOW_COLUMNS, temporary_path, progress)
