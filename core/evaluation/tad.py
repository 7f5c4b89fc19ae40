"""The TAD benchmark: its file formats, a resumable evaluation loop, and its scoring rule.

The prompt, the limits, the answer parsing and the scoring behave as in the benchmark's baseline
(https://github.com/vbdi/tad_bench), so that scores are comparable with the published ones.
"""

import re
from collections import Counter
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import msgspec
from msgspec import Struct

from dopplerlens.core.datasets.protocol import Dataset
from dopplerlens.core.datasets.records import CameraRecord
from dopplerlens.core.datasets.sensor_files import has_image
from dopplerlens.core.questions.records import LanguageModel
from dopplerlens.core.utils.database import PARQUET_ERRORS, build_file_source, check_parquet, connect
from dopplerlens.core.utils.errors import DatasetError, UserError
from dopplerlens.core.utils.files import atomic_write, read_user_bytes, read_user_file
from dopplerlens.core.utils.input_limits import MAX_LIST_BYTES
from dopplerlens.core.utils.progress import Progress

SUBSETS = ("exact_answer_action", "mc_action")
IMAGE_PIXEL_RANGE = (200_704, 401_408)  # the minimum and maximum pixel count of a frame
MAX_RESPONSE_TOKENS = 1024
_SUFFIXES = (".parquet", ".jsonl", ".arrow")
_EGO_PHRASE = "the ego vehicle"


class TadItem(Struct, frozen=True):
    idx: int | str
    scene_token: str
    sample_token: str  # the segment key
    question: str
    answer: str
    options: list[str] | None = None  # each begins with a letter and a full stop


class TadPrediction(Struct, frozen=True):
    idx: int | str
    pred: str | int | float | None
    raw_response: str | None = None


class _Segment(Struct):
    segment_key: str
    frames: list[str]


class _SceneSegments(Struct):
    scene_token: str
    keyframes_token_formatted: list[_Segment]


def read_items(benchmark: Path, subset: str) -> list[TadItem]:
    items = _read_subset(benchmark, subset, TadItem)
    _require_unique_ids([item.idx for item in items], benchmark / subset)
    return items


def read_segments(benchmark: Path) -> dict[tuple[str, str], list[str]]:
    """Return the frame ids of each segment, keyed by scene token and segment key."""
    return {
        (scene.scene_token, segment.segment_key): segment.frames
        for scene in _read_subset(benchmark, "keysegments", _SceneSegments)
        for segment in scene.keyframes_token_formatted
    }


def read_predictions(directory: Path, subset: str) -> dict[str, str]:
    """Return the predictions by `idx`, or an empty dict if the subset has no file."""
    path = directory / f"{subset}.jsonl"
    rows = _read_rows(path, TadPrediction) if path.exists() else []
    _require_unique_ids([row.idx for row in rows], path)
    return {str(row.idx): str(row.pred) for row in rows}


def _read_subset[Row](benchmark: Path, subset: str, row_type: type[Row]) -> list[Row]:
    candidates = [*benchmark.glob(f"{subset}.*"), *sorted((benchmark / subset).rglob("*"))]
    for suffix in _SUFFIXES:
        files = [path for path in candidates if path.suffix == suffix]
        if files := _select_cached_files(files) if suffix == ".arrow" else files:
            return [row for path in files for row in _read_rows(path, row_type)]
    raise UserError(
        f"{benchmark} has no {subset} in Arrow, Parquet or JSONL. Download vbdai/TAD from Hugging Face."
    )


def _select_cached_files(paths: list[Path]) -> list[Path]:
    """Return the Arrow files of the latest download among `paths`.

    The `datasets` library keeps a directory per revision, and adds `cache-*` files for derived tables.
    """
    paths = [path for path in paths if not path.name.startswith("cache-")]
    latest = max(paths, key=lambda path: path.stat().st_mtime_ns, default=None)
    return [path for path in paths if latest and path.parent == latest.parent]


def _read_rows[Row](path: Path, row_type: type[Row]) -> list[Row]:
    try:
        if path.suffix == ".jsonl":
            return msgspec.json.Decoder(row_type).decode_lines(read_user_file(path, MAX_LIST_BYTES))
        if path.suffix == ".arrow":
            return msgspec.convert(_read_arrow_stream(path), list[row_type])  # type: ignore[valid-type]
        with connect() as database:
            check_parquet(database, path, MAX_LIST_BYTES)
            table = database.sql(f"FROM {build_file_source(path)}")
            return [
                msgspec.convert(dict(zip(table.columns, row, strict=True)), row_type)
                for row in table.fetchall()
            ]
    except (msgspec.DecodeError, *PARQUET_ERRORS) as error:
        raise UserError(f"{path} is not in TAD's format: {str(error).splitlines()[0]}.") from error


def _read_arrow_stream(path: Path) -> list[dict[str, object]]:
    import pyarrow

    try:
        table = pyarrow.ipc.open_stream(read_user_bytes(path, MAX_LIST_BYTES)).read_all()
        table.validate(full=True)  # converting invalid offsets would crash the process
        return list(table.to_pylist())
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"{path} is not a valid Arrow stream. Download it again.") from error


def _require_unique_ids(ids: list[int | str], path: Path) -> None:
    if duplicates := [idx for idx, count in Counter(map(str, ids)).items() if count > 1]:
        raise UserError(f"{path} has idx {duplicates[0]} twice. Keep one of them.")


def predict_tad(
    dataset: Dataset,
    benchmark: Path,
    load_model: Callable[[], LanguageModel],
    output_directory: Path,
    progress: Progress,
) -> Counter[str]:
    """Write a JSONL file per subset, and return the counts of questions whose images are missing."""
    camera = dataset.cameras[0]
    segments = read_segments(benchmark)
    load_model = lru_cache(1)(load_model)
    load_scene_data = lru_cache(8)(lambda scene: next(dataset.drives([scene], [camera], boxes=False)))

    def get_camera_records(item: TadItem) -> list[CameraRecord]:
        try:
            locations = [dataset.find_frame(frame) for frame in segments[item.scene_token, item.sample_token]]
            camera_records = [
                load_scene_data(scene).frames[index].camera_records[camera] for scene, index in locations
            ]
        except (DatasetError, KeyError):
            return []
        return camera_records if all(has_image(record) for record in camera_records) else []

    missing_counts = Counter[str]()
    for subset in SUBSETS:
        existing_predictions = read_predictions(output_directory, subset)
        pending_items = [
            item for item in read_items(benchmark, subset) if str(item.idx) not in existing_predictions
        ]
        pending_items.sort(key=lambda item: (item.scene_token, item.sample_token))  # to reuse encoded frames
        with (output_directory / f"{subset}.jsonl").open("ab", buffering=0) as file:
            for item_index, item in enumerate(pending_items):
                progress(subset, item_index / len(pending_items))
                if camera_records := get_camera_records(item):
                    text = "\n".join(["", item.question, *(item.options or ())])
                    response = load_model().generate_video_response(camera_records, text).reply
                    prediction = TadPrediction(item.idx, parse_response(response, item), response)
                    file.write(msgspec.json.encode(prediction) + b"\n")
                else:
                    missing_counts[subset] += 1
    return missing_counts


def parse_response(response: str, item: TadItem) -> str:
    """Return the answer in `response`: its text, or for an item with options a letter or "N/A".

    Only the first `<answer>` element is read, if there is one. The letter is the first capital before a full
    stop, colon, closing parenthesis or space, or else the whole text. So "I think B." is no valid answer.
    """
    tagged = re.search(r"<answer>(.*?)</answer>", response, re.DOTALL)
    text = tagged[1].strip() if tagged else response
    if not item.options:
        return text.strip()
    delimited_capital = re.search(r"[A-Z](?=[.:)\s])", text)
    choice = delimited_capital[0] if delimited_capital else text.strip()
    letters = {option[0] for option in item.options if option[:1].isalpha() and option[1:2] == "."}
    return choice if choice in letters else "N/A"


def lock_output_directory(output_directory: Path, model: str) -> None:
    """Record `model` in `output_directory`, or raise if it has another model's predictions."""
    model_file = output_directory / "model.txt"
    name = str(Path(model).resolve()) if Path(model).is_dir() else model
    if any(path.stat().st_size for path in output_directory.glob("*.jsonl")) and not (
        model_file.exists() and read_user_file(model_file) == name
    ):
        raise UserError(f"{output_directory} holds another model's predictions. Choose a new directory.")
    with atomic_write(model_file) as temporary_path:
        temporary_path.write_text(name, encoding="utf-8")


class TadScore(Struct, frozen=True):
    subset: str
    about: str  # whose action the questions ask for: all, ego or others
    questions: int
    answered: int
    accuracy: float  # a missing answer is wrong
    commonest_answer: float  # the accuracy of always giving the most frequent answer


def score_tad(benchmark: Path, predictions_directory: Path) -> list[TadScore]:
    """Return the accuracy of each subset on all, ego and non-ego questions."""
    scores = []
    for subset in SUBSETS:
        items = read_items(benchmark, subset)
        predicted = read_predictions(predictions_directory, subset)
        items_by_category: dict[str, list[TadItem]] = {"all": items, "ego": [], "others": []}
        for item in items:
            items_by_category["ego" if _EGO_PHRASE in item.question.lower() else "others"].append(item)
        scores += [
            _score_items(subset, category, category_items, predicted)
            for category, category_items in items_by_category.items()
            if category_items
        ]
    return scores


def _score_items(subset: str, category: str, items: list[TadItem], predicted: dict[str, str]) -> TadScore:
    def normalize_answer(text: str) -> str:
        return text.lower() if subset == "mc_action" else re.sub(r"[^\w\s]", "", text.strip().lower())

    answered = [item for item in items if str(item.idx) in predicted]
    correct_count = sum(
        normalize_answer(predicted[str(item.idx)]) == normalize_answer(item.answer) for item in answered
    )
    majority_count = max(Counter(normalize_answer(item.answer) for item in items).values())
    return TadScore(
        subset, category, len(items), len(answered), correct_count / len(items), majority_count / len(items)
    )
